//! One lock's worth of keys.
//!
//! Entries lie side by side, and the hash table holds only their places. Its empty buckets then cost four bytes each
//! instead of a whole entry, and sweeping reads memory in order.

use compact_str::CompactString;
use hashbrown::HashTable;
use paceline_core::claim::{Owner, QuotaId};
use paceline_core::limit::Usage;
use paceline_core::time::{Mono, Span};

use super::{KeyBudget, KeyHasher, Memory};

/// The keys of unproven credentials in one shard: about 130,000 in all, or 20 MB.
const MAX_UNPROVEN: usize = 512;

pub(super) struct Entry {
    pub key: CompactString,
    pub usage: Usage,
    pub quota: QuotaId,
    /// The second by which all its counters are whole again.
    full_at: u32,
    pub owner: Owner,
    pub unsaved: bool,
    /// Whether what was saved before no longer counts.
    pub replaces_saved: bool,
}

const _: () = assert!(size_of::<Entry>() <= 88);

impl Entry {
    pub fn new(quota: QuotaId, key: CompactString, owner: Owner) -> Self {
        Self { key, usage: Usage::default(), quota, full_at: 0, owner, unsaved: false, replaces_saved: false }
    }

    pub fn full_at(&self) -> Mono {
        Mono(0) + Span::secs(self.full_at.into())
    }

    #[inline]
    pub fn keep_until(&mut self, time: Mono) {
        self.full_at = self.full_at.max((time - Mono(0)).ceil_secs().try_into().unwrap_or(u32::MAX));
    }
}

#[derive(Default)]
pub(super) struct Shard {
    index: HashTable<u32>,
    pub entries: Vec<Entry>,
    /// No decision here is made at an earlier time.
    pub latest: Mono,
    /// The places of the entries that changed since `saved_at`, if anyone saves them. Some may be stale.
    pub unsaved: Option<Vec<u32>>,
    pub saved_at: Mono,
    unproven: usize,
    next_victim: usize,
}

impl Shard {
    #[inline(always)]
    pub fn find(&self, hash: u64, quota: QuotaId, key: &str) -> Option<usize> {
        let matches = |entry: &Entry| entry.quota == quota && same_key(entry.key.as_bytes(), key.as_bytes());
        self.index.find(hash, |&position| matches(&self.entries[position as usize])).map(|&position| position as usize)
    }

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

    /// Hands an unproven entry to a proven owner, if there is room.
    pub fn promote(&mut self, position: usize, owner: Owner, key_budget: &KeyBudget) {
        if owner.proven && !self.entries[position].owner.proven && key_budget.try_add(owner, 1) {
            self.entries[position].owner = owner;
            self.unproven -= 1;
            self.mark_changed(position, Mono(0));
        }
    }

    /// Whether another unproven key would evict one.
    pub fn is_at_unproven_cap(&self) -> bool {
        self.unproven >= MAX_UNPROVEN
    }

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

    fn evict_unproven(&mut self, hasher: &KeyHasher) {
        let count = self.entries.len();
        let mut positions = (0..count).map(|step| (self.next_victim + step) % count);
        let is_evictable = |entry: &Entry| !entry.owner.proven && !entry.usage.is_busy();
        if let Some(victim) = positions.find(|&position| is_evictable(&self.entries[position])) {
            self.next_victim = victim + 1;
            self.remove(victim, hasher);
        }
    }

    fn remove(&mut self, position: usize, hasher: &KeyHasher) -> Entry {
        let (position, last) = (position as u32, self.entries.len() as u32 - 1);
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

    pub fn sweep(&mut self, now: Mono, Memory { hasher, key_budget, refills, .. }: &Memory) {
        self.latest = self.latest.max(now);
        let refills = refills.read();
        for position in (0..self.entries.len()).rev() {
            let entry = &self.entries[position];
            let has_refilled = || refills.full_at(entry.quota, entry.usage.counters(), entry.full_at()) <= now;
            if entry.full_at() <= now && !entry.replaces_saved && !entry.usage.is_busy() && has_refilled() {
                key_budget.remove(self.remove(position, hasher).owner);
            }
        }
        if self.entries.capacity() > 4 * self.entries.len() + 16 {
            self.entries.shrink_to(2 * self.entries.len());
            self.index.shrink_to(self.entries.capacity(), |&position| hash_at(&self.entries, position, hasher));
        }
    }
}

fn hash_at(entries: &[Entry], position: u32, hasher: &KeyHasher) -> u64 {
    let entry = &entries[position as usize];
    hasher.hash(entry.quota, &entry.key)
}

/// Most keys are 8 to 16 bytes long. Two overlapping words compare those sooner than a call to `memcmp` returns.
#[inline(always)]
fn same_key(a: &[u8], b: &[u8]) -> bool {
    let ends = |key: &[u8]| key.first_chunk::<8>().copied().zip(key.last_chunk::<8>().copied());
    a.len() == b.len() && if (8..=16).contains(&a.len()) { ends(a) == ends(b) } else { a == b }
}
