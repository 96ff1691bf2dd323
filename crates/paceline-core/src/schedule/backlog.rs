//! A backlog's guaranteed share of the turns.
//!
//! Under strict priority, steady direct traffic would starve queued messages until they expire. So a scope that has
//! blocked a queued message counts the turns that it then gives to direct requests, and after enough of them the queued
//! message is promoted to the head of every line.

use std::collections::BTreeSet;

use super::{Demand, Scheduler, ScopeId, Ticket};
use crate::time::Now;

/// The promise is one turn in twenty. The other three cover the moments in which a backlog has no message in line.
pub(super) const MAX_PASSED_OVER: u8 = 16;

/// The queued waiters that are not promoted, under each scope that has blocked them.
pub(super) type BlockedMessages = BTreeSet<(ScopeId, Ticket)>;

impl<T> Scheduler<T> {
    /// Notes that `scope` keeps a request waiting, or has turned it away.
    pub(super) fn note_blocked(&mut self, scope: ScopeId, ticket: Ticket) {
        if ticket.is_queued() {
            self.scopes[scope].passed_over.get_or_insert(0);
            if ticket != ticket.promoted() && self.waiters.contains_key(&ticket) {
                self.blocked.insert((scope, ticket));
            }
        }
    }

    /// The ticket with which a request enters the lines.
    pub(super) fn entry_ticket(&self, demands: &[Demand], ticket: Ticket) -> Ticket {
        let is_owed = |demand: &Demand| self.scopes[demand.scope].passed_over >= Some(MAX_PASSED_OVER);
        if ticket.is_queued() && demands.iter().any(is_owed) { ticket.promoted() } else { ticket }
    }

    /// The most turns that `scope` gives to direct requests before it gives one to a backlog.
    pub(super) fn turns_until_owed(&self, scope: ScopeId) -> u8 {
        MAX_PASSED_OVER - self.scopes[scope].passed_over.unwrap_or(0)
    }

    /// Counts a turn that has been given to `ticket`.
    pub(super) fn count_turn(&mut self, demands: &[Demand], ticket: Ticket, now: Now) {
        for &Demand { scope: id, .. } in demands {
            let Some(passed_over) = &mut self.scopes[id].passed_over else { continue };
            *passed_over = if ticket.is_queued() { 0 } else { MAX_PASSED_OVER.min(*passed_over + 1) };
            let is_owed = *passed_over == MAX_PASSED_OVER;
            let first = self.blocked.range((id, Ticket::FIRST)..).next().filter(|(scope, _)| *scope == id);
            match first {
                Some(&(_, waiter)) if is_owed => self.promote(waiter, now),
                None if ticket.is_queued() => self.scopes[id].passed_over = None,
                _ => {}
            }
        }
    }

    /// The waiter enters the lines again, with its deadline as it was.
    fn promote(&mut self, ticket: Ticket, now: Now) {
        let mut waiter = self.remove(ticket).expect("it is waiting");
        waiter.group = None;
        waiter.footprint = None;
        waiter.near_deadline = false;
        self.waiters.insert(ticket.promoted(), waiter);
        self.on_waiter_timer(ticket.promoted(), now);
    }
}
