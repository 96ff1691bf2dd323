//! A circuit breaker: it stops the messages behind it, and probes with growing gaps.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard, Notify};
use tokio::time::{Instant, sleep_until};

const FIRST_GAP: Duration = Duration::from_millis(500);
pub(super) const LONGEST_GAP: Duration = Duration::from_secs(30);
const RANKS: usize = 3;

#[derive(Clone, Copy)]
struct OpenState {
    since: Instant,
    next_probe: Instant,
    /// The gap after the next probe.
    gap: Duration,
}

#[derive(Default)]
pub(super) struct Breaker {
    open: Cell<Option<OpenState>>,
    /// Held by the one lane that probes.
    prober: Mutex<()>,
    /// How many lanes of each rank wait to probe.
    candidates: [Cell<usize>; RANKS],
    changed: Notify,
}

/// Counts a task among those that wait for something, also if the wait is called off.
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

    /// Returns whether it was closed.
    pub fn trip(&self) -> bool {
        let was_closed = !self.is_open();
        if was_closed {
            let now = Instant::now();
            self.open.set(Some(OpenState { since: now, next_probe: now + FIRST_GAP, gap: 2 * FIRST_GAP }));
        }
        was_closed
    }

    /// Waits until a probe is due, and no lane of a lower `rank` wants to make it. Lanes of one rank take turns.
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

    /// Whether a lane is probing, or waits to.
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

    /// Sets the next probe, no more than `longest` from now, in case this one does not close it.
    pub fn back_off(&self, longest: Duration) {
        let later = |open: OpenState| {
            let gap = open.gap.min(longest);
            OpenState { next_probe: Instant::now() + gap, gap: 2 * gap, ..open }
        };
        self.open.update(|open| open.map(later));
    }

    pub fn probe_now(&self) {
        self.open.update(|open| open.map(|open| OpenState { next_probe: Instant::now(), gap: FIRST_GAP, ..open }));
        self.changed.notify_waiters();
    }

    /// Closes it on the word of a request that left at `sent_at`. Returns whether that changed anything.
    pub fn close(&self, sent_at: Instant) -> bool {
        let closes = self.open.get().is_some_and(|open| open.since < sent_at);
        if closes {
            self.open.set(None);
            self.changed.notify_waiters();
        }
        closes
    }
}
