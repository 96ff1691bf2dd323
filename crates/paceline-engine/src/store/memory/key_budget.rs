//! Who may add a key when the table is full.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use paceline_core::claim::{Owner, has_room};

/// Owners that share a slot share its fate, which at this size is rare.
const SLOTS: usize = 1 << 14;

/// Counts the keys of proven owners. The others are bounded by eviction, in each shard.
pub(super) struct KeyBudget {
    max: AtomicUsize,
    total: AtomicUsize,
    per_owner: Box<[AtomicU32]>,
}

impl KeyBudget {
    pub fn new(max: usize) -> Self {
        Self { max: max.into(), total: 0.into(), per_owner: (0..SLOTS).map(|_| 0.into()).collect() }
    }

    pub fn set_max(&self, max: usize) {
        self.max.store(max, Relaxed);
    }

    fn count_of(&self, owner: Owner) -> &AtomicU32 {
        &self.per_owner[usize::from(owner.slot) % SLOTS]
    }

    pub fn has_room(&self, owner: Owner, keys: usize) -> bool {
        has_room(self.max.load(Relaxed), self.total.load(Relaxed), self.count_of(owner).load(Relaxed) as usize, keys)
    }

    pub fn try_add(&self, owner: Owner, keys: usize) -> bool {
        let fits = self.has_room(owner, keys);
        if fits {
            self.add(owner, keys);
        }
        fits || !owner.proven
    }

    pub fn add(&self, owner: Owner, keys: usize) {
        if owner.proven {
            self.total.fetch_add(keys, Relaxed);
            self.count_of(owner).fetch_add(keys as u32, Relaxed);
        }
    }

    pub fn remove(&self, owner: Owner) {
        if owner.proven {
            self.total.fetch_sub(1, Relaxed);
            self.count_of(owner).fetch_sub(1, Relaxed);
        }
    }
}
