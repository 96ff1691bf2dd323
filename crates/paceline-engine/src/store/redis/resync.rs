//! What the store must be told after an outage: it has missed calls, and may have lost everything.

use ahash::{HashMap, HashSet};
use compact_str::CompactString;
use paceline_core::claim::{Claim, Part, QuotaId};
use paceline_core::limit::Limit;
use paceline_core::schedule::Used;

use super::batch::Batch;
use super::call::ClockPair;
use super::names::{KeyNames, Scope};
use crate::pacing::WeakTurns;
use crate::store::Counters;
use crate::store::memory::KeyUsage;

#[derive(Default)]
pub(super) struct ResyncState {
    /// This node's copies of the enforced usage.
    pub replicas: Vec<Counters>,
    /// For each of their quotas, its `shard_key`, and the slowest that each of its limits has been under any plan.
    quotas: HashMap<QuotaId, (Option<usize>, Vec<Limit>)>,
    pub pacers: Vec<WeakTurns>,
    /// While usage is being handed back, the keys that were charged alone meanwhile.
    pub dirty_keys: Option<HashSet<(QuotaId, CompactString)>>,
}

impl ResyncState {
    pub fn note_enforced(&mut self, counters: &Counters, claim: &Claim) {
        if !self.replicas.iter().any(|replica| replica.ptr_eq(counters)) {
            self.replicas.push(counters.clone());
        }
        for limit_set in claim.parts.iter().map(|part| part.limit_set) {
            let (shard_key, slowest) = self.quotas.entry(limit_set.id).or_default();
            *shard_key = limit_set.shard_key;
            for &limit in &limit_set.limits {
                match slowest.iter_mut().find(|known| known.shares_counter_with(&limit)) {
                    Some(known) if limit.quantity() < known.quantity() => *known = limit,
                    Some(_) => {}
                    None => slowest.push(limit),
                }
            }
        }
    }

    pub fn note_taken_locally(&mut self, counters: &Counters, claim: &Claim) {
        self.note_enforced(counters, claim);
        for part in &claim.parts {
            self.note_changed_locally(part);
        }
    }

    pub fn note_changed_locally(&mut self, part: &Part) {
        if let Some(dirty_keys) = &mut self.dirty_keys {
            dirty_keys.insert((part.limit_set.id, part.key.clone()));
        }
    }

    pub fn note_paced(&mut self, turns: WeakTurns) {
        self.pacers.retain(WeakTurns::is_alive);
        self.pacers.push(turns);
    }

    pub fn enforced_batch(&self, keys: Vec<KeyUsage>, names: &KeyNames, clocks: ClockPair) -> Batch {
        let mut batch = Batch::default();
        for (quota, key, usage) in keys {
            let Some((shard_key, limits)) = self.quotas.get(&quota) else { continue };
            let scope = Scope { is_paced: false, quota, shard_key: *shard_key, key };
            for counted in usage
                .counters()
                .iter()
                .filter_map(|counter| Some((limits.iter().find(|l| counter.counts(l))?, counter)))
            {
                batch.call_for(names, &scope).0.raise(names, &scope, counted, clocks);
            }
        }
        batch
    }
}

pub(super) fn paced_batch(used: Vec<Used>, names: &KeyNames, clocks: ClockPair) -> Batch {
    let mut batch = Batch::default();
    for (limit_set, key, usage, paused_until) in used {
        let scope = Scope::of(&Part::new(&limit_set, key, 0), true);
        let (call, _) = batch.call_for(names, &scope);
        call.pause(names, &scope, clocks.to_store(paused_until));
        usage.iter().for_each(|(limit, counter)| call.raise(names, &scope, (limit, counter), clocks));
    }
    batch
}
