//! What the gateway has done. Each thread counts on a sheet of its own, and a reader adds the sheets up.

mod history;
mod text;
mod tightest;

use std::collections::BTreeMap;
use std::sync::Arc;

use ahash::HashMap;
use compact_str::CompactString;
pub(crate) use history::{History, Sample};
use paceline_core::classify::Classified;
use paceline_core::policy::Policy;
use paceline_core::policy::Route;
use paceline_core::request::mask_phone;
use paceline_core::time::{Mono, Span};
use paceline_engine::Evaluation;
use paceline_engine::pacing::RetryState;
use parking_lot::Mutex;
pub(crate) use text::exposition;
pub(crate) use tightest::Tight;
use tightest::TightestKeys;

/// The first senders seen get series of their own, and the rest share one.
const MAX_SENDERS: usize = 100;
const LATENCY_BOUNDS_MS: [u64; 10] = [1, 5, 10, 25, 100, 250, 1_000, 2_500, 10_000, 30_000];

/// What became of a request.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Fate {
    /// Turned away for any reason but a limit.
    #[default]
    Rejected,
    /// Forwarded, or answered from the store.
    Admitted,
    Queued,
    /// Given a 429.
    Refused,
    /// An attempt by the drain.
    Drained,
}

const FATE_LABELS: [&str; 5] = ["rejected", "admitted", "queued", "refused", "drained"];

/// One request, as metrics see it.
#[derive(Default)]
pub(crate) struct Record {
    pub fate: Fate,
    /// Whether shadow mode let it through.
    pub would_refuse: bool,
    sender: Option<CompactString>,
    paced: bool,
    throttles: u32,
    retries: u32,
    waited: Span,
}

impl Record {
    pub fn classified(&mut self, request: &Classified) {
        self.sender = request.policy.sender_label.and_then(|key| request.value(key)).map(CompactString::from);
    }

    pub fn paced(&mut self, retry_state: &RetryState) {
        let attempts = &retry_state.attempts;
        (self.paced, self.throttles, self.retries, self.waited) =
            (attempts.made > 0, attempts.throttles, attempts.retries, attempts.waited);
    }
}

#[derive(Clone, Default)]
pub(crate) struct RequestCounts {
    pub fates: [u64; FATE_LABELS.len()],
    pub would_refuse: u64,
    pub paced: u64,
    pub throttles: u64,
    retries: u64,
    waited_micros: u64,
    latency_micros: u64,
    /// By the first bound that they are within; the last is for the rest.
    latency_buckets: [u64; LATENCY_BOUNDS_MS.len() + 1],
}

impl RequestCounts {
    fn count(&mut self, record: &Record, latency: Span) {
        self.fates[record.fate as usize] += 1;
        self.would_refuse += u64::from(record.would_refuse);
        self.paced += u64::from(record.paced);
        self.throttles += u64::from(record.throttles);
        self.retries += u64::from(record.retries);
        self.waited_micros += record.waited.0;
        self.latency_micros += latency.0;
        self.latency_buckets[LATENCY_BOUNDS_MS.iter().take_while(|&&bound| latency > Span::millis(bound)).count()] += 1;
    }

    fn add(&mut self, other: &Self) {
        let lists =
            self.fates.iter_mut().zip(other.fates).chain(self.latency_buckets.iter_mut().zip(other.latency_buckets));
        lists.for_each(|(own, other)| *own += other);
        self.would_refuse += other.would_refuse;
        self.paced += other.paced;
        self.throttles += other.throttles;
        self.retries += other.retries;
        self.waited_micros += other.waited_micros;
        self.latency_micros += other.latency_micros;
    }
}

#[derive(Default)]
pub(crate) struct Metrics {
    shards: Mutex<Vec<Arc<Mutex<MetricsShard>>>>,
    senders: Arc<Mutex<Vec<CompactString>>>,
}

