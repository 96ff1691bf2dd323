//! Changing what a granted turn has charged: to its true cost, or to nothing if its request was not sent.

use super::backlog::MAX_PASSED_OVER;
use super::{GLOBAL, Grant, Scheduler};
use crate::time::{Mono, Now};

impl<T> Scheduler<T> {
    /// Makes the charge for one `part` of a grant's claim `units`.
    pub fn amend(&mut self, grant: &mut Grant, part: usize, units: u32, now: Now) {
        self.amend_demand(grant, part + 1, units, now);
        self.advance(now);
    }

    /// Undoes all the charges of a grant whose request was not sent. The grant must still be released.
    pub fn take_back(&mut self, grant: &mut Grant, now: Now) {
        for index in 0..grant.demands.len() {
            self.amend_demand(grant, index, 0, now);
            let demand = grant.demands[index];
            let scope = &mut self.scopes[demand.scope];
            scope.aimd.refund(demand.units);
            scope.granted -= u64::from(demand.units);
            if grant.was_owed && demand.scope != GLOBAL {
                scope.passed_over = Some(MAX_PASSED_OVER);
            }
        }
    }

    fn amend_demand(&mut self, grant: &mut Grant, index: usize, units: u32, now: Now) {
        let demand = &mut grant.demands[index];
        let change = i64::from(units) - i64::from(std::mem::replace(&mut demand.charged, units));
        if change == 0 {
            return;
        }
        let id = demand.scope;
        let scope = &mut self.scopes[id];
        scope.gates.amend_spacing(change, demand.spaced_until, now.mono);
        for charge in grant.charges.iter().filter(|charge| charge.part == index) {
            scope.gates.amend(charge, change, grant.at, now);
            if let (Some(saved_at), Some(logged_at)) = (&mut scope.saved_at, charge.logged_at()) {
                // The journal has the log from there on as it was before.
                *saved_at = logged_at.min(*saved_at);
            }
        }
        if change < 0 && grant.departed {
            // A shared store gets the same refund, and so may have room sooner than it said.
            scope.store_blocked_until = Mono(0);
        }
        self.wake(id);
    }
}
