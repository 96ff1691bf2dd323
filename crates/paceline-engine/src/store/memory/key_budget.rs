//! Admission control for new keys, which bounds the table's memory.
//!
//! Evicting a live key would reset its limits, so a full table refuses new keys instead. The budget counts the keys of
//! each owner, so that the owners with the most keys are refused first. [`fits_key_budget`] has the rule.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use paceline_core::claim::{Owner, fits_key_budget};

/// The number of per-owner counts. Owners that hash to the same slot share one count, which is rare at this size.
const SLOTS: usize = 1 << 14;

/// Counts the keys of proven owners. Each shard bounds the keys of unproven owners itself, by eviction.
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
        fits_key_budget(
            self.max.load(Relaxed),
            self.total.load(Relaxed),
            self.count_of(owner).load(Relaxed) as usize,
            keys,
        )
    }

    /// Counts `keys` new keys if there is room, and returns whether they may be inserted. An unproven owner's always
    /// may.
    pub fn try_add(&self, owner: Owner, keys: usize) -> bool {
        let fits = self.has_room(owner, keys);
        if fits {
            self.add(owner, keys);
        }
        fits || !owner.proven
    }

    /// Counts `keys` new keys, even past the bound.
    pub fn add(&self, owner: Owner, keys: usize) {
        if owner.proven {
            self.total.fetch_add(keys, Relaxed);
            self.count_of(owner).fetch_add(keys as u32, Relaxed);
        }
    }

    /// Stops counting one key.
    pub fn remove(&self, owner: Owner) {
        if owner.proven {
            self.total.fetch_sub(1, Relaxed);
            self.count_of(owner).fetch_sub(1, Relaxed);
        }
    }
}
