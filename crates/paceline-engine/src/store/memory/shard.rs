//! One shard of the table: the keys that share a lock.
//!
//! The layout is that of an index map. Entries are stored contiguously in a vector, and the hash table holds only their
//! positions. An empty bucket then costs four bytes instead of a whole entry, and a sweep reads memory sequentially. A
//! removal moves the last entry into the gap, so a position is valid only until the next removal.

use compact_str::CompactString;
use hashbrown::HashTable;
use paceline_core::claim::{Owner, QuotaId};
use paceline_core::limit::Usage;
use paceline_core::time::{Mono, Span};

use super::{CounterTable, KeyBudget, KeyHasher};

/// The cap on the keys of unproven credentials in one shard. All shards together hold about 130,000, or 20 MB.
const MAX_UNPROVEN: usize = 512;

/// The counters of one key under one quota.
pub(super) struct Entry {
    pub key: CompactString,
    pub usage: Usage,
    pub quota: QuotaId,
    /// The monotonic second by which all of the counters are full again. The entry is not swept before then.
    full_at: u32,
    pub owner: Owner,
    /// The dirty flag, which is set if the entry has changed since it was last saved.
    pub unsaved: bool,
    /// Whether the next save must replace the key's earlier records in the journal, because the key is new or was
    /// reset.
    pub replaces_saved: bool,
}

// An entry's size decides the memory that each key costs.
const _: () = assert!(size_of::<Entry>() <= 88);

impl Entry {
    pub fn new(quota: QuotaId, key: CompactString, owner: Owner) -> Self {
        Self { key, usage: Usage::default(), quota, full_at: 0, owner, unsaved: false, replaces_saved: false }
    }

    pub fn full_at(&self) -> Mono {
        Mono(0) + Span::secs(self.full_at.into())
    }

    /// Keeps the entry from being swept before `time`.
    #[inline]
    pub fn keep_until(&mut self, time: Mono) {
        self.full_at = self.full_at.max((time - Mono(0)).ceil_secs().try_into().unwrap_or(u32::MAX));
    }
}

#[derive(Default)]
pub(super) struct Shard {
    /// The position in `entries` of each key.
    index: HashTable<u32>,
    pub entries: Vec<Entry>,
    /// The latest time that the shard has seen. No decision uses an earlier time, so counters never go back in time.
    pub latest: Mono,
    /// The positions of the dirty entries, or `None` if the table is not being saved. Removals leave stale positions.
    pub unsaved: Option<Vec<u32>>,
    /// The time up to which the journal has the charges of this shard's sliding windows.
    pub saved_at: Mono,
    /// The number of entries whose owner is unproven.
    unproven: usize,
    /// The position at which round-robin eviction resumes.
    next_victim: usize,
}

impl Shard {
    /// Returns the position of a key's entry.
    #[inline(always)]
    pub fn find(&self, hash: u64, quota: QuotaId, key: &str) -> Option<usize> {
        let matches = |entry: &Entry| entry.quota == quota && same_key(entry.key.as_bytes(), key.as_bytes());
        self.index.find(hash, |&position| matches(&self.entries[position as usize])).map(|&position| position as usize)
    }

    /// Marks an entry dirty, and keeps it until `full_at` at least.
    #[inline(always)]
    pub fn mark_changed(&mut self, position: usize, full_at: Mono) {
        let entry = &mut self.entries[position];
        entry.keep_until(full_at);
        if let Some(unsaved) = &mut self.unsaved
            && !std::mem::replace(&mut entry.unsaved, true)
        {
            unsaved.push(position as u32);
        }
    }

    /// Transfers an unproven entry to a proven owner, which makes it safe from eviction, if the key budget allows.
    pub fn promote(&mut self, position: usize, owner: Owner, key_budget: &KeyBudget) {
        if owner.proven && !self.entries[position].owner.proven && key_budget.try_add(owner, 1) {
            self.entries[position].owner = owner;
            self.unproven -= 1;
            self.mark_changed(position, Mono(0));
        }
    }