#[derive(Default)]
struct MetricsShard {
    /// By the route's place in `policy`. After a reload they move to `earlier`.
    routes: Vec<RequestCounts>,
    policy: Option<Arc<Policy>>,
    earlier_routes: BTreeMap<String, RequestCounts>,
    senders: HashMap<CompactString, RequestCounts>,
    other_senders: RequestCounts,
    tightest: TightestKeys,
}

/// One thread's way to its sheet.
pub(crate) struct Recorder {
    shard: Arc<Mutex<MetricsShard>>,
    senders: Arc<Mutex<Vec<CompactString>>>,
}

/// All threads' counts.
#[derive(Default)]
pub(crate) struct Totals {
    pub routes: BTreeMap<String, RequestCounts>,
    /// By masked number.
    senders: BTreeMap<String, RequestCounts>,
}

impl Metrics {
    pub fn recorder(&self) -> Recorder {
        let shard = Arc::<Mutex<MetricsShard>>::default();
        self.shards.lock().push(shard.clone());
        Recorder { shard, senders: self.senders.clone() }
    }

    pub fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        for shard in self.shards.lock().iter() {
            let shard = shard.lock();
            shard
                .by_pattern()
                .for_each(|(pattern, counts)| totals.routes.entry(pattern.into()).or_default().add(counts));
            let senders = shard.senders.iter().map(|(sender, counts)| (mask_phone(sender).into(), counts));
            for (label, counts) in
                senders.chain([("other".into(), &shard.other_senders)]).filter(|(_, counts)| counts.fates != [0; 5])
            {
                totals.senders.entry(label).or_default().add(counts);
            }
        }
        totals
    }

    /// The keys that were lately closest to a limit, the closest first.
    pub fn tightest(&self, now: Mono) -> Vec<Tight> {
        tightest::merge(self.shards.lock().iter().flat_map(|shard| shard.lock().tightest.recent(now)).collect())
    }
}

impl MetricsShard {
    fn by_pattern(&self) -> impl Iterator<Item = (&str, &RequestCounts)> {
        let patterns = self.policy.iter().flat_map(|policy| &policy.routes).map(|route| route.pattern.as_str());
        let current = patterns.zip(&self.routes).filter(|(_, counts)| counts.fates != [0; 5]);
        current.chain(self.earlier_routes.iter().map(|(pattern, counts)| (pattern.as_str(), counts)))
    }

    #[cold]
    fn switch_policy(&mut self, policy: &Arc<Policy>) {
        let mut earlier_routes = BTreeMap::<String, RequestCounts>::new();
        self.by_pattern().for_each(|(pattern, counts)| earlier_routes.entry(pattern.into()).or_default().add(counts));
        (self.earlier_routes, self.routes, self.policy) =
            (earlier_routes, vec![RequestCounts::default(); policy.routes.len()], Some(policy.clone()));
    }
}

impl Recorder {
    pub fn record(&self, policy: &Arc<Policy>, route: &Route, record: &Record, latency: Span) {
        let shard = &mut *self.shard.lock();
        if shard.policy.as_ref().is_none_or(|own| !Arc::ptr_eq(own, policy)) {
            shard.switch_policy(policy);
        }
        shard.routes[route.index].count(record, latency);
        let Some(sender) = &record.sender else { return };
        if shard.senders.len() < MAX_SENDERS && !shard.senders.contains_key(sender) {
            // All threads must agree on who has a series, or a sender's counts would be split.
            let mut chosen = self.senders.lock();
            if chosen.len() < MAX_SENDERS && !chosen.contains(sender) {
                chosen.push(sender.clone());
            }
            chosen.iter().for_each(|sender| _ = shard.senders.entry(sender.clone()).or_default());
        }
        shard.senders.get_mut(sender).unwrap_or(&mut shard.other_senders).count(record, latency);
    }

    /// Notes a decision, if it was a close one.
    pub fn watch(&self, evaluation: &Evaluation, now: Mono) {
        if let Some(close_decision) = tightest::close_decision(evaluation) {
            self.shard.lock().tightest.note(close_decision, now);
        }
    }
}
