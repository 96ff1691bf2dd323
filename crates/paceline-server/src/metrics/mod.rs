//! Counts what the gateway does, for Prometheus and the dashboard.
//!
//! The counters are sharded by thread, so that recording a request does not contend with other workers. Each thread
//! locks its own shard, and a reader adds the shards up. The number of series is bounded, because routes come from the
//! policy and only [`MAX_SENDERS`] senders get a label.

mod history;
mod text;
mod tightest;

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::HashMap;
use compact_str::CompactString;
pub(crate) use history::{History, Sample};
use paceline_core::classify::Classified;
use paceline_core::policy::{Policy, Route};
use paceline_core::request::mask_phone;
use paceline_core::time::{Mono, Span};
use paceline_engine::Evaluation;
use paceline_engine::pacing::RetryState;
use parking_lot::Mutex;
pub(crate) use text::exposition;
pub(crate) use tightest::TightKey;
use tightest::TightestKeys;

/// How many senders get series of their own. The rest share the label `other`.
const MAX_SENDERS: usize = 100;
/// The upper bounds of the latency histogram's buckets.
const LATENCY_BOUNDS_MS: [u64; 10] = [1, 5, 10, 25, 100, 250, 1_000, 2_500, 10_000, 30_000];

/// What became of a request.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum RequestOutcome {
    /// The request was turned away for any reason but a limit.
    #[default]
    Rejected,
    /// The request was forwarded, or answered from the store.
    Admitted,
    /// The request was stored, to be delivered later.
    Queued,
    /// The request got a 429.
    Refused,
    /// The request was an attempt by the drain.
    Drained,
}

/// The values of the label `outcome`, in the order of [`RequestOutcome`]'s variants.
const FATE_LABELS: [&str; 5] = ["rejected", "admitted", "queued", "refused", "drained"];

/// What the metrics need to know about one request. The pipeline fills this in as the request travels.
#[derive(Default)]
pub(crate) struct RequestRecord {
    pub outcome: RequestOutcome,
    /// Whether only shadow mode let the request through.
    pub would_refuse: bool,
    sender: Option<CompactString>,
    paced: bool,
    throttles: u32,
    retries: u32,
    waited: Span,
}

impl RequestRecord {
    /// Takes the sender's label from the classified request.
    pub fn classified(&mut self, request: &Classified) {
        self.sender = request.policy.sender_label.and_then(|key| request.value(key)).map(CompactString::from);
    }

    /// Takes the attempts, throttles and waiting time from a request that the pacer has handled.
    pub fn paced(&mut self, retry_state: &RetryState) {
        let attempts = &retry_state.attempts;
        self.paced = attempts.made > 0;
        self.throttles = attempts.throttles;
        self.retries = attempts.retries;
        self.waited = attempts.waited;
    }
}

/// The counters of one route or one sender.
#[derive(Clone, Default)]
pub(crate) struct RequestCounts {
    /// The number of requests, indexed by [`RequestOutcome`].
    pub outcomes: [u64; FATE_LABELS.len()],
    pub would_refuse: u64,
    pub paced: u64,
    pub throttles: u64,
    retries: u64,
    waited_micros: u64,
    latency_micros: u64,
    /// The number of requests in each bucket, not cumulative. The last bucket has the requests above every bound.
    latency_buckets: [u64; LATENCY_BOUNDS_MS.len() + 1],
}

impl RequestCounts {
    fn has_requests(&self) -> bool {
        self.outcomes.iter().any(|&count| count > 0)
    }

    fn count(&mut self, record: &RequestRecord, latency: Span) {
        self.outcomes[record.outcome as usize] += 1;
        self.would_refuse += u64::from(record.would_refuse);
        self.paced += u64::from(record.paced);
        self.throttles += u64::from(record.throttles);
        self.retries += u64::from(record.retries);
        self.waited_micros += record.waited.0;
        self.latency_micros += latency.0;
        let bucket = LATENCY_BOUNDS_MS.iter().take_while(|&&bound| latency > Span::millis(bound)).count();
        self.latency_buckets[bucket] += 1;
    }

    fn add(&mut self, other: &Self) {
        for (total, count) in self.outcomes.iter_mut().zip(other.outcomes) {
            *total += count;
        }
        for (total, count) in self.latency_buckets.iter_mut().zip(other.latency_buckets) {
            *total += count;
        }
        self.would_refuse += other.would_refuse;
        self.paced += other.paced;
        self.throttles += other.throttles;
        self.retries += other.retries;
        self.waited_micros += other.waited_micros;
        self.latency_micros += other.latency_micros;
    }
}

