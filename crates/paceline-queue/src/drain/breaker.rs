//! Stopping, and probing with growing gaps, so that a fault costs a few messages and not the backlog.

use std::cell::Cell;
use std::time::Duration;

use tokio::sync::{Mutex, Notify};
use tokio::time::Instant;

const FIRST_GAP: Duration = Duration::from_millis(500);
const LONGEST_GAP: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Breaker {
    /// While it is open: when it opened, when to probe next, and the gap after that.
    open: Cell<Option<(Instant, Instant, Duration)>>,
    /// Held by the one lane that probes.
    pub prober: Mutex<()>,
    pub hurried: Notify,
}

impl Breaker {
    pub fn next_probe(&self) -> Option<Instant> {
        self.open.get().map(|(_, at, _)| at)
    }

    /// Returns whether it was closed.
    pub fn trip(&self) -> bool {
        let (was_closed, now) = (self.open.get().is_none(), Instant::now());
        self.open.update(|open| open.or(Some((now, now + FIRST_GAP, 2 * FIRST_GAP))));
        was_closed
    }

    /// Sets the next probe, in case this one does not close it.
    pub fn back_off(&self) {
        self.open.update(|open| open.map(|(since, _, gap)| (since, Instant::now() + gap, LONGEST_GAP.min(2 * gap))));
    }

    pub fn probe_now(&self) {
        self.open.update(|open| open.map(|(since, _, _)| (since, Instant::now(), FIRST_GAP)));
        self.hurried.notify_waiters();
    }

    /// Closes it on the word of a request that left at `sent_at`. Returns whether that changed anything.
    pub fn close(&self, sent_at: Instant) -> bool {
        let closes = self.open.get().is_some_and(|(since, _, _)| since < sent_at);
        if closes {
            self.open.set(None);
        }
        closes
    }
}
