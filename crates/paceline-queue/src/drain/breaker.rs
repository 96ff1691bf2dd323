//! A circuit breaker: it stops the messages behind it, and probes with growing gaps.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep_until};

const FIRST_GAP: Duration = Duration::from_millis(500);
pub(super) const LONGEST_GAP: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
struct Open {
    since: Instant,
    next_probe: Instant,
    /// The gap after the next probe.
    gap: Duration,
}

#[derive(Default)]
pub(super) struct Breaker {
    open: Cell<Option<Open>>,
    /// Held by the one lane that probes.
    pub prober: Mutex<()>,
    changed: Notify,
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
            self.open.set(Some(Open { since: now, next_probe: now + FIRST_GAP, gap: 2 * FIRST_GAP }));
        }
        was_closed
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
        let later = |open: Open| {
            let gap = open.gap.min(longest);
            Open { next_probe: Instant::now() + gap, gap: 2 * gap, ..open }
        };
        self.open.update(|open| open.map(later));
    }

    pub fn probe_now(&self) {
        self.open.update(|open| open.map(|open| Open { next_probe: Instant::now(), gap: FIRST_GAP, ..open }));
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
