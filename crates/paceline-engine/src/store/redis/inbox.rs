//! What waits for the next round.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use paceline_core::schedule::LearnedLimits;
use paceline_core::time::Mono;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, oneshot};

use super::enforcing::{ClaimOutcome, OwnedClaim};
use super::fairness::HoldRequest;
use super::names::Scope;
use super::pacing::TurnRequest;

/// So that a round ends well within its time-out.
const MAX_BATCH: usize = 2_048;
const MIN_BATCH_TO_LINGER: usize = 8;
const LINGER: Duration = Duration::from_micros(100);

/// A job that is dropped unanswered tells its caller that the store is away.
pub(super) enum Job {
    Take(OwnedClaim, oneshot::Sender<ClaimOutcome>),
    /// Brings this node's copy up to date, and charges nothing.
    Refresh(OwnedClaim, oneshot::Sender<ClaimOutcome>),
    Turn(TurnRequest),
    Pause(Scope, Mono),
    Hold(Scope, HoldRequest),
    ShareLearned(Scope, LearnedLimits),
    /// Has the bulletin exchanged now.
    Publish(oneshot::Sender<()>),
}

#[derive(Default)]
pub(super) struct Inbox {
    /// `None` during an outage. Each job has a caller who waits, or follows an answer, and that bounds them.
    jobs: Mutex<Option<VecDeque<Job>>>,
    last_batch_size: AtomicUsize,
    batch_is_ready: Condvar,
    is_closed: AtomicBool,
    pub notify: Notify,
}

impl Inbox {
    pub fn submit(&self, job: Job) {
        if let Some(jobs) = &mut *self.jobs.lock() {
            jobs.push_back(job);
            if jobs.len() == self.last_batch_size.load(Relaxed) {
                self.batch_is_ready.notify_one();
            }
        }
        self.notify.notify_one();
    }

    /// Those who were answered together come back together, and a call costs the store as much as ten claims. So
    /// after a crowd it waits a moment for as many. A lone claim waits for nothing.
    pub fn take(&self) -> Vec<Job> {
        let (mut jobs, expected) = (self.jobs.lock(), self.last_batch_size.load(Relaxed));
        if expected >= MIN_BATCH_TO_LINGER && jobs.as_ref().is_some_and(|jobs| jobs.len() < expected) {
            self.batch_is_ready.wait_for(&mut jobs, LINGER);
        }
        let Some(jobs) = &mut *jobs else { return Vec::new() };
        if jobs.len() > MAX_BATCH {
            self.notify.notify_one();
        }
        self.last_batch_size.store(jobs.len().min(MAX_BATCH), Relaxed);
        jobs.drain(..jobs.len().min(MAX_BATCH)).collect()
    }

    pub fn is_open(&self) -> bool {
        self.jobs.lock().is_some()
    }

    pub fn set_open(&self, is_open: bool) {
        *self.jobs.lock() = is_open.then(VecDeque::new);
    }

    /// For good.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
        self.notify.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }
}
