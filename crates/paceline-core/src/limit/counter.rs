//! The usage of one limit by one key.
//!
//! A counter holds what was *used*, never what is left, and does not know the limit's quantity. That is why usage
//! keeps its meaning when the quantity is edited or a plan changes.

use serde::{Deserialize, Serialize};

use super::log::Log;
use super::{Algorithm, Limit};
use crate::time::{Mono, Now, Span};

/// The state of one limit for one key. Call [`Counter::advance`] before asking it anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the variants describe their fields")]
pub enum Counter {
    /// A free slot.
    #[default]
    Unused,
    /// `used` is in units × microseconds of the period, so that a microsecond refills exactly `quantity` of them
    /// and nothing is ever rounded.
    Bucket { seconds: u32, used: u64, at: Mono },
    /// `used` units until `ends`.
    Window { seconds: u32, used: u64, ends: Mono },
    /// Each charge of the last period.
    Sliding { seconds: u32, log: Box<Log> },
    /// `used` units that have not been released.
    InFlight { used: u64 },
}

impl Counter {
    pub(crate) fn fresh(limit: &Limit) -> Self {
        let seconds = limit.seconds();
        match limit.algorithm {
            Algorithm::TokenBucket => Self::Bucket { seconds, used: 0, at: Mono(0) },
            Algorithm::FixedWindow => Self::Window { seconds, used: 0, ends: Mono(0) },
            Algorithm::SlidingWindow => Self::Sliding { seconds, log: Box::default() },
            Algorithm::InFlight => Self::InFlight { used: 0 },
        }
    }

    /// The algorithm and period, which tell a key's counters apart.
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

    /// Whether it has the algorithm and period of `limit`.
    #[inline]
    pub fn counts(&self, limit: &Limit) -> bool {
        self.algorithm_and_period() == Some((limit.algorithm, limit.period))
    }

    /// Gives back what time has restored.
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

    /// How long until `cost` units fit: zero if they do now.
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

    /// Uses `cost` units.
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

    /// The whole units that fit now.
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

    /// How long until it is whole again.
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

    /// A copy, without the charges that have left a sliding window.
    pub fn without_expired(&self, now: Mono) -> Self {
        let mut copy = self.clone();
        if let Self::Sliding { seconds, log } = &mut copy {
            log.expire(Span::secs((*seconds).into()), now);
        }
        copy
    }

    /// What a journal must add, if it has everything before `since`. Requests in flight end with the process.
    pub(crate) fn changes_since(&self, since: Mono) -> Option<Self> {
        match self {
            Self::Unused | Self::InFlight { .. } => None,
            Self::Sliding { seconds, log } => Some(Self::Sliding { seconds: *seconds, log: log.since(since).into() }),
            Self::Bucket { .. } | Self::Window { .. } => Some(self.clone()),
        }
    }

    /// Takes over a saved counter of the same shape. `shift` turns a saved time into one of this process.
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
                // If the clock was set back meanwhile, the window runs on to a boundary, so that no short one follows.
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

/// Two processes never agree exactly on how their monotonic clocks relate to the wall clock.
const CLOCK_SKEW_TOLERANCE: Span = Span::millis(100);

/// The first boundary of `period` after `now`.
#[inline]
fn window_end(period: Span, now: Now) -> Mono {
    now.mono + Span(period.0 - now.wall.0 % period.0)
}
