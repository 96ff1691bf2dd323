//! Garbage collection: expires messages, deletes old messages, and gives their space back to the disk.
//!
//! The sweep runs on the writer's thread, so each call does a bounded amount of work and reports whether more is due. A
//! message that is `unknown` is never deleted.

use paceline_core::time::{Span, Wall};
use rusqlite::{Connection, Result, Row};

use super::index_flush::Alias;
use super::space::{DiskReserve, pragma};
use super::sql::CachedQueries;
use super::stats::Counters;
use super::{SIZE, Tx, to_micros};
use crate::message::{Seq, State};
use crate::store::SWEEP_BATCH;

const BATCH: i64 = SWEEP_BATCH as i64;
/// On a full disk a message that is sent or cancelled is kept this long, so that its owner can still see how it ended.
const SHORT_RETENTION: Span = Span::secs(60);
/// Messages in these states can never be sent again, so their bodies are the first to go when the disk is full.
const CLOSED: [State; 2] = [State::Sent, State::Cancelled];

/// The progress of the work that takes several sweeps.
#[derive(Default)]
pub(super) struct SweepProgress {
    /// For each state in [`CLOSED`], the last message that was checked for a body.
    stripped_to: [Seq; 2],
    is_shrinking: bool,
}

impl Tx {
    /// Returns whether more work is due.
    pub fn sweep(&mut self, retention: Span) -> Result<bool> {
        self.watermark.sync();
        let has_more_to_expire = self.expire()?;
        let mut reclaimer = Reclaimer {
            db: &self.db,
            space: &mut self.space,
            counters: &mut self.stats.counters,
            progress: &mut self.sweep_progress,
            now: self.now,
            flushed_through: self.pending.flushed_through().unwrap_or(Seq::MAX),
        };
        let has_more_to_reclaim = reclaimer.run(retention)?;
        Ok(has_more_to_expire || has_more_to_reclaim)
    }

    /// Expires one batch of waiting messages. Returns whether more may be overdue.
    fn expire(&mut self) -> Result<bool> {
        let sql = format!(
            "SELECT seq, {SIZE} FROM messages INDEXED BY messages_expiry
             WHERE expires <= ? AND state = 0 AND seq NOT IN (SELECT seq FROM sending) LIMIT ?"
        );
        let due: Vec<(Seq, i64)> = self.db.query_all(&sql, (to_micros(self.now), BATCH), |row| row.try_into())?;
        let mut budget = self.space.batch_bytes();
        for &(seq, bytes) in &due {
            if budget <= 0 {
                return Ok(true);
            }
            budget -= bytes;
            self.move_to(seq, State::Waiting, State::Expired)?;
        }
        Ok(due.len() == SWEEP_BATCH)
    }
}

/// A finished message that may be old enough to delete.
struct OldMessage {
    seq: Seq,
    updated: i64,
    /// The fingerprints of the external id and the provider's id.
    aliases: [Option<i64>; 2],
}

impl OldMessage {
    fn read(row: &Row) -> Result<Self> {
        let external = row.get_ref(2)?.as_str_or_null()?.map(|id| Alias::External(id).fingerprint());
        let provider = row.get_ref(3)?.as_str_or_null()?.map(|id| Alias::Provider(id).fingerprint());
        Ok(Self { seq: row.get(0)?, updated: row.get(1)?, aliases: [external, provider] })
    }
}

/// The part of a sweep that frees space. It changes no message's state, and touches no lane.
struct Reclaimer<'tx> {
    db: &'tx Connection,
    space: &'tx mut DiskReserve,
    counters: &'tx mut Counters,
    progress: &'tx mut SweepProgress,
    now: Wall,
    /// The sequence number up to which no index write is pending.
    flushed_through: Seq,
}

