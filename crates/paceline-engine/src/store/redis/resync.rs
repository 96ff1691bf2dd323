//! The bookkeeping that a resync needs, and the batches that it sends.
//!
//! A replica holds usage but not limits, and the store does not own the replicas or the pacers. This module records all
//! three while the node runs, so that `recovery.rs` can restore every counter in Redis after an outage.

use ahash::{HashMap, HashSet};
use compact_str::CompactString;
use paceline_core::claim::{Claim, Part, QuotaId};
use paceline_core::limit::Limit;
use paceline_core::schedule::ScopeUsage;

use super::batch::Batch;
use super::clock_pair::ClockPair;
use super::names::{KeyNames, Scope};
use crate::pacing::WeakTurns;
use crate::store::Counters;
use crate::store::memory::KeyUsage;

#[derive(Default)]
pub(super) struct ResyncState {
    /// This node's replicas of the enforced usage.
    pub replicas: Vec<Counters>,
    quotas: HashMap<QuotaId, KnownQuota>,
    pub pacers: Vec<WeakTurns>,
    /// During a resync, the keys that have changed locally since the current pass began. Otherwise `None`.
    pub dirty_keys: Option<HashSet<(QuotaId, CompactString)>>,
}

/// The facts about an enforced quota that are needed to write its counters to Redis.
#[derive(Default)]
struct KnownQuota {
    shard_key: Option<usize>,
    /// For each counter, the limit with the lowest quantity that any claim has had, under any plan.
    slowest_limits: Vec<Limit>,
}

impl ResyncState {
    /// Records the replica and the quotas of an enforced claim.
    pub fn note_enforced(&mut self, counters: &Counters, claim: &Claim) {
        if !self.replicas.iter().any(|replica| replica.ptr_eq(counters)) {
            self.replicas.push(counters.clone());
        }
        for limit_set in claim.parts.iter().map(|part| part.limit_set) {
            let KnownQuota { shard_key, slowest_limits } = self.quotas.entry(limit_set.id).or_default();
            *shard_key = limit_set.shard_key;
            for &limit in &limit_set.limits {
                match slowest_limits.iter_mut().find(|known| known.shares_counter_with(&limit)) {
                    Some(known) if limit.quantity() < known.quantity() => *known = limit,
                    Some(_) => {}
                    None => slowest_limits.push(limit),
                }
            }
        }
    }

    /// Records a claim that the replica decided during an outage.
    pub fn note_taken_locally(&mut self, counters: &Counters, claim: &Claim) {
        self.note_enforced(counters, claim);
        for part in &claim.parts {
            self.note_changed_locally(part);
        }
    }

    /// Marks a key dirty, if a resync is running. A resync that starts later sends every key anyway.
    pub fn note_changed_locally(&mut self, part: &Part) {
        if let Some(dirty_keys) = &mut self.dirty_keys {
            dirty_keys.insert((part.limit_set.id, part.key.clone()));
        }
    }

    /// Registers a pacer, and forgets the pacers that have been dropped.
    pub fn note_paced(&mut self, turns: WeakTurns) {
        self.pacers.retain(WeakTurns::is_alive);
        self.pacers.push(turns);
    }

    /// Builds a batch that raises the enforced counters in Redis to the usage of `keys`.
    pub fn enforced_batch(&self, keys: Vec<KeyUsage>, names: &KeyNames, clocks: ClockPair) -> Batch {
        let mut batch = Batch::default();
        for KeyUsage { quota, key, usage } in keys {
            let Some(known) = self.quotas.get(&quota) else { continue };
            let scope = Scope { is_paced: false, quota, shard_key: known.shard_key, key };
            for counter in usage.counters() {
                if let Some(limit) = known.slowest_limits.iter().find(|limit| counter.counts(limit)) {
                    batch.call_for(names, &scope).raise(names, &scope, limit, counter, clocks);
                }
            }
        }
        batch
    }
}

/// Builds a batch that raises the paced counters and the pauses in Redis to those in `used`.
pub(super) fn paced_batch(used: Vec<ScopeUsage>, names: &KeyNames, clocks: ClockPair) -> Batch {
    let mut batch = Batch::default();
    for ScopeUsage { limit_set, key, usage, paused_until } in used {
        let scope = Scope::of(&Part::new(&limit_set, key, 0), true);
        let call = batch.call_for(names, &scope);
        call.pause(names, &scope, clocks.to_store(paused_until));
        for (limit, counter) in &usage {
            call.raise(names, &scope, limit, counter, clocks);
        }
    }
    batch
}
