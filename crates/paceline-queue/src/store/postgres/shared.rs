//! What callers and the writer both use.

use std::collections::VecDeque;

use ahash::HashMap;
use paceline::Clock;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use super::connect::Database;
use super::round::{Job, Reply, Round};
use crate::store::{Bell, Result, StoreError};

/// More jobs than there can be connections and lanes to wait for them.
const BACKLOG: usize = 1 << 16;

pub(super) struct Shared {
    pub database: Database,
    /// This process, among the nodes.
    pub node: i64,
    pub clock: Clock,
    pub bell: Bell,
    /// The lanes that the database has notified this node of, and the best urgency of each.
    pub news: Mutex<HashMap<i64, u8>>,
    pub stirred: Notify,
    /// While the database is away, why.
    jobs: Mutex<Result<VecDeque<Job>>>,
}

impl Shared {
    pub fn new(database: Database, clock: Clock) -> Self {
        let (bell, news, stirred) = Default::default();
        Self { database, node: fastrand::i64(1..), clock, bell, news, stirred, jobs: Ok(VecDeque::new()).into() }
    }

    pub async fn submit<T>(&self, job: impl FnOnce(Reply<T>) -> Job) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        match &mut *self.jobs.lock() {
            Err(error) => return Err(error.clone()),
            Ok(jobs) if jobs.len() >= BACKLOG => return Err(StoreError::new("the database is not keeping up")),
            Ok(jobs) => jobs.push_back(job(reply)),
        }
        self.stirred.notify_one();
        answer.await.map_err(|_| self.check().err().unwrap_or_else(|| StoreError::new("the database is away")))?
    }

    pub async fn until_waiting(&self, count: usize) {
        while self.jobs.lock().as_ref().is_ok_and(|jobs| jobs.len() < count) {
            self.stirred.notified().await;
        }
    }

    pub fn gather(&self) -> Round {
        let mut jobs = self.jobs.lock();
        let Ok(jobs) = &mut *jobs else { return Round::default() };
        let round = Round::gather(jobs);
        if !jobs.is_empty() {
            self.stirred.notify_one();
        }
        round
    }

    /// Fails at once while the database is away, so that no request waits for it.
    pub fn check(&self) -> Result<()> {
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
    pub fn hear(&self, payload: Option<&str>) {
        let pairs = payload.unwrap_or_default().split(',').filter_map(|pair| pair.split_once(' '));
        let mut news = self.news.lock();
        for (lane, urgency) in pairs.filter_map(|(lane, urgency)| lane.parse().ok().zip(urgency.parse().ok())) {
            news.entry(lane).and_modify(|best| *best = u8::min(*best, urgency)).or_insert(urgency);
        }
        self.stirred.notify_one();
    }
}
