//! The one thread that writes. Whatever arrives during one commit shares the next, and with it one fsync.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread::JoinHandle;
use std::time::Duration;

use paceline::Clock;
use paceline_core::time::Wall;
use rusqlite::types::FromSql;
use rusqlite::{Connection, OptionalExtension, Params, Row, ToSql};
use tokio::sync::oneshot;

use super::space::DiskReserve;
use super::stats::QueueStats;
use super::sweep::SweepProgress;
use super::to_micros;
use crate::store::watermark::{Commit, IS_BEHIND, Watermark};
use crate::store::{LaneNotifier, RESTORED, Result, StoreError};

/// More jobs than there can be connections and lanes to wait for them.
const MAX_QUEUED_JOBS: usize = 1 << 16;
const MAX_BATCH: usize = 2_048;
/// On a full disk the log has little room, and a whole transaction must fit into it.
const SHORT_BATCH: usize = 8;
/// Each try that fails for want of space frees a quarter of the reserve.
const TRIES: usize = 5;
/// After so long with nothing to do, the time is better spent on filing.
const IDLE_AFTER: Duration = Duration::from_millis(3);

/// Runs in a transaction, or is told why there is none. Returns what to do once the commit's result is known.
type Job = Box<dyn FnOnce(Result<&mut Tx>) -> (Result<()>, Option<Reply>) + Send>;
type Reply = Box<dyn FnOnce(&Result<()>)>;

pub(super) struct Writer {
    jobs: Option<SyncSender<Job>>,
    thread: Option<JoinHandle<()>>,
}

/// The writer's connection, inside a transaction.
pub(super) struct Tx {
    pub db: Connection,
    pub stats: QueueStats,
    pub now: Wall,
    /// Whether the last write failed.
    pub is_failing: bool,
    pub space: DiskReserve,
    pub sweep_progress: SweepProgress,
    pub watermark: Watermark,
    /// The number of the latest commit. It follows the time, so that an older copy's is lower whatever was done to it.
    commit: i64,
}

impl Writer {
    pub fn start(
        db: Connection,
        path: &Path,
        space: DiskReserve,
        notifier: Arc<LaneNotifier>,
        clock: Clock,
    ) -> Result<Self> {
        let (watermark, last_known) = Watermark::open(&path.with_extension("mark"))?;
        let (stats, sweep_progress) = Default::default();
        let mut tx =
            Tx { db, stats, now: clock.now().wall, is_failing: false, space, sweep_progress, watermark, commit: 0 };
        tx.commit = tx.meta("commit")?.unwrap_or(0);
        let is_behind = last_known.is_some_and(|known| known.number > tx.commit);
        for tries_left in (0..TRIES).rev() {
            let recovered = tx.atomically(&notifier, |tx| {
                if is_behind {
                    tx.execute_cached("INSERT OR IGNORE INTO settings VALUES (?, ?)", (RESTORED, IS_BEHIND))?;
                }
                Ok(tx.recover()?)
            });
            match recovered {
                Err(error) if error.may_lack_space && tries_left > 0 => tx.stats = QueueStats::default(),
                recovered => {
                    recovered?;
                    break;
                }
            }
        }
        let (jobs, inbox) = mpsc::sync_channel(MAX_QUEUED_JOBS);
        let thread = std::thread::Builder::new()
            .name("paceline-store".into())
            .spawn(move || tx.serve(&inbox, &notifier, &clock));
        Ok(Self { jobs: Some(jobs), thread: Some(thread.map_err(|error| StoreError::new(error.to_string()))?) })
    }

    /// Answers after the commit. A transaction that fails for want of space frees some, so the work is then done again.
    pub async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Tx) -> rusqlite::Result<T> + Clone + Send + 'static,
    ) -> Result<T> {
        for _ in 1..TRIES {
            match self.write_once(work.clone()).await {
                Err(error) if error.may_lack_space => {}
                written => return written,
            }
        }
        self.write_once(work).await
    }

    /// Answers after the commit.
    pub async fn write_once<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Tx) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let job = |tx: Result<&mut Tx>| {
            let value = tx.and_then(|tx| Ok(work(tx)?));
            let worked = value.as_ref().map(drop).map_err(Clone::clone);
            (worked, Some(Box::new(|committed: &Result<()>| _ = reply.send(committed.clone().and(value))) as Reply))
        };
        self.submit(Box::new(job), answer).await
    }

    /// Answers at once, with what the transaction has so far.
    pub async fn peek<T: Send + 'static>(
        &self,
        look: impl FnOnce(&Tx) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        self.write_early(|tx| Ok(look(tx))).await?.map_err(Into::into)
    }

    /// Answers at once, like [`Self::peek`], but may also make changes that nobody relies on.
    pub async fn write_early<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Tx) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let job = |tx: Result<&mut Tx>| {
            let value = tx.and_then(|tx| Ok(work(tx)?));
            let worked = value.as_ref().map(drop).map_err(Clone::clone);
            _ = reply.send(value);
            (worked, None)
        };
        self.submit(Box::new(job), answer).await
    }

    async fn submit<T>(&self, job: Job, answer: oneshot::Receiver<Result<T>>) -> Result<T> {
        let jobs = self.jobs.as_ref().expect("it is taken only when dropped");
        jobs.try_send(job).map_err(|_| StoreError::new("the disk is not keeping up"))?;
        answer.await.map_err(|_| StoreError::new("the store has stopped"))?
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.jobs = None;
        self.thread.take().map(JoinHandle::join);
    }
}

