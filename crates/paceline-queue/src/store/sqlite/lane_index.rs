//! The line: which message goes next, and which must wait for another.

use paceline_core::time::Wall;
use rusqlite::{OptionalExtension, Result, Row};

use super::pending_writes::{IndexOp, OpKind, Partition};
use super::{Tx, routing, to_micros, wall};
use crate::message::{Ready, Seq};
use crate::store::{Front, SWEEP_BATCH};

/// The `ord` of a message that need not wait for any other.
pub(super) const UNORDERED: i64 = 0;

/// With this many finished messages still at a lane's front, it is better to take them out than to step over them.
const MAX_STEPPED_OVER: usize = 24;

/// A message's row in `line`.
#[derive(Clone, Copy)]
pub(super) struct LaneKey {
    pub lane: i64,
    pub ord: i64,
    pub seq: Seq,
}

impl LaneKey {
    /// From the columns `lane, ord, seq`.
    pub fn read(row: &Row) -> Result<Self> {
        Ok(Self { lane: row.get(0)?, ord: row.get(1)?, seq: row.get(2)? })
    }

    fn key(self) -> (i64, i64, Seq) {
        (self.lane, self.ord, self.seq)
    }
}

impl Tx {
    pub fn insert_entry(&self, LaneKey { lane, ord, seq }: LaneKey, urgency: u8) -> Result<()> {
        let sql = "SELECT urgency FROM line WHERE lane = ? AND ord = ? ORDER BY seq DESC LIMIT 1";
        let ahead: Option<u8> =
            if ord == UNORDERED { None } else { self.query_opt(sql, (lane, ord), |row| row.get(0))? };
        if ahead.is_some_and(|ahead| ahead > urgency) {
            // An urgent message cannot overtake those to the same recipient, so it hurries them along.
            self.execute_cached(
                "UPDATE line SET urgency = ?3 WHERE lane = ?1 AND ord = ?2 AND urgency > ?3",
                (lane, ord, urgency),
            )?;
        }
        self.execute_cached("INSERT INTO line VALUES (?, ?, ?, ?, ?, 0, 0)", (lane, ord, seq, ahead.is_some(), urgency))
            .map(drop)
    }

    /// A retried message goes before the later ones with its `ord`, unless one is on its way already.
    pub fn requeue(&mut self, key: LaneKey, urgency: u8) -> Result<()> {
        self.flush(Partition::Lane(key.lane))?;
        self.insert_entry(key, urgency)?;
        self.stats.queue_wakeup(key.lane, urgency);
        let sql = "UPDATE line SET held = 1, parked = 0 WHERE lane = ? AND ord = ? AND seq > ? AND NOT held AND seq NOT IN (SELECT seq FROM sending)";
        if key.ord != UNORDERED && self.execute_cached(sql, key.key())? > 0 {
            self.release(key)?;
        }
        Ok(())
    }

    /// Whether a message that is in line must wait for another.
    pub fn is_held(&mut self, key: LaneKey) -> Result<bool> {
        let sql = "SELECT held FROM line WHERE lane = ? AND ord = ? AND seq = ?";
        let look = |tx: &Tx| tx.query_opt(sql, key.key(), |row| row.get(0));
        if let Some(held) = look(self)? {
            return Ok(held);
        }
        self.flush(Partition::Lane(key.lane))?;
        Ok(look(self)?.unwrap_or(true))
    }

    /// Takes out a message whose ending has just been stamped, and lets the next with its `ord` go.
    pub fn dequeue(&mut self, key: LaneKey, was_sending: bool) -> Result<()> {
        let follows = |op: &IndexOp| key.ord != UNORDERED && op.fingerprint == key.ord;
        let is_awaited = self.stats.pending.ops(Partition::Lane(key.lane)).iter().any(follows);
        if was_sending && !is_awaited && self.next_after(key)?.is_none() {
            return self.defer_lane_op(OpKind::Remove, key);
        }
        self.flush(Partition::Lane(key.lane))?;
        let was_held = self.is_held(key)?;
        self.remove_entry(key)?;
        if let Some((seq, urgency)) = self.next_after(key)?.filter(|_| !was_held) {
            self.release(LaneKey { seq, ..key })?;
            self.stats.queue_wakeup(key.lane, urgency);
        }
        Ok(())
    }

    /// The first other message with its `ord`, and that one's urgency.
    fn next_after(&self, key: LaneKey) -> Result<Option<(Seq, u8)>> {
        let sql = "SELECT seq, urgency FROM line WHERE lane = ? AND ord = ? AND seq <> ? ORDER BY seq LIMIT 1";
        if key.ord == UNORDERED { Ok(None) } else { self.query_opt(sql, key.key(), |row| row.try_into()) }
    }

    fn release(&self, key: LaneKey) -> Result<()> {
        self.execute_cached("UPDATE line SET held = 0 WHERE lane = ? AND ord = ? AND seq = ?", key.key()).map(drop)
    }

    pub fn remove_entry(&self, key: LaneKey) -> Result<()> {
        self.execute_cached("DELETE FROM line WHERE lane = ? AND ord = ? AND seq = ?", key.key()).map(drop)
    }

