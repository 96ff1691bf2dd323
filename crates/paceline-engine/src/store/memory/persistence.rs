//! Saves the table to a journal and restores it, so that usage survives a restart.
//!
//! Saving is incremental: each shard tracks its dirty entries, and only one shard is locked at a time. Replaying the
//! saved changes in order rebuilds the usage, apart from units in flight, which end with the process.

use compact_str::CompactString;
use paceline_core::claim::{Owner, QuotaId};
use paceline_core::limit::Counter;
use paceline_core::time::{Mono, Now, Span};
use serde::{Deserialize, Serialize};

use super::{CounterTable, Entry};

/// A change to one key. Its fields are part of the state file's format.
#[derive(Debug, Serialize, Deserialize)]
pub struct SavedKey {
    quota: QuotaId,
    key: CompactString,
    /// The owner's `slot` and `proven`.
    owner: (u16, bool),
    full_at: Mono,
    /// Whether this change replaces all that was saved for the key before.
    replaces: bool,
    counters: smallvec::SmallVec<[Counter; 2]>,
}

impl SavedKey {
    /// Describes `entry` for a journal that already has its sliding windows' charges before `since`.
    fn of(entry: &Entry, since: Mono) -> Self {
        Self {
            quota: entry.quota,
            key: entry.key.clone(),
            owner: (entry.owner.slot, entry.owner.proven),
            full_at: entry.full_at(),
            replaces: entry.replaces_saved,
            counters: entry.usage.changes_since(since).collect(),
        }
    }
}

impl CounterTable {
    /// Returns a shard's changes since the last call, and a snapshot of the shard that is empty unless `with_snapshot`
    /// is set. Both are taken under one lock. The first call turns the shard's dirty tracking on.
    pub fn save(&self, shard: usize, with_snapshot: bool) -> (Vec<SavedKey>, Vec<SavedKey>) {
        let shard = &mut *self.shards[shard].0.lock();
        let mut changes = Vec::new();
        for position in shard.unsaved.replace(Vec::new()).unwrap_or_default() {
            if let Some(entry) = shard.entries.get_mut(position as usize).filter(|entry| entry.unsaved) {
                changes.push(SavedKey::of(entry, shard.saved_at));
                entry.unsaved = false;
                entry.replaces_saved = false;
            }
        }
        shard.saved_at = shard.latest;
        let snapshot = if with_snapshot {
            shard.entries.iter().map(|entry| SavedKey::of(entry, Mono(0))).collect()
        } else {
            Vec::new()
        };
        (changes, snapshot)
    }

    /// Replays a change that was saved at `then`. `setback` is how far the wall clock has been set back since.
    pub fn restore(&self, saved: SavedKey, then: Now, setback: Span, now: Now) {
        // Monotonic time has a new origin in each process, so saved times are translated by way of the wall clock.
        let offset = |clocks: Now| i128::from(clocks.wall.0) - i128::from(clocks.mono.0);
        let correction = offset(then) - offset(now) - i128::from(setback.0);
        let shift = |time: Mono| Mono((i128::from(time.0) + correction).clamp(0, u64::MAX.into()) as u64);

        let hash = self.hasher.hash(saved.quota, &saved.key);
        let owner = Owner { slot: saved.owner.0, proven: saved.owner.1 };
        let full_at = self.refills.read().full_at(saved.quota, &saved.counters, saved.full_at);
        let mut shard = self.lock(hash);
        let position = match shard.find(hash, saved.quota, &saved.key) {
            Some(position) => position,
            None if shift(full_at) <= now.mono => return,
            None => {
                self.key_budget.add(owner, 1);
                shard.insert(hash, Entry::new(saved.quota, saved.key, owner), &self.hasher)
            }
        };
        shard.promote(position, owner, &self.key_budget);
        let entry = &mut shard.entries[position];
        if saved.replaces {
            entry.usage.clear();
        }
        for counter in &saved.counters {
            entry.usage.restore(counter, shift, now);
        }
        entry.keep_until(shift(saved.full_at).max(entry.usage.last_window_end()));
    }
}
