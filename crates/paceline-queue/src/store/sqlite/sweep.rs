//! Expiring and deleting messages, and giving their space back to the disk.

use paceline_core::time::Span;
use rusqlite::{Result, Row};

use super::index_flush::Alias;
use super::space::pragma;
use super::{SIZE, Tx, to_micros};
use crate::message::{Seq, State};
use crate::store::SWEEP_BATCH;

const BATCH: i64 = SWEEP_BATCH as i64;
/// On a full disk a message that is sent or cancelled is kept this long, so that its owner can still see how it ended.
const SHORT_RETENTION: Span = Span::secs(60);
/// These can never be sent again, so their bodies are the first to go when the disk is full.
const CLOSED: [State; 2] = [State::Sent, State::Cancelled];

/// How far the work that takes several rounds has come.
#[derive(Default)]
pub(super) struct SweepProgress {
    /// For each of [`CLOSED`], the last message that was looked at for its body.
    stripped_to: [Seq; 2],
    is_shrinking: bool,
}

impl Tx {
    /// Returns whether more is due.
    pub fn sweep(&mut self, retention: Span) -> Result<bool> {
        self.watermark.sync();
        let mut has_more = self.expire()?;
        for state in [State::Sent, State::Failed, State::Expired, State::Cancelled] {
            has_more |= self.delete(state, retention)?;
        }
        let now = to_micros(self.now);
        self.execute_cached("DELETE FROM throttles WHERE until <= ?", [now])?;
        let sql = "DELETE FROM idempotency WHERE rowid IN (SELECT rowid FROM idempotency WHERE expires <= ? LIMIT ?)";
        has_more |= self.execute_cached(sql, (now, BATCH))? == SWEEP_BATCH;
        Ok(has_more | (self.shrink()? || self.make_room()?))
    }

    /// How many bytes of messages one transaction may rewrite. All of them pass through the log.
    pub fn batch_bytes(&self) -> i64 {
        if self.space.is_short() { 256 << 10 } else { 16 << 20 }
    }

    fn expire(&mut self) -> Result<bool> {
        let sql = format!(
            "SELECT seq, {SIZE} FROM messages INDEXED BY messages_expiry
             WHERE expires <= ? AND state = 0 AND seq NOT IN (SELECT seq FROM sending) LIMIT ?"
        );
        let due: Vec<(Seq, i64)> = self.query_all(&sql, (to_micros(self.now), BATCH), |row| row.try_into())?;
        let mut budget = self.batch_bytes();
        for &(seq, bytes) in &due {
            if budget <= 0 {
                return Ok(true);
            }
            budget -= bytes;
            self.move_to(seq, State::Waiting, State::Expired)?;
        }
        Ok(due.len() == SWEEP_BATCH)
    }

    fn delete(&mut self, state: State, retention: Span) -> Result<bool> {
        // An alias that was filed after its message had gone would stay for ever.
        let flushed_through = self.stats.pending.oldest().map_or(Seq::MAX, |_| self.flushed_through());
        let cutoff = to_micros(self.now - retention).min(flushed_through);
        // Each message touches several pages, all of which pass through the log.
        let batch = if self.space.is_short() { BATCH / 10 } else { BATCH };
        // Only the oldest are looked at, so one that finished late keeps those behind it a little longer.
        let sql = "SELECT seq, updated, external_id, provider_id FROM messages INDEXED BY messages_by_state
                   LEFT JOIN receipts USING (seq) WHERE state = ? AND seq <= ? ORDER BY seq LIMIT ?";
        let read = |row: &Row| {
            let (external, provider) = (row.get_ref(2)?.as_str_or_null()?, row.get_ref(3)?.as_str_or_null()?);
            let aliases = [external.map(Alias::External), provider.map(Alias::Provider)];
            Ok((row.get::<_, Seq>(0)?, row.get::<_, i64>(1)?, aliases.map(|alias| alias.map(Alias::fingerprint))))
        };
        let mut old = self.query_all(sql, (state as u8, cutoff, 2 * batch), read)?;
        old.retain(|(_, updated, _)| *updated <= cutoff);
        for (seq, _, aliases) in &old {
            self.execute_cached("DELETE FROM messages WHERE seq = ?", [seq])?;
            self.execute_cached("DELETE FROM receipts WHERE seq = ?", [seq])?;
            for alias in aliases.iter().flatten() {
                self.execute_cached("DELETE FROM aliases WHERE fingerprint = ? AND seq = ?", (alias, seq))?;
            }
        }
        self.stats.counters.by_state[state as usize] -= old.len() as i64;
        Ok(old.len() as i64 >= batch)
    }

    /// Gives some free pages back to the disk. Returns whether it did.
    fn shrink(&mut self) -> Result<bool> {
        let free = pragma(&self.db, "freelist_count");
        // A busy queue soon uses a few free pages again, and moving pages to cut them off would be wasted.
        let is_worth_it = self.space.is_short() || free > (pragma(&self.db, "page_count") / 8).max(64);
        if free == 0 || !(is_worth_it || self.sweep_progress.is_shrinking) {
            return Ok(false);
        }
        let pages = self.batch_bytes().min(2 << 20) / 4_096;
        self.query_all(&format!("PRAGMA incremental_vacuum({pages})"), [], |_| Ok(()))?;
        let left = pragma(&self.db, "freelist_count");
        self.sweep_progress.is_shrinking = 0 < left && left < free;
        if left == 0 || self.space.is_short() {
            self.space.checkpoint_soon();
        }
        Ok(left < free)
    }

    /// On a full disk, drops the bodies of closed messages, and after those the oldest such messages themselves.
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
            // Messages do not end in the order of their numbers, so some may have been passed.
            self.sweep_progress.stripped_to = Default::default();
        }
        Ok(has_more)
    }

    /// Returns whether there were messages to look at.
    fn strip_bodies(&mut self) -> Result<bool> {
        for (index, state) in CLOSED.into_iter().enumerate() {
            let sql = "SELECT seq, length(body) FROM messages INDEXED BY messages_by_state
                       WHERE state = ? AND seq > ? ORDER BY seq LIMIT ?";
            let after = self.sweep_progress.stripped_to[index];
            let page: Vec<(Seq, i64)> = self.query_all(sql, (state as u8, after, 4 * BATCH), |row| row.try_into())?;
            let mut stripped = 0;
            for &(seq, bytes) in &page {
                self.sweep_progress.stripped_to[index] = seq;
                if bytes > 0 {
                    self.execute_cached("UPDATE messages SET body = x'' WHERE seq = ?", [seq])?;
                    self.execute_cached("UPDATE receipts SET reply = x'' WHERE seq = ? AND length(reply) > 0", [seq])?;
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
