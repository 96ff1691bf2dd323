//! When a request may go: a take with a waiting line. Events go in; grants, refusals and the next deadline come out.
//!
//! It reserves no future slots, because priorities, pauses and hang-ups would all void them. Nor do waiters check,
//! sleep and check again, which loses their order. Each is parked on the scope that blocked it, each scope has one
//! timer, and only the head of its line tries.

mod aimd;
mod amend;
mod attempts;
mod backlog;
mod budget;
mod dispatch;
mod gates;
mod learn;
mod lines;
mod persistence;
mod scope;
mod shared_store;
mod shedding;
mod ticket;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use ahash::HashMap;
pub use attempts::{Attempts, RetryPolicy, Step};
use compact_str::CompactString;
pub use learn::Paused;
use lines::{GroupId, Lines};
use persistence::DirtyScopes;
pub use persistence::SavedScope;
use scope::Scope;
pub use shared_store::{LearnedLimits, SharedGates, StoreSays, Used};
use shedding::WaiterBounds;
use slab::Slab;
use smallvec::SmallVec;
pub use ticket::{Class, Ticket};

use crate::claim::{Claim, LimitSet, Part, QuotaId, has_room};
use crate::limit::Charges;
use crate::policy::{Policy, Refills};
use crate::problem::{Problem, ProblemKind};
use crate::time::{Mono, Now, Span};

/// How much of the timers' lateness is made up for. Without it, 1,000 a second would be 500.
const CATCH_UP: Span = Span::millis(20);

/// How many scopes are looked through at a time, so that no turn waits long for the lock.
const SCAN_BATCH: usize = 2_048;

/// The bounds on a scheduler.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The most requests at the upstream.
    pub max_in_flight: u32,
    /// The most requests waiting.
    pub max_held: usize,
    /// The most bytes that they hold.
    pub max_held_bytes: usize,
    /// The most scopes remembered.
    pub max_scopes: usize,
    /// The longest that an answer can pause a scope.
    pub max_pause: Span,
}

impl Bounds {
    /// The bounds that a policy sets.
    pub fn of(Policy { upstream, server, .. }: &Policy) -> Self {
        Self {
            max_in_flight: upstream.max_in_flight,
            max_held: upstream.max_held,
            max_held_bytes: upstream.max_held_bytes,
            // A scope is several times the size of a counter.
            max_scopes: server.max_keys.min(1_000_000),
            max_pause: upstream.max_pause,
        }
    }
}

/// A request for a turn.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Its place in line. No other waiter has the same.
    pub ticket: Ticket,
    /// The earliest that it may go, for a retry.
    pub not_before: Mono,
    /// The latest.
    pub deadline: Mono,
    /// The memory that it holds while it waits; `None` if the asker bounds its own waiters.
    pub bytes: Option<usize>,
    /// Whether a shared store has sent it back. Its limits may be out of date by now, and do not replace a scope's.
    pub is_back: bool,
}

/// Leave to send one request. It must be handed back with [`Scheduler::release`].
#[derive(Debug)]
#[must_use]
pub struct Grant {
    /// The global scope, then one for each part of the claim.
    demands: Demands,
    /// What it has charged the scopes' gates, for amending that.
    charges: Charges,
    at: Mono,
    departed: bool,
    /// Whether it is a backlog's guaranteed turn.
    was_owed: bool,
}

impl Grant {
    /// The demand of each part of the claim, without the global scope's.
    fn quota_demands(&self) -> &[Demand] {
        &self.demands[1..]
    }

    /// Whether its request has been written, or is being.
    pub fn has_departed(&self) -> bool {
        self.departed
    }
}

