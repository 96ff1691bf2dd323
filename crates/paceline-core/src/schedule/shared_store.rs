//! Pacing together with other nodes. Each keeps its own lines, and has each grant confirmed by a shared store.

use std::sync::Arc;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::scope::Scope;
use super::{Arrival, Demand, Grant, Scheduler, TurnRefusal};
use crate::claim::LimitSet;
use crate::limit::{Algorithm, Counter, Limit, Usage};
use crate::time::{Mono, Now, Span};

/// One scope's limits, as the nodes must keep them between them.
#[derive(Clone, Debug, Default)]
pub struct SharedGates {
    /// Nanoseconds from one unit to the next; zero if nothing is spread.
    pub interval: u64,
    /// The time that one unit takes to come back, under the slowest limit.
    pub unit_turn: Span,
    /// With a fixed window goes the time until it ends, and with a sliding one the room for jitter.
    pub limits: Vec<(Limit, Span)>,
}

/// What the store's answer means for one scope.
#[derive(Clone, Copy, Debug, Default)]
pub struct StoreSays {
    /// Whether it had no room.
    pub is_taken: bool,
    /// It is not worth asking again before this.
    pub ask_at: Mono,
    /// The upstream has paused it until then.
    pub paused_until: Mono,
}

/// After the store has said no, only the head of a line asks. If all did, a race would settle their order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum StoreAccess {
    #[default]
    Open,
    HeadOnly,
    /// The head is waiting for its answer.
    HeadPending,
}

/// What this node has used of a scope, and until when the upstream has closed it.
pub type Used = (Arc<LimitSet>, CompactString, Vec<(Limit, Counter)>, Mono);

/// What a node has learned of a scope that the others should know. Its fields are part of the store's format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LearnedLimits {
    /// The upstream's own limits: each one's algorithm, quantity, burst and seconds.
    limits: Vec<(String, u32, u32, u32)>,
    /// The rate after a throttle, in units a second.
    rate: Option<f64>,
}

/// After this long a rate has climbed or been cut again, and says nothing.
const SHARED_RATE_TTL: Span = Span::secs(5);

impl<T> Scheduler<T> {
    /// For each part of a granted claim, what the store must check.
    pub fn shared_gates(&self, grant: &Grant, now: Now) -> Vec<SharedGates> {
        let gates = |&Demand { scope: id, .. }: &Demand| {
            let (mut gates, slowed) = (self.scopes[id].gates.shared(now.mono), self.scopes[id].aimd.rate());
            gates.interval = gates.interval.max(slowed.map_or(0, |rate| (1e9 / rate) as u64));
            gates
        };
        grant.quota_demands().iter().map(gates).collect()
    }

    /// The longest that the store may keep a scope paused.
    pub fn max_pause(&self) -> Span {
        self.bounds.max_pause
    }

    /// Notes the store's word on each part of a grant.
    pub fn hear(&mut self, grant: &Grant, words: impl IntoIterator<Item = StoreSays>, now: Now) {
        for (demand, StoreSays { is_taken, ask_at, paused_until }) in grant.quota_demands().iter().zip(words) {
            let id = demand.scope;
            let scope = &mut self.scopes[id];
            scope.store_access = if is_taken { StoreAccess::HeadOnly } else { StoreAccess::Open };
            let for_cost = if is_taken { demand.units } else { 0 };
            let known = if std::mem::replace(&mut scope.store_blocked_cost, for_cost) == for_cost {
                scope.store_blocked_until
            } else {
                Mono(0)
            };
            scope.store_blocked_until = known.max(ask_at);
            scope.pause(paused_until, self.bounds.max_pause, now.mono);
            // Those who have joined the line since it was last cleared may not outlast this.
            scope.deadlines_checked_until = Mono(0);
            self.wake(id);
        }
        self.advance(now);
    }

