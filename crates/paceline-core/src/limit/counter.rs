//! Implements each algorithm's counter, which tracks the usage of one limit by one key.
//!
//! A counter stores what was *used*, never what is left, and does not store the limit's quantity. Usage therefore keeps
//! its meaning when the quantity is edited or a plan changes.

use serde::{Deserialize, Serialize};

use super::log::Log;
use super::{Algorithm, Limit};
use crate::time::{Mono, Now, Span};

/// The state of one limit for one key. Call [`Counter::advance`] before any query or charge.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Counter {
    /// A free slot.
    #[default]
    Unused,
    /// A token bucket, last refilled at `at`. `used` is in fixed point, scaled by the period in microseconds, so that
    /// each microsecond subtracts exactly `quantity` and nothing is ever rounded.
    Bucket { seconds: u32, used: u64, at: Mono },
    /// A fixed window with `used` units, which resets at `ends`.
    Window { seconds: u32, used: u64, ends: Mono },
    /// A sliding window, with a log of the charges in the last period.
    Sliding { seconds: u32, log: Box<Log> },
    /// A concurrency limit, with `used` units that have not been released.
    InFlight { used: u64 },
}

impl Counter {
    /// Creates a counter for `limit` with nothing used.
    pub(crate) fn fresh(limit: &Limit) -> Self {
        let seconds = limit.seconds();
        match limit.algorithm {
            Algorithm::TokenBucket => Self::Bucket { seconds, used: 0, at: Mono(0) },
            Algorithm::FixedWindow => Self::Window { seconds, used: 0, ends: Mono(0) },
            Algorithm::SlidingWindow => Self::Sliding { seconds, log: Box::default() },
            Algorithm::InFlight => Self::InFlight { used: 0 },
        }
    }

    /// Returns the algorithm and period, which identify a counter among a key's counters. A free slot has neither.
    #[inline]
    pub(super) fn algorithm_and_period(&self) -> Option<(Algorithm, Span)> {
        let (algorithm, seconds) = match *self {
            Self::Unused => return None,
            Self::Bucket { seconds, .. } => (Algorithm::TokenBucket, seconds),
            Self::Window { seconds, .. } => (Algorithm::FixedWindow, seconds),
            Self::Sliding { seconds, .. } => (Algorithm::SlidingWindow, seconds),
            Self::InFlight { .. } => (Algorithm::InFlight, 1),
        };
        Some((algorithm, Span::secs(seconds.into())))
    }

    pub(crate) fn period(&self) -> Span {
        self.algorithm_and_period().map_or(Span::ZERO, |(_, period)| period)
    }

    /// Returns whether this counter has the algorithm and period of `limit`.
    #[inline]
    pub fn counts(&self, limit: &Limit) -> bool {
        self.algorithm_and_period() == Some((limit.algorithm, limit.period))
    }

    /// Advances the counter to `now`, by refilling a bucket, starting a new window or expiring old charges.
    #[inline(always)]
    pub fn advance(&mut self, limit: &Limit, now: Now) {
        match self {
            Self::Bucket { used, at, .. } => {
                *used = used.saturating_sub((now.mono - *at).0.saturating_mul(limit.quantity.into()));
                *at = now.mono.max(*at);
            }
            Self::Window { used, ends, .. } if *ends <= now.mono => {
                *used = 0;
                *ends = window_end(limit.period, now);
            }
            Self::Sliding { log, .. } => log.expire(limit.period, now.mono),
            Self::Window { .. } | Self::InFlight { .. } | Self::Unused => {}
        }
    }

    /// Returns the time until `cost` units fit, which is zero if they fit now and [`Span::FOREVER`] if they never will.
    #[inline(always)]
    pub fn wait(&self, limit: &Limit, cost: u32, now: Mono) -> Span {
        let Some(max_used) = limit.capacity.checked_sub(cost).map(u64::from) else { return Span::FOREVER };
        match self {
            Self::Bucket { used, .. } if *used > max_used * limit.period.0 => {
                Span((used - max_used * limit.period.0).div_ceil(limit.quantity.into()))
            }
            Self::Window { used, ends, .. } if *used > max_used => *ends - now,
            Self::Sliding { log, .. } if log.used() > max_used => {
                log.time_of_unit(log.used() - max_used).map_or(Span::ZERO, |at| at + limit.period - now)
            }
            Self::InFlight { used } if *used > max_used => limit.period,
            _ => Span::ZERO,
        }
    }

