//! The state that this node's callers and its writer share: the queue of jobs, and the database's notifications.
//!
//! The queue of jobs doubles as a circuit breaker. While the database is unreachable, the queue is replaced by the
//! error, so that every call fails at once instead of waiting for a time-out.

use std::collections::VecDeque;

use ahash::HashMap;
use paceline_engine::Clock;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::batch::{Batch, Job, Reply};
use super::connect::Database;
use crate::store::{LaneNotifier, Result, StoreError};

/// The bound on queued jobs, which is more than the connections and lanes that could be waiting for a job.
const MAX_QUEUED_JOBS: usize = 1 << 16;

/// This process, as one of the nodes that share the database.
pub(super) struct Node {
    pub database: Database,
    /// The node's random id, which is new at each start.
    pub id: i64,
    pub clock: Clock,
    pub notifier: LaneNotifier,
    /// The lanes that the database has notified this node of, and the highest urgency of each.
    pub notified_lanes: Mutex<HashMap<i64, u8>>,
    /// Wakes the writer for a new job or notification.
    pub wakeup: Notify,
    /// The jobs for the next batches or, while the database is unreachable, the reason.
    jobs: Mutex<Result<VecDeque<Job>>>,
}

impl Node {
    pub fn new(database: Database, clock: Clock) -> Self {
        Self {
            database,
            id: fastrand::i64(1..),
            clock,
            notifier: LaneNotifier::default(),
            notified_lanes: Mutex::default(),
            wakeup: Notify::new(),
            jobs: Mutex::new(Ok(VecDeque::new())),
        }
    }

    /// Queues a job for the writer, and waits for the reply.
    pub async fn submit<T>(&self, job: impl FnOnce(Reply<T>) -> Job) -> Result<T> {
        let (reply, receiver) = oneshot::channel();
        match &mut *self.jobs.lock() {
            Err(error) => return Err(error.clone()),
            Ok(jobs) if jobs.len() >= MAX_QUEUED_JOBS => return Err(StoreError::new("the database is not keeping up")),
            Ok(jobs) => jobs.push_back(job(reply)),
        }
        self.wakeup.notify_one();
        receiver
            .await
            .map_err(|_| self.ensure_available().err().unwrap_or_else(|| StoreError::new("the database is away")))?
    }

    /// Waits until `count` jobs are queued, or the database is unreachable.
    pub async fn wait_for_jobs(&self, count: usize) {
        while self.jobs.lock().as_ref().is_ok_and(|jobs| jobs.len() < count) {
            self.wakeup.notified().await;
        }
    }

    /// Takes the next batch. If jobs are left over, the writer is woken again.
    pub fn take_batch(&self) -> Batch {
        let mut jobs = self.jobs.lock();
        let Ok(jobs) = &mut *jobs else { return Batch::default() };
        let batch = Batch::take_from(jobs);
        if !jobs.is_empty() {
            self.wakeup.notify_one();
        }
        batch
    }

    /// Fails at once while the database is unreachable.
    pub fn ensure_available(&self) -> Result<()> {
        self.jobs.lock().as_ref().map(drop).map_err(Clone::clone)
    }

    /// Opens the circuit breaker. The queued jobs are dropped, which fails their callers.
    pub fn mark_unavailable(&self, error: StoreError) {
        let mut jobs = self.jobs.lock();
        if jobs.is_ok() {
            tracing::error!(%error, "the queue's database is away; new messages get 503");
            *jobs = Err(error);
        }
    }

    /// Closes the circuit breaker.
    pub fn mark_available(&self) {
        let mut jobs = self.jobs.lock();
        if jobs.is_err() {
            tracing::info!("the queue's database is back");
            *jobs = Ok(VecDeque::new());
        }
    }

    /// Records a notification from `paceline.tell`, whose payload is `LANE URGENCY` pairs with commas between them.
    /// `None` means that the connection has closed, and only wakes the writer.
    pub fn on_notification(&self, payload: Option<&str>) {
        let mut notified_lanes = self.notified_lanes.lock();
        for pair in payload.unwrap_or_default().split(',') {
            if let Some((lane, urgency)) = pair.split_once(' ')
                && let Ok(lane) = lane.parse()
                && let Ok(urgency) = urgency.parse::<u8>()
            {
                let most_urgent = notified_lanes.entry(lane).or_insert(urgency);
                *most_urgent = urgency.min(*most_urgent);
            }
        }
        self.wakeup.notify_one();
    }
}
