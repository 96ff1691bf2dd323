//! Uses the table as one node's replica of the counters in Redis.
//!
//! Every reply from Redis is copied into the table, so that during an outage the node can go on deciding from the usage
//! that it last saw. After the outage, the resync reads the table to restore that usage in Redis.

use compact_str::CompactString;
use paceline_core::claim::{Claim, Owner, Part, QuotaId};
use paceline_core::limit::{Counter, Usage};
use paceline_core::time::{Mono, Span};

use super::{CounterTable, Entry};

/// A snapshot of one key's usage.
pub(crate) struct KeyUsage {
    pub quota: QuotaId,
    pub key: CompactString,
    pub usage: Usage,
}

/// Whether the table has room for a claim's new keys. The variants are ordered from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum KeyCapacity {
    Available,
    /// The claim's credential is unproven, and a new key would evict another unproven key.
    ByEvicting,
    /// The key budget refuses the claim's owner.
    Exhausted,
}

impl CounterTable {
    /// Checks for room for a claim's new keys. The replica's bound on keys also bounds the keys in Redis.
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

    /// Copies the usage that Redis has `stored` for one part of a claim. The replica counts only this node's units in
    /// flight, which grow by `in_flight`.
    pub(crate) fn replicate(
        &self,
        Part { limit_set, key, .. }: &Part,
        owner: Owner,
        stored: &Usage,
        in_flight: u64,
        now: Mono,
    ) {
        let resets = limit_set.limits.iter().zip(stored.counters()).map(|(limit, counter)| counter.reset(limit, now));
        let full_in = resets.max().unwrap_or_default();
        let hash = self.hasher.hash(limit_set.id, key);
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
        shard.entries[position].usage.sync_from_store(stored, in_flight);
        shard.latest = shard.latest.max(now);
        shard.mark_changed(position, now + full_in);
    }

    /// Returns the current usage of every key in one shard.
    pub(crate) fn snapshot_shard(&self, shard: usize) -> Vec<KeyUsage> {
        let now = self.clock.now().mono;
        self.shards[shard].0.lock().entries.iter().map(|entry| snapshot(entry, now)).collect()
    }

    /// Returns the current usage of one key, if the table has the key.
    pub(crate) fn snapshot_key(&self, quota: QuotaId, key: &str) -> Option<KeyUsage> {
        let hash = self.hasher.hash(quota, key);
        let now = self.clock.now().mono;
        let shard = self.lock(hash);
        let position = shard.find(hash, quota, key)?;
        Some(snapshot(&shard.entries[position], now))
    }
}

fn snapshot(entry: &Entry, now: Mono) -> KeyUsage {
    let usage = entry.usage.counters().iter().map(|counter: &Counter| counter.without_expired(now)).collect();
    KeyUsage { quota: entry.quota, key: entry.key.clone(), usage }
}
