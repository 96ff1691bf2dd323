//! What callers and the writer both use.

use std::collections::VecDeque;

use ahash::HashMap;
use paceline::Clock;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::batch::{Batch, Job, Reply};
use super::connect::Database;
use crate::store::{LaneNotifier, Result, StoreError};

/// More jobs than there can be connections and lanes to wait for them.
const MAX_QUEUED_JOBS: usize = 1 << 16;

pub(super) struct Node {
    pub database: Database,
    /// This process, among the nodes.
    pub id: i64,
    pub clock: Clock,
    pub notifier: LaneNotifier,
    /// The lanes that the database has notified this node of, and the best urgency of each.
    pub notified_lanes: Mutex<HashMap<i64, u8>>,
    pub wakeup: Notify,
    /// While the database is away, why.
    jobs: Mutex<Result<VecDeque<Job>>>,
}

impl Node {
    pub fn new(database: Database, clock: Clock) -> Self {
        let (notifier, notified_lanes, wakeup) = Default::default();
        Self {
            database,
            id: fastrand::i64(1..),
            clock,
            notifier,
            notified_lanes,
            wakeup,
            jobs: Ok(VecDeque::new()).into(),
        }
    }

    pub async fn submit<T>(&self, job: impl FnOnce(Reply<T>) -> Job) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        match &mut *self.jobs.lock() {
            Err(error) => return Err(error.clone()),
            Ok(jobs) if jobs.len() >= MAX_QUEUED_JOBS => return Err(StoreError::new("the database is not keeping up")),
            Ok(jobs) => jobs.push_back(job(reply)),
        }
        self.wakeup.notify_one();
        answer
            .await
            .map_err(|_| self.ensure_available().err().unwrap_or_else(|| StoreError::new("the database is away")))?
    }

    pub async fn until_waiting(&self, count: usize) {
        while self.jobs.lock().as_ref().is_ok_and(|jobs| jobs.len() < count) {
            self.wakeup.notified().await;
        }
    }

    pub fn take_batch(&self) -> Batch {
        let mut jobs = self.jobs.lock();
        let Ok(jobs) = &mut *jobs else { return Batch::default() };
        let batch = Batch::take_from(jobs);
        if !jobs.is_empty() {
            self.wakeup.notify_one();
        }
        batch
    }

    /// Fails at once while the database is away, so that no request waits for it.
    pub fn ensure_available(&self) -> Result<()> {
        self.jobs.lock().as_ref().map(drop).map_err(Clone::clone)
    }

    pub fn set_failing(&self, error: Option<StoreError>) {
        let mut jobs = self.jobs.lock();
        match (error, jobs.is_ok()) {
            (Some(error), true) => {
                tracing::error!(%error, "the queue's database is away; new messages get 503");
                *jobs = Err(error);
            }
            (None, false) => {
                tracing::info!("the queue's database is back");
                *jobs = Ok(VecDeque::new());
            }
            _ => {}
        }
    }

    /// Takes in a notification: pairs of a lane and an urgency. `None` says that the connection has closed.
    pub fn on_notification(&self, payload: Option<&str>) {
        let pairs = payload.unwrap_or_default().split(',').filter_map(|pair| pair.split_once(' '));
        let mut notified_lanes = self.notified_lanes.lock();
        for (lane, urgency) in pairs.filter_map(|(lane, urgency)| lane.parse().ok().zip(urgency.parse().ok())) {
            notified_lanes.entry(lane).and_modify(|best| *best = u8::min(*best, urgency)).or_insert(urgency);
        }
        self.wakeup.notify_one();
    }
}