    /// Notes what all nodes had used of one part of a grant, before the store confirmed it.
    pub fn note_usage(&mut self, grant: &Grant, part: usize, usage: &Usage, now: Now) {
        let demand = grant.quota_demands()[part];
        let scope = &mut self.scopes[demand.scope];
        // This node would never hear what the others give back, and would wait for room that the store has.
        if scope.has_estimates {
            return;
        }
        for counter in usage.counters() {
            scope.gates.follow(counter, demand.units, now);
        }
    }

    /// What a store that has been away may lack of a `batch` of scopes, among those that are closed or have had a turn
    /// `since` then. `None` past the last batch.
    pub fn used(&self, batch: usize, since: Mono, now: Now) -> Option<Vec<Used>> {
        let used = |scope: &Scope| {
            let closed_until = scope.closed_until();
            let usage = (scope.last_granted >= since || closed_until > now.mono).then(|| scope.gates.used(now.mono))?;
            let limit_set = scope.limit_set.as_ref().filter(|_| !usage.is_empty() || closed_until > now.mono)?;
            Some((limit_set.clone(), scope.key.clone(), usage, closed_until))
        };
        Some(self.batch_ids(batch)?.filter_map(|id| used(self.scopes.get(id)?)).collect())
    }

    /// Whether the upstream has paused any part of a grant.
    pub fn is_paused(&self, grant: &Grant, now: Now) -> bool {
        grant.demands.iter().any(|demand| self.scopes[demand.scope].paused_until > now.mono)
    }

    /// The refusal for a request whose grant was taken back, if its time is up. Asking again might never end: this node
    /// may have room each time that the store has none.
    pub fn overdue(&mut self, grant: &Grant, arrival: Arrival, now: Now) -> Option<TurnRefusal> {
        (arrival.deadline <= now.mono).then(|| {
            let (blocker, wait) = self.min_wait(&grant.demands, arrival.ticket, now);
            TurnRefusal::too_late(self.scopes[blocker].limit_set.clone(), wait)
        })
    }

    /// What is known of one part of a grant, and until when the upstream has closed it.
    pub fn learned(&self, grant: &Grant, part: usize) -> (LearnedLimits, Mono) {
        let scope = &self.scopes[grant.quota_demands()[part].scope];
        let told = |limit: &Limit| (limit.algorithm.name().into(), limit.quantity, limit.capacity, limit.seconds());
        (
            LearnedLimits { limits: scope.advertised.iter().map(told).collect(), rate: scope.aimd.rate() },
            scope.closed_until(),
        )
    }

    /// Takes in, once, what a node learned `age` ago. `stamp` tells one lesson from the next.
    pub fn follow(&mut self, grant: &Grant, part: usize, (stamp, age, learned): (u64, Span, &LearnedLimits), now: Now) {
        let scope = &mut self.scopes[grant.quota_demands()[part].scope];
        if std::mem::replace(&mut scope.learned_stamp, stamp) == stamp {
            return;
        }
        let limit = |(name, quantity, capacity, seconds): &(String, u32, u32, u32)| {
            let algorithm = Algorithm::ALL.into_iter().find(|algorithm| algorithm.name() == name)?;
            let period = Span::secs((*seconds).into());
            Some(Limit { algorithm, quantity: *quantity, capacity: *capacity, period }).filter(|l| l.validate().is_ok())
        };
        scope.advertised = learned.limits.iter().filter_map(limit).collect();
        scope.rebuild_gates(now);
        if let Some(rate) = learned.rate.filter(|&rate| age < SHARED_RATE_TTL && rate > 0.0) {
            scope.aimd.follow(rate, now.mono);
        }
    }
}

impl LearnedLimits {
    /// Whether the other nodes should hear of the change from `before`. A climbing rate is each node's own affair.
    pub fn is_news_after(&self, before: &Self) -> bool {
        self.limits != before.limits || self.rate.is_some_and(|rate| before.rate.is_none_or(|before| rate < before))
    }
}
