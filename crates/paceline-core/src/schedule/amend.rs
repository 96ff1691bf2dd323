//! Adjusts the charges of a turn after the turn was granted.
//!
//! A grant reserves its cost up front, before the true cost is known or the request is certain to be sent. The
//! reservation is later settled at the true cost, or refunded in full. Each demand records what it is charged now, so
//! an amendment applies only the difference, and repeating an amendment changes nothing.

use super::backlog::MAX_PASSED_OVER;
use super::{GLOBAL, Grant, Scheduler};
use crate::time::{Mono, Now};

impl<T> Scheduler<T> {
    /// Sets the charge for one `part` of a grant's claim to `units`.
    pub fn amend(&mut self, grant: &mut Grant, part: usize, units: u32, now: Now) {
        // The first demand is the global scope's.
        self.amend_demand(grant, part + 1, units, now);
        self.advance(now);
    }

    /// Returns whether the charge for one `part` of a grant's claim has been wiped out by a reset of its scope.
    pub fn was_reset(&self, grant: &Grant, part: usize) -> bool {
        let demand = grant.quota_demands()[part];
        demand.resets != self.scopes[demand.scope].resets
    }

    /// Refunds all the charges of a grant whose request was not sent. The grant must still be released.
    pub fn refund(&mut self, grant: &mut Grant, now: Now) {
        for index in 0..grant.demands.len() {
            self.amend_demand(grant, index, 0, now);
            let demand = grant.demands[index];
            let scope = &mut self.scopes[demand.scope];
            scope.aimd.refund(demand.units);
            scope.granted -= u64::from(demand.units);
            if grant.was_owed && demand.scope != GLOBAL {
                // The backlog did not get to use its guaranteed turn, so the scope still owes that turn.
                scope.passed_over = Some(MAX_PASSED_OVER);
            }
        }
    }

    fn amend_demand(&mut self, grant: &mut Grant, index: usize, units: u32, now: Now) {
        let demand = &mut grant.demands[index];
        let change = i64::from(units) - i64::from(demand.charged);
        if change == 0 || demand.resets != self.scopes[demand.scope].resets {
            return;
        }
        demand.charged = units;
        let id = demand.scope;
        let scope = &mut self.scopes[id];
        scope.gates.amend_spacing(change, demand.spaced_until, now.mono);
        for charge in grant.charges.iter().filter(|charge| charge.part == index) {
            scope.gates.amend(charge, change, grant.at, now);
            if let Some(saved_at) = &mut scope.saved_at
                && let Some(logged_at) = charge.logged_at()
            {
                // The journal may hold the old charge, so the next save must rewrite the sliding log from that entry
                // on.
                *saved_at = logged_at.min(*saved_at);
            }
        }
        if change < 0 && grant.departed {
            // A shared store gets the same refund, so the store may have room sooner than it said.
            scope.store_blocked_until = Mono(0);
        }
        self.wake(id);
    }
}
