//! The clock that a limiter or a pacer goes by.

use std::time::{Duration, SystemTime};

/// The system's clock or, for tests, one that moves only when told to. Clones tell the same time.
#[derive(Clone, Debug, Default)]
pub struct Clock(pub(crate) paceline_engine::Clock);

impl Clock {
    /// A clock that stands at `start` until it is [advanced](Self::advance).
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

    /// Moves a manual clock on, and gives out the turns that are due then. The system's clock ignores it.
    pub fn advance(&self, by: Duration) {
        self.0.advance(by);
    }

    /// Sets a manual clock's date, as an administrator might. The system's clock ignores it.
    pub fn set_date(&self, date: SystemTime) {
        self.0.set_date(date);
    }
}
