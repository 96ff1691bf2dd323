//! A scope is the pacing state of one quota for one set of key values.
//!
//! Several things can delay a request: the configured limits, the limits and budgets that the upstream reports, a
//! pause, the AIMD rate, and the shared store. The scope combines them by taking the longest wait, so nothing that is
//! learned can let a request go sooner than the configured limits allow.

use std::sync::Arc;

use compact_str::CompactString;

use super::Ticket;
use super::aimd::Aimd;
use super::budget::Budgets;
use super::gates::Gates;
use super::shared_store::StoreAccess;
use crate::claim::LimitSet;
use crate::limit::Limit;
use crate::policy::Refills;
use crate::time::{Mono, Now, Span};

/// How long an idle scope keeps what it has learned from the upstream.
const LEARNED_RETENTION: Span = Span::secs(600);
/// After a pause this long the upstream may still be refusing requests, so one probe goes before the other requests.
const LONG_PAUSE: Span = Span::secs(600);

/// Why a request cannot go. The variants are ordered from the weakest reason to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wait {
    /// The request may go now.
    None,
    /// The scope has room, but another waiter is ahead of the request.
    Line,
    /// A request in flight must end first, or the shared store must answer the head of the line.
    Concurrency,
    /// This much time must pass first.
    For(Span),
}

/// Keeps a scope free for one waiter, by delaying every request with a later ticket.
#[derive(Clone, Copy)]
pub(super) struct Hold {
    pub holder: Ticket,
    pub until: Mono,
}

#[derive(Default)]
pub(super) struct Scope {
    pub key: CompactString,
    /// The owner whose request created the scope.
    pub owner: u16,
    /// The quota's configured limits. Only the global scope has none.
    pub limit_set: Option<Arc<LimitSet>>,
    /// The limits that the upstream has advertised and that differ from the configured limits. Both sets apply.
    pub advertised: Vec<Limit>,
    pub gates: Gates,
    pub budgets: Budgets,
    pub aimd: Aimd,
    pub paused_until: Mono,
    /// The start of a long pause. As in a half-open circuit breaker, requests go one at a time until the upstream
    /// answers a request that was sent after this moment.
    pub probes_from: Option<Mono>,
    /// The turns given to direct requests since the scope blocked a queued message, or `None` if there is no backlog.
    pub passed_over: Option<u8>,
    /// The time before which the shared store is not worth asking, because it has no turn to give.
    pub store_blocked_until: Mono,
    /// The least cost that `store_blocked_until` applies to. The store may have room for a cheaper request.
    pub store_blocked_cost: u32,
    pub store_access: StoreAccess,
    /// The stamp of the learned limits that were last read from the shared store.
    pub learned_stamp: u64,
    /// The units granted over the scope's lifetime, less those of grants that were taken back.
    pub granted: u64,
    /// The units granted and not yet released.
    pub in_flight: u64,
    pub last_granted: Mono,
    /// Whether any request has reserved an estimated cost, part of which may be refunded when the response arrives.
    pub has_estimates: bool,
    /// How often an operator has reset the scope. A charge from before a reset is no longer in the gates.
    pub resets: u16,

    /// The number of waiters and grants that use the scope.
    pub pins: u32,
    /// How many of those waiters have used up half of their time.
    pub near_deadline_waiters: u32,
    pub hold: Option<Hold>,
    /// When the timer of the scope's line fires, if the timer is set.
    pub timer: Option<Mono>,
    /// The end of the last long wait for which the line was cleared of waiters that would miss their deadlines.
    pub deadlines_checked_until: Mono,
    pub has_eviction_timer: bool,
    /// The time up to which the journal has the scope's usage, or `None` if the journal has nothing of the scope.
    pub saved_at: Option<Mono>,
}

impl Scope {
    pub fn new(key: CompactString, owner: u16) -> Self {
        Self { key, owner, ..Self::default() }
    }

    pub fn global(max_in_flight: u32) -> Self {
        let mut scope = Self::default();
        scope.gates.concurrency = max_in_flight;
        scope
    }

    /// Adopts a limit set. Returns whether it is a new limit set, as it is after a change of plan or policy.
    pub fn replace_limit_set(&mut self, limit_set: &Arc<LimitSet>, now: Now) -> bool {
        if self.limit_set.as_ref().is_some_and(|current| Arc::ptr_eq(current, limit_set)) {
            return false;
        }
        let old = self.limit_set.replace(limit_set.clone());
        if old.is_some_and(|old| old.limits != limit_set.limits) {
            // This state was learned under the old limits, and may not hold under the new limits.
            self.advertised = Vec::new();
            self.aimd = Aimd::default();
            self.store_blocked_until = Mono(0);
        }
        self.rebuild_gates(now);
        true
    }

    /// Returns the limits that the policy or the program has set.
    pub fn configured(&self) -> &[Limit] {
        self.limit_set.as_ref().map_or(&[], |limit_set| &limit_set.limits)
    }

