//! The scheduler's event loop, which fires timers and gives turns to the heads of the lines.
//!
//! Any event that may unblock a scope puts the scope in `ready_lines`, and [`Scheduler::advance`] then checks the head
//! of that scope's line. The head is granted its turn, moves to the line of another scope that blocks it, or stays. A
//! head that stays is checked again when the scope's timer fires or another event wakes the scope. Ready lines are
//! dispatched before the next timer fires, so a waiter whose scope opened in time is not refused if timers run late.

use super::lines::Parked;
use super::scope::{Hold, Wait};
use super::{CATCH_UP, Demand, Demands, Grant, Scheduler, ScopeId, Ticket, Timer, TurnRefusal, Waiter};
use crate::limit::Charges;
use crate::time::{Mono, Now, Span};

/// The least time for which a scope is held for a waiter that needs a concurrency slot in another scope. The time until
/// a slot frees cannot be predicted.
const HOLD_FOR_CONCURRENCY: Span = Span::millis(250);

/// One scope's lower bound on a request's wait. The greatest bound names the scope that a refusal blames.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct WaitBound {
    wait: Span,
    /// The tie-breaker between equal waits: a scope with requests in flight may be at its concurrency limit.
    has_in_flight: bool,
    scope: ScopeId,
}

/// Returns the units that `demands` need from `scope`.
fn units_for(demands: &[Demand], scope: ScopeId) -> u32 {
    demands.iter().find(|demand| demand.scope == scope).map_or(0, |demand| demand.units)
}

impl<T> Scheduler<T> {
    /// Dispatches every ready line, and fires every timer that is due at `now`.
    pub fn advance(&mut self, now: Now) {
        loop {
            if let Some(scope) = self.ready_lines.pop() {
                self.dispatch_line(scope, now);
                continue;
            }
            let Some(&(at, timer)) = self.timers.first().filter(|(at, _)| *at <= now.mono) else { return };
            self.timers.remove(&(at, timer));
            match timer {
                Timer::Line(scope) => self.ready_lines.push(scope),
                Timer::Waiter(ticket) => self.on_waiter_timer(ticket, now),
                Timer::Evict(scope) => {
                    self.scopes[scope].has_eviction_timer = false;
                    self.evict_when_idle(scope, now);
                }
            }
        }
    }

    /// Marks a scope's line as ready, if the line has any waiters.
    pub(super) fn wake(&mut self, scope: ScopeId) {
        if self.lines.head(scope).is_some() {
            self.ready_lines.push(scope);
        }
    }

    /// Sets, moves or clears the timer of a scope's line. A scope that has been evicted is ignored.
    pub(super) fn set_timer(&mut self, id: ScopeId, at: Option<Mono>) {
        let Some(scope) = self.scopes.get_mut(id).filter(|scope| scope.timer != at) else { return };
        if let Some(old) = std::mem::replace(&mut scope.timer, at) {
            self.timers.remove(&(old, Timer::Line(id)));
        }
        if let Some(at) = at {
            self.timers.insert((at, Timer::Line(id)));
        }
    }

    /// Moves a waiter to its next stage. A waiter's timer fires up to three times: when the waiter may enter the lines,
    /// halfway from then to its deadline, and at its deadline.
    pub(super) fn on_waiter_timer(&mut self, ticket: Ticket, now: Now) {
        let waiter = self.waiters.get_mut(&ticket).expect("a waiter's timer is removed with the waiter");
        let demands = waiter.demands.clone();
        if waiter.near_deadline {
            // The deadline has come.
            let (blocker, wait) = self.min_wait(&demands, ticket, now);
            let quota = self.scopes[blocker].limit_set.clone();
            self.refuse(ticket, TurnRefusal::too_late(quota, wait.max(Span::SECOND)), now);
        } else if waiter.group.is_some() {
            // Half of the waiter's time is gone.
            waiter.near_deadline = true;
            waiter.timer = waiter.deadline;
            self.timers.insert((waiter.timer, Timer::Waiter(ticket)));
            for Demand { scope, .. } in demands {
                self.scopes[scope].near_deadline_waiters += 1;
                self.wake(scope);
            }
        } else {
            // The waiter enters the lines.
            let time_left = waiter.deadline - now.mono;
            waiter.timer = now.mono + Span(time_left.0 / 2);
            self.timers.insert((waiter.timer, Timer::Waiter(ticket)));
            if let Some((blocker, _)) = self.find_blocker(&demands, ticket, false, now) {
                self.park(ticket, blocker);
            } else {
                self.admit(ticket, false, now);
            }
        }
    }

