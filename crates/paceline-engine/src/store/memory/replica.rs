//! The table as one node's copy of a shared store, from which it decides while that is away.

use compact_str::CompactString;
use paceline_core::claim::{Claim, Owner, Part, QuotaId};
use paceline_core::limit::{Counter, Usage};
use paceline_core::time::{Mono, Span};

use super::{Entry, Memory};

pub(crate) type KeyUsage = (QuotaId, CompactString, Usage);

/// Whether there is room for a claim's new keys.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum KeyCapacity {
    Available,
    /// Its credential is unproven, and the room for those is full.
    ByEvicting,
    Exhausted,
}

impl Memory {
    /// The bound on this copy is also what bounds the store.
    pub(crate) fn capacity_for(&self, claim: &Claim) -> KeyCapacity {
        let capacity = |Part { limit_set, key, .. }: &Part| {
            let hash = self.hasher.hash(limit_set.id, key);
            let shard = self.lock(hash);
            match shard.find(hash, limit_set.id, key) {
                None if !claim.owner.proven && shard.is_at_unproven_cap() => KeyCapacity::ByEvicting,
                None if claim.owner.proven && !limit_set.shadow && !self.key_budget.has_room(claim.owner, 1) => {
                    KeyCapacity::Exhausted
                }
                _ => KeyCapacity::Available,
            }
        };
        claim
            .parts
            .iter()
            .filter(|part| !part.limit_set.limits.is_empty())
            .map(capacity)
            .max()
            .unwrap_or(KeyCapacity::Available)
    }

    /// Copies what the store has for one part of a claim, of which this node has just put `held` units in flight.
    pub(crate) fn replicate(
        &self,
        Part { limit_set, key, .. }: &Part,
        owner: Owner,
        stored: &Usage,
        in_flight: u64,
        now: Mono,
    ) {
        let resets = limit_set.limits.iter().zip(stored.counters()).map(|(limit, counter)| counter.reset(limit, now));
        let (full_in, hash) = (resets.max().unwrap_or_default(), self.hasher.hash(limit_set.id, key));
        let mut shard = self.lock(hash);
        let position = match shard.find(hash, limit_set.id, key) {
            Some(position) => position,
            None if full_in == Span::ZERO => return,
            None => {
                self.key_budget.add(owner, 1);
                shard.insert(hash, Entry::new(limit_set.id, key.clone(), owner), &self.hasher)
            }
        };
        shard.promote(position, owner, &self.key_budget);
        shard.entries[position].usage.follow(stored, in_flight);
        shard.latest = shard.latest.max(now);
        shard.mark_changed(position, now + full_in);
    }

    /// One shard's keys as they are now.
    pub(crate) fn snapshot_shard(&self, shard: usize) -> Vec<KeyUsage> {
        let now = self.clock.now().mono;
        self.shards[shard].0.lock().entries.iter().map(|entry| snapshot(entry, now)).collect()
    }

    /// One key as it is now.
    pub(crate) fn snapshot_key(&self, quota: QuotaId, key: &str) -> Option<KeyUsage> {
        let (hash, now) = (self.hasher.hash(quota, key), self.clock.now().mono);
        let shard = self.lock(hash);
        Some(snapshot(&shard.entries[shard.find(hash, quota, key)?], now))
    }
}

fn snapshot(entry: &Entry, now: Mono) -> KeyUsage {
    let usage = entry.usage.counters().iter().map(|counter: &Counter| counter.without_expired(now)).collect();
    (entry.quota, entry.key.clone(), usage)
}