/// Why a request gets no turn.
#[derive(Clone, Debug)]
pub struct TurnRefusal {
    cause: RefusalCause,
    /// The quota that it could not pass in time, if it was one.
    pub quota: Option<Arc<LimitSet>>,
    /// When it may be worth asking again.
    pub retry_after: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RefusalCause {
    TooLate,
    Full,
    StoreUnavailable,
}

impl TurnRefusal {
    const FULL: Self = Self { cause: RefusalCause::Full, quota: None, retry_after: Span::SECOND };
    /// The shared counters cannot be reached, and the policy denies.
    pub const STORE_AWAY: Self = Self { cause: RefusalCause::StoreUnavailable, quota: None, retry_after: Span::SECOND };

    /// Whether too many were waiting.
    fn is_full(&self) -> bool {
        self.cause == RefusalCause::Full
    }

    fn too_late(quota: Option<Arc<LimitSet>>, retry_after: Span) -> Self {
        Self { cause: RefusalCause::TooLate, quota, retry_after }
    }

    /// The answer for its caller.
    pub fn problem(&self) -> Problem<'_> {
        let problem = match &self.quota {
            Some(quota) => {
                let message =
                    format!("The {} quota has no room for this request in time. It was not sent.", quota.name);
                Problem::new(ProblemKind::TooManyRequests, message).of_quota(&quota.name).at_level(&quota.level)
            }
            None if self.cause == RefusalCause::StoreUnavailable => Problem::counters_away(),
            None if self.is_full() => {
                Problem::new(ProblemKind::TooManyRequests, "Too many requests are waiting. This one was not sent.")
            }
            None => {
                Problem::new(ProblemKind::TooManyRequests, "Too many requests are in flight. This one was not sent.")
            }
        };
        problem.retry_after(self.retry_after)
    }
}

type ScopeId = usize;
type Demands = SmallVec<[Demand; 3]>;

/// The units that one request needs of one scope.
#[derive(Clone, Copy, Debug)]
struct Demand {
    scope: ScopeId,
    units: u32,
    /// The units that the scope's gates count for it now. They differ from `units` once it has been amended.
    charged: u32,
    /// When the scope's spacing lets the next request follow it.
    spaced_until: Mono,
}

impl Demand {
    fn new(scope: ScopeId, units: u32) -> Self {
        Self { scope, units, charged: units, spaced_until: Mono(0) }
    }
}

/// Every request has this scope, which keeps `max_in_flight`.
const GLOBAL: ScopeId = 0;

struct Waiter<T> {
    token: T,
    demands: Demands,
    /// The least units that it needs of any quota. It counts for this much in whichever line it stands.
    weight: u32,
    deadline: Mono,
    /// `None` until its `not_before`.
    group: Option<GroupId>,
    /// Whether half its time is gone, after which only hard limits may delay it.
    near_deadline: bool,
    timer: Mono,
    footprint: Option<(u16, usize)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    Line(ScopeId),
    Waiter(Ticket),
    Evict(ScopeId),
}

/// The state machine. `T` is how its driver reaches a waiter.
pub struct Scheduler<T> {
    bounds: Bounds,
    refills: Refills,
    /// A scope is one quota for one set of key values.
    scopes: Slab<Scope>,
    by_key: HashMap<(QuotaId, CompactString), ScopeId>,
    /// How many scopes each owner has made.
    scopes_per_owner: HashMap<u16, usize>,
    waiters: HashMap<Ticket, Waiter<T>>,
    lines: Lines,
    blocked: backlog::BlockedMessages,
    waiter_bounds: WaiterBounds,
    timers: BTreeSet<(Mono, Timer)>,
    /// The scopes whose line should try now.
    ready_lines: Vec<ScopeId>,
    answers: Vec<(T, Result<Grant, TurnRefusal>)>,
    dirty: DirtyScopes,
}

impl<T> Scheduler<T> {
    /// An empty scheduler.
    pub fn new(bounds: Bounds) -> Self {
        let mut scopes = Slab::new();
        scopes.insert(Scope::global(bounds.max_in_flight));
        let (refills, by_key, scopes_per_owner, waiters, lines, waiter_bounds, timers, ready_lines, answers, dirty) =
            Default::default();
        let blocked = Default::default();
        Self {
            bounds,
            refills,
            scopes,
            by_key,
            scopes_per_owner,
            waiters,
            lines,
            blocked,
            waiter_bounds,
            timers,
            ready_lines,
            answers,
            dirty,
        }
    }

