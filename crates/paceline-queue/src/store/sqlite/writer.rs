//! The one thread that writes to the database, with group commit.
//!
//! An fsync costs far more than a message. All the jobs that arrive during one commit therefore run in the next
//! transaction, and share its fsync. If one job fails, the whole transaction is rolled back and every job in it fails.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::JoinHandle;
use std::time::Duration;

use paceline_engine::Clock;
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::Tx;
use super::pending_writes::PendingIndexWrites;
use super::space::DiskReserve;
use super::sql::CachedQueries;
use super::stats::QueueStats;
use crate::store::watermark::{IS_BEHIND, Watermark};
use crate::store::{LaneNotifier, RESTORED, Result, StoreError, StoreErrorKind};

/// The channel's capacity, which is more than the connections and lanes that could be waiting for a job.
const MAX_QUEUED_JOBS: usize = 1 << 16;
/// How many further jobs may join the first job of a transaction.
const MAX_BATCH: usize = 2_048;
/// The same bound on a full disk, where the log has little room and must still hold a whole transaction.
const SHORT_BATCH: usize = 8;
/// How often a write is tried. Each try that fails for lack of space frees a quarter of the reserve.
const TRIES: usize = 5;
/// After this long without a job, the writer spends its time on flushing index writes.
const IDLE_AFTER: Duration = Duration::from_millis(3);

/// One caller's work. It is given the transaction, or the error that kept it from running.
type Job = Box<dyn FnOnce(Result<&mut Tx>) -> JobOutcome + Send>;
/// Replies to a caller, given the result of the commit.
type AfterCommit = Box<dyn FnOnce(&Result<()>)>;

struct JobOutcome {
    /// An error here rolls the transaction back.
    status: Result<()>,
    /// `None` if the job has already replied.
    after_commit: Option<AfterCommit>,
}

/// The handle to the writer's thread. Dropping it waits for the queued jobs to finish.
pub(super) struct Writer {
    jobs: Option<SyncSender<Job>>,
    thread: Option<JoinHandle<()>>,
}

impl Writer {
    /// Recovers from the last shutdown or crash, and then starts the thread.
    pub fn start(
        db: Connection,
        path: &Path,
        space: DiskReserve,
        notifier: Arc<LaneNotifier>,
        clock: Clock,
    ) -> Result<Self> {
        let (watermark, last_known) = Watermark::open(&path.with_extension("mark"))?;
        let tx = Tx::new(db, space, watermark, clock.now().wall)?;
        let is_behind = last_known.is_some_and(|known| known.number > tx.last_commit);
        let mut commit_loop = CommitLoop { tx, notifier, clock };
        commit_loop.recover(is_behind)?;

        let (jobs, inbox) = mpsc::sync_channel(MAX_QUEUED_JOBS);
        let thread =
            std::thread::Builder::new().name("paceline-store".into()).spawn(move || commit_loop.run(&inbox))?;
        Ok(Self { jobs: Some(jobs), thread: Some(thread) })
    }

    /// Runs `work` and returns after the commit. A transaction that fails for lack of space frees some space, so the
    /// work is then tried again.
    pub async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Tx) -> rusqlite::Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        for _ in 1..TRIES {
            match self.write_once(work.clone()).await {
                Err(error) if error.is_out_of_space() => {}
                written => return written,
            }
        }
        self.write_once(work).await
    }

    /// Runs `work` and returns after the commit, with no second try.
    pub async fn write_once<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Tx) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, receiver) = oneshot::channel();
        let job = |tx: Result<&mut Tx>| {
            let value = tx.and_then(|tx| Ok(work(tx)?));
            let status = status_of(&value);
            let after_commit = |committed: &Result<()>| {
                _ = reply.send(committed.clone().and(value));
            };
            JobOutcome { status, after_commit: Some(Box::new(after_commit)) }
        };
        self.submit(Box::new(job), receiver).await
    }

    /// Reads without waiting for the commit, and so may see uncommitted changes. A failed read rolls nothing back.
    pub async fn peek<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Tx) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.write_early(|tx| Ok(read(tx))).await?.map_err(Into::into)
    }

    /// Returns before the commit, like [`Self::peek`], but `work` may make changes that the caller does not rely on.
    pub async fn write_early<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Tx) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, receiver) = oneshot::channel();
        let job = |tx: Result<&mut Tx>| {
            let value = tx.and_then(|tx| Ok(work(tx)?));
            let status = status_of(&value);
            _ = reply.send(value);
            JobOutcome { status, after_commit: None }
        };
        self.submit(Box::new(job), receiver).await
    }

    async fn submit<T>(&self, job: Job, receiver: oneshot::Receiver<Result<T>>) -> Result<T> {
        let jobs = self.jobs.as_ref().expect("it is taken only when dropped");
        jobs.try_send(job).map_err(|_| StoreError::new("the disk is not keeping up"))?;
        receiver.await.map_err(|_| StoreError::new("the store has stopped"))?
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        // Closing the channel ends the thread's loop.
        self.jobs = None;
        if let Some(thread) = self.thread.take() {
            _ = thread.join();
        }
    }
}

