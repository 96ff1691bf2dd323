//! The scheduler's side of pacing several nodes through a shared store.
//!
//! The protocol is optimistic. Each node keeps its own lines and grants turns as it would alone, and then asks the
//! store to confirm each grant. A grant that the store denies is taken back, and its request returns to the line. While
//! the store is reachable, no request is sent without the store's confirmation. Nodes also exchange pauses and learned
//! limits through the store.

use std::sync::Arc;

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::scope::Scope;
use super::{Arrival, Demand, Grant, Scheduler, TurnRefusal};
use crate::claim::LimitSet;
use crate::limit::{Algorithm, Counter, Limit, Usage};
use crate::time::{Mono, Now, Span};

/// The limits of one scope, as the store must check them across all nodes.
#[derive(Clone, Debug, Default)]
pub struct SharedGates {
    /// The spacing for one unit in nanoseconds, or zero if requests are not spaced.
    pub interval: u64,
    /// The time that one unit takes to refill under the slowest limit.
    pub unit_turn: Span,
    /// Each limit, paired with the time until its window ends for a fixed window, or with the margin for jitter for a
    /// sliding window.
    pub limits: Vec<(Limit, Span)>,
}

/// What the store's reply means for one scope.
#[derive(Clone, Copy, Debug, Default)]
pub struct StoreReply {
    /// Whether the scope had no room in the store.
    pub is_denied: bool,
    /// The earliest time at which the store is worth asking again.
    pub ask_at: Mono,
    /// The end of any pause that the upstream has put on the scope.
    pub paused_until: Mono,
}

/// Which of a scope's requests may ask the store for a turn.
///
/// After a denial, only the head of the line asks. If all waiters asked, a race would decide their order.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum StoreAccess {
    /// Any request that has a local grant may ask.
    #[default]
    Open,
    /// The store's last reply was a denial, so one request may ask.
    HeadOnly,
    /// That one request is waiting for the store's reply.
    HeadPending,
}

/// One scope's state, for resyncing the store after an outage.
pub struct ScopeUsage {
    /// The scope's quota.
    pub limit_set: Arc<LimitSet>,
    /// The scope's key values.
    pub key: CompactString,
    /// This node's usage of each limit.
    pub usage: Vec<(Limit, Counter)>,
    /// When the upstream lets the scope's requests resume.
    pub paused_until: Mono,
}

/// A limit in the store's format, which is an array of the algorithm's name, the quantity, the burst and the seconds.
type StoredLimit = (String, u32, u32, u32);

fn encode_limit(limit: &Limit) -> StoredLimit {
    (limit.algorithm.name().into(), limit.quantity, limit.capacity, limit.seconds())
}

/// Returns `None` for an unknown algorithm or an invalid limit.
fn decode_limit((name, quantity, capacity, seconds): &StoredLimit) -> Option<Limit> {
    let algorithm = Algorithm::ALL.into_iter().find(|algorithm| algorithm.name() == name)?;
    let limit = Limit { algorithm, quantity: *quantity, capacity: *capacity, period: Span::secs((*seconds).into()) };
    limit.validate().is_ok().then_some(limit)
}

/// What one node has learned about a scope, for the other nodes to adopt. Its fields are part of the store's format.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct LearnedLimits {
    /// The limits that the upstream has advertised.
    limits: Vec<StoredLimit>,
    /// The AIMD rate after a throttle, in units a second.
    rate: Option<f64>,
}

/// A shared AIMD rate is ignored once it is this old, because the node that shared it has since raised or lowered it.
const SHARED_RATE_TTL: Span = Span::secs(5);

impl<T> Scheduler<T> {
    /// Returns what the store must check for each part of a granted claim.
    pub fn shared_gates(&self, grant: &Grant, now: Now) -> Vec<SharedGates> {
        let gates_of = |demand: &Demand| {
            let scope = &self.scopes[demand.scope];
            let mut gates = scope.gates.shared(now.mono);
            if let Some(rate) = scope.aimd.rate() {
                gates.interval = gates.interval.max((1e9 / rate) as u64);
            }
            gates
        };
        grant.quota_demands().iter().map(gates_of).collect()
    }

    /// Returns the longest time for which the store may keep a scope paused.
    pub fn max_pause(&self) -> Span {
        self.bounds.max_pause
    }

