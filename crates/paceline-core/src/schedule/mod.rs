//! The scheduler decides when each paced request may be sent.
//!
//! It is a state machine without I/O: events go in, and grants, refusals and the next deadline come out. A *scope* is
//! one quota for one set of key values, and a *turn* is permission to send one request. A request gets its turn when
//! every scope of its claim has room, and all of those scopes are then charged together.
//!
//! The scheduler does not book future time slots, because priorities, pauses and cancellations would invalidate the
//! bookings. Waiters do not poll either, because polling loses their order. Instead each scope has a priority queue,
//! called its *line*, and one timer. A waiter is parked in the line of a scope that blocks it, and only the head of a
//! line is checked again.

mod aimd;
mod amend;
mod attempts;
mod backlog;
mod budget;
mod dispatch;
mod gates;
mod grant;
mod learn;
mod lines;
mod persistence;
mod refusal;
mod scope;
mod scope_table;
mod shared_store;
mod shedding;
mod ticket;

use std::collections::BTreeSet;

use ahash::HashMap;
pub use attempts::{Attempts, RetryPolicy, Step};
use backlog::BlockedMessages;
use compact_str::CompactString;
pub use grant::{Arrival, Grant};
use grant::{Demand, Demands};
pub use learn::PausedScope;
use lines::{GroupId, Lines};
use persistence::DirtyScopes;
pub use persistence::SavedScope;
pub use refusal::TurnRefusal;
use scope::Scope;
pub use shared_store::{LearnedLimits, ScopeUsage, SharedGates, StoreReply};
use shedding::{Footprint, WaiterBounds};
use slab::Slab;
pub use ticket::{Class, Ticket};

use crate::claim::{Claim, Part, QuotaId};
use crate::policy::{Policy, Refills};
use crate::time::{Mono, Now, Span};

/// How much timer lateness the scheduler makes up for. Without this allowance, late timers would turn a limit of 1,000
/// requests a second into about 500.
const CATCH_UP: Span = Span::millis(20);

/// The resource bounds of a scheduler.
#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    /// The most requests in flight to the upstream.
    pub max_in_flight: u32,
    /// The most requests waiting for a turn.
    pub max_held: usize,
    /// The most bytes that the waiting requests hold in total.
    pub max_held_bytes: usize,
    /// The most scopes kept in memory.
    pub max_scopes: usize,
    /// The longest time for which an upstream response can pause a scope.
    pub max_pause: Span,
}

impl Bounds {
    /// Returns the bounds that a policy sets.
    pub fn of(Policy { upstream, server, .. }: &Policy) -> Self {
        Self {
            max_in_flight: upstream.max_in_flight,
            max_held: upstream.max_held,
            max_held_bytes: upstream.max_held_bytes,
            // A scope is several times the size of a counter, so scopes get a lower cap than `max_keys` may allow.
            max_scopes: server.max_keys.min(1_000_000),
            max_pause: upstream.max_pause,
        }
    }
}

/// An index into [`Scheduler::scopes`]. It is reused once its scope has been evicted.
type ScopeId = usize;

/// The scope that every request passes through, which enforces `max_in_flight`.
const GLOBAL: ScopeId = 0;

/// A request that is waiting for its turn.
struct Waiter<T> {
    token: T,
    demands: Demands,
    /// The lowest cost among the parts of the claim. The waiter counts for this many units in any line that it is in.
    weight: u32,
    deadline: Mono,
    /// The group in which the waiter is parked, or `None` before its `not_before` time.
    group: Option<GroupId>,
    /// Whether half of the waiter's time is gone. From then on, its scopes stop rationing a low upstream budget.
    near_deadline: bool,
    /// When the waiter's entry in [`Scheduler::timers`] fires.
    timer: Mono,
    /// What the waiter counts for in [`WaiterBounds`], or `None` if it is exempt from those bounds.
    footprint: Option<Footprint>,
}

/// What to do when a timer fires.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    /// Check the head of this scope's line again.
    Line(ScopeId),
    /// Move this waiter to its next stage.
    Waiter(Ticket),
    /// Evict this scope if it is still idle.
    Evict(ScopeId),
}

/// The scheduler's state machine. `T` is a token by which the driver reaches a waiter, such as a channel's sender.
pub struct Scheduler<T> {
    bounds: Bounds,
    refills: Refills,
    scopes: Slab<Scope>,
    /// Every scope except the global one, by its quota and key values.
    by_key: HashMap<(QuotaId, CompactString), ScopeId>,
    /// How many of the live scopes each owner created.
    scopes_per_owner: HashMap<u16, usize>,
    waiters: HashMap<Ticket, Waiter<T>>,
    lines: Lines,
    blocked: BlockedMessages,
    waiter_bounds: WaiterBounds,
    timers: BTreeSet<(Mono, Timer)>,
    /// The scopes whose line's head must be checked before any timer fires.
    ready_lines: Vec<ScopeId>,
    /// The grants and refusals that the driver has not collected yet.
    answers: Vec<(T, Result<Grant, TurnRefusal>)>,
    dirty: DirtyScopes,
}

impl<T> Scheduler<T> {
    /// Creates a scheduler with no usage and no waiters.
    pub fn new(bounds: Bounds) -> Self {
        let mut scopes = Slab::new();
        scopes.insert(Scope::global(bounds.max_in_flight));
        Self {
            bounds,
            refills: Refills::default(),
            scopes,
            by_key: HashMap::default(),
            scopes_per_owner: HashMap::default(),
            waiters: HashMap::default(),
            lines: Lines::default(),
            blocked: BlockedMessages::new(),
            waiter_bounds: WaiterBounds::default(),
            timers: BTreeSet::new(),
            ready_lines: Vec::new(),
            answers: Vec::new(),
            dirty: DirtyScopes::default(),
        }
    }

