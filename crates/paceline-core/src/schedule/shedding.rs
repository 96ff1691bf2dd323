//! Fair load shedding for waiting requests.
//!
//! Waiters hold memory, so their number and their total size are bounded. Refusing the newest request at a bound would
//! let one account fill the lines and lock the other accounts out. Instead, the account that holds the most loses the
//! waiter that is last in its order.

use std::collections::{BTreeMap, BTreeSet};

use ahash::HashMap;

use super::{Bounds, Ticket};

/// The memory that one waiter holds, and the account that it is counted against.
#[derive(Clone, Copy)]
pub(super) struct Footprint {
    pub owner: u16,
    pub bytes: usize,
}

/// Tracks the waiters against `max_held` and `max_held_bytes`.
#[derive(Default)]
pub(super) struct WaiterBounds {
    count: usize,
    bytes: usize,
    owners: HashMap<u16, OwnerWaiters>,
    /// The owners, ordered by their total weight.
    by_weight: BTreeSet<(usize, u16)>,
}

/// The waiters of one owner.
#[derive(Default)]
struct OwnerWaiters {
    total_weight: usize,
    weights: BTreeMap<Ticket, usize>,
}

impl WaiterBounds {
    pub fn add(&mut self, ticket: Ticket, Footprint { owner, bytes }: Footprint, bounds: &Bounds) {
        // A waiter weighs its own bytes plus an equal share of the byte bound, so that one measure serves both bounds.
        let weight = bytes + bounds.max_held_bytes.div_ceil(bounds.max_held.max(1));
        let waiters = self.owners.entry(owner).or_default();
        self.by_weight.remove(&(waiters.total_weight, owner));
        waiters.total_weight += weight;
        self.by_weight.insert((waiters.total_weight, owner));
        waiters.weights.insert(ticket, weight);
        self.count += 1;
        self.bytes += bytes;
    }

    pub fn remove(&mut self, ticket: Ticket, Footprint { owner, bytes }: Footprint) {
        let waiters = self.owners.get_mut(&owner).expect("the owner has a waiter");
        self.by_weight.remove(&(waiters.total_weight, owner));
        waiters.total_weight -= waiters.weights.remove(&ticket).expect("the waiter was added");
        if waiters.weights.is_empty() {
            self.owners.remove(&owner);
        } else {
            self.by_weight.insert((waiters.total_weight, owner));
        }
        self.count -= 1;
        self.bytes -= bytes;
    }

    /// Returns the waiter to refuse next, if either bound is exceeded.
    pub fn to_shed(&self, bounds: &Bounds) -> Option<Ticket> {
        if self.count <= bounds.max_held && self.bytes <= bounds.max_held_bytes {
            return None;
        }
        let (_, heaviest_owner) = self.by_weight.last()?;
        self.owners[heaviest_owner].weights.last_key_value().map(|(&ticket, _)| ticket)
    }
}
