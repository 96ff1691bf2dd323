//! One quota for one set of key values: its limits, and all that has been learned about it.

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

/// How long what was learned outlives a scope's last request.
const LEARNED_RETENTION: Span = Span::secs(600);
/// After a pause of this length the upstream may well still be closed, so one request asks before the rest follow.
const LONG_PAUSE: Span = Span::secs(600);

/// Why a request cannot go, from the weakest reason to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wait {
    None,
    /// Others are ahead of it.
    Line,
    /// A request in flight must end first.
    Concurrency,
    For(Span),
}

#[derive(Default)]
pub(super) struct Scope {
    pub key: CompactString,
    pub owner: u16,
    pub limit_set: Option<Arc<LimitSet>>,
    /// The upstream's own limits, where they are lower or further.
    pub advertised: Vec<Limit>,
    pub gates: Gates,
    pub budgets: Budgets,
    pub aimd: Aimd,
    pub paused_until: Mono,
    /// After a long pause, requests go one at a time until one that left after this moment is answered.
    pub probes_from: Option<Mono>,
    /// The turns given to direct requests since it blocked a queued message. `None` if no backlog is owed one.
    pub passed_over: Option<u8>,
    /// Other nodes have its turns until then.
    pub store_blocked_until: Mono,
    /// The cost that `taken_until` holds for. The store may have room for less.
    pub store_blocked_cost: u32,
    pub store_access: StoreAccess,
    /// The stamp of the last lesson from another node.
    pub learned_stamp: u64,
    /// Units granted, ever.
    pub granted: u64,
    pub in_flight: u64,
    pub last_granted: Mono,
    /// Whether its requests reserve an estimate, and may give some of that back when they are answered.
    pub has_estimates: bool,

    /// The waiters and turns that use it.
    pub pins: u32,
    /// How many of those waiters are past half their time.
    pub near_deadline_waiters: u32,
    /// It is kept for this waiter until then.
    pub hold: Option<(Ticket, Mono)>,
    pub timer: Option<Mono>,
    /// Its line has been cleared of those whose deadline comes before this.
    pub deadlines_checked_until: Mono,
    pub has_eviction_timer: bool,
    /// When it was last saved, if the journal has it.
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

    /// Returns whether the limits have changed, as they do with a new plan or policy.
    pub fn replace_limit_set(&mut self, limit_set: &Arc<LimitSet>, now: Now) -> bool {
        let changed = self.limit_set.as_ref().is_none_or(|own| !Arc::ptr_eq(own, limit_set));
        if changed {
            if self.limit_set.replace(limit_set.clone()).is_some_and(|old| old.limits != limit_set.limits) {
                // It was learned under the old plan.
                (self.advertised, self.aimd, self.store_blocked_until) = Default::default();
            }
            self.rebuild_gates(now);
        }
        changed
    }

    pub fn configured(&self) -> &[Limit] {
        self.limit_set.as_ref().map_or(&[], |limit_set| &limit_set.limits)
    }

    pub fn rebuild_gates(&mut self, now: Now) {
        let configured = self.limit_set.as_ref().map_or(&[][..], |limit_set| &limit_set.limits);
        self.gates.set_limits(configured.iter().chain(&self.advertised), now);
    }

    /// Pauses it until `until`, or for `max_pause` if that is shorter. A pause in force is never shortened.
    pub fn pause(&mut self, until: Mono, max_pause: Span, now: Mono) {
        let until = until.min(now + max_pause);
        self.paused_until = self.paused_until.max(until);
        if until - now >= LONG_PAUSE.min(max_pause) {
            self.probes_from = Some(now);
        }
    }

    /// The wait that the upstream's own word causes: a pause, or nothing remaining.
    fn upstream_wait(&mut self, cost: u32, now: Now) -> Span {
        self.budgets.wait(self.granted, cost, now.mono).max(self.paused_until - now.mono)
    }

    /// The wait under the limits, if no charge is amended.
    fn limit_wait(&mut self, cost: u32, now: Now) -> Span {
        let store_blocked_until = if cost >= self.store_blocked_cost { self.store_blocked_until } else { Mono(0) };
        self.gates.wait(cost, now).max(store_blocked_until - now.mono).max(self.upstream_wait(cost, now))
    }

    /// The part of the wait that nothing but time shortens. Only this is a reason to refuse a request early.
    pub fn certain_wait(&mut self, cost: u32, now: Now) -> Span {
        if self.has_estimates && self.in_flight > 0 {
            self.upstream_wait(cost, now)
        } else {
            self.limit_wait(cost, now)
        }
    }

    pub fn wait(&mut self, ticket: Ticket, cost: u32, near_deadline: bool, now: Now) -> Wait {
        let mut until = self.aimd.next_at();
        if self.near_deadline_waiters == 0 && !near_deadline {
            until = until.max(self.budgets.rationed_until(self.granted, self.last_granted));
        }
        if let Some((_, kept_until)) = self.hold.filter(|&(holder, _)| holder < ticket) {
            until = until.max(kept_until);
        }
        let concurrency = if self.probes_from.is_some() { 1 } else { self.gates.concurrency };
        let places = u64::from(concurrency).min(self.aimd.concurrency());
        match self.limit_wait(cost, now).max(until - now.mono) {
            Span::ZERO if self.in_flight > 0 && self.in_flight + u64::from(cost) > places => Wait::Concurrency,
            // One that cannot wait for the head's answer asks for itself.
            Span::ZERO if self.store_access == StoreAccess::HeadPending && !near_deadline => Wait::Concurrency,
            Span::ZERO => Wait::None,
            wait => Wait::For(wait),
        }
    }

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

    pub fn release(&mut self, cost: u32, departed: bool) {
        self.in_flight -= u64::from(cost);
        if self.store_access == StoreAccess::HeadPending {
            self.store_access = StoreAccess::HeadOnly;
        }
        if !departed {
            self.gates.clear_pending(cost);
        }
    }

    /// When a new scope would behave just as this one does.
    pub fn retain_until(&self, refills: &Refills) -> Mono {
        let has_learned = !self.advertised.is_empty() || self.aimd.is_active() || !self.budgets.is_empty();
        let learned = if has_learned { self.last_granted + LEARNED_RETENTION } else { Mono(0) };
        let probing = if self.probes_from.is_some() { self.paused_until + LEARNED_RETENTION } else { Mono(0) };
        let closed = self.paused_until.max(self.store_blocked_until).max(probing);
        let refilled =
            self.limit_set.as_ref().map(|quota| refills.full_at(quota.id, self.gates.counters(), self.gates.full_at));
        refilled.unwrap_or_default().max(closed).max(self.budgets.last_reset()).max(learned)
    }
}
