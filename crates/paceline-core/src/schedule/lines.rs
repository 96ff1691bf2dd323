//! The waiting lines, which are one priority queue of waiters for each scope.
//!
//! Waiters that have been blocked by the same set of scopes form a group, and a whole group moves between lines in one
//! step. Without groups, two scopes that open alternately, such as a queue's rate and a phone number's limit, would
//! pass every waiter back and forth at each turn. Each parked waiter is in exactly one group, and each group is in
//! exactly one line.

use std::collections::BTreeSet;

use ahash::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::{ScopeId, Ticket};

/// Identifies the group that a waiter is in.
#[derive(Clone, Copy)]
pub(super) struct GroupId(usize);

/// A sorted set of the scopes that have blocked a waiter.
type Blockers = SmallVec<[ScopeId; 4]>;
/// The total weight of the waiters of each rank.
type UnitsByRank = [u64; Ticket::RANKS];

/// The waiters that have been blocked by one set of scopes.
struct Group {
    blockers: Blockers,
    tickets: BTreeSet<Ticket>,
    units: UnitsByRank,
    /// The scope whose line the group is in.
    parked_on: ScopeId,
    /// How often the group has moved since one of its waiters last left from the head of a line.
    bounces: u32,
}

/// The groups that are parked on one scope.
#[derive(Default)]
struct Line {
    /// Each group's first ticket and its index, in ticket order.
    groups: BTreeSet<(Ticket, usize)>,
    units: UnitsByRank,
}

/// Where [`Lines::park`] has put a waiter.
pub(super) struct Parked {
    /// The scope whose line the waiter is in. A waiter that joins a group is in that group's line, which need not be
    /// the line of the scope that has just blocked the waiter.
    pub line: ScopeId,
    /// Whether the waiter's group keeps moving between lines without getting a turn.
    pub is_bouncing: bool,
}

/// The lines of all scopes. A scope without waiters has no entry.
#[derive(Default)]
pub(super) struct Lines {
    lines: HashMap<ScopeId, Line>,
    groups: Slab<Group>,
    by_blockers: HashMap<Blockers, usize>,
}

impl Lines {
    /// Returns the first ticket in a scope's line.
    pub fn head(&self, scope: ScopeId) -> Option<Ticket> {
        self.lines.get(&scope)?.groups.first().map(|&(ticket, _)| ticket)
    }

    /// Returns the units in `scope`'s line that would go before a new request of the ticket's rank. The result is zero
    /// if the ticket is ahead of the whole line, as the old ticket of a retry usually is.
    pub fn units_ahead(&self, scope: ScopeId, ticket: Ticket) -> u64 {
        match self.lines.get(&scope) {
            Some(line) if self.head(scope) < Some(ticket) => line.units[..=ticket.rank()].iter().sum(),
            _ => 0,
        }
    }

    /// Returns every ticket in a scope's line, group by group.
    pub fn parked_on(&self, scope: ScopeId) -> impl Iterator<Item = Ticket> {
        let groups = self.lines.get(&scope).into_iter().flat_map(|line| &line.groups);
        groups.flat_map(|&(_, group)| self.groups[group].tickets.iter().copied())
    }

    /// Records that `scope` blocks a waiter, whose current group is in `membership`.
    ///
    /// If `scope` has blocked the waiter before, the waiter's whole group moves to the line of `scope`. Otherwise the
    /// waiter alone moves to the group for its new, larger set of blockers, and `membership` is updated.
    pub fn park(&mut self, ticket: Ticket, weight: u32, membership: &mut Option<GroupId>, scope: ScopeId) -> Parked {
        let mut blockers = Blockers::new();
        if let Some(GroupId(id)) = *membership {
            if self.groups[id].blockers.contains(&scope) {
                self.update_group(id, |group| {
                    group.parked_on = scope;
                    group.bounces += 1;
                });
                return Parked { line: scope, is_bouncing: self.groups[id].bounces > 1 };
            }
            blockers = self.groups[id].blockers.clone();
            self.leave(ticket, weight, GroupId(id));
        }
        let position = blockers.partition_point(|&blocker| blocker < scope);
        blockers.insert(position, scope);

        let id = *self.by_blockers.entry(blockers.clone()).or_insert_with(|| {
            self.groups.insert(Group {
                blockers,
                tickets: BTreeSet::new(),
                units: UnitsByRank::default(),
                parked_on: scope,
                bounces: 0,
            })
        });
        self.update_group(id, |group| {
            group.tickets.insert(ticket);
            group.units[ticket.rank()] += u64::from(weight);
        });
        *membership = Some(GroupId(id));
        Parked { line: self.groups[id].parked_on, is_bouncing: false }
    }

    /// Removes a waiter from its group. If the waiter was the head of a line, that line's scope is returned.
    pub fn leave(&mut self, ticket: Ticket, weight: u32, GroupId(id): GroupId) -> Option<ScopeId> {
        let scope = self.groups[id].parked_on;
        let was_head = self.head(scope) == Some(ticket);
        self.update_group(id, |group| {
            group.tickets.remove(&ticket);
            group.units[ticket.rank()] -= u64::from(weight);
            if was_head {
                group.bounces = 0;
            }
        });
        if self.groups[id].tickets.is_empty() {
            let group = self.groups.remove(id);
            self.by_blockers.remove(&group.blockers);
        }
        was_head.then_some(scope)
    }

    /// Takes a group out of its line, applies `update`, and puts the group where it then belongs. All changes to a
    /// group go through here, which keeps each line's order and totals correct.
    fn update_group(&mut self, id: usize, update: impl FnOnce(&mut Group)) {
        let group = &mut self.groups[id];
        let old_scope = group.parked_on;
        if let Some(&head) = group.tickets.first()
            && let Some(line) = self.lines.get_mut(&old_scope)
        {
            line.groups.remove(&(head, id));
            for (total, units) in line.units.iter_mut().zip(group.units) {
                *total -= units;
            }
        }
        update(group);
        if let Some(&head) = group.tickets.first() {
            let line = self.lines.entry(group.parked_on).or_default();
            line.groups.insert((head, id));
            for (total, units) in line.units.iter_mut().zip(group.units) {
                *total += units;
            }
        }
        if self.lines.get(&old_scope).is_some_and(|line| line.groups.is_empty()) {
            self.lines.remove(&old_scope);
        }
    }
}
