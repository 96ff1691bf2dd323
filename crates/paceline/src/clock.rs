//! This module defines the clock of a limiter or a pacer. A manual clock lets a test control time instead of sleeping.

use std::time::{Duration, SystemTime};

/// The system's clock or, for tests, a manual clock that moves only on request. Clones report the same time.
#[derive(Clone, Debug, Default)]
pub struct Clock(pub(crate) paceline_engine::Clock);

impl Clock {
    /// Creates a manual clock that stays at `start` until the clock is [advanced](Self::advance).
    ///
    /// ```
    /// # use paceline::{Clock, Limiter};
    /// # use std::time::{Duration, UNIX_EPOCH};
    /// let clock = Clock::manual(UNIX_EPOCH);
    /// let limiter = Limiter::builder().limit("1/h".parse()?).clock(clock.clone()).build()?;
    /// assert!(limiter.check("key").is_admitted());
    /// clock.advance(limiter.check("key").retry_after());
    /// assert!(limiter.check("key").is_admitted());
    /// # Ok::<(), paceline::InvalidLimit>(())
    /// ```
    pub fn manual(start: SystemTime) -> Self {
        Self(paceline_engine::Clock::manual(start))
    }

    /// Moves a manual clock forward, and grants the turns that fall due. This does nothing on the system's clock.
    pub fn advance(&self, by: Duration) {
        self.0.advance(by);
    }

    /// Sets a manual clock's date, as an administrator might. This does nothing on the system's clock.
    pub fn set_date(&self, date: SystemTime) {
        self.0.set_date(date);
    }
}
