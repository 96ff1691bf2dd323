//! The table as one node's copy of a shared store, from which it decides while that is away.

use compact_str::CompactString;
use paceline_core::claim::{Claim, Owner, Part, QuotaId};
use paceline_core::limit::{Counter, Usage};
use paceline_core::time::{Mono, Span};

use super::{Entry, Memory};

pub(crate) type Copied = (QuotaId, CompactString, Usage);

/// Whether there is room for a claim's new keys.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fit {
    Yes,
    /// Its credential is unproven, and the room for those is full.
    ByEvicting,
    No,
}

impl Memory {
    /// The bound on this copy is also what bounds the store.
    pub(crate) fn fit(&self, claim: &Claim) -> Fit {
        let fit = |Part { limit_set, key, .. }: &Part| {
            let hash = self.hasher.hash(limit_set.id, key);
            let shard = self.lock(hash);
            match shard.find(hash, limit_set.id, key) {
                None if !claim.owner.proven && shard.is_crowded() => Fit::ByEvicting,
                None if claim.owner.proven && !limit_set.shadow && !self.key_budget.has(claim.owner, 1) => Fit::No,
                _ => Fit::Yes,
            }
        };
        claim.parts.iter().filter(|part| !part.limit_set.limits.is_empty()).map(fit).max().unwrap_or(Fit::Yes)
    }

    /// Copies what the store has for one part of a claim, of which this node has just put `held` units in flight.
    pub(crate) fn follow(&self, Part { limit_set, key, .. }: &Part, owner: Owner, seen: &Usage, held: u64, now: Mono) {
        let resets = limit_set.limits.iter().zip(seen.counters()).map(|(limit, counter)| counter.reset(limit, now));
        let (whole_in, hash) = (resets.max().unwrap_or_default(), self.hasher.hash(limit_set.id, key));
        let mut shard = self.lock(hash);
        let place = match shard.find(hash, limit_set.id, key) {
            Some(place) => place,
            None if whole_in == Span::ZERO => return,
            None => {
                self.key_budget.add(owner, 1);
                shard.insert(hash, Entry::new(limit_set.id, key.clone(), owner), &self.hasher)
            }
        };
        shard.adopt(place, owner, &self.key_budget);
        shard.entries[place].usage.follow(seen, held);
        shard.latest = shard.latest.max(now);
        shard.changed(place, now + whole_in);
    }

    /// One shard's keys as they are now.
    pub(crate) fn shard(&self, shard: usize) -> Vec<Copied> {
        let now = self.clock.now().mono;
        self.shards[shard].0.lock().entries.iter().map(|entry| copy(entry, now)).collect()
    }

    /// One key as it is now.
    pub(crate) fn key(&self, quota: QuotaId, key: &str) -> Option<Copied> {
        let (hash, now) = (self.hasher.hash(quota, key), self.clock.now().mono);
        let shard = self.lock(hash);
        Some(copy(&shard.entries[shard.find(hash, quota, key)?], now))
    }
}

fn copy(entry: &Entry, now: Mono) -> Copied {
    let usage = entry.usage.counters().iter().map(|counter: &Counter| counter.without_expired(now)).collect();
    (entry.quota, entry.key.clone(), usage)
}
