//! Tracks this node's units in flight, which Redis holds as leases.
//!
//! The node always reports a scope's total and never a delta, so a call that is lost or late leaks no units. Redis
//! expires a total that is not renewed, so a dead node's units are freed.

use std::sync::Arc;

use ahash::{HashMap, HashSet};
use paceline_core::time::Span;
use parking_lot::Mutex;

use super::StoreState;
use super::names::Scope;

/// The time after which Redis ignores a total that has not been renewed.
pub(super) const LEASE: Span = Span::secs(6);
pub(super) const RENEW_EVERY: Span = Span::secs(2);

/// This node's total units in flight on each scope.
#[derive(Default)]
pub(super) struct Leases(Mutex<Totals>);

#[derive(Default)]
struct Totals {
    units: HashMap<Scope, u64>,
    /// The scopes whose totals must be sent with the next batch.
    dirty: HashSet<Scope>,
}

impl Leases {
    /// Returns the totals that a release has lowered since the last call, and with `renew` all the other totals too.
    pub fn take_updates(&self, renew: bool) -> Vec<(Scope, u64)> {
        let Totals { units, dirty } = &mut *self.0.lock();
        if renew {
            dirty.extend(units.keys().cloned());
        }
        dirty.drain().map(|scope| (scope.clone(), units.get(&scope).copied().unwrap_or(0))).collect()
    }
}

/// One claim's units in flight. Dropping the lease releases the units.
pub(super) struct Lease {
    state: Arc<StoreState>,
    /// Each scope, with its units.
    scopes: Vec<(Scope, u64)>,
}

impl Lease {
    /// Adds a claim's units to the totals, or returns `None` if it has no units. Nothing is sent: either the script has
    /// counted the units already, or the renewal after the outage will report them.
    pub fn of(state: &Arc<StoreState>, scopes: impl Iterator<Item = (Scope, u32)>) -> Option<Self> {
        let scopes = Vec::from_iter(scopes.filter(|(_, cost)| *cost > 0).map(|(scope, cost)| (scope, u64::from(cost))));
        if scopes.is_empty() {
            return None;
        }
        let units = &mut state.leases.0.lock().units;
        for (scope, cost) in &scopes {
            *units.entry(scope.clone()).or_default() += cost;
        }
        Some(Self { state: state.clone(), scopes })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let is_reachable = self.state.inbox.is_open();
        let Totals { units, dirty } = &mut *self.state.leases.0.lock();
        for (scope, cost) in self.scopes.drain(..) {
            match units.get_mut(&scope) {
                Some(total) if *total > cost => *total -= cost,
                _ => {
                    units.remove(&scope);
                }
            }
            if is_reachable {
                dirty.insert(scope);
            }
        }
        self.state.inbox.notify.notify_one();
    }
}