    /// Admits or moves the waiters at the head of a scope's line, until the line is empty or the scope blocks its head.
    fn dispatch_line(&mut self, scope: ScopeId, now: Now) {
        while let Some(ticket) = self.lines.head(scope) {
            let demands = self.waiters[&ticket].demands.clone();
            let cost = units_for(&demands, scope);
            match self.find_blocker(&demands, ticket, false, now) {
                None => self.admit(ticket, true, now),
                Some((blocker, wait)) if blocker != scope => {
                    let is_bouncing = self.park(ticket, blocker);
                    if is_bouncing {
                        self.hold(scope, ticket, cost, wait, now);
                    }
                }
                Some((_, Wait::For(wait))) => {
                    self.set_timer(scope, Some(now.mono + wait));
                    self.refuse_late_waiters(scope, cost, now);
                    return;
                }
                // These waits end with an event, such as a release, so they need no timer.
                Some((_, Wait::Concurrency | Wait::Line | Wait::None)) => break,
            }
        }
        self.set_timer(scope, None);
    }

    /// Returns the scope that has the strongest reason to delay a request, or `None` if the request may go now.
    pub(super) fn find_blocker(
        &mut self,
        demands: &[Demand],
        ticket: Ticket,
        cannot_wait: bool,
        now: Now,
    ) -> Option<(ScopeId, Wait)> {
        let wait_in_scope = |&Demand { scope: id, units, .. }: &Demand| {
            let wait = self.scopes[id].wait(ticket, units, cannot_wait, now);
            if wait == Wait::None && self.lines.head(id).is_some_and(|head| head < ticket) {
                (id, Wait::Line)
            } else {
                (id, wait)
            }
        };
        demands.iter().map(wait_in_scope).max_by_key(|&(_, wait)| wait).filter(|&(_, wait)| wait != Wait::None)
    }

    /// Returns a lower bound on a request's wait, and the scope that causes the wait. The bound assumes that no waiter
    /// ahead of the request cancels.
    pub(super) fn min_wait(&mut self, demands: &[Demand], ticket: Ticket, now: Now) -> (ScopeId, Span) {
        let bound_in_scope = |&Demand { scope: id, units, .. }: &Demand| {
            // A queued message may be promoted, so it need not wait for the whole line.
            let max_ahead = if ticket.is_queued() { self.turns_until_owed(id).into() } else { u64::MAX };
            let ahead = self.lines.units_ahead(id, ticket).min(max_ahead);
            let scope = &mut self.scopes[id];
            // If the costs ahead are estimates, they may all be refunded.
            let time_for_others = if scope.has_estimates { Span::ZERO } else { scope.gates.time_for(ahead) };
            let wait = scope.certain_wait(units, now) + time_for_others;
            WaitBound { wait, has_in_flight: scope.in_flight > 0, scope: id }
        };
        let longest = demands.iter().map(bound_in_scope).max().expect("there is always the global scope");
        (longest.scope, longest.wait)
    }

    /// Parks a waiter that `scope` blocks. Returns whether the waiter is bouncing between lines.
    fn park(&mut self, ticket: Ticket, scope: ScopeId) -> bool {
        let waiter = self.waiters.get_mut(&ticket).expect("the ticket is a waiter's");
        let Parked { line, is_bouncing } = self.lines.park(ticket, waiter.weight, &mut waiter.group, scope);
        if self.lines.head(line) == Some(ticket) {
            self.ready_lines.push(line);
        }
        self.note_blocked(scope, ticket);
        is_bouncing
    }

