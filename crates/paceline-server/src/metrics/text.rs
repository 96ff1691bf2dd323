//! Renders the metrics in Prometheus's text exposition format.
//!
//! The counters come from the threads' shards. The gauges are read from the engine and the queue's store at each
//! scrape, so requests pay nothing for them.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;

use paceline_core::request::mask_phone;
use paceline_engine::store::redis::RedisStore;
use paceline_queue::message::State;

use super::{FATE_LABELS, LATENCY_BOUNDS_MS, MAX_SENDERS, RequestCounts};
use crate::node::Node;

/// A counter that has one series for each route or sender.
struct TrafficCounter {
    name: &'static str,
    help: &'static str,
    value_of: fn(&RequestCounts) -> f64,
}

const TRAFFIC_COUNTERS: [TrafficCounter; 4] = [
    TrafficCounter {
        name: "shadow_refusals_total",
        help: "Requests that only shadow mode let through.",
        value_of: |counts| counts.would_refuse as f64,
    },
    TrafficCounter {
        name: "upstream_throttles_total",
        help: "Throttles received from the upstream.",
        value_of: |counts| counts.throttles as f64,
    },
    TrafficCounter {
        name: "retries_total",
        help: "Attempts that were to be made again.",
        value_of: |counts| counts.retries as f64,
    },
    TrafficCounter {
        name: "waited_seconds_total",
        help: "Time spent waiting for turns.",
        value_of: |counts| counts.waited_micros as f64 / 1e6,
    },
];

/// The text of a scrape, as it is being written. Every metric's name gets the prefix `paceline_`.
#[derive(Default)]
struct Exposition(String);

impl Exposition {
    /// Writes the `HELP` and `TYPE` lines that begin a metric family.
    fn family(&mut self, name: &str, kind: &str, help: &str) {
        self.0 += &format!("# HELP paceline_{name} {help}\n# TYPE paceline_{name} {kind}\n");
    }

    /// Writes the current value of one series.
    fn series(&mut self, name: &str, labels: &[(&str, &str)], value: impl Display) {
        let escaped = |text: &str| {
            text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n").replace(char::is_control, " ")
        };
        let labels: Vec<String> = labels.iter().map(|(name, text)| format!("{name}=\"{}\"", escaped(text))).collect();
        let labels = if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        self.0 += &format!("paceline_{name}{labels} {value}\n");
    }

    /// Writes a gauge that has no labels.
    fn gauge(&mut self, name: &str, help: &str, value: impl Display) {
        self.family(name, "gauge", help);
        self.series(name, &[], value);
    }

    /// Writes the families that routes and senders both have. The keys of `all` are the values of `label`.
    fn traffic(&mut self, prefix: &str, label: &str, all: &BTreeMap<String, RequestCounts>) {
        let name = format!("{prefix}requests_total");
        self.family(&name, "counter", "Requests, by what became of them.");
        for (value, counts) in all {
            for (outcome, count) in FATE_LABELS.iter().zip(counts.outcomes) {
                self.series(&name, &[(label, value), ("outcome", outcome)], count);
            }
        }
        for TrafficCounter { name, help, value_of } in TRAFFIC_COUNTERS {
            let name = format!("{prefix}{name}");
            self.family(&name, "counter", help);
            for (value, counts) in all {
                self.series(&name, &[(label, value)], value_of(counts));
            }
        }

        let name = format!("{prefix}request_duration_seconds");
        self.family(&name, "histogram", "Time until the head of the answer, with any waiting.");
        for (value, counts) in all {
            let bounds = LATENCY_BOUNDS_MS.iter().map(|&millis| (millis as f64 / 1e3).to_string());
            let mut within = 0;
            for (bound, count) in bounds.chain(["+Inf".into()]).zip(counts.latency_buckets) {
                within += count;
                self.series(&format!("{name}_bucket"), &[(label, value), ("le", &bound)], within);
            }
            self.series(&format!("{name}_sum"), &[(label, value)], counts.latency_micros as f64 / 1e6);
            self.series(&format!("{name}_count"), &[(label, value)], within);
        }
    }
}

/// Returns the body of a scrape. If the queue's store cannot be read, the queue's gauges are left out.
pub(crate) async fn exposition(node: &Node) -> String {
    let mut page = Exposition::default();
    let totals = node.metrics.totals();
    page.traffic("", "route", &totals.routes);
    page.traffic("sender_", "sender", &totals.senders);

    let load = node.engine.turns.with(|scheduler, _| scheduler.load());
    page.gauge("connections", "Open client connections.", node.connections.load(Relaxed));
    page.gauge("keys", "Keys being counted.", node.engine.counters.keys());
    page.gauge("waiting_requests", "Requests waiting for a turn.", load.waiting);
    page.gauge("in_flight_requests", "Paced requests at the upstream.", load.in_flight);
    page.gauge("paused_scopes", "Scopes that the upstream has paused.", node.engine.turns.paused().len());
    page.gauge("policy_reload_failed", "1 if the last reload was refused.", u8::from(node.reload_failed.load(Relaxed)));

    let store = &node.queue.store;
    let counts = store.counts().await.ok();
    let mut backlogs = store.backlogs().await.unwrap_or_default();
    let counters_are_up = node.engine.store.get().map_or(!node.saving_fails.load(Relaxed), RedisStore::is_reachable);
    page.family("store_up", "gauge", "1 if the store's last write worked.");
    page.series("store_up", &[("store", "counters")], u8::from(counters_are_up));
    page.series("store_up", &[("store", "queue")], u8::from(counts.is_some_and(|counts| !counts.is_failing)));
    let Some(counts) = counts else { return page.0 };
    page.family("queue_messages", "gauge", "Messages in each state.");
    for (state, count) in State::ALL.iter().zip(counts.by_state) {
        page.series("queue_messages", &[("state", state.name())], count);
    }
    let age = counts.oldest.map_or(0.0, |oldest| (node.engine.now().wall - oldest).as_secs_f64());
    page.gauge("queue_oldest_age_seconds", "The age of the oldest message in line.", age);
    let held = backlogs.iter().filter(|backlog| node.queue.lane_status.hold(&backlog.lane, true).is_some()).count();
    page.gauge("queue_held_senders", "Senders whose drain is held, in whole or in part.", held);

    backlogs.sort_unstable_by_key(|backlog| std::cmp::Reverse(backlog.messages));
    let mut depths = BTreeMap::<(&str, String), u64>::new();
    for (rank, backlog) in backlogs.iter().enumerate() {
        let sender = if rank < MAX_SENDERS { mask_phone(&backlog.lane.sender).into() } else { "other".into() };
        *depths.entry((&backlog.lane.route, sender)).or_default() += backlog.messages;
    }
    page.family("queue_backlog", "gauge", "Messages in line, for the senders with most.");
    for ((route, sender), depth) in &depths {
        page.series("queue_backlog", &[("route", route), ("sender", sender)], depth);
    }
    page.0
}