    /// Takes a policy's bounds, and its rates of refill. Those who wait already keep their places.
    pub fn set_policy(&mut self, policy: &Policy, now: Now) {
        if policy.upstream.max_pause < self.bounds.max_pause {
            self.shorten_pauses(policy.upstream.max_pause, now);
        }
        (self.bounds, self.refills) = (Bounds::of(policy), Refills::of(policy));
        self.scopes[GLOBAL].gates.concurrency = self.bounds.max_in_flight;
        self.ready_lines.push(GLOBAL);
        self.advance(now);
    }

    /// Asks for a turn. `None` means that it waits, and that `token()` will come out of [`answers`](Self::answers).
    pub fn arrive(
        &mut self,
        claim: &Claim,
        arrival: Arrival,
        token: impl FnOnce() -> T,
        now: Now,
    ) -> Option<Result<Grant, TurnRefusal>> {
        self.advance(now);
        let Arrival { ticket, not_before, deadline, bytes, is_back } = arrival;
        let Some(demands) = self.pin_scopes(claim, is_back, now) else { return Some(Err(TurnRefusal::FULL)) };
        let ticket = self.entry_ticket(&demands, ticket);
        let near_deadline = deadline <= now.mono;
        if not_before <= now.mono && self.find_blocker(&demands, ticket, near_deadline, now).is_none() {
            let grant = self.grant(demands, ticket, false, now);
            self.advance(now);
            return Some(Ok(grant));
        }
        let (blocker, min_wait) = self.min_wait(&demands, ticket, now);
        if not_before.max(now.mono + min_wait) > deadline {
            let quota = self.scopes[blocker].limit_set.clone();
            self.note_blocked(blocker, ticket);
            self.unpin_all(&demands, now);
            return Some(Err(TurnRefusal::too_late(quota, min_wait.max(not_before - now.mono))));
        }

        let footprint = bytes.map(|bytes| (claim.owner.slot, bytes));
        footprint.inspect(|&(owner, bytes)| self.waiter_bounds.add(owner, ticket, bytes, &self.bounds));
        let timer = not_before.max(now.mono);
        self.timers.insert((timer, Timer::Waiter(ticket)));
        let weight = claim.parts.iter().map(|part| part.cost).min().unwrap_or(1);
        let waiter =
            Waiter { token: token(), demands, weight, deadline, group: None, near_deadline: false, timer, footprint };
        self.waiters.insert(ticket, waiter);
        while let Some(to_shed) = self.waiter_bounds.to_shed(&self.bounds) {
            self.refuse(to_shed, TurnRefusal::FULL, now);
        }
        self.advance(now);
        None
    }

    /// How long one part of a claim would keep it waiting, whatever the lines.
    pub fn wait_for(&mut self, part: &Part, now: Now) -> Span {
        self.by_key
            .get(&(part.limit_set.id, part.key.clone()))
            .map_or(Span::ZERO, |&id| self.scopes[id].certain_wait(part.cost, now))
    }

    /// Takes a waiter out of line. It was never charged.
    pub fn cancel(&mut self, ticket: Ticket, now: Now) {
        if let Some(waiter) = self.remove(ticket).or_else(|| self.remove(ticket.promoted())) {
            self.unpin_all(&waiter.demands, now);
            self.advance(now);
        }
    }

    /// Says that a request is being written now. Windows count it from here, however long it took to connect.
    pub fn depart(&mut self, grant: &mut Grant, now: Now) {
        if !std::mem::replace(&mut grant.departed, true) {
            grant.at = now.mono;
            for (index, demand) in grant.demands.iter().enumerate() {
                self.scopes[demand.scope].gates.depart(index, demand.units, now, &mut grant.charges);
            }
        }
    }

