//! Expiring and deleting messages, and giving their space back to the disk.

use paceline_core::time::Span;
use rusqlite::{Result, Row};

use super::filing::Alias;
use super::space::pragma;
use super::{SIZE, Tx, time};
use crate::message::{Seq, State};
use crate::store::TIDY_BATCH;

const BATCH: i64 = TIDY_BATCH as i64;
/// On a full disk a message that is sent or cancelled is kept this long, so that its owner can still see how it ended.
const SHORT_RETENTION: Span = Span::secs(60);
/// These can never be sent again, so their bodies are the first to go when the disk is full.
const CLOSED: [State; 2] = [State::Sent, State::Cancelled];

/// How far the work that takes several rounds has come.
#[derive(Default)]
pub(super) struct Tidying {
    /// For each of [`CLOSED`], the last message that was looked at for its body.
    stripped_to: [Seq; 2],
    is_shrinking: bool,
}

impl Tx {
    /// Returns whether more is due.
    pub fn tidy(&mut self, retention: Span) -> Result<bool> {
        self.watermark.sync();
        let mut has_more = self.expire()?;
        for state in [State::Sent, State::Failed, State::Expired, State::Cancelled] {
            has_more |= self.delete(state, retention)?;
        }
        let now = time(self.now);
        self.run("DELETE FROM throttles WHERE until <= ?", [now])?;
        let sql = "DELETE FROM idempotency WHERE rowid IN (SELECT rowid FROM idempotency WHERE expires <= ? LIMIT ?)";
        has_more |= self.run(sql, (now, BATCH))? == TIDY_BATCH;
        Ok(has_more | (self.shrink()? || self.make_room()?))
    }

    /// How many bytes of messages one transaction may rewrite. All of them pass through the log.
    pub fn bytes_for_a_batch(&self) -> i64 {
        if self.space.is_short() { 256 << 10 } else { 16 << 20 }
    }

    fn expire(&mut self) -> Result<bool> {
        let sql = format!(
            "SELECT seq, {SIZE} FROM messages INDEXED BY messages_expiry
             WHERE expires <= ? AND state = 0 AND seq NOT IN (SELECT seq FROM sending) LIMIT ?"
        );
        let due: Vec<(Seq, i64)> = self.all(&sql, (time(self.now), BATCH), |row| row.try_into())?;
        let mut budget = self.bytes_for_a_batch();
        for &(seq, bytes) in &due {
            if budget <= 0 {
                return Ok(true);
            }
            budget -= bytes;
            self.move_to(seq, State::Waiting, State::Expired)?;
        }
        Ok(due.len() == TIDY_BATCH)
    }

    fn delete(&mut self, state: State, retention: Span) -> Result<bool> {
        // An alias that was filed after its message had gone would stay for ever.
        let filed = self.books.piles.oldest().map_or(Seq::MAX, |_| self.filed());
        let cutoff = time(self.now - retention).min(filed);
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
        let mut old = self.all(sql, (state as u8, cutoff, 2 * batch), read)?;
        old.retain(|(_, updated, _)| *updated <= cutoff);
        for (seq, _, aliases) in &old {
            self.run("DELETE FROM messages WHERE seq = ?", [seq])?;
            self.run("DELETE FROM receipts WHERE seq = ?", [seq])?;
            for alias in aliases.iter().flatten() {
                self.run("DELETE FROM aliases WHERE fingerprint = ? AND seq = ?", (alias, seq))?;
            }
        }
        self.books.tally.by_state[state as usize] -= old.len() as i64;
        Ok(old.len() as i64 >= batch)
    }

    /// Gives some free pages back to the disk. Returns whether it did.
    fn shrink(&mut self) -> Result<bool> {
        let free = pragma(&self.db, "freelist_count");
        // A busy queue soon uses a few free pages again, and moving pages to cut them off would be wasted.
        let is_worth_it = self.space.is_short() || free > (pragma(&self.db, "page_count") / 8).max(64);
        if free == 0 || !(is_worth_it || self.tidying.is_shrinking) {
            return Ok(false);
        }
        let pages = self.bytes_for_a_batch().min(2 << 20) / 4_096;
        self.all(&format!("PRAGMA incremental_vacuum({pages})"), [], |_| Ok(()))?;
        let left = pragma(&self.db, "freelist_count");
        self.tidying.is_shrinking = 0 < left && left < free;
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
        if self.strip()? {
            return Ok(true);
        }
        let mut has_more = false;
        for state in CLOSED {
            has_more |= self.delete(state, SHORT_RETENTION)?;
        }
        if !has_more {
            // Messages do not end in the order of their numbers, so some may have been passed.
            self.tidying.stripped_to = Default::default();
        }
        Ok(has_more)
    }

    /// Returns whether there were messages to look at.
    fn strip(&mut self) -> Result<bool> {
        for (index, state) in CLOSED.into_iter().enumerate() {
            let sql = "SELECT seq, length(body) FROM messages INDEXED BY messages_by_state
                       WHERE state = ? AND seq > ? ORDER BY seq LIMIT ?";
            let after = self.tidying.stripped_to[index];
            let page: Vec<(Seq, i64)> = self.all(sql, (state as u8, after, 4 * BATCH), |row| row.try_into())?;
            let mut stripped = 0;
            for &(seq, bytes) in &page {
                self.tidying.stripped_to[index] = seq;
                if bytes > 0 {
                    self.run("UPDATE messages SET body = x'' WHERE seq = ?", [seq])?;
                    self.run("UPDATE receipts SET reply = x'' WHERE seq = ? AND length(reply) > 0", [seq])?;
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