    /// Holds scope `id` for a waiter that faces `wait` in another scope.
    ///
    /// A waiter that needs two busy scopes could starve, by finding each scope taken whenever the other is free. So the
    /// free scope is held for the waiter, provided that the scope stands idle only briefly: for about one turn, or for
    /// [`HOLD_FOR_CONCURRENCY`].
    fn hold(&mut self, id: ScopeId, ticket: Ticket, cost: u32, wait: Wait, now: Now) {
        let scope = &mut self.scopes[id];
        let one_turn = scope.gates.interval(cost);
        let duration = match wait {
            Wait::For(wait) if wait <= one_turn + CATCH_UP => wait + CATCH_UP,
            Wait::Concurrency => one_turn.max(HOLD_FOR_CONCURRENCY),
            _ => return,
        };
        if scope.hold.is_none_or(|hold| hold.until <= now.mono || ticket <= hold.holder) {
            scope.hold = Some(Hold { holder: ticket, until: now.mono + duration });
        }
    }

    /// Fails fast when a long wait begins: the waiters in a scope's line whose deadlines fall within the wait are
    /// refused now. `head_cost` is the units that the head of the line needs.
    fn refuse_late_waiters(&mut self, id: ScopeId, head_cost: u32, now: Now) {
        let scope = &mut self.scopes[id];
        let retry_after = scope.certain_wait(head_cost, now);
        let opens_at = now.mono + retry_after;
        // The scan visits the whole line, so it is skipped for a short wait and for a wait that was already checked.
        if retry_after <= Span::SECOND || opens_at <= scope.deadlines_checked_until + Span::SECOND {
            return;
        }
        scope.deadlines_checked_until = opens_at;
        let quota = scope.limit_set.clone();
        // If the head leaves the line, a cheaper request behind the head may still be in time.
        let is_late = |ticket: &Ticket| {
            let waiter = &self.waiters[ticket];
            let cost = units_for(&waiter.demands, id).min(head_cost);
            waiter.deadline < now.mono + scope.certain_wait(cost, now)
        };
        let late: Vec<Ticket> = self.lines.parked_on(id).filter(is_late).collect();
        for ticket in late {
            self.refuse(ticket, TurnRefusal::too_late(quota.clone(), retry_after), now);
        }
    }

    /// Answers a waiter with a grant.
    fn admit(&mut self, ticket: Ticket, waited: bool, now: Now) {
        let waiter = self.remove(ticket).expect("the ticket is a waiter's");
        let grant = self.grant(waiter.demands, ticket, waited, now);
        self.answers.push((waiter.token, Ok(grant)));
    }

    /// Charges every scope of a request. `waited` says that the request was parked, so a late timer may have delayed
    /// it.
    pub(super) fn grant(&mut self, mut demands: Demands, ticket: Ticket, waited: bool, now: Now) -> Grant {
        let mut charges = Charges::new();
        for (index, demand) in demands.iter_mut().enumerate() {
            let scope = &mut self.scopes[demand.scope];
            scope.charge(demand.units, waited, now);
            demand.resets = scope.resets;
            scope.gates.record_charges(index, now.mono, &mut charges);
            demand.spaced_until = scope.gates.spaced_until();
        }
        self.count_turn(&demands, ticket, now);
        Grant { demands, charges, at: now.mono, departed: false, was_owed: ticket.is_promoted() }
    }

    /// Answers a waiter with a refusal.
    pub(super) fn refuse(&mut self, ticket: Ticket, refusal: TurnRefusal, now: Now) {
        let waiter = self.remove(ticket).expect("the ticket is a waiter's");
        self.unpin_all(&waiter.demands, now);
        self.answers.push((waiter.token, Err(refusal)));
    }

    /// Removes a waiter from the scheduler's tables. The waiter's scopes stay pinned.
    pub(super) fn remove(&mut self, ticket: Ticket) -> Option<Waiter<T>> {
        let waiter = self.waiters.remove(&ticket)?;
        self.timers.remove(&(waiter.timer, Timer::Waiter(ticket)));
        if let Some(footprint) = waiter.footprint {
            self.waiter_bounds.remove(ticket, footprint);
        }
        if let Some(group) = waiter.group
            && let Some(line) = self.lines.leave(ticket, waiter.weight, group)
        {
            self.ready_lines.push(line);
        }
        for &Demand { scope: id, .. } in &waiter.demands {
            if ticket.is_queued() {
                self.blocked.remove(&(id, ticket));
            }
            let scope = &mut self.scopes[id];
            if waiter.near_deadline {
                scope.near_deadline_waiters -= 1;
            }
            if scope.hold.is_some_and(|hold| hold.holder == ticket) {
                scope.hold = None;
                self.wake(id);
            }
        }
        Some(waiter)
    }
}
