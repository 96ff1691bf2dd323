//! This node's units in flight. The store is told the total for a scope, never a difference, so that a call that is
//! lost or late leaks nothing; and it forgets a total that is not renewed, so that a dead node holds nothing.

use std::sync::Arc;

use ahash::{HashMap, HashSet};
use paceline_core::time::Span;
use parking_lot::Mutex;

use super::StoreState;
use super::names::Scope;

pub(super) const LEASE: Span = Span::secs(6);
pub(super) const RENEW_EVERY: Span = Span::secs(2);

#[derive(Default)]
pub(super) struct Leases(Mutex<Totals>);

#[derive(Default)]
struct Totals {
    units: HashMap<Scope, u64>,
    dirty: HashSet<Scope>,
}

impl Leases {
    /// The totals that have changed, or with `renew` all of them.
    pub fn take_updates(&self, renew: bool) -> Vec<(Scope, u64)> {
        let Totals { units, dirty } = &mut *self.0.lock();
        dirty.extend(units.keys().take_while(|_| renew).cloned());
        dirty.drain().map(|scope| (scope.clone(), units.get(&scope).copied().unwrap_or(0))).collect()
    }
}

/// Units in flight on some scopes, until it is dropped.
pub(super) struct Lease {
    state: Arc<StoreState>,
    /// Each scope, with its units.
    scopes: Vec<(Scope, u64)>,
}

impl Lease {
    /// The store knows already, or will with the renewal that ends an outage.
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
                _ => _ = units.remove(&scope),
            }
            dirty.extend(is_reachable.then_some(scope));
        }
        self.state.inbox.notify.notify_one();
    }
}