fn status_of<T>(result: &Result<T>) -> Result<()> {
    result.as_ref().map(drop).map_err(Clone::clone)
}

/// The state of the writer's thread.
struct CommitLoop {
    tx: Tx,
    notifier: Arc<LaneNotifier>,
    clock: Clock,
}

impl CommitLoop {
    /// Runs crash recovery. A store that `is_behind` its watermark is also paused.
    fn recover(&mut self, is_behind: bool) -> Result<()> {
        let mut tries_left = TRIES;
        loop {
            tries_left -= 1;
            let recovered = self.tx.atomically(&self.notifier, |tx| {
                if is_behind {
                    tx.db.execute_cached("INSERT OR IGNORE INTO settings VALUES (?, ?)", (RESTORED, IS_BEHIND))?;
                }
                Ok(tx.recover()?)
            });
            match recovered {
                Err(error) if error.is_out_of_space() && tries_left > 0 => {
                    self.tx.stats = QueueStats::default();
                    self.tx.pending = PendingIndexWrites::default();
                }
                recovered => return recovered,
            }
        }
    }

    fn run(mut self, inbox: &Receiver<Job>) {
        loop {
            let can_flush = self.tx.pending.count() > 0 && !self.tx.is_failing;
            let timeout = if can_flush { IDLE_AFTER } else { Duration::from_secs(3_600) };
            let first = match inbox.recv_timeout(timeout) {
                Ok(job) => Some(job),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            let is_idle = first.is_none();
            let jobs = first.into_iter().chain(inbox.try_iter().take(self.max_further_jobs()));
            self.commit_batch(jobs, is_idle);
        }
    }

    fn max_further_jobs(&self) -> usize {
        if !self.tx.space.is_short() {
            MAX_BATCH
        } else if self.tx.is_failing {
            0
        } else {
            SHORT_BATCH
        }
    }

    /// Runs the jobs in one transaction, and replies to their callers.
    fn commit_batch(&mut self, mut jobs: impl Iterator<Item = Job>, is_idle: bool) {
        let start = self.tx.batch_start();
        let was_short = self.tx.space.is_short();
        let changes_before = self.tx.db.total_changes();
        let mut replies = Vec::new();

        self.tx.now = self.clock.now().wall;
        let committed = self.tx.atomically(&self.notifier, |tx| {
            for job in &mut jobs {
                tx.now = self.clock.now().wall;
                let outcome = job(Ok(tx));
                replies.extend(outcome.after_commit);
                outcome.status?;
            }
            Ok(tx.flush_due(start, is_idle)?)
        });

        match (was_short, self.tx.space.is_short()) {
            (false, true) => tracing::error!("the queue's disk is full; new messages get 503, and the rest go on"),
            (true, false) => tracing::info!("the queue's disk has room again"),
            _ => {}
        }
        if let Err(error) = &committed {
            if !self.tx.is_failing {
                tracing::error!(%error, "the queue cannot write; new messages get 503");
            }
            self.tx.is_failing = true;
            fail_without_running(jobs, error);
        } else if self.tx.is_failing && self.tx.db.total_changes() != changes_before {
            // Only a commit that changed something proves that the disk works.
            tracing::info!("the queue can write again");
            self.tx.is_failing = false;
        }
        for reply in replies {
            reply(&committed);
        }
    }
}

/// Fails the rest of a batch. These jobs had no part in the transaction, so their outcome is not in doubt.
fn fail_without_running(jobs: impl Iterator<Item = Job>, error: &StoreError) {
    let kind = if error.kind() == StoreErrorKind::InDoubt { StoreErrorKind::Other } else { error.kind() };
    let not_run = Err(error.clone().with_kind(kind));
    for job in jobs {
        if let Some(reply) = job(Err(error.clone())).after_commit {
            reply(&not_run);
        }
    }
}
