//! Write batching for the two indexes whose keys are scattered: the tables `line` and `aliases`.
//!
//! Applied at once, each index write would cost a page of the log, and another page at the checkpoint. Under load,
//! index writes are therefore deferred and batched by partition, so that writes to the same pages go together.
//!
//! Flush a partition before reading its part of an index. A crash loses no write, because recovery rebuilds the pending
//! writes from the tables `messages` and `endings`.

use paceline_core::time::Span;
use rusqlite::Result;

use super::lane_index::{EntryKey, LaneIndex};
use super::pending_writes::{IndexOp, OpKind, Partition};
use super::sql::CachedQueries;
use super::{Tx, to_micros};
use crate::message::{Seq, fingerprint};

/// How long a write is deferred before it becomes due.
const MAX_DELAY: Span = Span::secs(30);
/// The bound on all pending writes, which then take about 10 MB.
const MAX_PENDING: usize = 240_000;
/// The bound on one partition's writes. A flush stalls every other job, and a flush of this size takes about 50 ms.
const MAX_PER_PARTITION: usize = 8_192;
/// With this few writes pending, nothing is gained by deferring them.
const FLUSH_AT_ONCE: usize = 8;
/// How many more writes a transaction may flush than it has added, so that the pending writes shrink under load.
const EXTRA_FLUSHED: usize = 256;

/// An id, other than its number, that a message can be looked up by.
#[derive(Clone, Copy)]
pub(super) enum Alias<'a> {
    External(&'a str),
    Provider(&'a str),
}

impl Alias<'_> {
    pub fn fingerprint(self) -> i64 {
        match self {
            Self::External(id) => fingerprint(&[id.as_bytes()]),
            Self::Provider(id) => fingerprint(&[b"provider", id.as_bytes()]),
        }
    }
}

/// How things stood when a transaction began.
#[derive(Clone, Copy)]
pub(super) struct BatchStart {
    pending_writes: usize,
    last_seq: Seq,
}

impl Tx {
    /// Defers a write to the lane index. The latest sequence number must be that of the message or the row of `endings`
    /// from which recovery could rebuild the write.
    pub fn defer_lane_op(&mut self, kind: OpKind, EntryKey { lane, ord, seq }: EntryKey) -> Result<()> {
        let op = IndexOp { kind, fingerprint: ord, seq, log_seq: self.stats.counters.last_seq };
        self.defer_op(Partition::Lane(lane), op)
    }

    /// Defers an insertion into `aliases`, under the same condition as [`Self::defer_lane_op`].
    pub fn defer_alias(&mut self, fingerprint: i64, seq: Seq) -> Result<()> {
        let op = IndexOp { kind: OpKind::Alias, fingerprint, seq, log_seq: self.stats.counters.last_seq };
        self.defer_op(Partition::of_alias(fingerprint), op)
    }

    fn defer_op(&mut self, partition: Partition, op: IndexOp) -> Result<()> {
        let batch_size = self.pending.add(partition, op);
        if batch_size >= MAX_PER_PARTITION {
            self.flush(partition)?;
        }
        Ok(())
    }

    /// Applies a partition's pending writes.
    pub fn flush(&mut self, partition: Partition) -> Result<()> {
        let mut ops = self.pending.take(partition);
        match partition {
            Partition::Aliases(_) => {
                ops.sort_unstable_by_key(|op| op.fingerprint);
                for op in ops {
                    self.db.execute_cached("INSERT OR IGNORE INTO aliases VALUES (?, ?)", (op.fingerprint, op.seq))?;
                }
            }
            Partition::Lane(lane) => {
                // Removals go first, so that no new message is held behind a message that has finished.
                ops.sort_by_key(|op| op.kind != OpKind::Remove);
                for op in ops {
                    let key = EntryKey { lane, ord: op.fingerprint, seq: op.seq };
                    match op.kind {
                        OpKind::Insert(urgency) => LaneIndex(&self.db).insert(key, urgency)?,
                        _ => LaneIndex(&self.db).remove(key)?,
                    }
                }
            }
        }
        Ok(())
    }

    pub fn flush_all(&mut self) -> Result<()> {
        while let Some((_, partition)) = self.pending.oldest() {
            self.flush(partition)?;
        }
        Ok(())
    }

    pub fn batch_start(&self) -> BatchStart {
        BatchStart { pending_writes: self.pending.count(), last_seq: self.stats.counters.last_seq }
    }

    /// Flushes the partitions that are due, oldest first, and records how far the indexes are complete. Each
    /// transaction calls this after its jobs.
    pub fn flush_due(&mut self, start: BatchStart, is_idle: bool) -> Result<()> {
        let target = start.pending_writes.saturating_sub(EXTRA_FLUSHED);
        let overdue_through = to_micros(self.now - MAX_DELAY);
        while let Some((log_seq, partition)) = self.pending.oldest() {
            let count = self.pending.count();
            let is_due = is_idle || log_seq <= overdue_through || count <= FLUSH_AT_ONCE || count > MAX_PENDING;
            if count <= target || !is_due {
                break;
            }
            self.flush(partition)?;
        }
        let has_new_rows = self.stats.counters.last_seq > start.last_seq;
        if self.pending.has_taken() || (self.pending.count() == 0 && has_new_rows) {
            let flushed_through = self.pending.flushed_through().unwrap_or(self.stats.counters.last_seq);
            self.db.set_meta("filed", flushed_through)?;
            self.db.execute_cached("DELETE FROM endings WHERE at <= ?", [flushed_through])?;
        }
        Ok(())
    }
}