    pub fn defer(&mut self, seq: Seq, not_before: Wall) -> Result<()> {
        let Some(LaneKey { lane, ord, .. }) = self.flushed_key(seq)? else { return Ok(()) };
        let sql = "UPDATE line SET not_before = ?, parked = 0 WHERE lane = ? AND ord = ? AND seq = ? RETURNING urgency";
        if let Some(urgency) = self.query_opt(sql, (to_micros(not_before), lane, ord, seq), |row| row.get(0))? {
            self.stats.queue_wakeup(lane, urgency);
        }
        Ok(())
    }

    /// Where a message that is in line stands, with its row in `line` up to date.
    fn flushed_key(&mut self, seq: Seq) -> Result<Option<LaneKey>> {
        let key =
            self.query_opt("SELECT lane, ord, seq FROM messages WHERE seq = ? AND state = 0", [seq], LaneKey::read)?;
        if let Some(key) = key {
            self.flush(Partition::Lane(key.lane))?;
        }
        Ok(key)
    }

    pub fn shorten_waits(&mut self, lane: i64, until: Wall) -> Result<()> {
        let sql = "UPDATE line INDEXED BY line_front SET not_before = ?2 WHERE lane = ?1 AND not_before > ?2";
        self.execute_cached(sql, (lane, to_micros(until)))?;
        self.stats.queue_wakeup(lane, 0);
        Ok(())
    }

    pub fn park(&mut self, seq: Seq) -> Result<()> {
        let Some(key) = self.flushed_key(seq)? else { return Ok(()) };
        self.execute_cached("UPDATE line SET parked = 1 WHERE lane = ? AND ord = ? AND seq = ? AND NOT held", key.key())
            .map(drop)
    }

    pub fn unpark(&mut self, lane: i64) -> Result<bool> {
        let sql = "UPDATE line SET parked = 0 WHERE lane = ?1 AND (ord, seq) IN (
                       SELECT ord, seq FROM line INDEXED BY line_front
                       WHERE lane = ?1 AND held = 0 AND parked = 1 ORDER BY urgency, seq LIMIT ?2
                   )";
        Ok(self.execute_cached(sql, (lane, SWEEP_BATCH as i64))? == SWEEP_BATCH)
    }

    /// The lane is filed only if that could change the answer.
    pub fn front(&mut self, lane: i64, limit: usize) -> Result<Front> {
        let ops = self.stats.pending.ops(Partition::Lane(lane));
        let left: Vec<Seq> = ops.iter().filter(|op| op.kind == OpKind::Remove).map(|op| op.seq).collect();
        if left.len() < MAX_STEPPED_OVER {
            let front = self.indexed_front(lane, limit, &left)?;
            let to_beat =
                front.ready.last().filter(|_| front.ready.len() == limit).map_or(u8::MAX, |last| last.urgency);
            if !ops.iter().any(|op| matches!(op.kind, OpKind::Insert(urgency) if urgency < to_beat)) {
                return Ok(front);
            }
        }
        self.flush(Partition::Lane(lane))?;
        self.indexed_front(lane, limit, &[])
    }

    fn indexed_front(&self, lane: i64, limit: usize, left: &[Seq]) -> Result<Front> {
        let mut in_order = self.db.prepare_cached(
            "SELECT seq, urgency FROM line INDEXED BY line_front
             WHERE lane = ? AND held = 0 AND parked = 0 AND not_before <= ? ORDER BY urgency, seq",
        )?;
        let mut waiting = self.db.prepare_cached(
            "SELECT attempts, routing FROM messages WHERE seq = ?1 AND ?1 NOT IN (SELECT seq FROM sending)",
        )?;
        let read = |row: &Row| {
            let (seq, urgency) = row.try_into()?;
            let ready = |row: &Row| Ok(Ready { seq, urgency, attempts: row.get(0)?, routing: routing(row, 1)? });
            if left.contains(&seq) { Ok(None) } else { waiting.query_row([seq], ready).optional() }
        };
        let mut ready = Vec::with_capacity(limit);
        for message in in_order.query_map((lane, to_micros(self.now)), read)?.filter_map(Result::transpose).take(limit)
        {
            ready.push(message?);
        }
        if ready.len() == limit {
            return Ok(Front { ready, ..Front::default() });
        }
        let sql = "SELECT min(not_before) FROM line INDEXED BY line_front
                   WHERE lane = ? AND held = 0 AND parked = 0 AND not_before > ? HAVING count(*) > 0";
        let next_due = self.query_opt(sql, (lane, to_micros(self.now)), |row| wall(row, 0))?;
        Ok(Front { ready, next_due, has_parked: self.has_parked(lane)? })
    }

    pub fn has_parked(&self, lane: i64) -> Result<bool> {
        let sql = "SELECT 1 FROM line INDEXED BY line_front WHERE lane = ? AND held = 0 AND parked = 1";
        Ok(self.query_opt(sql, [lane], |_| Ok(()))?.is_some())
    }
}
