//! The writer's transaction, which spans both the database and the state that the writer keeps in memory.
//!
//! The statistics and the pending index writes must always agree with the tables. [`Tx::atomically`] therefore commits
//! or rolls back all three together, and wakes the drain only after a commit.

use paceline_core::time::Wall;
use rusqlite::Connection;

use super::pending_writes::PendingIndexWrites;
use super::space::DiskReserve;
use super::sql::{CachedQueries, wall};
use super::stats::{Counters, QueueStats};
use super::sweep::SweepProgress;
use super::to_micros;
use crate::message::Seq;
use crate::store::watermark::{Commit, Watermark};
use crate::store::{Counts, LaneNotifier, Result, StoreError, StoreErrorKind};

/// What a job on the writer's thread works with. Only operations that span several of these parts are its methods.
pub(super) struct Tx {
    pub db: Connection,
    pub stats: QueueStats,
    pub pending: PendingIndexWrites,
    pub space: DiskReserve,
    pub sweep_progress: SweepProgress,
    pub watermark: Watermark,
    /// When the current job began.
    pub now: Wall,
    /// Whether the last write failed.
    pub is_failing: bool,
    /// The number of the latest commit. The numbers follow the clock, so an older copy of the file has a lower number
    /// however many commits it has had.
    pub last_commit: i64,
}

impl Tx {
    pub fn new(db: Connection, space: DiskReserve, watermark: Watermark, now: Wall) -> Result<Self> {
        Ok(Self {
            last_commit: db.meta("commit")?.unwrap_or(0),
            db,
            stats: QueueStats::default(),
            pending: PendingIndexWrites::default(),
            space,
            sweep_progress: SweepProgress::default(),
            watermark,
            now,
            is_failing: false,
        })
    }

    /// Runs `work` in one transaction. A failure for lack of space frees some of the disk reserve for the next try.
    pub fn atomically(&mut self, notifier: &LaneNotifier, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let before = self.stats.counters;
        let committed = self.run_and_commit(before, work);
        match &committed {
            Ok(()) => {
                self.pending.commit();
                notifier.notify(self.stats.commit());
            }
            Err(error) => {
                // The rollback fails only if SQLite has already rolled back by itself.
                _ = self.db.execute_batch("ROLLBACK");
                self.stats.roll_back(before);
                self.pending.roll_back(before.last_seq);
                if error.is_out_of_space() {
                    self.space.release_after_failure();
                }
            }
        }
        self.space.between_transactions(&self.db);
        committed
    }

    fn run_and_commit(&mut self, before: Counters, work: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let changes_before = self.db.total_changes();
        let number = to_micros(self.now).max(self.last_commit + 1);
        self.db.execute_cached("BEGIN", [])?;
        work(self)?;
        // A stored webhook can only become decisive when a state other than `waiting` gains or loses messages.
        if self.stats.counters.has_webhooks && self.stats.counters.by_state[1..] != before.by_state[1..] {
            self.retry_webhooks()?;
        }
        self.stats.save_counters(&self.db, before)?;
        let has_changes = self.db.total_changes() > changes_before;
        if has_changes {
            self.db.set_meta("commit", number)?;
        }
        self.db.execute_cached("COMMIT", []).map_err(failed_commit)?;
        if has_changes {
            self.last_commit = number;
            self.watermark.advance(Commit { number, ..Commit::default() });
        }
        Ok(())
    }

    /// Takes the next sequence number, for a new message or a new row of `endings`. It is the time, made unique.
    pub fn next_seq(&mut self) -> Seq {
        let counters = &mut self.stats.counters;
        counters.last_seq = to_micros(self.now).max(counters.last_seq + 1);
        counters.last_seq
    }

    pub fn counts(&self) -> rusqlite::Result<Counts> {
        let sql = "SELECT seq FROM messages INDEXED BY messages_by_state WHERE state = 0 ORDER BY seq LIMIT 1";
        let oldest = self.db.query_opt(sql, [], |row| wall(row, 0))?;
        let is_failing = self.is_failing || self.space.is_short();
        Ok(Counts { by_state: self.stats.counters.by_state.map(i64::unsigned_abs), oldest, is_failing })
    }
}

/// Classifies a failed `COMMIT`. If the write itself failed, the commit is not in the log. After any other failure,
/// such as a failed fsync, the commit may be in the log whole, and a start after a crash would then find it.
fn failed_commit(error: rusqlite::Error) -> StoreError {
    let error = StoreError::from(error);
    if error.is_out_of_space() { error } else { error.with_kind(StoreErrorKind::InDoubt) }
}