    /// Adopts a policy's bounds and refill rates. Requests that are already waiting keep their positions.
    pub fn set_policy(&mut self, policy: &Policy, now: Now) {
        if policy.upstream.max_pause < self.bounds.max_pause {
            self.shorten_pauses(policy.upstream.max_pause, now);
        }
        self.bounds = Bounds::of(policy);
        self.refills = Refills::of(policy);
        self.scopes[GLOBAL].gates.concurrency = self.bounds.max_in_flight;
        self.ready_lines.push(GLOBAL);
        self.advance(now);
    }

    /// Asks for a turn. Returns `None` if the request has become a waiter, in which case its grant or refusal comes out
    /// of [`answers`](Self::answers), paired with the value of `token()`.
    pub fn arrive(
        &mut self,
        claim: &Claim,
        arrival: Arrival,
        token: impl FnOnce() -> T,
        now: Now,
    ) -> Option<Result<Grant, TurnRefusal>> {
        self.advance(now);
        let Arrival { ticket, not_before, deadline, bytes, was_denied } = arrival;
        let Some(demands) = self.pin_scopes(claim, was_denied, now) else { return Some(Err(TurnRefusal::FULL)) };
        let ticket = self.entry_ticket(&demands, ticket);
        let cannot_wait = deadline <= now.mono;
        if not_before <= now.mono && self.find_blocker(&demands, ticket, cannot_wait, now).is_none() {
            let grant = self.grant(demands, ticket, false, now);
            self.advance(now);
            return Some(Ok(grant));
        }

        // A request that cannot get a turn by its deadline is refused now, so that its caller does not wait in vain.
        let (blocker, min_wait) = self.min_wait(&demands, ticket, now);
        if not_before.max(now.mono + min_wait) > deadline {
            let quota = self.scopes[blocker].limit_set.clone();
            self.note_blocked(blocker, ticket);
            self.unpin_all(&demands, now);
            return Some(Err(TurnRefusal::too_late(quota, min_wait.max(not_before - now.mono))));
        }

        let footprint = bytes.map(|bytes| Footprint { owner: claim.owner.slot, bytes });
        if let Some(footprint) = footprint {
            self.waiter_bounds.add(ticket, footprint, &self.bounds);
        }
        let timer = not_before.max(now.mono);
        self.timers.insert((timer, Timer::Waiter(ticket)));
        let weight = claim.parts.iter().map(|part| part.cost).min().unwrap_or(1);
        let waiter =
            Waiter { token: token(), demands, weight, deadline, group: None, near_deadline: false, timer, footprint };
        self.waiters.insert(ticket, waiter);
        while let Some(victim) = self.waiter_bounds.to_shed(&self.bounds) {
            self.refuse(victim, TurnRefusal::FULL, now);
        }
        self.advance(now);
        None
    }

    /// Returns how long one part of a claim is certain to wait for its scope, not counting the waiters in line.
    pub fn wait_for(&mut self, part: &Part, now: Now) -> Span {
        match self.by_key.get(&(part.limit_set.id, part.key.clone())) {
            Some(&id) => self.scopes[id].certain_wait(part.cost, now),
            None => Span::ZERO,
        }
    }

    /// Removes a waiter without answering it. A waiter has not been charged, so there is nothing to refund.
    pub fn cancel(&mut self, ticket: Ticket, now: Now) {
        // The caller knows only the original ticket, and the waiter may have been promoted since.
        if let Some(waiter) = self.remove(ticket).or_else(|| self.remove(ticket.promoted())) {
            self.unpin_all(&waiter.demands, now);
            self.advance(now);
        }
    }

    /// Records that a granted request is being written now. Sliding windows count the request from this moment, however
    /// long it took to connect. A second call does nothing.
    pub fn depart(&mut self, grant: &mut Grant, now: Now) {
        if grant.departed {
            return;
        }
        grant.departed = true;
        grant.at = now.mono;
        for (index, demand) in grant.demands.iter().enumerate() {
            self.scopes[demand.scope].gates.depart(index, demand.units, now, &mut grant.charges);
        }
    }

    /// Ends a turn, so that its request no longer counts as in flight.
    pub fn release(&mut self, grant: Grant, now: Now) {
        for Demand { scope, units, .. } in grant.demands {
            self.scopes[scope].release(units, grant.departed);
            self.wake(scope);
            self.unpin(scope, now);
        }
        self.advance(now);
    }

    /// Takes the grants and refusals that waiters have been given since the last call.
    pub fn answers(&mut self) -> Vec<(T, Result<Grant, TurnRefusal>)> {
        std::mem::take(&mut self.answers)
    }

    /// Returns when the driver must next call [`advance`](Self::advance). Any other call may change this time.
    pub fn next_deadline(&self) -> Option<Mono> {
        self.timers.first().map(|&(at, _)| at)
    }

    /// Returns how much the scheduler holds.
    pub fn load(&self) -> Load {
        Load { waiting: self.waiters.len(), in_flight: self.scopes[GLOBAL].in_flight, scopes: self.by_key.len() }
    }
}

/// How much a scheduler holds.
pub struct Load {
    /// The requests that are waiting for a turn.
    pub waiting: usize,
    /// The requests that have a turn, and have not finished.
    pub in_flight: u64,
    /// The scopes in memory.
    pub scopes: usize,
}
