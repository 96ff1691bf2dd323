//! What waits for the next round.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use paceline_core::schedule::LearnedLimits;
use paceline_core::time::Mono;
use parking_lot::{Condvar, Mutex};
use tokio::sync::{Notify, oneshot};

use super::enforcing::{Decided, OwnedClaim};
use super::fairness::Keep;
use super::names::Scope;
use super::pacing::TurnWanted;

/// So that a round ends well within its time-out.
const MAX_ROUND: usize = 2_048;
const CROWD: usize = 8;
const LINGER: Duration = Duration::from_micros(100);

/// A job that is dropped unanswered tells its caller that the store is away.
pub(super) enum Job {
    Take(OwnedClaim, oneshot::Sender<Decided>),
    /// Brings this node's copy up to date, and charges nothing.
    Look(OwnedClaim, oneshot::Sender<Decided>),
    Turn(TurnWanted),
    Pause(Scope, Mono),
    Keep(Scope, Keep),
    Teach(Scope, LearnedLimits),
    /// Has the bulletin exchanged now.
    Publish(oneshot::Sender<()>),
}

#[derive(Default)]
pub(super) struct Inbox {
    /// `None` during an outage. Each job has a caller who waits, or follows an answer, and that bounds them.
    jobs: Mutex<Option<VecDeque<Job>>>,
    last_taken: AtomicUsize,
    has_gathered: Condvar,
    is_closed: AtomicBool,
    pub bell: Notify,
}

impl Inbox {
    pub fn submit(&self, job: Job) {
        if let Some(jobs) = &mut *self.jobs.lock() {
            jobs.push_back(job);
            if jobs.len() == self.last_taken.load(Relaxed) {
                self.has_gathered.notify_one();
            }
        }
        self.bell.notify_one();
    }

    /// Those who were answered together come back together, and a call costs the store as much as ten claims. So
    /// after a crowd it waits a moment for as many. A lone claim waits for nothing.
    pub fn take(&self) -> Vec<Job> {
        let (mut jobs, expected) = (self.jobs.lock(), self.last_taken.load(Relaxed));
        if expected >= CROWD && jobs.as_ref().is_some_and(|jobs| jobs.len() < expected) {
            self.has_gathered.wait_for(&mut jobs, LINGER);
        }
        let Some(jobs) = &mut *jobs else { return Vec::new() };
        if jobs.len() > MAX_ROUND {
            self.bell.notify_one();
        }
        self.last_taken.store(jobs.len().min(MAX_ROUND), Relaxed);
        jobs.drain(..jobs.len().min(MAX_ROUND)).collect()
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
        self.bell.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }
}
