//! Moving the lines along.

use super::scope::Wait;
use super::{CATCH_UP, Grant, Refusal, Scheduler, ScopeId, Ticket, Timer, Waiter, units};
use crate::time::{Mono, Now, Span};

/// How long a scope is kept for a waiter that needs a place in flight elsewhere, whose wait nobody knows.
const HOLD_FOR_A_PLACE: Span = Span::millis(250);

impl<T> Scheduler<T> {
    /// Does what is due at `now`.
    pub fn advance(&mut self, now: Now) {
        loop {
            if let Some(scope) = self.due.pop() {
                self.serve(scope, now);
                continue;
            }
            let Some(&(at, timer)) = self.timers.first().filter(|(at, _)| *at <= now.mono) else { return };
            self.timers.remove(&(at, timer));
            match timer {
                Timer::Line(scope) => self.due.push(scope),
                Timer::Waiter(ticket) => self.attend(ticket, now),
                Timer::Forget(scope) => {
                    self.scopes[scope].awaits_forgetting = false;
                    self.forget_when_idle(scope, now);
                }
            }
        }
    }

    pub(super) fn wake(&mut self, scope: ScopeId) {
        if self.lines.head(scope).is_some() {
            self.due.push(scope);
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
    pub(super) fn attend(&mut self, ticket: Ticket, now: Now) {
        let waiter = self.waiters.get_mut(&ticket).expect("its timer goes when it does");
        let (scopes, cost) = (waiter.scopes.clone(), waiter.cost);
        if waiter.hurried {
            let (blocker, wait) = self.least_wait(&scopes, ticket, cost, now);
            let quota = self.scopes[blocker].allowance.clone();
            return self.refuse(ticket, Refusal::too_late(quota, wait.max(Span::SECOND)), now);
        }
        waiter.hurried = waiter.place.is_some();
        waiter.timer =
            if waiter.hurried { waiter.deadline } else { now.mono + Span((waiter.deadline - now.mono).0 / 2) };
        self.timers.insert((waiter.timer, Timer::Waiter(ticket)));
        if waiter.hurried {
            for scope in scopes {
                self.scopes[scope].hurried += 1;
                self.wake(scope);
            }
        } else if let Some((scope, _)) = self.obstacle(&scopes, ticket, cost, false, now) {
            self.park(ticket, scope);
        } else {
            self.admit(ticket, false, now);
        }
    }

    fn serve(&mut self, scope: ScopeId, now: Now) {
        while let Some(ticket) = self.lines.head(scope) {
            let (scopes, cost) = (self.waiters[&ticket].scopes.clone(), self.waiters[&ticket].cost);
            match self.obstacle(&scopes, ticket, cost, false, now) {
                None => self.admit(ticket, true, now),
                Some((blocker, wait)) if blocker != scope => {
                    if self.park(ticket, blocker) {
                        self.hold(scope, ticket, cost, wait, now);
                    }
                }
                Some((_, Wait::For(wait))) => {
                    self.set_timer(scope, Some(now.mono + wait));
                    return self.refuse_the_hopeless(scope, cost, now);
                }
                Some((_, Wait::Place | Wait::Line | Wait::None)) => break,
            }
        }
        self.set_timer(scope, None);
    }

    /// The scope that keeps a request waiting longest.
    pub(super) fn obstacle(
        &mut self,
        scopes: &[ScopeId],
        ticket: Ticket,
        cost: u32,
        hurried: bool,
        now: Now,
    ) -> Option<(ScopeId, Wait)> {
        let wait = |&id: &ScopeId| match self.scopes[id].wait(ticket, units(id, cost), hurried, now) {
            Wait::None if self.lines.head(id).is_some_and(|head| head < ticket) => (id, Wait::Line),
            wait => (id, wait),
        };
        scopes.iter().map(wait).max_by_key(|&(_, wait)| wait).filter(|&(_, wait)| wait != Wait::None)
    }

    /// The wait that a request faces at the least, unless those ahead of it hang up, and the scope that causes it.
    pub(super) fn least_wait(&mut self, scopes: &[ScopeId], ticket: Ticket, cost: u32, now: Now) -> (ScopeId, Span) {
        let wait = |&id: &ScopeId| {
            let most_ahead = if ticket.is_queued() { self.turns_until_owed(id).into() } else { u64::MAX };
            let ahead = self.lines.units_ahead(id, ticket).min(most_ahead);
            let scope = &mut self.scopes[id];
            (scope.firm_wait(units(id, cost), now) + scope.gates.time_for(ahead), scope.in_flight > 0, id)
        };
        let (wait, _, id) = scopes.iter().map(wait).max().expect("there is always the global scope");
        (id, wait)
    }

    /// Puts a waiter in `scope`'s line. Returns whether it keeps being sent from one line to another.
    fn park(&mut self, ticket: Ticket, scope: ScopeId) -> bool {
        let waiter = self.waiters.get_mut(&ticket).expect("it is waiting");
        let (parked_on, is_bouncing) = self.lines.park(ticket, waiter.cost, &mut waiter.place, scope);
        if self.lines.head(parked_on) == Some(ticket) {
            self.due.push(parked_on);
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
            Wait::Place => one_turn.max(HOLD_FOR_A_PLACE),
            _ => return,
        };
        if scope.hold.is_none_or(|(holder, until)| until <= now.mono || ticket <= holder) {
            scope.hold = Some((ticket, now.mono + span));
        }
    }

    /// After a long wait begins, those who cannot outlast it are told at once.
    fn refuse_the_hopeless(&mut self, id: ScopeId, cost: u32, now: Now) {
        let scope = &mut self.scopes[id];
        let retry_after = scope.firm_wait(units(id, cost), now);
        let opens = now.mono + retry_after;
        if retry_after <= Span::SECOND || opens <= scope.waiters_outlast + Span::SECOND {
            return;
        }
        scope.waiters_outlast = opens;
        let quota = scope.allowance.clone();
        let hopeless: Vec<Ticket> =
            self.lines.parked_on(id).filter(|ticket| self.waiters[ticket].deadline < opens).collect();
        for ticket in hopeless {
            self.refuse(ticket, Refusal::too_late(quota.clone(), retry_after), now);
        }
    }

    fn admit(&mut self, ticket: Ticket, waited: bool, now: Now) {
        let waiter = self.remove(ticket).expect("it is waiting");
        let grant = self.grant(&waiter.scopes, ticket, waiter.cost, waited, now);
        self.answers.push((waiter.token, Ok(grant)));
    }

    pub(super) fn grant(&mut self, scopes: &[ScopeId], ticket: Ticket, cost: u32, waited: bool, now: Now) -> Grant {
        scopes.iter().for_each(|&id| self.scopes[id].charge(units(id, cost), waited, now));
        self.count_turn(scopes, ticket, now);
        Grant { scopes: scopes.into(), cost, at: now.mono, departed: false, was_owed: ticket == ticket.promoted() }
    }

    pub(super) fn refuse(&mut self, ticket: Ticket, refusal: Refusal, now: Now) {
        let waiter = self.remove(ticket).expect("it is waiting");
        waiter.scopes.iter().for_each(|&scope| self.unpin(scope, now));
        self.answers.push((waiter.token, Err(refusal)));
    }

    /// Takes a waiter out of everything but its scopes' pins.
    pub(super) fn remove(&mut self, ticket: Ticket) -> Option<Waiter<T>> {
        let waiter = self.waiters.remove(&ticket)?;
        self.timers.remove(&(waiter.timer, Timer::Waiter(ticket)));
        if let Some((owner, bytes)) = waiter.held {
            self.held.remove(owner, ticket, bytes);
        }
        if let Some(scope) = waiter.place.and_then(|place| self.lines.leave(ticket, waiter.cost, place)) {
            self.due.push(scope);
        }
        for &id in &waiter.scopes {
            if ticket.is_queued() {
                self.blocked.remove(&(id, ticket));
            }
            let scope = &mut self.scopes[id];
            scope.hurried -= u32::from(waiter.hurried);
            if scope.hold.take_if(|(holder, _)| *holder == ticket).is_some() {
                self.wake(id);
            }
        }
        Some(waiter)
    }
}