impl Reclaimer<'_> {
    /// Returns whether more work is due.
    fn run(&mut self, retention: Span) -> Result<bool> {
        let mut has_more = false;
        for state in [State::Sent, State::Failed, State::Expired, State::Cancelled] {
            has_more |= self.delete(state, retention)?;
        }
        let now = to_micros(self.now);
        self.db.execute_cached("DELETE FROM throttles WHERE until <= ?", [now])?;
        let sql = "DELETE FROM idempotency WHERE rowid IN (SELECT rowid FROM idempotency WHERE expires <= ? LIMIT ?)";
        has_more |= self.db.execute_cached(sql, (now, BATCH))? == SWEEP_BATCH;
        has_more |= self.shrink()? || self.make_room()?;
        Ok(has_more)
    }

    /// Deletes one batch of the messages that have been in `state` for `retention`. Returns whether more may be due.
    fn delete(&mut self, state: State, retention: Span) -> Result<bool> {
        // An alias that was flushed after its message had been deleted would stay for ever.
        let cutoff = to_micros(self.now - retention).min(self.flushed_through);
        // Each message touches several pages, all of which pass through the log.
        let batch = if self.space.is_short() { BATCH / 10 } else { BATCH };
        // Only the oldest messages are examined, so messages that finished late may delay the deletion of newer ones.
        let sql = "SELECT seq, updated, external_id, provider_id FROM messages INDEXED BY messages_by_state
                   LEFT JOIN receipts USING (seq) WHERE state = ? AND seq <= ? ORDER BY seq LIMIT ?";
        let mut old = self.db.query_all(sql, (state as u8, cutoff, 2 * batch), OldMessage::read)?;
        old.retain(|message| message.updated <= cutoff);
        for OldMessage { seq, aliases, .. } in &old {
            self.db.execute_cached("DELETE FROM messages WHERE seq = ?", [seq])?;
            self.db.execute_cached("DELETE FROM receipts WHERE seq = ?", [seq])?;
            for alias in aliases.iter().flatten() {
                self.db.execute_cached("DELETE FROM aliases WHERE fingerprint = ? AND seq = ?", (alias, seq))?;
            }
        }
        self.counters.by_state[state as usize] -= old.len() as i64;
        Ok(old.len() as i64 >= batch)
    }

    /// Gives some free pages back to the disk, by an incremental vacuum. Returns whether any pages were given back.
    fn shrink(&mut self) -> Result<bool> {
        let free = pragma(self.db, "freelist_count");
        // A busy queue soon reuses a few free pages, so a vacuum for so few would be wasted work.
        let is_worth_it = self.space.is_short() || free > (pragma(self.db, "page_count") / 8).max(64);
        if free == 0 || !(is_worth_it || self.progress.is_shrinking) {
            return Ok(false);
        }
        let pages = self.space.batch_bytes().min(2 << 20) / 4_096;
        self.db.query_all(&format!("PRAGMA incremental_vacuum({pages})"), [], |_| Ok(()))?;
        let left = pragma(self.db, "freelist_count");
        self.progress.is_shrinking = 0 < left && left < free;
        if left == 0 || self.space.is_short() {
            self.space.checkpoint_soon();
        }
        Ok(left < free)
    }

    /// On a full disk, drops the bodies of [`CLOSED`] messages, and then the oldest of those messages themselves.
    /// Returns whether more work is due.
    fn make_room(&mut self) -> Result<bool> {
        if !self.space.is_short() {
            return Ok(false);
        }
        // The checkpoint also finds out whether there is space again.
        self.space.checkpoint_soon();
        if self.strip_bodies()? {
            return Ok(true);
        }
        let mut has_more = false;
        for state in CLOSED {
            has_more |= self.delete(state, SHORT_RETENTION)?;
        }
        if !has_more {
            // Messages do not finish in the order of their numbers, so the cursors may have passed some that still have
            // bodies. The next sweep starts from the beginning.
            self.progress.stripped_to = Default::default();
        }
        Ok(has_more)
    }

    /// Drops the bodies and replies of one batch of [`CLOSED`] messages. Returns whether more may be left to drop.
    fn strip_bodies(&mut self) -> Result<bool> {
        for (index, state) in CLOSED.into_iter().enumerate() {
            let sql = "SELECT seq, length(body) FROM messages INDEXED BY messages_by_state
                       WHERE state = ? AND seq > ? ORDER BY seq LIMIT ?";
            let after = self.progress.stripped_to[index];
            let page: Vec<(Seq, i64)> =
                self.db.query_all(sql, (state as u8, after, 4 * BATCH), |row| row.try_into())?;
            let mut stripped = 0;
            for &(seq, bytes) in &page {
                self.progress.stripped_to[index] = seq;
                if bytes > 0 {
                    self.db.execute_cached("UPDATE messages SET body = x'' WHERE seq = ?", [seq])?;
                    self.db
                        .execute_cached("UPDATE receipts SET reply = x'' WHERE seq = ? AND length(reply) > 0", [seq])?;
                    stripped += 1;
                }
                if stripped == BATCH / 10 {
                    break;
                }
            }
            if stripped > 0 || page.len() as i64 == 4 * BATCH {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