    /// Returns whether inserting another unproven key would cause an eviction.
    pub fn is_at_unproven_cap(&self) -> bool {
        self.unproven >= MAX_UNPROVEN
    }

    /// Inserts an entry and returns its position. This may evict an unproven entry, and so move another entry.
    pub fn insert(&mut self, hash: u64, mut entry: Entry, hasher: &KeyHasher) -> usize {
        entry.replaces_saved = self.unsaved.is_some();
        if !entry.owner.proven {
            if self.is_at_unproven_cap() {
                self.evict_unproven(hasher);
            }
            self.unproven += 1;
        }
        let position = self.entries.len();
        self.entries.push(entry);
        self.index.insert_unique(hash, position as u32, |&position| hash_at(&self.entries, position, hasher));
        position
    }

    /// Evicts the next unproven entry that has no units in flight, if there is such an entry.
    fn evict_unproven(&mut self, hasher: &KeyHasher) {
        let count = self.entries.len();
        let mut positions = (0..count).map(|step| (self.next_victim + step) % count);
        let is_evictable = |entry: &Entry| !entry.owner.proven && !entry.usage.has_in_flight();
        if let Some(victim) = positions.find(|&position| is_evictable(&self.entries[position])) {
            self.next_victim = victim + 1;
            self.remove(victim, hasher);
        }
    }

    /// Removes an entry, and moves the last entry into its position.
    fn remove(&mut self, position: usize, hasher: &KeyHasher) -> Entry {
        let position = position as u32;
        let last = self.entries.len() as u32 - 1;
        if let Ok(found) = self.index.find_entry(hash_at(&self.entries, position, hasher), |&other| other == position) {
            found.remove();
        }
        if let Some(moved) = self.index.find_mut(hash_at(&self.entries, last, hasher), |&other| other == last) {
            *moved = position;
            if let Some(unsaved) = self.unsaved.as_mut().filter(|_| self.entries[last as usize].unsaved) {
                unsaved.push(position);
            }
        }
        let entry = self.entries.swap_remove(position as usize);
        self.unproven -= usize::from(!entry.owner.proven);
        entry
    }

    /// Removes the entries whose counters are full again, and frees spare capacity. An entry stays while it has units
    /// in flight, or while the journal has yet to learn that its earlier records are void.
    pub fn sweep(&mut self, now: Mono, CounterTable { hasher, key_budget, refills, .. }: &CounterTable) {
        self.latest = self.latest.max(now);
        let refills = refills.read();
        // The loop runs backwards, so that a removal moves only an entry that has already been checked.
        for position in (0..self.entries.len()).rev() {
            let entry = &self.entries[position];
            let has_refilled = || refills.full_at(entry.quota, entry.usage.counters(), entry.full_at()) <= now;
            if entry.full_at() <= now && !entry.replaces_saved && !entry.usage.has_in_flight() && has_refilled() {
                key_budget.remove(self.remove(position, hasher).owner);
            }
        }
        if self.entries.capacity() > 4 * self.entries.len() + 16 {
            self.entries.shrink_to(2 * self.entries.len());
            self.index.shrink_to(self.entries.capacity(), |&position| hash_at(&self.entries, position, hasher));
        }
    }
}

/// Recomputes an entry's hash, which is not stored, to save memory.
fn hash_at(entries: &[Entry], position: u32, hasher: &KeyHasher) -> u64 {
    let entry = &entries[position as usize];
    hasher.hash(entry.quota, &entry.key)
}

/// Compares two keys. Most keys are 8 to 16 bytes long, and for those, comparing two overlapping words is faster than
/// calling `memcmp`.
#[inline(always)]
fn same_key(a: &[u8], b: &[u8]) -> bool {
    let ends = |key: &[u8]| key.first_chunk::<8>().copied().zip(key.last_chunk::<8>().copied());
    a.len() == b.len() && if (8..=16).contains(&a.len()) { ends(a) == ends(b) } else { a == b }
}