    /// Ends a turn.
    pub fn release(&mut self, grant: Grant, now: Now) {
        for Demand { scope, units, .. } in grant.demands {
            self.scopes[scope].release(units, grant.departed);
            self.wake(scope);
            self.unpin(scope, now);
        }
        self.advance(now);
    }

    /// The answers for waiters since the last call.
    pub fn answers(&mut self) -> Vec<(T, Result<Grant, TurnRefusal>)> {
        std::mem::take(&mut self.answers)
    }

    /// When to call [`advance`](Self::advance), unless something else happens first.
    pub fn next_deadline(&self) -> Option<Mono> {
        self.timers.first().map(|&(at, _)| at)
    }

    /// How many requests wait, how many are in flight, and how many scopes are remembered.
    pub fn load(&self) -> (usize, u64, usize) {
        (self.waiters.len(), self.scopes[GLOBAL].in_flight, self.by_key.len())
    }

    /// The places of a batch of scopes, some of which may be empty. `None` past the last batch.
    fn batch_ids(&self, batch: usize) -> Option<Range<ScopeId>> {
        Some(batch * SCAN_BATCH..self.scopes.capacity().min((batch + 1) * SCAN_BATCH)).filter(|ids| !ids.is_empty())
    }

    /// Finds or makes a claim's scopes, and keeps them from being forgotten.
    fn pin_scopes(&mut self, claim: &Claim, keeps_limits: bool, now: Now) -> Option<Demands> {
        let keys = claim.parts.iter().map(|part| (part.limit_set.id, part.key.clone()));
        let (owner, scopes) = (claim.owner.slot, self.by_key.len());
        let held = || self.scopes_per_owner.get(&owner).copied().unwrap_or(0);
        let new = || keys.clone().filter(|key| !self.by_key.contains_key(key)).count();
        if scopes >= self.bounds.max_scopes && new() > 0 && !has_room(self.bounds.max_scopes, scopes, held(), new()) {
            return None;
        }
        // The global scope counts requests, not units.
        let mut demands = SmallVec::from_elem(Demand::new(GLOBAL, 1), 1);
        for (key, part) in keys.zip(&claim.parts) {
            let id = *self.by_key.entry(key).or_insert_with(|| {
                *self.scopes_per_owner.entry(owner).or_default() += 1;
                self.scopes.insert(Scope::new(part.key.clone(), owner))
            });
            let scope = &mut self.scopes[id];
            if !(keeps_limits && scope.limit_set.is_some()) && scope.replace_limit_set(part.limit_set, now) {
                self.wake(id);
            }
            self.scopes[id].pins += 1;
            self.scopes[id].has_estimates |= part.is_estimate;
            self.dirty.add(id);
            demands.push(Demand::new(id, part.cost));
        }
        Some(demands)
    }

    fn unpin_all(&mut self, demands: &[Demand], now: Now) {
        for demand in demands {
            self.unpin(demand.scope, now);
        }
    }

    fn unpin(&mut self, id: ScopeId, now: Now) {
        if id != GLOBAL {
            self.scopes[id].pins -= 1;
            self.evict_when_idle(id, now);
        }
    }

    fn evict_when_idle(&mut self, id: ScopeId, now: Now) {
        let scope = &mut self.scopes[id];
        if scope.pins > 0 || scope.has_eviction_timer {
            return;
        }
        match scope.retain_until(&self.refills) {
            until if until > now.mono => {
                scope.has_eviction_timer = true;
                self.timers.insert((until, Timer::Evict(id)));
            }
            _ => {
                self.set_timer(id, None);
                let scope = self.scopes.remove(id);
                self.scopes_per_owner.entry(scope.owner).and_modify(|count| *count -= 1);
                self.by_key.remove(&(scope.limit_set.expect("only the global scope has none").id, scope.key));
            }
        }
    }
}