/// The registry of all threads' shards.
#[derive(Default)]
pub(crate) struct Metrics {
    shards: Mutex<Vec<Arc<Mutex<MetricsShard>>>>,
    /// The senders that have series of their own, which are the first that any thread saw.
    senders: Arc<Mutex<Vec<CompactString>>>,
}

/// One thread's counters.
#[derive(Default)]
struct MetricsShard {
    /// The counters of the routes of `policy`, by the route's index.
    routes: Vec<RequestCounts>,
    policy: Option<Arc<Policy>>,
    /// The counters from before the last reload, by the route's pattern.
    earlier_routes: BTreeMap<String, RequestCounts>,
    senders: HashMap<CompactString, RequestCounts>,
    other_senders: RequestCounts,
    tightest: TightestKeys,
}

/// A thread's handle for writing to its own shard.
pub(crate) struct Recorder {
    shard: Arc<Mutex<MetricsShard>>,
    senders: Arc<Mutex<Vec<CompactString>>>,
}

/// The sum of all shards.
#[derive(Default)]
pub(crate) struct Totals {
    /// The counters by the route's pattern.
    pub routes: BTreeMap<String, RequestCounts>,
    /// The counters by the sender's masked number.
    senders: BTreeMap<String, RequestCounts>,
}

impl Metrics {
    /// Adds a shard for the calling thread, and returns the handle to that shard.
    pub fn recorder(&self) -> Recorder {
        let shard = Arc::<Mutex<MetricsShard>>::default();
        self.shards.lock().push(shard.clone());
        Recorder { shard, senders: self.senders.clone() }
    }

    pub fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        for shard in self.shards.lock().iter() {
            let shard = shard.lock();
            for (pattern, counts) in shard.by_pattern() {
                totals.routes.entry(pattern.into()).or_default().add(counts);
            }
            for (sender, counts) in &shard.senders {
                if counts.has_requests() {
                    totals.senders.entry(mask_phone(sender).into()).or_default().add(counts);
                }
            }
            if shard.other_senders.has_requests() {
                totals.senders.entry("other".into()).or_default().add(&shard.other_senders);
            }
        }
        totals
    }

    /// Returns the keys that were recently closest to a limit, the closest first.
    pub fn tightest(&self, now: Mono) -> Vec<TightKey> {
        tightest::merge(self.shards.lock().iter().flat_map(|shard| shard.lock().tightest.recent(now)).collect())
    }
}

impl MetricsShard {
    /// Returns the counters of current and earlier routes. A pattern may occur more than once.
    fn by_pattern(&self) -> impl Iterator<Item = (&str, &RequestCounts)> {
        let patterns = self.policy.iter().flat_map(|policy| &policy.routes).map(|route| route.pattern.as_str());
        let current = patterns.zip(&self.routes).filter(|(_, counts)| counts.has_requests());
        current.chain(self.earlier_routes.iter().map(|(pattern, counts)| (pattern.as_str(), counts)))
    }

    /// Moves the routes' counters to `earlier_routes`, because the routes of a new policy have different indices.
    #[cold]
    fn switch_policy(&mut self, policy: &Arc<Policy>) {
        let mut earlier_routes = BTreeMap::<String, RequestCounts>::new();
        for (pattern, counts) in self.by_pattern() {
            earlier_routes.entry(pattern.into()).or_default().add(counts);
        }
        self.earlier_routes = earlier_routes;
        self.routes = vec![RequestCounts::default(); policy.routes.len()];
        self.policy = Some(policy.clone());
    }
}

impl Recorder {
    /// Counts a finished request under its route and its sender.
    pub fn record(&self, policy: &Arc<Policy>, route: &Route, record: &RequestRecord, latency: Span) {
        let shard = &mut *self.shard.lock();
        if shard.policy.as_ref().is_none_or(|own| !Arc::ptr_eq(own, policy)) {
            shard.switch_policy(policy);
        }
        shard.routes[route.index].count(record, latency);
        let Some(sender) = &record.sender else { return };
        if shard.senders.len() < MAX_SENDERS && !shard.senders.contains_key(sender) {
            // All threads must agree on which senders have series, or a sender's counts would be split.
            let mut chosen = self.senders.lock();
            if chosen.len() < MAX_SENDERS && !chosen.contains(sender) {
                chosen.push(sender.clone());
            }
            for sender in chosen.iter() {
                shard.senders.entry(sender.clone()).or_default();
            }
        }
        shard.senders.get_mut(sender).unwrap_or(&mut shard.other_senders).count(record, latency);
    }

    /// Remembers the key of a decision that came close to a limit, or exceeded it.
    pub fn note_decision(&self, evaluation: &Evaluation, now: Mono) {
        if let Some(close_decision) = tightest::close_decision(evaluation) {
            self.shard.lock().tightest.note(close_decision, now);
        }
    }
}
