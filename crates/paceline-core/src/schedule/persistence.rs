//! Saves and restores the pacing state that must survive a restart: the usage of long limits, and long pauses.
//!
//! The upstream does not forget when paceline restarts, so a restart must not hand out a fresh quota or lift a pause.
//! Saving is an incremental checkpoint. A dirty bit marks each scope that may have changed, and a sliding window saves
//! only its new charges, so the cost of saving follows the traffic and not the number of scopes.

use compact_str::CompactString;
use serde::{Deserialize, Serialize};

use super::{Scheduler, ScopeId};
use crate::claim::{Claim, Owner, Part, QuotaId};
use crate::limit::Counter;
use crate::plans::Plans;
use crate::policy::Policy;
use crate::time::{Mono, Now, Span};

/// The saved state of one scope. Its fields are part of the state file's format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedScope {
    quota: QuotaId,
    key: CompactString,
    paused_until: Mono,
    counters: Vec<Counter>,
}

impl SavedScope {
    /// Returns the quota and the key values that identify the scope.
    pub fn name(&self) -> (QuotaId, CompactString) {
        (self.quota, self.key.clone())
    }

    /// Merges this record with the `earlier` record that the same process saved for the scope. This record replaces the
    /// earlier record, except that a sliding window's newer charges are appended to its earlier charges.
    #[must_use]
    pub fn after(mut self, earlier: Self) -> Self {
        for earlier_counter in earlier.counters {
            let Counter::Sliding { seconds: earlier_seconds, log: mut merged } = earlier_counter else { continue };
            for counter in &mut self.counters {
                if let Counter::Sliding { seconds, log } = counter
                    && *seconds == earlier_seconds
                    && log.has_predecessors()
                {
                    merged.append(log, |time| time);
                    std::mem::swap(log, &mut merged);
                }
            }
        }
        self
    }
}

/// A bit set of the scopes that may have changed since they were last saved.
#[derive(Default)]
pub(super) struct DirtyScopes(Vec<u64>);

impl DirtyScopes {
    pub fn add(&mut self, id: ScopeId) {
        let index = id / 64;
        if index >= self.0.len() {
            self.0.resize(index + 1, 0);
        }
        self.0[index] |= 1 << (id % 64);
    }

    /// Clears a scope's bit, and returns whether the bit was set.
    fn take(&mut self, id: ScopeId) -> bool {
        let Some(word) = self.0.get_mut(id / 64) else { return false };
        let bit = 1 << (id % 64);
        let was_set = *word & bit != 0;
        *word &= !bit;
        was_set
    }
}

impl<T> Scheduler<T> {
    /// Returns the records to save for one `batch` of a scan, or `None` past the last batch. The records are a full
    /// snapshot if `everything` is set, and otherwise only what may have changed since the last save.
    pub fn save(&mut self, batch: usize, everything: bool, now: Now) -> Option<Vec<SavedScope>> {
        let mut records = Vec::new();
        for id in self.batch_ids(batch)? {
            let is_dirty = self.dirty.take(id);
            if (is_dirty || everything)
                && let Some(record) = self.save_scope(id, everything, now)
            {
                records.push(record);
            }
        }
        Some(records)
    }

    /// Returns the record of one scope, or `None` if the journal needs no record for the scope.
    fn save_scope(&mut self, id: ScopeId, everything: bool, now: Now) -> Option<SavedScope> {
        let scope = self.scopes.get_mut(id)?;
        // The waiters and grants that pin a scope can change it without marking it, so a pinned scope stays dirty.
        if scope.pins > 0 {
            self.dirty.add(id);
        }
        let since = if everything { Mono(0) } else { scope.saved_at.unwrap_or_default() };
        let paused_until = scope.closed_until();
        let counters = scope.gates.changes_since(since);
        let has_state = paused_until > now.mono + Span::SECOND || !counters.is_empty();
        let was_saved = scope.saved_at.is_some();
        scope.saved_at = has_state.then_some(now.mono);
        // A scope that was saved before needs one more record, to overwrite a pause that has been lifted.
        if !has_state && !was_saved {
            return None;
        }
        let quota = scope.limit_set.as_ref()?.id;
        Some(SavedScope { quota, key: scope.key.clone(), paused_until, counters })
    }

    /// Restores a scope that was saved at `then`. The wall clock says how much time has passed since. If the wall clock
    /// has been set back, no time is taken to have passed.
    pub fn restore(&mut self, saved: SavedScope, policy: &Policy, plans: &Plans, then: Now, now: Now) {
        let Some(quota) = policy.quotas.iter().find(|quota| quota.base.id == saved.quota) else { return };
        let then_on_this_clock = now.mono - (now.wall - then.wall);
        // Subtraction saturates, so one of the two differences is always zero.
        let shift = |time: Mono| then_on_this_clock + (time - then.mono) - (then.mono - time);
        let limit_set = policy.limit_set_of_counter(quota, &saved.key, plans);
        let claim = Claim::single(Owner::named("", true), Part::new(limit_set, saved.key, 0));
        let Some(demands) = self.pin_scopes(&claim, false, now) else { return };
        // The first demand is the global scope's.
        let id = demands[1].scope;
        let scope = &mut self.scopes[id];
        scope.pause(shift(saved.paused_until), self.bounds.max_pause, now.mono);
        // The next save writes the scope in full, with this process's times.
        scope.saved_at = Some(Mono(0));
        for counter in &saved.counters {
            scope.gates.restore(counter, self.refills.limits(saved.quota), shift, now);
        }
        self.unpin(id, now);
    }
}