    /// Applies the store's reply for each part of a grant.
    pub fn apply_store_reply(&mut self, grant: &Grant, replies: impl IntoIterator<Item = StoreReply>, now: Now) {
        for (demand, StoreReply { is_denied, ask_at, paused_until }) in grant.quota_demands().iter().zip(replies) {
            let id = demand.scope;
            let scope = &mut self.scopes[id];
            scope.store_access = if is_denied { StoreAccess::HeadOnly } else { StoreAccess::Open };
            // A denial applies to this cost and above. The wait after a confirmed turn applies to every cost.
            let blocked_cost = if is_denied { demand.units } else { 0 };
            if blocked_cost == scope.store_blocked_cost {
                scope.store_blocked_until = scope.store_blocked_until.max(ask_at);
            } else {
                scope.store_blocked_cost = blocked_cost;
                scope.store_blocked_until = ask_at;
            }
            scope.pause(paused_until, self.bounds.max_pause, now.mono);
            // Waiters that have joined the line since the deadlines were last checked may not outlast the new wait.
            scope.deadlines_checked_until = Mono(0);
            self.wake(id);
        }
        self.advance(now);
    }

    /// Records the usage of all nodes for one part of a grant, as the store had it just before confirming the grant.
    pub fn note_usage(&mut self, grant: &Grant, part: usize, usage: &Usage, now: Now) {
        let demand = grant.quota_demands()[part];
        let scope = &mut self.scopes[demand.scope];
        // This node never hears of the other nodes' refunds. If it copied their estimates, it would wait for room that
        // the store already has.
        if scope.has_estimates {
            return;
        }
        for counter in usage.counters() {
            scope.gates.follow(counter, demand.units, now);
        }
    }

    /// Returns the state that the store may lack after an outage, for one `batch` of a scan, or `None` past the last
    /// batch. It covers the scopes that the upstream has closed, and the scopes that have granted a turn since `since`.
    pub fn used(&self, batch: usize, since: Mono, now: Now) -> Option<Vec<ScopeUsage>> {
        let state_of = |scope: &Scope| {
            let closed_until = scope.closed_until();
            let is_closed = closed_until > now.mono;
            if !is_closed && scope.last_granted < since {
                return None;
            }
            let usage = scope.gates.used(now.mono);
            if !is_closed && usage.is_empty() {
                return None;
            }
            Some(ScopeUsage {
                limit_set: scope.limit_set.clone()?,
                key: scope.key.clone(),
                usage,
                paused_until: closed_until,
            })
        };
        Some(self.batch_ids(batch)?.filter_map(|id| state_of(self.scopes.get(id)?)).collect())
    }

    /// Returns whether the upstream has paused any scope of a grant.
    pub fn is_paused(&self, grant: &Grant, now: Now) -> bool {
        grant.demands.iter().any(|demand| self.scopes[demand.scope].paused_until > now.mono)
    }

    /// Returns the refusal for a request whose grant was taken back, if the request's deadline has passed. Without this
    /// check the request could ask for ever, because this node may have room each time that the store has none.
    pub fn overdue(&mut self, grant: &Grant, arrival: Arrival, now: Now) -> Option<TurnRefusal> {
        if arrival.deadline > now.mono {
            return None;
        }
        let (blocker, wait) = self.min_wait(&grant.demands, arrival.ticket, now);
        Some(TurnRefusal::too_late(self.scopes[blocker].limit_set.clone(), wait))
    }

    /// Returns the learned limits for one part of a grant, and when the upstream lets that part's requests resume.
    pub fn learned(&self, grant: &Grant, part: usize) -> (LearnedLimits, Mono) {
        let scope = &self.scopes[grant.quota_demands()[part].scope];
        let limits = scope.advertised.iter().map(encode_limit).collect();
        (LearnedLimits { limits, rate: scope.aimd.rate() }, scope.closed_until())
    }

    /// Adopts the limits that a node learned `age` ago, for one part of a grant. `stamp` identifies that version of the
    /// limits, so that each version is applied only once.
    pub fn adopt_learned(
        &mut self,
        grant: &Grant,
        part: usize,
        (stamp, age, learned): (u64, Span, &LearnedLimits),
        now: Now,
    ) {
        let scope = &mut self.scopes[grant.quota_demands()[part].scope];
        if scope.learned_stamp == stamp {
            return;
        }
        scope.learned_stamp = stamp;
        scope.advertised = learned.limits.iter().filter_map(decode_limit).collect();
        scope.rebuild_gates(now);
        if let Some(rate) = learned.rate.filter(|&rate| age < SHARED_RATE_TTL && rate > 0.0) {
            scope.aimd.follow(rate, now.mono);
        }
    }
}

impl LearnedLimits {
    /// Returns whether the change from `before` should be shared with the other nodes. A decrease of the rate is
    /// shared, but each node increases its rate on its own.
    pub fn should_share_after(&self, before: &Self) -> bool {
        let has_slowed = self.rate.is_some_and(|rate| before.rate.is_none_or(|old_rate| rate < old_rate));
        self.limits != before.limits || has_slowed
    }
}
