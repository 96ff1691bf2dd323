//! Guarantees a backlog of queued messages a share of the turns.
//!
//! Under strict priority, steady direct traffic would starve queued messages until they expire. The remedy is priority
//! aging. A scope that has blocked a queued message counts the turns that it then gives to direct requests. When the
//! count reaches [`MAX_PASSED_OVER`], one queued message is promoted to the head of every line.

use std::collections::BTreeSet;

use super::{Demand, Scheduler, ScopeId, Ticket};
use crate::time::Now;

/// The most turns in a row that a scope gives to direct requests while it has a backlog.
///
/// A backlog is promised one turn in twenty, which would allow 19. The three spare turns cover the moments in which the
/// backlog has no message in line.
pub(super) const MAX_PASSED_OVER: u8 = 16;

/// The waiting queued messages that are not promoted, each listed under every scope that has blocked it.
pub(super) type BlockedMessages = BTreeSet<(ScopeId, Ticket)>;

impl<T> Scheduler<T> {
    /// Records that `scope` has delayed or refused a request. Only a queued message starts the scope's count.
    pub(super) fn note_blocked(&mut self, scope: ScopeId, ticket: Ticket) {
        if ticket.is_queued() {
            self.scopes[scope].passed_over.get_or_insert(0);
            if !ticket.is_promoted() && self.waiters.contains_key(&ticket) {
                self.blocked.insert((scope, ticket));
            }
        }
    }

    /// Returns the ticket with which a request enters the lines. A queued message enters promoted if any of its scopes
    /// owes the backlog a turn.
    pub(super) fn entry_ticket(&self, demands: &[Demand], ticket: Ticket) -> Ticket {
        let is_owed = |demand: &Demand| self.scopes[demand.scope].passed_over >= Some(MAX_PASSED_OVER);
        if ticket.is_queued() && demands.iter().any(is_owed) { ticket.promoted() } else { ticket }
    }

    /// Returns how many more turns `scope` may give to direct requests before it owes the backlog a turn.
    pub(super) fn turns_until_owed(&self, scope: ScopeId) -> u8 {
        MAX_PASSED_OVER - self.scopes[scope].passed_over.unwrap_or(0)
    }

    /// Counts a turn that has been given to `ticket`, and promotes a queued message in each scope that now owes a turn.
    pub(super) fn count_turn(&mut self, demands: &[Demand], ticket: Ticket, now: Now) {
        for &Demand { scope: id, .. } in demands {
            let Some(passed_over) = &mut self.scopes[id].passed_over else { continue };
            *passed_over = if ticket.is_queued() { 0 } else { MAX_PASSED_OVER.min(*passed_over + 1) };
            let is_owed = *passed_over == MAX_PASSED_OVER;
            let first_blocked = self.blocked.range((id, Ticket::FIRST)..).next().filter(|(scope, _)| *scope == id);
            match first_blocked {
                Some(&(_, waiter)) if is_owed => self.promote(waiter, now),
                // The scope has no other queued message waiting, so it stops counting.
                None if ticket.is_queued() => self.scopes[id].passed_over = None,
                _ => {}
            }
        }
    }

    /// Makes a waiter enter the lines again under its promoted ticket. The waiter keeps its deadline.
    fn promote(&mut self, ticket: Ticket, now: Now) {
        let mut waiter = self.remove(ticket).expect("a blocked message is a waiter");
        waiter.group = None;
        waiter.footprint = None;
        waiter.near_deadline = false;
        self.waiters.insert(ticket.promoted(), waiter);
        self.on_waiter_timer(ticket.promoted(), now);
    }
}
