//! Where the time comes from.
//!
//! Asking the operating system takes as long as the rest of a decision. So each thread asks at most once a
//! millisecond, and in between adds the processor's tick count, which has no time to drift.

use std::cell::Cell;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use paceline_core::time::{Mono, Now, Span, Wall};
use parking_lot::Mutex;

/// The system's clock or, for tests, one that moves only when told to. Clones tell the same time.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<Mutex<Now>>>);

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
        Self(Some(Arc::new(Mutex::new(Now::at(wall(start).0)))))
    }

    /// Moves a manual clock on. The system's clock ignores it.
    pub fn advance(&self, by: Duration) {
        self.update(|now| now + by.into());
    }

    /// Sets a manual clock's date, as an administrator might. The system's clock ignores it.
    pub fn set_date(&self, date: SystemTime) {
        self.update(|now| now.followed_by(now.mono, wall(date)));
    }

    fn update(&self, change: impl FnOnce(Now) -> Now) {
        if let Some(mut now) = self.0.as_deref().map(Mutex::lock) {
            *now = change(*now);
        }
    }

    #[doc(hidden)]
    #[inline]
    pub fn now(&self) -> Now {
        match &self.0 {
            None => SYSTEM.now(),
            Some(manual) => read(manual),
        }
    }
}

#[cold]
fn read(manual: &Mutex<Now>) -> Now {
    *manual.lock()
}

fn wall(time: SystemTime) -> Wall {
    Wall(0) + time.duration_since(UNIX_EPOCH).unwrap_or_default().into()
}

struct System {
    ticks: quanta::Clock,
    started: Instant,
    /// The monotonic clock starts at the date, which leaves room below it for times that were saved earlier.
    origin: Mono,
    latest: Mutex<Now>,
}

static SYSTEM: LazyLock<System> = LazyLock::new(|| {
    let (ticks, first) = (quanta::Clock::new(), Now::at(wall(SystemTime::now()).0));
    System { ticks, started: Instant::now(), origin: first.mono, latest: Mutex::new(first) }
});

thread_local! {
    static LAST_ASKED: Cell<(u64, Now)> = const { Cell::new((u64::MAX, Now::at(0))) };
}

impl System {
    #[inline]
    fn now(&self) -> Now {
        let (ticks, (ticks_then, then)) = (self.ticks.raw(), LAST_ASKED.get());
        match self.ticks.delta_as_nanos(ticks_then, ticks) {
            nanos @ 1..1_000_000 => then + Span(nanos / 1_000),
            _ => self.ask(),
        }
    }

    #[cold]
    fn ask(&self) -> Now {
        // In this order, a pause between two readings can only make the result early, which grants nothing.
        let date = wall(SystemTime::now());
        let mono = self.origin + self.started.elapsed().into();
        let ticks = self.ticks.raw();
        let mut latest = self.latest.lock();
        *latest = latest.followed_by(mono, date);
        LAST_ASKED.set((ticks, Now { mono, wall: latest.wall - (latest.mono - mono) }));
        *latest
    }
}
