//! Creates, scans and evicts scopes.
//!
//! Key values come from requests, so the table of scopes must be bounded and must shrink again. Scopes are reference
//! counted: every waiter and every grant pins the scopes that it uses. A scope is evicted only when it has no pins and
//! its state has expired, so eviction never resets a limit or lifts a pause.

use std::ops::Range;

use smallvec::SmallVec;

use super::scope::Scope;
use super::{Demand, Demands, GLOBAL, Scheduler, ScopeId, Timer};
use crate::claim::{Claim, fits_key_budget};
use crate::time::Now;

/// How many scopes one call scans. The driver holds a lock during a call, and turns must not wait long for that lock.
const SCAN_BATCH: usize = 2_048;

impl<T> Scheduler<T> {
    /// Returns the ids in one batch of a scan, or `None` past the last batch. Some of the ids may be vacant.
    pub(super) fn batch_ids(&self, batch: usize) -> Option<Range<ScopeId>> {
        let start = batch * SCAN_BATCH;
        let end = self.scopes.capacity().min(start + SCAN_BATCH);
        (start < end).then_some(start..end)
    }

    /// Finds or creates a claim's scopes, and pins them. Returns `None` if the table has no room for the new scopes.
    ///
    /// The scopes adopt the claim's limits, unless `keeps_limits` is set and they have limits already.
    pub(super) fn pin_scopes(&mut self, claim: &Claim, keeps_limits: bool, now: Now) -> Option<Demands> {
        let keys = claim.parts.iter().map(|part| (part.limit_set.id, part.key.clone()));
        let owner = claim.owner.slot;
        let total = self.by_key.len();
        if total >= self.bounds.max_scopes {
            let missing = keys.clone().filter(|key| !self.by_key.contains_key(key)).count();
            let owned = self.scopes_per_owner.get(&owner).copied().unwrap_or(0);
            if missing > 0 && !fits_key_budget(self.bounds.max_scopes, total, owned, missing) {
                return None;
            }
        }
        // The global scope counts requests, not units.
        let mut demands = SmallVec::from_elem(Demand::new(GLOBAL, 1), 1);
        for (key, part) in keys.zip(&claim.parts) {
            let id = *self.by_key.entry(key).or_insert_with(|| {
                *self.scopes_per_owner.entry(owner).or_default() += 1;
                self.scopes.insert(Scope::new(part.key.clone(), owner))
            });
            let scope = &mut self.scopes[id];
            let adopts_limits = !keeps_limits || scope.limit_set.is_none();
            if adopts_limits && scope.replace_limit_set(part.limit_set, now) {
                self.wake(id);
            }
            self.scopes[id].pins += 1;
            self.scopes[id].has_estimates |= part.is_estimate;
            self.dirty.add(id);
            demands.push(Demand::new(id, part.cost));
        }
        Some(demands)
    }

    pub(super) fn unpin_all(&mut self, demands: &[Demand], now: Now) {
        for demand in demands {
            self.unpin(demand.scope, now);
        }
    }

    pub(super) fn unpin(&mut self, id: ScopeId, now: Now) {
        if id != GLOBAL {
            self.scopes[id].pins -= 1;
            self.evict_when_idle(id, now);
        }
    }

    /// Evicts an unpinned scope whose state has expired. If the state is still live, a timer is set for its expiry.
    pub(super) fn evict_when_idle(&mut self, id: ScopeId, now: Now) {
        let scope = &mut self.scopes[id];
        if scope.pins > 0 || scope.has_eviction_timer {
            return;
        }
        let retain_until = scope.retain_until(&self.refills);
        if retain_until > now.mono {
            scope.has_eviction_timer = true;
            self.timers.insert((retain_until, Timer::Evict(id)));
            return;
        }
        self.set_timer(id, None);
        let scope = self.scopes.remove(id);
        if let Some(count) = self.scopes_per_owner.get_mut(&scope.owner) {
            *count -= 1;
        }
        let quota = scope.limit_set.expect("only the global scope has no limit set").id;
        self.by_key.remove(&(quota, scope.key));
    }
}
