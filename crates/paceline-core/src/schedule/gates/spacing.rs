//! Spaces requests evenly in time.
//!
//! This is virtual scheduling, as in the generic cell rate algorithm: the only state is the time at which the next
//! request is due. That time advances from the previous due time and not from the clock, so a late timer does not lower
//! the rate. It never lags the clock by more than the catch-up allowance, so a stall is not followed by a large burst.

use crate::time::{Mono, Span};

/// Converts an instant to nanoseconds.
fn nanos(time: Mono) -> u64 {
    time.0.saturating_mul(1_000)
}

/// The schedule of one stream of requests.
#[derive(Clone, Copy, Default)]
pub(in crate::schedule) struct Spacing {
    /// When the next request is due. The unit is nanoseconds, so that rounding costs nothing at 100,000 a second.
    next: u64,
}

impl Spacing {
    /// Returns when the next request may go.
    pub fn next_at(self) -> Mono {
        Mono(self.next.div_ceil(1_000))
    }

    /// Returns the nanoseconds from `now` until the next request may go.
    pub fn gap_nanos(self, now: Mono) -> u64 {
        self.next.saturating_sub(nanos(now))
    }

    /// Schedules the next request `gap_nanos` after the request that goes now.
    ///
    /// A late request keeps to the schedule, and up to `catch_up` of its lateness is made up for. A request that
    /// arrives after an idle period has no lateness to make up for, so the schedule restarts at `now`.
    pub fn charge(&mut self, gap_nanos: u64, catch_up: Span, waited: bool, now: Mono) {
        let earliest = nanos(now - catch_up);
        let slot = if waited || self.next >= earliest { self.next.max(earliest) } else { nanos(now) };
        self.next = slot.saturating_add(gap_nanos);
    }

    /// Brings the next request forward by `gap_nanos`.
    pub fn refund(&mut self, gap_nanos: u64) {
        self.next = self.next.saturating_sub(gap_nanos);
    }

    /// Makes the next request wait until at least `gap_nanos` after a request that went at `sent_at`.
    pub fn resume_after(&mut self, sent_at: Mono, gap_nanos: u64) {
        self.next = self.next.max(nanos(sent_at) + gap_nanos);
    }
}
