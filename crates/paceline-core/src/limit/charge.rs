//! Amends a charge after it was made, which is what lets a charge serve as a reservation.
//!
//! Every charge expires: a fixed window ends, a sliding window moves past the charge, and a bucket refills it. A bucket
//! is assumed to refill its oldest units first. Only unexpired units can be refunded, or a late refund would free units
//! that other requests have taken since.

use smallvec::SmallVec;

use super::{Counter, Limit};
use crate::time::{Mono, Now, Span};

/// The longest that a bucket takes to repay a debt. It keeps an absurd `usage` within the range of every store.
pub const MAX_DEBT: Span = Span::secs(366 * 86_400);

/// What must be remembered of one charge on one limit, to amend it later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Charge {
    /// The index of the claim's part that the charge was made for.
    pub part: usize,
    /// The limit.
    pub limit: Limit,
    /// When the last of its units stops counting.
    pub expires: Mono,
}

/// The charges of one claim, on all the limits of all its parts.
pub type Charges = SmallVec<[Charge; 2]>;

impl Charge {
    /// Returns the charge's timestamp in the log, if the limit is a sliding window.
    pub fn logged_at(&self) -> Option<Mono> {
        (self.limit.algorithm == super::Algorithm::SlidingWindow).then(|| self.expires - self.limit.period)
    }
}

impl Counter {
    /// Describes the charge that has just been made at `now`. Units in flight are released, and so have no description.
    #[inline]
    pub fn last_charge(&self, part: usize, limit: &Limit, now: Mono) -> Option<Charge> {
        let expires = match self {
            Self::Bucket { .. } => now + self.reset(limit, now),
            Self::Window { ends, .. } => *ends,
            Self::Sliding { log, .. } => log.newest().map_or(now, |newest| newest.max(now)) + limit.period,
            Self::InFlight { .. } | Self::Unused => return None,
        };
        Some(Charge { part, limit: *limit, expires })
    }

    /// Adds `change` units to an earlier charge. The counter must have been advanced to `now`.
    ///
    /// More units than the limit has left are a debt. A bucket must repay it, and a window's ends with the window.
    pub fn amend(&mut self, charge: &Charge, change: i64, now: Now) {
        let Charge { limit, expires, .. } = charge;
        let quantity = u64::from(limit.quantity);
        let scaled = change.unsigned_abs().saturating_mul(limit.period.0);
        match self {
            Self::Bucket { used, .. } if change > 0 => {
                let capacity = u64::from(limit.capacity) * limit.period.0;
                let ceiling = MAX_DEBT.0.saturating_mul(quantity).saturating_add(capacity);
                *used = used.saturating_add(scaled).min(ceiling.max(*used));
            }
            Self::Bucket { used, .. } => {
                let not_refilled = (*expires - now.mono).0.saturating_mul(quantity);
                *used = used.saturating_sub(scaled.min(not_refilled));
            }
            _ if *expires <= now.mono => {}
            Self::Window { used, .. } => *used = used.saturating_add_signed(change),
            Self::Sliding { log, .. } => log.amend(*expires - limit.period, change),
            Self::InFlight { .. } | Self::Unused => {}
        }
    }
}
