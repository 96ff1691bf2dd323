//! A charge whose true cost is known only later.

use std::time::Duration;

use paceline_engine::meter::Amend;
use paceline_engine::store::OpenCharge;

use crate::Verdict;
use crate::verdict::OwnedVerdict;

/// Units that [`Limiter::reserve`](crate::Limiter::reserve) has taken, and that can still be changed or given back.
///
/// Dropping it keeps the units, as is right when nobody knows what became of the request. It borrows nothing, so it can
/// move to the task that reads a long answer. A refused one has taken nothing, and settling that does nothing.
#[must_use]
pub struct Reservation {
    pub(crate) verdict: OwnedVerdict,
    pub(crate) charge: OpenCharge,
}

impl Reservation {
    /// Whether the request may go.
    pub fn is_admitted(&self) -> bool {
        self.verdict().is_admitted()
    }

    /// If it was refused, how long the same request would have to wait.
    pub fn retry_after(&self) -> Duration {
        self.verdict().retry_after()
    }

    /// Where the key stood just after the reservation, as for the rate-limit headers.
    pub fn verdict(&self) -> Verdict<'_> {
        self.verdict.view()
    }

    /// Changes the charge to its true cost, in the window that it was taken from.
    ///
    /// More than was reserved is a debt. Later requests wait for a bucket to repay it, and a window's ends with the window.
    pub fn settle(mut self, actual: u32) {
        self.charge.amend(0, actual);
    }

    /// Gives the charge back, because the request was not made.
    pub fn cancel(self) {
        self.settle(0);
    }
}

impl std::fmt::Debug for Reservation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Reservation").field(&self.verdict()).finish()
    }
}
