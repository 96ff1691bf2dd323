//! Who waits for which scope.
//!
//! Waiters that the same scopes have blocked form a group, and a group moves between lines as one. Otherwise two
//! scopes that open in turn, such as a queue's rate and a number's ceiling, would pass every waiter back and forth at
//! each turn.

use std::collections::BTreeSet;

use ahash::HashMap;
use slab::Slab;
use smallvec::SmallVec;

use super::{ScopeId, Ticket};

/// A waiter's group.
#[derive(Clone, Copy)]
pub(super) struct GroupId(usize);

type Blockers = SmallVec<[ScopeId; 4]>;
/// Units waiting, by rank.
type Units = [u64; Ticket::RANKS];

struct Group {
    blockers: Blockers,
    tickets: BTreeSet<Ticket>,
    units: Units,
    parked_on: ScopeId,
    /// Moves since its head last changed.
    bounces: u32,
}

#[derive(Default)]
struct Line {
    /// Groups, by the ticket of their head.
    groups: BTreeSet<(Ticket, usize)>,
    units: Units,
}

#[derive(Default)]
pub(super) struct Lines {
    lines: HashMap<ScopeId, Line>,
    groups: Slab<Group>,
    by_blockers: HashMap<Blockers, usize>,
}

impl Lines {
    pub fn head(&self, scope: ScopeId) -> Option<Ticket> {
        self.lines.get(&scope)?.groups.first().map(|&(ticket, _)| ticket)
    }

    /// The units in `scope`'s line that would go before a newcomer of the ticket's rank. A retry goes first.
    pub fn units_ahead(&self, scope: ScopeId, ticket: Ticket) -> u64 {
        let line = self.lines.get(&scope).filter(|_| self.head(scope) < Some(ticket));
        line.map_or(0, |line| line.units[..=ticket.rank()].iter().sum())
    }

    pub fn parked_on(&self, scope: ScopeId) -> impl Iterator<Item = Ticket> {
        let groups = self.lines.get(&scope).into_iter().flat_map(|line| &line.groups);
        groups.flat_map(|&(_, group)| self.groups[group].tickets.iter().copied())
    }

    /// Notes that `scope` blocks a waiter. Returns the line that it is in now, and whether it is bouncing.
    pub fn park(
        &mut self,
        ticket: Ticket,
        cost: u32,
        membership: &mut Option<GroupId>,
        scope: ScopeId,
    ) -> (ScopeId, bool) {
        let mut blockers = membership.map(|GroupId(group)| self.groups[group].blockers.clone()).unwrap_or_default();
        match (blockers.binary_search(&scope), *membership) {
            (Ok(_), Some(GroupId(id))) => {
                self.change(id, |group| (group.parked_on, group.bounces) = (scope, group.bounces + 1));
                return (scope, self.groups[id].bounces > 1);
            }
            (Ok(position) | Err(position), _) => blockers.insert(position, scope),
        }
        membership.map(|membership| self.leave(ticket, cost, membership));
        let id = *self.by_blockers.entry(blockers.clone()).or_insert_with(|| {
            self.groups.insert(Group {
                blockers,
                tickets: BTreeSet::new(),
                units: Units::default(),
                parked_on: scope,
                bounces: 0,
            })
        });
        self.change(id, |group| {
            group.tickets.insert(ticket);
            group.units[ticket.rank()] += u64::from(cost);
        });
        *membership = Some(GroupId(id));
        (self.groups[id].parked_on, false)
    }

    /// Returns the line that it was the head of, if it was.
    pub fn leave(&mut self, ticket: Ticket, cost: u32, GroupId(id): GroupId) -> Option<ScopeId> {
        let scope = self.groups[id].parked_on;
        let was_head = self.head(scope) == Some(ticket);
        self.change(id, |group| {
            group.tickets.remove(&ticket);
            group.units[ticket.rank()] -= u64::from(cost);
            group.bounces *= u32::from(!was_head);
        });
        if self.groups[id].tickets.is_empty() {
            self.by_blockers.remove(&self.groups.remove(id).blockers);
        }
        was_head.then_some(scope)
    }

    /// Takes a group out of its line, changes it, and puts it where it then belongs.
    fn change(&mut self, id: usize, change: impl FnOnce(&mut Group)) {
        let group = &mut self.groups[id];
        let before = group.parked_on;
        if let Some((&head, line)) = group.tickets.first().zip(self.lines.get_mut(&before)) {
            line.groups.remove(&(head, id));
            line.units.iter_mut().zip(group.units).for_each(|(total, units)| *total -= units);
        }
        change(group);
        if let Some(&head) = group.tickets.first() {
            let line = self.lines.entry(group.parked_on).or_default();
            line.groups.insert((head, id));
            line.units.iter_mut().zip(group.units).for_each(|(total, units)| *total += units);
        }
        if self.lines.get(&before).is_some_and(|line| line.groups.is_empty()) {
            self.lines.remove(&before);
        }
    }
}
