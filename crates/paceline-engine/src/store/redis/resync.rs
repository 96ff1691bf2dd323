//! What the store must be told after an outage: it has missed calls, and may have lost everything.

use ahash::{HashMap, HashSet};
use compact_str::CompactString;
use paceline_core::claim::{Claim, Part, QuotaId};
use paceline_core::limit::Limit;
use paceline_core::schedule::Used;

use super::call::Clocks;
use super::calls::Calls;
use super::names::{Names, Scope};
use crate::pacing::WeakTurns;
use crate::store::Counters;
use crate::store::memory::Copied;

#[derive(Default)]
pub(super) struct ResyncState {
    /// This node's copies of the enforced usage.
    pub copies: Vec<Counters>,
    /// For each of their quotas, its `shard_key`, and the slowest that each of its limits has been under any plan.
    quotas: HashMap<QuotaId, (Option<usize>, Vec<Limit>)>,
    pub pacers: Vec<WeakTurns>,
    /// While usage is being handed back, the keys that were charged alone meanwhile.
    pub missed: Option<HashSet<(QuotaId, CompactString)>>,
}

impl ResyncState {
    pub fn note_enforced(&mut self, counters: &Counters, claim: &Claim) {
        if !self.copies.iter().any(|copy| copy.is(counters)) {
            self.copies.push(counters.clone());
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

    pub fn note_taken_alone(&mut self, counters: &Counters, claim: &Claim) {
        self.note_enforced(counters, claim);
        for part in &claim.parts {
            self.note_changed_alone(part);
        }
    }

    pub fn note_changed_alone(&mut self, part: &Part) {
        if let Some(missed) = &mut self.missed {
            missed.insert((part.limit_set.id, part.key.clone()));
        }
    }

    pub fn note_paced(&mut self, turns: WeakTurns) {
        self.pacers.retain(WeakTurns::is_alive);
        self.pacers.push(turns);
    }

    pub fn enforced_calls(&self, keys: Vec<Copied>, names: &Names, clocks: Clocks) -> Calls {
        let mut calls = Calls::default();
        for (quota, key, usage) in keys {
            let Some((shard_key, limits)) = self.quotas.get(&quota) else { continue };
            let scope = Scope { is_paced: false, quota, shard_key: *shard_key, key };
            for counted in usage
                .counters()
                .iter()
                .filter_map(|counter| Some((limits.iter().find(|l| counter.counts(l))?, counter)))
            {
                calls.with(names, &scope).0.raise(names, &scope, counted, clocks);
            }
        }
        calls
    }
}

pub(super) fn paced_calls(used: Vec<Used>, names: &Names, clocks: Clocks) -> Calls {
    let mut calls = Calls::default();
    for (limit_set, key, usage, paused_until) in used {
        let scope = Scope::of(&Part::new(&limit_set, key, 0), true);
        let (call, _) = calls.with(names, &scope);
        call.pause(names, &scope, clocks.there(paused_until));
        usage.iter().for_each(|(limit, counter)| call.raise(names, &scope, (limit, counter), clocks));
    }
    calls
}
