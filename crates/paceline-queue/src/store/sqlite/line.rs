//! The line: which message goes next, and which must wait for another.

use paceline_core::time::Wall;
use rusqlite::{OptionalExtension, Result, Row};

use super::piles::{Drawer, Errand, Slip};
use super::{Tx, routing, time, wall};
use crate::message::{Ready, Seq};
use crate::store::{Front, TIDY_BATCH};

/// The `ord` of a message that need not wait for any other.
pub(super) const UNORDERED: i64 = 0;

/// With this many finished messages still at a lane's front, it is better to take them out than to step over them.
const MAX_STEPPED_OVER: usize = 24;

/// A message's row in `line`.
#[derive(Clone, Copy)]
pub(super) struct Spot {
    pub lane: i64,
    pub ord: i64,
    pub seq: Seq,
}

impl Spot {
    /// From the columns `lane, ord, seq`.
    pub fn read(row: &Row) -> Result<Self> {
        Ok(Self { lane: row.get(0)?, ord: row.get(1)?, seq: row.get(2)? })
    }

    fn key(self) -> (i64, i64, Seq) {
        (self.lane, self.ord, self.seq)
    }
}

impl Tx {
    pub fn join_line(&self, Spot { lane, ord, seq }: Spot, urgency: u8) -> Result<()> {
        let sql = "SELECT urgency FROM line WHERE lane = ? AND ord = ? ORDER BY seq DESC LIMIT 1";
        let ahead: Option<u8> = if ord == UNORDERED { None } else { self.one(sql, (lane, ord), |row| row.get(0))? };
        if ahead.is_some_and(|ahead| ahead > urgency) {
            // An urgent message cannot overtake those to the same recipient, so it hurries them along.
            self.run(
                "UPDATE line SET urgency = ?3 WHERE lane = ?1 AND ord = ?2 AND urgency > ?3",
                (lane, ord, urgency),
            )?;
        }
        self.run("INSERT INTO line VALUES (?, ?, ?, ?, ?, 0, 0)", (lane, ord, seq, ahead.is_some(), urgency)).map(drop)
    }

    /// A retried message goes before the later ones with its `ord`, unless one is on its way already.
    pub fn rejoin_line(&mut self, spot: Spot, urgency: u8) -> Result<()> {
        self.file(Drawer::Lane(spot.lane))?;
        self.join_line(spot, urgency)?;
        self.books.announce(spot.lane, urgency);
        let sql = "UPDATE line SET held = 1, parked = 0 WHERE lane = ? AND ord = ? AND seq > ? AND NOT held AND seq NOT IN (SELECT seq FROM sending)";
        if spot.ord != UNORDERED && self.run(sql, spot.key())? > 0 {
            self.release(spot)?;
        }
        Ok(())
    }

    /// Whether a message that is in line must wait for another.
    pub fn is_held(&mut self, spot: Spot) -> Result<bool> {
        let sql = "SELECT held FROM line WHERE lane = ? AND ord = ? AND seq = ?";
        let look = |tx: &Tx| tx.one(sql, spot.key(), |row| row.get(0));
        if let Some(held) = look(self)? {
            return Ok(held);
        }
        self.file(Drawer::Lane(spot.lane))?;
        Ok(look(self)?.unwrap_or(true))
    }

    /// Takes out a message whose ending has just been stamped, and lets the next with its `ord` go.
    pub fn leave_line(&mut self, spot: Spot, was_sending: bool) -> Result<()> {
        let follows = |slip: &Slip| spot.ord != UNORDERED && slip.fingerprint == spot.ord;
        let is_awaited = self.books.piles.slips(Drawer::Lane(spot.lane)).iter().any(follows);
        if was_sending && !is_awaited && self.next_after(spot)?.is_none() {
            return self.put_off(Errand::Leave, spot);
        }
        self.file(Drawer::Lane(spot.lane))?;
        let was_held = self.is_held(spot)?;
        self.strike_out(spot)?;
        if let Some((seq, urgency)) = self.next_after(spot)?.filter(|_| !was_held) {
            self.release(Spot { seq, ..spot })?;
            self.books.announce(spot.lane, urgency);
        }
        Ok(())
    }

    /// The first other message with its `ord`, and that one's urgency.
    fn next_after(&self, spot: Spot) -> Result<Option<(Seq, u8)>> {
        let sql = "SELECT seq, urgency FROM line WHERE lane = ? AND ord = ? AND seq <> ? ORDER BY seq LIMIT 1";
        if spot.ord == UNORDERED { Ok(None) } else { self.one(sql, spot.key(), |row| row.try_into()) }
    }

