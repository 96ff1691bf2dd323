//! The queue of jobs that wait for the worker's next batch.
//!
//! The inbox also acts as the circuit breaker. During an outage it drops every job at once, so that no caller waits for
//! a store that is unreachable.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use paceline_core::schedule::LearnedLimits;
use paceline_core::time::Mono;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, oneshot};

use super::enforcing::ClaimOutcome;
use super::fairness::HoldRequest;
use super::names::Scope;
use super::owned_claim::OwnedClaim;
use super::pacing::TurnRequest;

/// The most jobs in one batch, chosen so that a batch ends well within its timeout.
const MAX_BATCH: usize = 2_048;
/// The worker lingers only after a batch of at least this many jobs.
const MIN_BATCH_TO_LINGER: usize = 8;
/// The longest that the worker waits for a batch to fill.
const LINGER: Duration = Duration::from_micros(100);

/// Work for the worker thread. Dropping a job without a reply tells its caller that the store is unreachable.
pub(super) enum Job {
    /// Takes an enforced claim.
    Take(OwnedClaim, oneshot::Sender<ClaimOutcome>),
    /// Brings this node's replica up to date for a claim's keys, and charges nothing.
    Refresh(OwnedClaim, oneshot::Sender<ClaimOutcome>),
    /// Asks for a paced turn.
    Turn(TurnRequest),
    /// Pauses a scope on all nodes until the given time.
    Pause(Scope, Mono),
    /// Places or releases a hold on a scope.
    Hold(Scope, HoldRequest),
    /// Stores the limits that this node has learned, for the other nodes to read.
    ShareLearned(Scope, LearnedLimits),
    /// Exchanges the change feed now, without waiting for the next poll.
    Publish(oneshot::Sender<()>),
}

#[derive(Default)]
pub(super) struct Inbox {
    /// The queue, or `None` during an outage. The queue needs no bound of its own, because each job belongs to a
    /// request that is waiting or has just been answered.
    jobs: Mutex<Option<VecDeque<Job>>>,
    last_batch_size: AtomicUsize,
    /// Ends the worker's linger when the queue has grown to `last_batch_size`.
    batch_is_ready: Condvar,
    /// Whether the last handle on the store has been dropped.
    is_shut_down: AtomicBool,
    /// Wakes the worker when there is anything to send.
    pub notify: Notify,
}

impl Inbox {
    /// Queues a job, or drops it during an outage.
    pub fn submit(&self, job: Job) {
        if let Some(jobs) = &mut *self.jobs.lock() {
            jobs.push_back(job);
            if jobs.len() == self.last_batch_size.load(Relaxed) {
                self.batch_is_ready.notify_one();
            }
        }
        self.notify.notify_one();
    }

    /// Takes the jobs for the next batch.
    ///
    /// Callers that were answered together tend to return together, and one call costs Redis as much as ten claims.
    /// After a large batch, the worker therefore lingers briefly for as many jobs again. Under light load it does not
    /// wait.
    pub fn take(&self) -> Vec<Job> {
        let mut jobs = self.jobs.lock();
        let expected = self.last_batch_size.load(Relaxed);
        if expected >= MIN_BATCH_TO_LINGER && jobs.as_ref().is_some_and(|jobs| jobs.len() < expected) {
            self.batch_is_ready.wait_for(&mut jobs, LINGER);
        }
        let Some(jobs) = &mut *jobs else { return Vec::new() };
        if jobs.len() > MAX_BATCH {
            self.notify.notify_one();
        }
        let batch_size = jobs.len().min(MAX_BATCH);
        self.last_batch_size.store(batch_size, Relaxed);
        jobs.drain(..batch_size).collect()
    }

    /// Returns whether jobs are accepted, which they are except during an outage.
    pub fn is_open(&self) -> bool {
        self.jobs.lock().is_some()
    }

    /// Starts or stops accepting jobs. Any queued jobs are dropped.
    pub fn set_open(&self, is_open: bool) {
        *self.jobs.lock() = is_open.then(VecDeque::new);
    }

    /// Tells the worker thread to exit.
    pub fn shut_down(&self) {
        self.is_shut_down.store(true, Relaxed);
        self.notify.notify_one();
    }

    pub fn is_shut_down(&self) -> bool {
        self.is_shut_down.load(Relaxed)
    }
}
