//! Moving the lines along.

use super::scope::Wait;
use super::{CATCH_UP, Demand, Demands, Grant, Scheduler, ScopeId, Ticket, Timer, TurnRefusal, Waiter};
use crate::limit::Charges;
use crate::time::{Mono, Now, Span};

/// How long a scope is kept for a waiter that needs a place in flight elsewhere, whose wait nobody knows.
const HOLD_FOR_CONCURRENCY: Span = Span::millis(250);

impl<T> Scheduler<T> {
    /// Does what is due at `now`.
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

    pub(super) fn wake(&mut self, scope: ScopeId) {
        if self.lines.head(scope).is_some() {
            self.ready_lines.push(scope);
        }
    }

    pub(super) fn set_timer(&mut self, id: ScopeId, at: Option<Mono>) {
        let Some(scope) = self.scopes.get_mut(id).filter(|scope| scope.timer != at) else { return };
        if let Some(old) = std::mem::replace(&mut scope.timer, at) {
            self.timers.remove(&(old, Timer::Line(id)));
        }
        self.timers.extend(at.map(|at| (at, Timer::Line(id))));
    }

    /// A waiter's own timer: it enters the lines, then reaches half its time, then its deadline.
    pub(super) fn on_waiter_timer(&mut self, ticket: Ticket, now: Now) {
        let waiter = self.waiters.get_mut(&ticket).expect("its timer goes when it does");
        let demands = waiter.demands.clone();
        if waiter.near_deadline {
            let (blocker, wait) = self.min_wait(&demands, ticket, now);
            let quota = self.scopes[blocker].limit_set.clone();
            return self.refuse(ticket, TurnRefusal::too_late(quota, wait.max(Span::SECOND)), now);
        }
        waiter.near_deadline = waiter.group.is_some();
        waiter.timer =
            if waiter.near_deadline { waiter.deadline } else { now.mono + Span((waiter.deadline - now.mono).0 / 2) };
        self.timers.insert((waiter.timer, Timer::Waiter(ticket)));
        if waiter.near_deadline {
            for Demand { scope, .. } in demands {
                self.scopes[scope].near_deadline_waiters += 1;
                self.wake(scope);
            }
        } else if let Some((scope, _)) = self.find_blocker(&demands, ticket, false, now) {
            self.park(ticket, scope);
        } else {
            self.admit(ticket, false, now);
        }
    }

    fn dispatch_line(&mut self, scope: ScopeId, now: Now) {
        while let Some(ticket) = self.lines.head(scope) {
            let demands = self.waiters[&ticket].demands.clone();
            let cost = demands.iter().find(|demand| demand.scope == scope).map_or(0, |demand| demand.units);
            match self.find_blocker(&demands, ticket, false, now) {
                None => self.admit(ticket, true, now),
                Some((blocker, wait)) if blocker != scope => {
                    if self.park(ticket, blocker) {
                        self.hold(scope, ticket, cost, wait, now);
                    }
                }
                Some((_, Wait::For(wait))) => {
                    self.set_timer(scope, Some(now.mono + wait));
                    return self.refuse_late_waiters(scope, cost, now);
                }
                Some((_, Wait::Concurrency | Wait::Line | Wait::None)) => break,
            }
        }
        self.set_timer(scope, None);
    }

    /// The scope that keeps a request waiting longest.
    pub(super) fn find_blocker(
        &mut self,
        demands: &[Demand],
        ticket: Ticket,
        near_deadline: bool,
        now: Now,
    ) -> Option<(ScopeId, Wait)> {
        let wait =
            |&Demand { scope: id, units, .. }: &Demand| match self.scopes[id].wait(ticket, units, near_deadline, now) {
                Wait::None if self.lines.head(id).is_some_and(|head| head < ticket) => (id, Wait::Line),
                wait => (id, wait),
            };
        demands.iter().map(wait).max_by_key(|&(_, wait)| wait).filter(|&(_, wait)| wait != Wait::None)
    }

    /// The wait that a request faces at the least, unless those ahead of it hang up, and the scope that causes it.
    pub(super) fn min_wait(&mut self, demands: &[Demand], ticket: Ticket, now: Now) -> (ScopeId, Span) {
        let wait = |&Demand { scope: id, units, .. }: &Demand| {
            let most_ahead = if ticket.is_queued() { self.turns_until_owed(id).into() } else { u64::MAX };
            let ahead = self.lines.units_ahead(id, ticket).min(most_ahead);
            let scope = &mut self.scopes[id];
            // Estimates ahead of it may come to nothing.
            let time_for_others = if scope.has_estimates { Span::ZERO } else { scope.gates.time_for(ahead) };
            (scope.certain_wait(units, now) + time_for_others, scope.in_flight > 0, id)
        };
        let (wait, _, id) = demands.iter().map(wait).max().expect("there is always the global scope");
        (id, wait)
    }