    /// Rebuilds the gates after a change to the configured or the advertised limits.
    pub fn rebuild_gates(&mut self, now: Now) {
        let configured = self.limit_set.as_ref().map_or(&[][..], |limit_set| &limit_set.limits);
        self.gates.set_limits(configured.iter().chain(&self.advertised), now);
    }

    /// Pauses the scope until `until`, but for no longer than `max_pause`. A pause in force is never shortened.
    pub fn pause(&mut self, until: Mono, max_pause: Span, now: Mono) {
        let until = until.min(now + max_pause);
        self.paused_until = self.paused_until.max(until);
        if until - now >= LONG_PAUSE.min(max_pause) {
            self.probes_from = Some(now);
        }
    }

    /// Returns when the upstream lets requests resume, after a pause or an exhausted budget.
    pub fn closed_until(&self) -> Mono {
        self.paused_until.max(self.budgets.spent_until(self.granted))
    }

    /// Returns the wait that the upstream has asked for, by a pause or by a budget with too little remaining.
    fn upstream_wait(&mut self, cost: u32, now: Now) -> Span {
        self.budgets.wait(self.granted, cost, now.mono).max(self.paused_until - now.mono)
    }

    /// Returns the wait that the gates, the shared store and the upstream impose, assuming that no charge is refunded.
    fn limit_wait(&mut self, cost: u32, now: Now) -> Span {
        let store_wait = if cost >= self.store_blocked_cost { self.store_blocked_until - now.mono } else { Span::ZERO };
        self.gates.wait(cost, now).max(store_wait).max(self.upstream_wait(cost, now))
    }

    /// Returns the part of the wait that only time can shorten. Only this part justifies refusing a request early.
    pub fn certain_wait(&mut self, cost: u32, now: Now) -> Span {
        let may_get_refunds = self.has_estimates && self.in_flight > 0;
        let wait = if may_get_refunds { self.upstream_wait(cost, now) } else { self.limit_wait(cost, now) };
        wait.max(self.aimd.next_at() - now.mono)
    }

    /// Returns what a request must wait for in this scope, apart from the waiters in line. `cannot_wait` marks a
    /// request that must go now or be refused.
    pub fn wait(&mut self, ticket: Ticket, cost: u32, cannot_wait: bool, now: Now) -> Wait {
        let mut not_before = self.aimd.next_at();
        // Rationing is optional, so it stops when it might make a request miss its deadline.
        if self.near_deadline_waiters == 0 && !cannot_wait {
            not_before = not_before.max(self.budgets.rationed_until(self.granted, self.last_granted));
        }
        if let Some(hold) = self.hold.filter(|hold| hold.holder < ticket) {
            not_before = not_before.max(hold.until);
        }
        let concurrency = if self.probes_from.is_some() { 1 } else { self.gates.concurrency };
        let slots = u64::from(concurrency).min(self.aimd.concurrency());
        match self.limit_wait(cost, now).max(not_before - now.mono) {
            Span::ZERO if self.in_flight > 0 && self.in_flight + u64::from(cost) > slots => Wait::Concurrency,
            // A request that cannot wait for the store's answer to the head of the line asks the store itself.
            Span::ZERO if self.store_access == StoreAccess::HeadPending && !cannot_wait => Wait::Concurrency,
            Span::ZERO => Wait::None,
            wait => Wait::For(wait),
        }
    }

    /// Charges the scope for a turn that is being granted.
    pub fn charge(&mut self, cost: u32, waited: bool, now: Now) {
        self.gates.charge(cost, waited, now);
        self.aimd.charge(cost, waited, now.mono);
        self.in_flight += u64::from(cost);
        self.granted += u64::from(cost);
        self.last_granted = now.mono;
        if self.store_access == StoreAccess::HeadOnly {
            self.store_access = StoreAccess::HeadPending;
        }
    }

    /// Frees the concurrency slots of a turn that has ended.
    pub fn release(&mut self, cost: u32, departed: bool) {
        self.in_flight -= u64::from(cost);
        if self.store_access == StoreAccess::HeadPending {
            self.store_access = StoreAccess::HeadOnly;
        }
        if !departed {
            self.gates.clear_pending(cost);
        }
    }

    /// Returns when the scope may be evicted: its counters are full, its pauses are over, and what it has learned has
    /// expired.
    pub fn retain_until(&self, refills: &Refills) -> Mono {
        let has_learned = !self.advertised.is_empty() || self.aimd.is_active() || !self.budgets.is_empty();
        let learned_until = if has_learned { self.last_granted + LEARNED_RETENTION } else { Mono(0) };
        let probing_until = if self.probes_from.is_some() { self.paused_until + LEARNED_RETENTION } else { Mono(0) };
        let blocked_until = self.paused_until.max(self.store_blocked_until).max(probing_until);
        let full_at = match &self.limit_set {
            Some(limit_set) => refills.full_at(limit_set.id, self.gates.counters(), self.gates.full_at),
            None => Mono(0),
        };
        full_at.max(blocked_until).max(self.budgets.last_reset()).max(learned_until)
    }
}
