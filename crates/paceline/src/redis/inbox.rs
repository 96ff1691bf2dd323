//! What waits for the next round.

use std::collections::VecDeque;

use paceline_core::schedule::Lesson;
use paceline_core::time::Mono;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::enforcing::{Decided, OwnedClaim};
use super::names::Scope;
use super::pacing::TurnWanted;

/// So that a round ends well within its time-out.
const MAX_ROUND: usize = 2_048;

/// A job that is dropped unanswered tells its caller that the store is away.
pub(super) enum Job {
    Take(OwnedClaim, oneshot::Sender<Decided>),
    /// Brings this node's copy up to date, and charges nothing.
    Look(OwnedClaim, oneshot::Sender<Decided>),
    Turn(TurnWanted),
    Pause(Scope, Mono),
    Teach(Scope, Lesson),
    /// Has the bulletin exchanged now.
    Publish(oneshot::Sender<()>),
}

#[derive(Default)]
pub(super) struct Inbox {
    /// `None` during an outage. Each job has a caller who waits, or follows an answer, and that bounds them.
    jobs: Mutex<Option<VecDeque<Job>>>,
    is_closed: std::sync::atomic::AtomicBool,
    pub bell: Notify,
}

impl Inbox {
    pub fn submit(&self, job: Job) {
        if let Some(jobs) = &mut *self.jobs.lock() {
            jobs.push_back(job);
        }
        self.bell.notify_one();
    }

    pub fn take(&self) -> Vec<Job> {
        let mut jobs = self.jobs.lock();
        let Some(jobs) = &mut *jobs else { return Vec::new() };
        if jobs.len() > MAX_ROUND {
            self.bell.notify_one();
        }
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
        self.is_closed.store(true, std::sync::atomic::Ordering::Relaxed);
        self.bell.notify_one();
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed.load(std::sync::atomic::Ordering::Relaxed)
    }
}
