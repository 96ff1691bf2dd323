//! The lane index, which decides the order in which a lane's messages are sent. A lane is the messages of one account
//! and one sender, on one route. The index is the table `line`, with an entry for each waiting or sending message.
//!
//! Three things keep an entry out of the lane's front, which is the messages that may be sent now:
//!
//! - It is `held` behind another entry with the same ordering key. The column `ord` has that key's 64-bit fingerprint.
//!   Exactly one entry for each ordering key is not held, so whoever removes that entry must release the next.
//! - It is deferred until `not_before`, after a throttle or a failed attempt.
//! - It is `parked` until the drain unparks it, because its credential is refused or its route is gone. A held entry is
//!   never parked.
//!
//! The front is read in order of `urgency`, where 0 is the most urgent, and then of sequence number. The statements
//! force the covering index `line_front (lane, held, parked, urgency, seq, not_before)`, so that their cost never depends
//! on the query planner's choice. The table `sending` lists the messages that are on their way.
//!
//! This module has only the statements. Under load, writes are first buffered in memory, and `index_flush` explains why
//! a crash loses none. `scheduling` combines the table with that buffer.

use paceline_core::time::Wall;
use rusqlite::{Connection, OptionalExtension, Result, Row};

use super::sql::{CachedQueries, routing, wall};
use super::to_micros;
use crate::message::{Ready, Seq};
use crate::store::{Front, SWEEP_BATCH};

/// The `ord` of a message that need not wait for any other message.
pub(super) const UNORDERED: i64 = 0;

/// The primary key of a message's entry in the lane index.
#[derive(Clone, Copy)]
pub(super) struct EntryKey {
    pub lane: i64,
    pub ord: i64,
    pub seq: Seq,
}

impl EntryKey {
    /// Reads a row that begins with the columns `lane, ord, seq`.
    pub fn read(row: &Row) -> Result<Self> {
        Ok(Self { lane: row.get(0)?, ord: row.get(1)?, seq: row.get(2)? })
    }

    fn params(self) -> [i64; 3] {
        [self.lane, self.ord, self.seq]
    }
}

/// The entries that have been flushed to the table.
pub(super) struct LaneIndex<'db>(pub &'db Connection);

