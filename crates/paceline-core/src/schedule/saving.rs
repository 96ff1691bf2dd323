//! What a restart must not forget: the use of long limits, and long pauses.

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::Scheduler;
use super::learn::BATCH;
use crate::claim::{Claim, Owner, Part, QuotaId};
use crate::limit::Counter;
use crate::policy::Policy;
use crate::time::{Mono, Now, Span};

/// One scope. Its fields are part of the state file's format.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedScope {
    quota: QuotaId,
    key: CompactString,
    paused_until: Mono,
    counters: Vec<Counter>,
}

impl<T> Scheduler<T> {
    /// The scopes worth saving among a `batch` of them; `None` past the last batch.
    pub fn save(&self, batch: usize, now: Now) -> Option<Vec<SavedScope>> {
        let ids = batch * BATCH..self.scopes.capacity().min((batch + 1) * BATCH);
        let saved = ids.clone().filter_map(|id| {
            let scope = self.scopes.get(id)?;
            let (paused_until, counters) = (scope.closed_until(), scope.gates.long_counters());
            let is_worth_it = paused_until > now.mono + Span::SECOND || !counters.is_empty();
            is_worth_it.then(|| {
                Some(SavedScope { quota: scope.allowance.as_ref()?.id, key: scope.key.clone(), paused_until, counters })
            })?
        });
        (!ids.is_empty()).then(|| saved.collect())
    }

    /// Takes back what was saved at `then`. If the date has been set back since, no time has passed.
    pub fn restore(&mut self, saved: SavedScope, policy: &Policy, then: Now, now: Now) {
        let Some(quota) = policy.quotas.iter().find(|quota| quota.base.id == saved.quota) else { return };
        let then_here = now.mono - (now.wall - then.wall);
        let shift = |time: Mono| then_here + (time - then.mono) - (then.mono - time);
        let parts = [Part { allowance: &quota.base, key: saved.key }].into_iter().collect();
        let Some(ids) = self.pin_scopes(&Claim { cost: 1, owner: Owner::named("", true), parts }, now) else { return };
        let scope = &mut self.scopes[ids[1]];
        scope.paused_until = scope.paused_until.max(shift(saved.paused_until));
        saved.counters.iter().for_each(|counter| scope.gates.restore(counter, shift, now));
        self.unpin(ids[1], now);
    }
}