    /// Puts a waiter in `scope`'s line. Returns whether it keeps being sent from one line to another.
    fn park(&mut self, ticket: Ticket, scope: ScopeId) -> bool {
        let waiter = self.waiters.get_mut(&ticket).expect("it is waiting");
        let (parked_on, is_bouncing) = self.lines.park(ticket, waiter.weight, &mut waiter.group, scope);
        if self.lines.head(parked_on) == Some(ticket) {
            self.ready_lines.push(parked_on);
        }
        self.note_blocked(scope, ticket);
        is_bouncing
    }

    /// A waiter on two busy scopes could find each taken whenever the other is free. So a free scope is kept for it,
    /// where that costs the scope about one turn at most.
    fn hold(&mut self, id: ScopeId, ticket: Ticket, cost: u32, wait: Wait, now: Now) {
        let scope = &mut self.scopes[id];
        let one_turn = scope.gates.interval(cost);
        let span = match wait {
            Wait::For(wait) if wait <= one_turn + CATCH_UP => wait + CATCH_UP,
            Wait::Concurrency => one_turn.max(HOLD_FOR_CONCURRENCY),
            _ => return,
        };
        if scope.hold.is_none_or(|(holder, until)| until <= now.mono || ticket <= holder) {
            scope.hold = Some((ticket, now.mono + span));
        }
    }

    /// After a long wait begins, those who cannot outlast it are told at once.
    fn refuse_late_waiters(&mut self, id: ScopeId, cost: u32, now: Now) {
        let scope = &mut self.scopes[id];
        let retry_after = scope.certain_wait(cost, now);
        let opens = now.mono + retry_after;
        if retry_after <= Span::SECOND || opens <= scope.deadlines_checked_until + Span::SECOND {
            return;
        }
        scope.deadlines_checked_until = opens;
        let quota = scope.limit_set.clone();
        // If the head of the line goes, a cheaper request behind it may still be in time.
        let mut is_hopeless = |ticket: &Ticket| {
            let waiter = &self.waiters[ticket];
            let own = waiter.demands.iter().find(|demand| demand.scope == id).map_or(0, |demand| demand.units);
            waiter.deadline < now.mono + scope.certain_wait(own.min(cost), now)
        };
        let hopeless: Vec<Ticket> = self.lines.parked_on(id).filter(&mut is_hopeless).collect();
        for ticket in hopeless {
            self.refuse(ticket, TurnRefusal::too_late(quota.clone(), retry_after), now);
        }
    }

    fn admit(&mut self, ticket: Ticket, waited: bool, now: Now) {
        let waiter = self.remove(ticket).expect("it is waiting");
        let grant = self.grant(waiter.demands, ticket, waited, now);
        self.answers.push((waiter.token, Ok(grant)));
    }

    pub(super) fn grant(&mut self, mut demands: Demands, ticket: Ticket, waited: bool, now: Now) -> Grant {
        let mut charges = Charges::new();
        for (index, demand) in demands.iter_mut().enumerate() {
            let scope = &mut self.scopes[demand.scope];
            scope.charge(demand.units, waited, now);
            scope.gates.note_charges(index, now.mono, &mut charges);
            demand.spaced_until = scope.gates.spaced_until();
        }
        self.count_turn(&demands, ticket, now);
        Grant { demands, charges, at: now.mono, departed: false, was_owed: ticket == ticket.promoted() }
    }

    pub(super) fn refuse(&mut self, ticket: Ticket, refusal: TurnRefusal, now: Now) {
        let waiter = self.remove(ticket).expect("it is waiting");
        self.unpin_all(&waiter.demands, now);
        self.answers.push((waiter.token, Err(refusal)));
    }

    /// Takes a waiter out of everything but its scopes' pins.
    pub(super) fn remove(&mut self, ticket: Ticket) -> Option<Waiter<T>> {
        let waiter = self.waiters.remove(&ticket)?;
        self.timers.remove(&(waiter.timer, Timer::Waiter(ticket)));
        if let Some((owner, bytes)) = waiter.footprint {
            self.waiter_bounds.remove(owner, ticket, bytes);
        }
        if let Some(scope) = waiter.group.and_then(|group| self.lines.leave(ticket, waiter.weight, group)) {
            self.ready_lines.push(scope);
        }
        for &Demand { scope: id, .. } in &waiter.demands {
            if ticket.is_queued() {
                self.blocked.remove(&(id, ticket));
            }
            let scope = &mut self.scopes[id];
            scope.near_deadline_waiters -= u32::from(waiter.near_deadline);
            if scope.hold.take_if(|(holder, _)| *holder == ticket).is_some() {
                self.wake(id);
            }
        }
        Some(waiter)
    }
}
