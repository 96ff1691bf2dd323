//! The bounds on waiting requests. At one, the account that holds most loses its last in line.

use std::collections::{BTreeMap, BTreeSet};

use ahash::HashMap;

use super::{Bounds, Ticket};

#[derive(Default)]
pub(super) struct WaiterBounds {
    count: usize,
    bytes: usize,
    /// Each owner's total weight, and its waiters with theirs.
    owners: HashMap<u16, (usize, BTreeMap<Ticket, usize>)>,
    by_weight: BTreeSet<(usize, u16)>,
}

impl WaiterBounds {
    pub fn add(&mut self, owner: u16, ticket: Ticket, bytes: usize, bounds: &Bounds) {
        // A place weighs its share of the bytes, so that one measure serves both bounds.
        let weight = bytes + bounds.max_held_bytes.div_ceil(bounds.max_held.max(1));
        let (total, tickets) = self.owners.entry(owner).or_default();
        self.by_weight.remove(&(*total, owner));
        *total += weight;
        self.by_weight.insert((*total, owner));
        tickets.insert(ticket, weight);
        (self.count, self.bytes) = (self.count + 1, self.bytes + bytes);
    }

    pub fn remove(&mut self, owner: u16, ticket: Ticket, bytes: usize) {
        let (total, tickets) = self.owners.get_mut(&owner).expect("it was added");
        self.by_weight.remove(&(*total, owner));
        *total -= tickets.remove(&ticket).expect("it was added");
        if tickets.is_empty() {
            self.owners.remove(&owner);
        } else {
            self.by_weight.insert((*total, owner));
        }
        (self.count, self.bytes) = (self.count - 1, self.bytes - bytes);
    }

    /// The waiter that must go, if a bound is passed.
    pub fn to_shed(&self, bounds: &Bounds) -> Option<Ticket> {
        let (_, owner) =
            self.by_weight.last().filter(|_| self.count > bounds.max_held || self.bytes > bounds.max_held_bytes)?;
        self.owners[owner].1.last_key_value().map(|(&ticket, _)| ticket)
    }
}
