//! What a restart must not forget: the use of long limits, and long pauses.

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::{Scheduler, ScopeId};
use crate::claim::{Claim, Owner, Part, QuotaId};
use crate::limit::Counter;
use crate::plans::Plans;
use crate::policy::Policy;
use crate::time::{Mono, Now, Span};

/// One scope. Its fields are part of the state file's format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedScope {
    quota: QuotaId,
    key: CompactString,
    paused_until: Mono,
    counters: Vec<Counter>,
}

impl SavedScope {
    /// Tells one scope from another.
    pub fn name(&self) -> (QuotaId, CompactString) {
        (self.quota, self.key.clone())
    }

    /// Takes the place of what the same process saved `earlier`. Of a sliding window it has only the newer charges.
    #[must_use]
    pub fn after(mut self, earlier: Self) -> Self {
        for counter in earlier.counters {
            let Counter::Sliding { seconds, log: mut whole } = counter else { continue };
            for counter in &mut self.counters {
                if let Counter::Sliding { seconds: own, log } = counter
                    && *own == seconds
                    && log.has_predecessors()
                {
                    whole.append(log, |time| time);
                    std::mem::swap(log, &mut whole);
                }
            }
        }
        self
    }
}

/// A bit for each scope that may have changed since it was saved, so that saving costs what the traffic does.
#[derive(Default)]
pub(super) struct DirtyScopes(Vec<u64>);

impl DirtyScopes {
    pub fn add(&mut self, id: ScopeId) {
        self.0.resize(self.0.len().max(id / 64 + 1), 0);
        self.0[id / 64] |= 1 << (id % 64);
    }

    fn take(&mut self, id: ScopeId) -> bool {
        let bit = 1 << (id % 64);
        self.0.get_mut(id / 64).is_some_and(|word| std::mem::replace(word, *word & !bit) & bit != 0)
    }
}

impl<T> Scheduler<T> {
    /// What is worth saving of a `batch` of scopes: `everything`, or what may have changed. `None` past the last batch.
    pub fn save(&mut self, batch: usize, everything: bool, now: Now) -> Option<Vec<SavedScope>> {
        let saved = self.batch_ids(batch)?.filter_map(|id| {
            let scope = (self.dirty.take(id) || everything).then(|| self.scopes.get_mut(id))??;
            if scope.pins > 0 {
                self.dirty.add(id);
            }
            let since = scope.saved_at.filter(|_| !everything).unwrap_or_default();
            let (paused_until, counters) = (scope.closed_until(), scope.gates.changes_since(since));
            let is_worth_it = paused_until > now.mono + Span::SECOND || !counters.is_empty();
            // A pause that has been lifted must be written over.
            let was_saved = std::mem::replace(&mut scope.saved_at, is_worth_it.then_some(now.mono)).is_some();
            let quota = scope.limit_set.as_ref().filter(|_| is_worth_it || was_saved)?.id;
            Some(SavedScope { quota, key: scope.key.clone(), paused_until, counters })
        });
        Some(saved.collect())
    }

    /// Takes back what was saved at `then`. If the date has been set back since, no time has passed.
    pub fn restore(&mut self, saved: SavedScope, policy: &Policy, plans: &Plans, then: Now, now: Now) {
        let Some(quota) = policy.quotas.iter().find(|quota| quota.base.id == saved.quota) else { return };
        let then_here = now.mono - (now.wall - then.wall);
        let shift = |time: Mono| then_here + (time - then.mono) - (then.mono - time);
        let limit_set = policy.limit_set_of_counter(quota, &saved.key, plans);
        let claim = Claim::single(Owner::named("", true), Part::new(limit_set, saved.key, 0));
        let Some(id) = self.pin_scopes(&claim, false, now).map(|demands| demands[1].scope) else { return };
        let scope = &mut self.scopes[id];
        scope.pause(shift(saved.paused_until), self.bounds.max_pause, now.mono);
        scope.saved_at = Some(Mono(0));
        saved
            .counters
            .iter()
            .for_each(|counter| scope.gates.restore(counter, self.refills.limits(saved.quota), shift, now));
        self.unpin(id, now);
    }
}