impl LaneIndex<'_> {
    /// Adds an entry, which is held if another entry has the same ordering key.
    pub fn insert(&self, EntryKey { lane, ord, seq }: EntryKey, urgency: u8) -> Result<()> {
        // The last entry is the least urgent, because of the inheritance below.
        let sql = "SELECT urgency FROM line WHERE lane = ? AND ord = ? ORDER BY seq DESC LIMIT 1";
        let urgency_ahead: Option<u8> =
            if ord == UNORDERED { None } else { self.0.query_opt(sql, (lane, ord), |row| row.get(0))? };
        if urgency_ahead.is_some_and(|ahead| ahead > urgency) {
            // This is priority inheritance. An urgent message cannot overtake the messages with its ordering key, so
            // those messages take on its urgency.
            let sql = "UPDATE line SET urgency = ?3 WHERE lane = ?1 AND ord = ?2 AND urgency > ?3";
            self.0.execute_cached(sql, (lane, ord, urgency))?;
        }
        let is_held = urgency_ahead.is_some();
        let sql = "INSERT INTO line (lane, ord, seq, held, urgency, not_before) VALUES (?, ?, ?, ?, ?, 0)";
        self.0.execute_cached(sql, (lane, ord, seq, is_held, urgency))?;
        Ok(())
    }

    /// Removes an entry, and does not release the next.
    pub fn remove(&self, key: EntryKey) -> Result<()> {
        self.0.execute_cached("DELETE FROM line WHERE lane = ? AND ord = ? AND seq = ?", key.params())?;
        Ok(())
    }

    /// Returns whether an entry is held, or `None` if the table has no such entry.
    pub fn is_held(&self, key: EntryKey) -> Result<Option<bool>> {
        self.0.query_opt("SELECT held FROM line WHERE lane = ? AND ord = ? AND seq = ?", key.params(), |row| row.get(0))
    }

    /// Stops holding an entry. The caller ensures that every other entry with its ordering key is held.
    pub fn release(&self, key: EntryKey) -> Result<()> {
        self.0.execute_cached("UPDATE line SET held = 0 WHERE lane = ? AND ord = ? AND seq = ?", key.params())?;
        Ok(())
    }

    /// Lets the entry of a message that an operator has retried go before the later entries with its ordering key,
    /// unless one of those is already `sending`.
    pub fn move_ahead_of_later(&self, key: EntryKey) -> Result<()> {
        let sql = "UPDATE line SET held = 1, parked = 0
                   WHERE lane = ? AND ord = ? AND seq > ? AND NOT held AND seq NOT IN (SELECT seq FROM sending)";
        if key.ord != UNORDERED && self.0.execute_cached(sql, key.params())? > 0 {
            self.release(key)?;
        }
        Ok(())
    }

    /// Returns the sequence number and the urgency of the first other message with the same ordering key.
    pub fn first_other_with_ordering_key(&self, key: EntryKey) -> Result<Option<(Seq, u8)>> {
        let sql = "SELECT seq, urgency FROM line WHERE lane = ? AND ord = ? AND seq <> ? ORDER BY seq LIMIT 1";
        if key.ord == UNORDERED { Ok(None) } else { self.0.query_opt(sql, key.params(), |row| row.try_into()) }
    }

    /// Defers and unparks an entry. Returns the entry's urgency, if the entry exists.
    pub fn defer(&self, EntryKey { lane, ord, seq }: EntryKey, not_before: Wall) -> Result<Option<u8>> {
        let sql = "UPDATE line SET not_before = ?, parked = 0 WHERE lane = ? AND ord = ? AND seq = ? RETURNING urgency";
        self.0.query_opt(sql, (to_micros(not_before), lane, ord, seq), |row| row.get(0))
    }

    /// Makes a lane's deferred entries due at `until` at the latest.
    pub fn shorten_waits(&self, lane: i64, until: Wall) -> Result<()> {
        let sql = "UPDATE line INDEXED BY line_front SET not_before = ?2 WHERE lane = ?1 AND not_before > ?2";
        self.0.execute_cached(sql, (lane, to_micros(until)))?;
        Ok(())
    }

    /// Parks an entry, unless the entry is held.
    pub fn park(&self, key: EntryKey) -> Result<()> {
        let sql = "UPDATE line SET parked = 1 WHERE lane = ? AND ord = ? AND seq = ? AND NOT held";
        self.0.execute_cached(sql, key.params())?;
        Ok(())
    }

    /// Unparks one batch of entries. Returns whether more may be parked.
    pub fn unpark(&self, lane: i64) -> Result<bool> {
        let sql = "UPDATE line SET parked = 0 WHERE lane = ?1 AND (ord, seq) IN (
                       SELECT ord, seq FROM line INDEXED BY line_front
                       WHERE lane = ?1 AND held = 0 AND parked = 1 ORDER BY urgency, seq LIMIT ?2
                   )";
        Ok(self.0.execute_cached(sql, (lane, SWEEP_BATCH as i64))? == SWEEP_BATCH)
    }

    pub fn has_parked(&self, lane: i64) -> Result<bool> {
        let sql = "SELECT 1 FROM line INDEXED BY line_front WHERE lane = ? AND held = 0 AND parked = 1";
        Ok(self.0.query_opt(sql, [lane], |_| Ok(()))?.is_some())
    }

    /// Reads a lane's front. It skips the messages that are `sending`, and the finished messages in `pending_removals`.
    ///
    /// `next_due` and `has_parked` are filled in only if fewer than `limit` messages are ready.
    pub fn front(&self, lane: i64, limit: usize, now: Wall, pending_removals: &[Seq]) -> Result<Front> {
        let mut by_urgency = self.0.prepare_cached(
            "SELECT seq, urgency FROM line INDEXED BY line_front
             WHERE lane = ? AND held = 0 AND parked = 0 AND not_before <= ? ORDER BY urgency, seq",
        )?;
        let mut waiting = self.0.prepare_cached(
            "SELECT attempts, routing FROM messages WHERE seq = ?1 AND ?1 NOT IN (SELECT seq FROM sending)",
        )?;
        let mut entries = by_urgency.query((lane, to_micros(now)))?;
        let mut ready = Vec::with_capacity(limit);
        while ready.len() < limit
            && let Some(entry) = entries.next()?
        {
            let (seq, urgency) = entry.try_into()?;
            if pending_removals.contains(&seq) {
                continue;
            }
            let read = |row: &Row| Ok(Ready { seq, urgency, attempts: row.get(0)?, routing: routing(row, 1)? });
            if let Some(message) = waiting.query_row([seq], read).optional()? {
                ready.push(message);
            }
        }
        if ready.len() == limit {
            return Ok(Front { ready, ..Front::default() });
        }
        // With `HAVING`, an empty set gives no row instead of a NULL.
        let sql = "SELECT min(not_before) FROM line INDEXED BY line_front
                   WHERE lane = ? AND held = 0 AND parked = 0 AND not_before > ? HAVING count(*) > 0";
        let next_due = self.0.query_opt(sql, (lane, to_micros(now)), |row| wall(row, 0))?;
        Ok(Front { ready, next_due, has_parked: self.has_parked(lane)? })
    }
}
