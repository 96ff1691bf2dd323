//! Where the time comes from.
//!
//! Asking the operating system takes as long as the rest of a decision. So each thread asks at most once a
//! millisecond, and in between adds the processor's tick count, which has no time to drift.

use std::cell::Cell;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use paceline_core::time::{Mono, Now, Span, Wall};
use parking_lot::Mutex;

/// The system's clock or, for tests, one that moves only when told to. Clones tell the same time.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<Manual>>);

#[derive(Debug)]
struct Manual {
    now: Mutex<Now>,
    timers: Mutex<Vec<Weak<dyn Timer>>>,
}

/// Something with deadlines. It cannot sleep until they come by a manual clock, so that clock calls it.
pub(crate) trait Timer: Send + Sync {
    fn on_clock_moved(self: Arc<Self>);
}

impl Clock {
    /// A clock that stands at `start` until it is [advanced](Self::advance).
    pub fn manual(start: SystemTime) -> Self {
        Self(Some(Arc::new(Manual { now: Mutex::new(Now::at(to_wall(start).0)), timers: Mutex::default() })))
    }

    pub(crate) fn is_manual(&self) -> bool {
        self.0.is_some()
    }

    /// Has a manual clock call `timer` whenever it moves.
    pub(crate) fn register_timer(&self, timer: Weak<dyn Timer>) {
        if let Some(manual) = &self.0 {
            let mut timers = manual.timers.lock();
            timers.retain(|timer| timer.strong_count() > 0);
            timers.push(timer);
        }
    }

    /// Moves a manual clock on. The system's clock ignores it.
    pub fn advance(&self, by: Duration) {
        self.update(|now| now + by.into());
    }

    /// Sets a manual clock's date, as an administrator might. The system's clock ignores it.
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

    /// The time.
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

struct SystemClock {
    ticks: quanta::Clock,
    started: Instant,
    /// The monotonic clock starts at the date, which leaves room below it for times that were saved earlier.
    origin: Mono,
    latest: Mutex<Now>,
}

static SYSTEM_CLOCK: LazyLock<SystemClock> = LazyLock::new(|| {
    let (ticks, first) = (quanta::Clock::new(), Now::at(to_wall(SystemTime::now()).0));
    SystemClock { ticks, started: Instant::now(), origin: first.mono, latest: Mutex::new(first) }
});

thread_local! {
    static LAST_SYNC: Cell<(u64, Now)> = const { Cell::new((u64::MAX, Now::at(0))) };
}

impl SystemClock {
    #[inline]
    fn now(&self) -> Now {
        let (ticks, (ticks_then, then)) = (self.ticks.raw(), LAST_SYNC.get());
        match self.ticks.delta_as_nanos(ticks_then, ticks) {
            nanos @ 1..1_000_000 => then + Span(nanos / 1_000),
            _ => self.sync(),
        }
    }

    #[cold]
    fn sync(&self) -> Now {
        // In this order, a pause between two readings can only make the result early, which grants nothing.
        let date = to_wall(SystemTime::now());
        let mono = self.origin + self.started.elapsed().into();
        let ticks = self.ticks.raw();
        let mut latest = self.latest.lock();
        *latest = latest.followed_by(mono, date);
        LAST_SYNC.set((ticks, Now { mono, wall: latest.wall - (latest.mono - mono) }));
        *latest
    }
}
