//! Defines durations and instants as whole microseconds.
//!
//! A microsecond is fine enough for any rate, and a timestamp in microseconds is still exact in the doubles of a Redis
//! script. Monotonic time and wall time are separate types, so that they cannot be mixed up.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A length of time. Its arithmetic saturates, because upstreams send absurd values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Span(pub u64);

impl Span {
    /// The zero duration.
    pub const ZERO: Self = Self(0);
    /// One second.
    pub const SECOND: Self = Self(1_000_000);
    /// The longest duration, which stands for a wait that never ends.
    pub const FOREVER: Self = Self(u64::MAX);

    /// Creates a span from seconds.
    #[inline]
    pub const fn secs(seconds: u64) -> Self {
        Self(seconds.saturating_mul(1_000_000))
    }

    /// Creates a span from milliseconds.
    pub const fn millis(millis: u64) -> Self {
        Self(millis.saturating_mul(1_000))
    }

    /// Returns whole seconds, rounded up so that waiting this long is always enough.
    #[inline]
    pub const fn ceil_secs(self) -> u64 {
        self.0.div_ceil(1_000_000)
    }

    /// Returns fractional seconds.
    pub fn as_secs_f64(self) -> f64 {
        self.0 as f64 / 1e6
    }
}

impl Add for Span {
    type Output = Self;

    #[inline]
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl Sub for Span {
    type Output = Self;

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self(u64::try_from(duration.as_micros()).unwrap_or(u64::MAX))
    }
}

impl From<Span> for Duration {
    fn from(span: Span) -> Self {
        Duration::from_micros(span.0)
    }
}

/// Formats the span in the largest unit that divides it, as a policy would spell it: `90s`, `2min`, `7 days`.
impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(86_400_000_000, " days"), (3_600_000_000, "h"), (60_000_000, "min"), (1_000_000, "s")];
        match units.into_iter().find(|&(unit, _)| self.0 >= unit && self.0.is_multiple_of(unit)) {
            Some((unit, " days")) if self.0 == unit => f.write_str("24h"),
            Some((unit, name)) => write!(f, "{}{name}", self.0 / unit),
            None => write!(f, "{}ms", self.0.div_ceil(1_000)),
        }
    }
}

/// Defines an instant type with saturating arithmetic.
macro_rules! instant {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl Add<Span> for $name {
            type Output = Self;

            #[inline]
            fn add(self, span: Span) -> Self {
                Self(self.0.saturating_add(span.0))
            }
        }

        impl Sub<Span> for $name {
            type Output = Self;

            #[inline]
            fn sub(self, span: Span) -> Self {
                Self(self.0.saturating_sub(span.0))
            }
        }

        /// Subtraction gives the time since `earlier`, or zero if `earlier` is in fact later.
        impl Sub for $name {
            type Output = Span;

            #[inline]
            fn sub(self, earlier: Self) -> Span {
                Span(self.0.saturating_sub(earlier.0))
            }
        }
    };
}

instant! {
    /// A reading of the monotonic clock. Counters and deadlines hold nothing else.
    Mono
}
instant! {
    /// Microseconds since the Unix epoch. It aligns fixed windows, and dates what is stored.
    Wall
}

/// One moment on both clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Now {
    /// The monotonic reading.
    pub mono: Mono,
    /// The wall reading.
    pub wall: Wall,
}

impl Now {
    /// Returns the moment at which both clocks read `micros`.
    pub const fn at(micros: u64) -> Self {
        Self { mono: Mono(micros), wall: Wall(micros) }
    }

    /// Returns this moment, moved forward to `floor` if `floor` is later. Threads read the clock before they take a
    /// lock, so readings reach a counter slightly out of order.
    #[inline]
    pub fn not_before(self, floor: Mono) -> Self {
        self + (floor - self.mono)
    }

    /// Returns the next moment, given new readings of both clocks. Wall time may jump forward, but always advances at
    /// least as far as monotonic time, so that setting the clock back cannot reopen a window.
    pub fn followed_by(self, mono: Mono, wall: Wall) -> Self {
        let steady = self.not_before(mono);
        Self { mono: steady.mono, wall: steady.wall.max(wall) }
    }
}

impl Add<Span> for Now {
    type Output = Self;

    #[inline]
    fn add(self, span: Span) -> Self {
        Self { mono: self.mono + span, wall: self.wall + span }
    }
}
