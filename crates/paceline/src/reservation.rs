//! This module defines a limiter's reservation, for a charge whose true cost is known only after the work is done.
//!
//! The estimate is taken first, so that concurrent requests cannot spend the same units, and is corrected afterwards.

use std::time::Duration;

use paceline_engine::meter::Amend;
use paceline_engine::store::OpenCharge;

use crate::Verdict;
use crate::verdict::OwnedVerdict;

/// Units that [`Limiter::reserve`](crate::Limiter::reserve) has taken, and that can still be changed or given back.
///
/// Dropping a reservation keeps the units charged, which is the safe choice when the request's outcome is unknown. A
/// reservation borrows nothing, so it can move to the task that reads a long response. A refused reservation has taken
/// nothing, and settling it has no effect.
#[must_use]
pub struct Reservation {
    pub(crate) verdict: OwnedVerdict,
    pub(crate) charge: OpenCharge,
}

impl Reservation {
    /// Whether the request was admitted.
    pub fn is_admitted(&self) -> bool {
        self.verdict().is_admitted()
    }

    /// If the request was refused, how long the same request would have to wait.
    pub fn retry_after(&self) -> Duration {
        self.verdict().retry_after()
    }

    /// The key's limit status just after the reservation, as the rate-limit headers report it.
    pub fn verdict(&self) -> Verdict<'_> {
        self.verdict.view()
    }

    /// Changes the charge to its true cost, in the window from which the units were taken.
    ///
    /// A cost above the reservation is a debt. Later requests wait until a token bucket has repaid its debt, while a
    /// window's debt ends with the window.
    pub fn settle(mut self, actual: u32) {
        self.charge.amend(0, actual);
    }

    /// Refunds the charge, because the request was not made.
    pub fn cancel(self) {
        self.settle(0);
    }
}

impl std::fmt::Debug for Reservation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Reservation").field(&self.verdict()).finish()
    }
}
