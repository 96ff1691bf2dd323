//! A circuit breaker, which stops messages from being sent into a fault that would make them fail or become `unknown`.
//!
//! While a breaker is open, one lane at a time may probe, and the gaps between probes grow exponentially. Only an
//! answer to a request that was sent after the breaker opened can close the breaker. `probe` has the probes themselves.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard, Notify};
use tokio::time::{Instant, sleep_until};

/// The time from the opening of a breaker to its first probe.
const FIRST_GAP: Duration = Duration::from_millis(500);
/// The cap on the time between probes.
pub(super) const LONGEST_GAP: Duration = Duration::from_secs(30);
/// The number of variants of [`ProbeRank`](super::probe_budget::ProbeRank).
const RANKS: usize = 3;

/// When an open breaker opened, and its schedule of probes.
#[derive(Clone, Copy)]
struct OpenState {
    since: Instant,
    next_probe: Instant,
    /// The gap after the next probe.
    gap: Duration,
}

#[derive(Default)]
pub(super) struct Breaker {
    /// `None` while the breaker is closed.
    open: Cell<Option<OpenState>>,
    /// The lock that a lane holds while it waits for the next probe to be due, and while it probes.
    prober: Mutex<()>,
    /// How many lanes of each rank wait to probe.
    candidates: [Cell<usize>; RANKS],
    /// Fires when the breaker closes, or the next probe is brought forward.
    changed: Notify,
}

/// Counts a waiting task until the guard is dropped, so that the count stays right if the wait is cancelled.
pub(super) struct WaiterGuard<'c>(&'c Cell<usize>);

impl<'c> WaiterGuard<'c> {
    pub fn new(count: &'c Cell<usize>) -> Self {
        count.update(|count| count + 1);
        Self(count)
    }
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        self.0.update(|count| count - 1);
    }
}

impl Breaker {
    pub fn is_open(&self) -> bool {
        self.open.get().is_some()
    }

    /// Opens the breaker. Returns true if the breaker was closed until now.
    pub fn trip(&self) -> bool {
        let was_closed = !self.is_open();
        if was_closed {
            let now = Instant::now();
            self.open.set(Some(OpenState { since: now, next_probe: now + FIRST_GAP, gap: 2 * FIRST_GAP }));
        }
        was_closed
    }

    /// Waits until a probe is due and no lane of a lower `rank` is waiting to probe, or until the breaker has closed.
    /// Lanes of one rank take turns. No other lane can probe until the guard is dropped.
    pub async fn acquire_prober(&self, rank: usize) -> MutexGuard<'_, ()> {
        let _waiting = WaiterGuard::new(&self.candidates[rank]);
        let is_outranked = || self.is_open() && self.candidates[..rank].iter().any(|count| count.get() > 0);
        loop {
            let prober = self.prober.lock().await;
            if !is_outranked() {
                self.probe_is_due().await;
            }
            if !is_outranked() {
                return prober;
            }
        }
    }

    /// Whether a lane is probing, or is waiting to probe.
    pub fn has_a_prober(&self) -> bool {
        self.prober.try_lock().is_err()
    }

    /// Returns when it is time to probe, or the breaker has closed.
    pub async fn probe_is_due(&self) {
        while let Some(at) = self.open.get().map(|open| open.next_probe).filter(|&at| at > Instant::now()) {
            tokio::select! {
                () = sleep_until(at) => {}
                () = self.changed.notified() => {}
            }
        }
    }

    /// Schedules the next probe, at most `longest` from now, and doubles the gap after that probe.
    pub fn back_off(&self, longest: Duration) {
        let later = |open: OpenState| {
            let gap = open.gap.min(longest);
            OpenState { next_probe: Instant::now() + gap, gap: 2 * gap, ..open }
        };
        self.open.update(|open| open.map(later));
    }

    /// Makes a probe due at once, and resets the backoff.
    pub fn probe_now(&self) {
        self.open.update(|open| open.map(|open| OpenState { next_probe: Instant::now(), gap: FIRST_GAP, ..open }));
        self.changed.notify_waiters();
    }

    /// Closes the breaker, if the successful request that was sent at `sent_at` is newer than the breaker's opening.
    /// Returns true if this call closed the breaker.
    pub fn close(&self, sent_at: Instant) -> bool {
        let closes = self.open.get().is_some_and(|open| open.since < sent_at);
        if closes {
            self.open.set(None);
            self.changed.notify_waiters();
        }
        closes
    }
}
