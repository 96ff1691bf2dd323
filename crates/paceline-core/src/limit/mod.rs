//! Defines limits and the algorithms that count against them: token bucket, fixed window, sliding log and concurrency.
//!
//! A [`Limit`] is configuration, and a [`Counter`] is the state of one limit for one key. All counting is in integers,
//! so no rounding error accumulates.

mod charge;
mod counter;
mod log;
mod parse;
mod usage;

use std::fmt;
use std::time::Duration;

pub use charge::{Charge, Charges, MAX_DEBT};
pub use counter::Counter;
pub use log::Log;
pub use parse::parse_span;
pub use usage::Usage;

use crate::time::Span;

/// The algorithm that enforces a limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Algorithm {
    /// Admits a burst, and refills at a steady rate.
    TokenBucket,
    /// Resets the count at the start of each period. Periods are aligned to UTC.
    FixedWindow,
    /// Admits at most the quantity in any interval of one period.
    SlidingWindow,
    /// Limits concurrency, by counting the requests that have started and not yet finished.
    InFlight,
}

impl Algorithm {
    pub(crate) const ALL: [Self; 4] = [Self::TokenBucket, Self::FixedWindow, Self::SlidingWindow, Self::InFlight];

    /// Returns the name that policies and headers use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::TokenBucket => "token_bucket",
            Self::FixedWindow => "fixed_window",
            Self::SlidingWindow => "sliding_window",
            Self::InFlight => "in_flight",
        }
    }
}

/// A number of units that is allowed in each period, or concurrently.
///
/// ```
/// # use paceline_core::limit::Limit;
/// # use std::time::Duration;
/// assert_eq!("200/s".parse(), Ok(Limit::token_bucket(200, Duration::from_secs(1))));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limit {
    pub(crate) algorithm: Algorithm,
    /// The units in one period.
    pub(crate) quantity: u32,
    /// The burst, which differs from `quantity` only for a token bucket.
    pub(crate) capacity: u32,
    pub(crate) period: Span,
}

/// The reason why a limit is invalid.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidLimit(pub(crate) String);

/// The longest period, which is a leap year. No provider publishes a longer period.
const MAX_PERIOD: Span = Span::secs(366 * 86_400);

impl Limit {
    fn new(algorithm: Algorithm, quantity: u32, period: Duration) -> Self {
        Self { algorithm, quantity, capacity: quantity, period: period.into() }
    }

    /// Creates a token bucket of `quantity` units that refills completely in each `period`.
    pub fn token_bucket(quantity: u32, period: Duration) -> Self {
        Self::new(Algorithm::TokenBucket, quantity, period)
    }

    /// Creates a limit of `quantity` units in each `period`, aligned to UTC.
    pub fn fixed_window(quantity: u32, period: Duration) -> Self {
        Self::new(Algorithm::FixedWindow, quantity, period)
    }

    /// Creates a limit of `quantity` units in any interval of length `period`. The counter keeps 16 bytes for each
    /// request in the window.
    pub fn sliding_window(quantity: u32, period: Duration) -> Self {
        Self::new(Algorithm::SlidingWindow, quantity, period)
    }

    /// Creates a limit of `quantity` units in flight at once.
    pub fn in_flight(quantity: u32) -> Self {
        // The end of a request cannot be predicted, so this nominal period is the wait that refused callers are given.
        Self::new(Algorithm::InFlight, quantity, Duration::from_secs(1))
    }

    /// Sets the size of a token bucket.
    #[must_use]
    pub fn with_burst(self, burst: u32) -> Self {
        Self { capacity: burst, ..self }
    }

    pub(crate) fn with_algorithm(self, algorithm: Algorithm) -> Self {
        Self { algorithm, ..self }
    }

    /// Returns the algorithm.
    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    /// Returns the units in one period.
    pub fn quantity(&self) -> u32 {
        self.quantity
    }

    /// Returns the most units that the limit admits at once.
    pub fn burst(&self) -> u32 {
        self.capacity
    }

    /// Returns the period.
    pub fn period(&self) -> Duration {
        self.period.into()
    }

    /// Estimates how long a paced caller takes to use `units`, starting from a full limit.
    pub fn time_for(&self, units: u64) -> Duration {
        let periods = match self.algorithm {
            Algorithm::InFlight => 0.0,
            _ if self.algorithm == Algorithm::SlidingWindow || self.period <= Span::SECOND => {
                units as f64 / f64::from(self.quantity)
            }
            Algorithm::FixedWindow => (units.saturating_sub(1) / u64::from(self.quantity)) as f64,
            _ => units.saturating_sub((self.capacity / 2).into()) as f64 / f64::from(self.quantity),
        };
        self.period().mul_f64(periods)
    }

    /// Returns whether two limits would use the same counter, because they have the same algorithm and period.
    pub fn shares_counter_with(&self, other: &Self) -> bool {
        (self.algorithm, self.period) == (other.algorithm, other.period)
    }

    /// Returns the period in seconds. A valid period is always a whole number of seconds.
    #[inline]
    pub fn seconds(&self) -> u32 {
        (self.period.0 / Span::SECOND.0) as u32
    }

    pub(crate) fn validate(&self) -> Result<(), InvalidLimit> {
        let is_bucket = self.algorithm == Algorithm::TokenBucket;
        let message = if self.quantity == 0 || self.capacity == 0 {
            "a limit of zero would refuse everything; use 1 or more"
        } else if self.period == Span::ZERO || !self.period.0.is_multiple_of(Span::SECOND.0) {
            "a period is a whole number of seconds; for 5 every 100ms, use 50/s with a burst of 5"
        } else if self.period > MAX_PERIOD {
            "a period is at most 366 days"
        } else if !is_bucket && self.capacity != self.quantity {
            "only a token bucket has a burst"
        } else if is_bucket && self.period.0.checked_mul(2 * u64::from(self.capacity)).is_none() {
            "this is too large for a token bucket; lower the burst, or use a fixed window"
        } else {
            return Ok(());
        };
        Err(InvalidLimit(message.into()))
    }
}

/// Formats the limit in plain words, such as `200 a second (token bucket)`.
impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.algorithm == Algorithm::InFlight {
            return write!(f, "{} at once", self.quantity);
        }
        match self.seconds() {
            1 => write!(f, "{} a second", self.quantity),
            60 => write!(f, "{} a minute", self.quantity),
            3_600 => write!(f, "{} an hour", self.quantity),
            86_400 => write!(f, "{} a day", self.quantity),
            _ => write!(f, "{} every {}", self.quantity, self.period),
        }?;
        write!(f, " ({}", self.algorithm.name().replace('_', " "))?;
        if self.capacity != self.quantity {
            write!(f, ", burst {}", self.capacity)?;
        }
        f.write_str(")")
    }
}