impl Tx {
    fn serve(mut self, inbox: &Receiver<Job>, notifier: &LaneNotifier, clock: &Clock) {
        loop {
            let timeout = if self.stats.pending.count() > 0 && !self.is_failing {
                IDLE_AFTER
            } else {
                Duration::from_secs(3_600)
            };
            let first = match inbox.recv_timeout(timeout) {
                Err(RecvTimeoutError::Disconnected) => return,
                first => first.ok(),
            };
            let (is_idle, before) = (first.is_none(), (self.stats.pending.count(), self.stats.counters.last));
            let further = match (self.space.is_short(), self.is_failing) {
                (false, _) => MAX_BATCH,
                (true, false) => SHORT_BATCH,
                (true, true) => 0,
            };
            let (mut jobs, mut replies) = (first.into_iter().chain(inbox.try_iter().take(further)), Vec::new());
            let was_short = self.space.is_short();
            self.now = clock.now().wall;
            let changes_before = self.db.total_changes();
            let committed = self.atomically(notifier, |tx| {
                for job in &mut jobs {
                    tx.now = clock.now().wall;
                    let (worked, reply) = job(Ok(tx));
                    replies.extend(reply);
                    worked?;
                }
                Ok(tx.flush_due(before, is_idle)?)
            });
            match (was_short, self.space.is_short()) {
                (false, true) => tracing::error!("the queue's disk is full; new messages get 503, and the rest go on"),
                (true, false) => tracing::info!("the queue's disk has room again"),
                _ => {}
            }
            match &committed {
                Err(error) if !self.is_failing => {
                    tracing::error!(%error, "the queue cannot write; new messages get 503")
                }
                Ok(()) if self.db.total_changes() == changes_before => {
                    replies.into_iter().for_each(|reply| reply(&committed));
                    continue;
                }
                Ok(()) if self.is_failing => tracing::info!("the queue can write again"),
                _ => {}
            }
            self.is_failing = committed.is_err();
            if let Err(error) = &committed {
                // These had no part in the transaction, so nothing about them is in doubt.
                let not_run = Err(StoreError { is_in_doubt: false, ..error.clone() });
                for reply in jobs.filter_map(|job| job(Err(error.clone())).1) {
                    reply(&not_run);
                }
            }
            replies.into_iter().for_each(|reply| reply(&committed));
        }
    }

    fn atomically(&mut self, notifier: &LaneNotifier, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let before = self.stats.counters;
        let changes_before = self.db.total_changes();
        let number = to_micros(self.now).max(self.commit + 1);
        let run = || {
            self.execute_cached("BEGIN", [])?;
            work(self)?;
            self.save_counters(before)?;
            let has_changes = self.db.total_changes() > changes_before;
            if has_changes {
                self.set_meta("commit", number)?;
            }
            self.execute_cached("COMMIT", []).map_err(failed_commit)?;
            if has_changes {
                self.commit = number;
                self.watermark.advance(Commit { number, ..Commit::default() });
            }
            Ok(())
        };
        let committed: Result<()> = run();
        match &committed {
            Ok(()) => notifier.notify(self.stats.commit()),
            Err(error) => {
                // It fails only if SQLite has rolled back by itself.
                _ = self.db.execute_batch("ROLLBACK");
                self.stats.roll_back(before);
                if error.may_lack_space {
                    self.space.release_after_failure();
                }
            }
        }
        self.space.between_transactions(&self.db);
        committed
    }

    pub fn execute_cached(&self, sql: &str, params: impl Params) -> rusqlite::Result<usize> {
        self.db.prepare_cached(sql)?.execute(params)
    }

    pub fn query_opt<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnOnce(&Row) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<Option<T>> {
        self.db.prepare_cached(sql)?.query_row(params, read).optional()
    }

    pub fn query_all<T>(
        &self,
        sql: &str,
        params: impl Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<Vec<T>> {
        self.db.prepare_cached(sql)?.query_map(params, read)?.collect()
    }

    pub fn meta<T: FromSql>(&self, name: &str) -> rusqlite::Result<Option<T>> {
        self.query_opt("SELECT value FROM meta WHERE name = ?", [name], |row| row.get(0))
    }

    pub fn set_meta(&self, name: &str, value: impl ToSql) -> rusqlite::Result<()> {
        self.execute_cached("INSERT INTO meta VALUES (?1, ?2) ON CONFLICT DO UPDATE SET value = ?2", (name, value))
            .map(drop)
    }
}

/// A commit whose write failed is not in the log. After any other failure, such as that of its fsync, it may be there
/// whole, and a start after a crash would then find it.
fn failed_commit(error: rusqlite::Error) -> StoreError {
    let error = StoreError::from(error);
    StoreError { is_in_doubt: !error.may_lack_space, ..error }
}
