//! This module supplies the time, from the system or, in tests, from a manual clock.
//!
//! Reading the operating system's clock takes as long as the rest of a decision. Each thread therefore synchronises
//! with that clock about once a millisecond, and interpolates in between with the processor's tick counter. A
//! millisecond is too short for the two to drift apart.

use std::cell::Cell;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use paceline_core::time::{Mono, Now, Span, Wall};
use parking_lot::Mutex;

/// The system's clock or, for tests, a manual clock that moves only on request. Clones report the same time.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<Manual>>);

/// The state of a manual clock.
#[derive(Debug)]
struct Manual {
    now: Mutex<Now>,
    timers: Mutex<Vec<Weak<dyn Timer>>>,
}

/// A component with deadlines. A timer cannot sleep until a deadline on a manual clock, so the manual clock calls the
/// timer whenever the time changes.
pub(crate) trait Timer: Send + Sync {
    fn on_clock_moved(self: Arc<Self>);
}

impl Clock {
    /// Creates a manual clock that stays at `start` until the clock is [advanced](Self::advance).
    pub fn manual(start: SystemTime) -> Self {
        Self(Some(Arc::new(Manual { now: Mutex::new(Now::at(to_wall(start).0)), timers: Mutex::default() })))
    }

    pub(crate) fn is_manual(&self) -> bool {
        self.0.is_some()
    }

    /// Makes a manual clock call `timer` whenever the clock moves. This does nothing on the system's clock.
    pub(crate) fn register_timer(&self, timer: Weak<dyn Timer>) {
        if let Some(manual) = &self.0 {
            let mut timers = manual.timers.lock();
            timers.retain(|timer| timer.strong_count() > 0);
            timers.push(timer);
        }
    }

    /// Moves a manual clock forward. This does nothing on the system's clock.
    pub fn advance(&self, by: Duration) {
        self.update(|now| now + by.into());
    }

    /// Sets a manual clock's date, as an administrator might. This does nothing on the system's clock.
    pub fn set_date(&self, date: SystemTime) {
        self.update(|now| now.followed_by(now.mono, to_wall(date)));
    }

    fn update(&self, change: impl FnOnce(Now) -> Now) {
        let Some(manual) = &self.0 else { return };
        {
            let mut now = manual.now.lock();
            *now = change(*now);
        }
        let timers: Vec<_> = manual.timers.lock().iter().filter_map(Weak::upgrade).collect();
        for timer in timers {
            timer.on_clock_moved();
        }
    }

    /// The current time.
    #[inline]
    pub fn now(&self) -> Now {
        match &self.0 {
            None => SYSTEM_CLOCK.now(),
            Some(manual) => read_manual(manual),
        }
    }
}

#[cold]
fn read_manual(manual: &Manual) -> Now {
    *manual.now.lock()
}

fn to_wall(time: SystemTime) -> Wall {
    Wall(0) + time.duration_since(UNIX_EPOCH).unwrap_or_default().into()
}

/// The process-wide clock. Its wall time may jump forward, but never steps back.
struct SystemClock {
    ticks: quanta::Clock,
    started: Instant,
    /// The monotonic time at `started`. It starts at the date instead of zero, which leaves a range below for times
    /// that an earlier process saved.
    origin: Mono,
    /// The latest reading by any thread.
    latest: Mutex<Now>,
}

static SYSTEM_CLOCK: LazyLock<SystemClock> = LazyLock::new(|| {
    let ticks = quanta::Clock::new();
    let first = Now::at(to_wall(SystemTime::now()).0);
    SystemClock { ticks, started: Instant::now(), origin: first.mono, latest: Mutex::new(first) }
});

thread_local! {
    /// The tick count and the time at this thread's last synchronisation.
    static LAST_SYNC: Cell<(u64, Now)> = const { Cell::new((u64::MAX, Now::at(0))) };
}

impl SystemClock {
    #[inline]
    fn now(&self) -> Now {
        let ticks = self.ticks.raw();
        let (synced_ticks, synced_at) = LAST_SYNC.get();
        match self.ticks.delta_as_nanos(synced_ticks, ticks) {
            nanos @ 1..1_000_000 => synced_at + Span(nanos / 1_000),
            _ => self.sync(),
        }
    }

    /// Reads the operating system's clocks, and records the reading as this thread's base for interpolation.
    #[cold]
    fn sync(&self) -> Now {
        // The order of these readings matters. A pause between two of them can only make the result early, and an early
        // time admits no extra request.
        let date = to_wall(SystemTime::now());
        let mono = self.origin + self.started.elapsed().into();
        let ticks = self.ticks.raw();
        let mut latest = self.latest.lock();
        *latest = latest.followed_by(mono, date);
        LAST_SYNC.set((ticks, Now { mono, wall: latest.wall - (latest.mono - mono) }));
        *latest
    }
}