    fn release(&self, spot: Spot) -> Result<()> {
        self.run("UPDATE line SET held = 0 WHERE lane = ? AND ord = ? AND seq = ?", spot.key()).map(drop)
    }

    pub fn strike_out(&self, spot: Spot) -> Result<()> {
        self.run("DELETE FROM line WHERE lane = ? AND ord = ? AND seq = ?", spot.key()).map(drop)
    }

    pub fn defer(&mut self, seq: Seq, not_before: Wall) -> Result<()> {
        let Some(Spot { lane, ord, .. }) = self.filed_spot(seq)? else { return Ok(()) };
        let sql = "UPDATE line SET not_before = ?, parked = 0 WHERE lane = ? AND ord = ? AND seq = ? RETURNING urgency";
        if let Some(urgency) = self.one(sql, (time(not_before), lane, ord, seq), |row| row.get(0))? {
            self.books.announce(lane, urgency);
        }
        Ok(())
    }

    /// Where a message that is in line stands, with its row in `line` up to date.
    fn filed_spot(&mut self, seq: Seq) -> Result<Option<Spot>> {
        let spot = self.one("SELECT lane, ord, seq FROM messages WHERE seq = ? AND state = 0", [seq], Spot::read)?;
        if let Some(spot) = spot {
            self.file(Drawer::Lane(spot.lane))?;
        }
        Ok(spot)
    }

    pub fn shorten_waits(&mut self, lane: i64, until: Wall) -> Result<()> {
        let sql = "UPDATE line INDEXED BY line_front SET not_before = ?2 WHERE lane = ?1 AND not_before > ?2";
        self.run(sql, (lane, time(until)))?;
        self.books.announce(lane, 0);
        Ok(())
    }

    pub fn park(&mut self, seq: Seq) -> Result<()> {
        let Some(spot) = self.filed_spot(seq)? else { return Ok(()) };
        self.run("UPDATE line SET parked = 1 WHERE lane = ? AND ord = ? AND seq = ? AND NOT held", spot.key()).map(drop)
    }

    pub fn unpark(&mut self, lane: i64) -> Result<bool> {
        let sql = "UPDATE line SET parked = 0 WHERE lane = ?1 AND (ord, seq) IN (
                       SELECT ord, seq FROM line INDEXED BY line_front
                       WHERE lane = ?1 AND held = 0 AND parked = 1 ORDER BY urgency, seq LIMIT ?2
                   )";
        Ok(self.run(sql, (lane, TIDY_BATCH as i64))? == TIDY_BATCH)
    }

    /// The lane is filed only if that could change the answer.
    pub fn front(&mut self, lane: i64, limit: usize) -> Result<Front> {
        let slips = self.books.piles.slips(Drawer::Lane(lane));
        let left: Vec<Seq> = slips.iter().filter(|slip| slip.errand == Errand::Leave).map(|slip| slip.seq).collect();
        if left.len() < MAX_STEPPED_OVER {
            let front = self.filed_front(lane, limit, &left)?;
            let to_beat =
                front.ready.last().filter(|_| front.ready.len() == limit).map_or(u8::MAX, |last| last.urgency);
            if !slips.iter().any(|slip| matches!(slip.errand, Errand::Join(urgency) if urgency < to_beat)) {
                return Ok(front);
            }
        }
        self.file(Drawer::Lane(lane))?;
        self.filed_front(lane, limit, &[])
    }

    fn filed_front(&self, lane: i64, limit: usize, left: &[Seq]) -> Result<Front> {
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
        for message in in_order.query_map((lane, time(self.now)), read)?.filter_map(Result::transpose).take(limit) {
            ready.push(message?);
        }
        if ready.len() == limit {
            return Ok(Front { ready, ..Front::default() });
        }
        let sql = "SELECT min(not_before) FROM line INDEXED BY line_front
                   WHERE lane = ? AND held = 0 AND parked = 0 AND not_before > ? HAVING count(*) > 0";
        let next_due = self.one(sql, (lane, time(self.now)), |row| wall(row, 0))?;
        Ok(Front { ready, next_due, has_parked: self.has_parked(lane)? })
    }

    pub fn has_parked(&self, lane: i64) -> Result<bool> {
        let sql = "SELECT 1 FROM line INDEXED BY line_front WHERE lane = ? AND held = 0 AND parked = 1";
        Ok(self.one(sql, [lane], |_| Ok(()))?.is_some())
    }
}