    /// Adds `cost` units to the usage, without checking that they fit.
    #[inline(always)]
    pub fn charge(&mut self, limit: &Limit, cost: u32, now: Mono) {
        let cost = u64::from(cost);
        match self {
            Self::Bucket { used, .. } => *used = used.saturating_add(cost.saturating_mul(limit.period.0)),
            Self::Window { used, .. } | Self::InFlight { used } => *used += cost,
            Self::Sliding { log, .. } if cost > 0 => log.push(now, cost),
            Self::Sliding { .. } | Self::Unused => {}
        }
    }

    /// Returns the whole units that fit now.
    #[inline(always)]
    pub fn remaining(&self, limit: &Limit) -> u32 {
        let used = match self {
            Self::Bucket { used, .. } => used.div_ceil(limit.period.0),
            Self::Window { used, .. } | Self::InFlight { used } => *used,
            Self::Sliding { log, .. } => log.used(),
            Self::Unused => 0,
        };
        u64::from(limit.capacity).saturating_sub(used) as u32
    }

    /// Returns the time until the limit is full again.
    #[inline(always)]
    pub fn reset(&self, limit: &Limit, now: Mono) -> Span {
        match self {
            Self::Bucket { used, .. } => Span(used.div_ceil(limit.quantity.into())),
            Self::Window { used: 1.., ends, .. } => *ends - now,
            Self::Sliding { log, .. } => log.newest().map_or(Span::ZERO, |at| at + limit.period - now),
            Self::InFlight { used: 1.. } => limit.period,
            Self::Window { .. } | Self::InFlight { .. } | Self::Unused => Span::ZERO,
        }
    }

    /// Returns a copy without the charges that have left a sliding window.
    pub fn without_expired(&self, now: Mono) -> Self {
        let mut copy = self.clone();
        if let Self::Sliding { seconds, log } = &mut copy {
            log.expire(Span::secs((*seconds).into()), now);
        }
        copy
    }

    /// Returns the entry to append to a journal that is complete up to `since`. In-flight units are not saved, because
    /// the requests end with the process.
    pub(crate) fn changes_since(&self, since: Mono) -> Option<Self> {
        match self {
            Self::Unused | Self::InFlight { .. } => None,
            Self::Sliding { seconds, log } => Some(Self::Sliding { seconds: *seconds, log: log.since(since).into() }),
            Self::Bucket { .. } | Self::Window { .. } => Some(self.clone()),
        }
    }

    /// Restores a saved counter of the same algorithm and period. `shift` converts a saved time to this process's
    /// monotonic clock.
    pub(crate) fn restore(&mut self, saved: &Self, shift: impl Fn(Mono) -> Mono, now: Now) {
        match (self, saved) {
            (Self::Sliding { seconds, log }, Self::Sliding { log: later, .. }) => {
                log.append(later, shift);
                log.expire(Span::secs((*seconds).into()), now.mono);
            }
            (this, &Self::Sliding { seconds, .. }) => {
                *this = Self::Sliding { seconds, log: Box::default() };
                this.restore(saved, shift, now);
            }
            (this, &Self::Bucket { seconds, used, at }) => *this = Self::Bucket { seconds, used, at: shift(at) },
            (this, &Self::Window { seconds, used, ends }) => {
                // If the clock was set back since the save, the window is extended to the next boundary, so that it is
                // not followed by a short window.
                let ends = match shift(ends) {
                    ends if ends > now.mono && seconds > 0 => {
                        window_end(Span::secs(seconds.into()), now.not_before(ends - CLOCK_SKEW_TOLERANCE))
                    }
                    ends => ends,
                };
                *this = Self::Window { seconds, used, ends };
            }
            (_, Self::Unused | Self::InFlight { .. }) => {}
        }
    }
}

/// The error that is tolerated in a restored window's end. Two processes never measure exactly the same offset between
/// the monotonic clock and the wall clock.
const CLOCK_SKEW_TOLERANCE: Span = Span::millis(100);

/// Returns the first boundary of `period` after `now`.
#[inline]
fn window_end(period: Span, now: Now) -> Mono {
    now.mono + Span(period.0 - now.wall.0 % period.0)
}
