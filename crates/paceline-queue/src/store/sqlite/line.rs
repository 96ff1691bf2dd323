//! The line: which message goes next, and which must wait for another.

use paceline_core::time::Wall;
use rusqlite::{Result, Row};

use super::{Tx, decoded, time, wall};
use crate::message::{Ready, Seq, fingerprint};
use crate::store::Front;

/// What a message needs to take its place.
pub(super) struct Entrant {
    seq: Seq,
    lane: i64,
    urgency: u8,
    ord: Option<i64>,
    expires: i64,
    who: i64,
}

impl Entrant {
    pub const COLUMNS: &str = "seq, lane, urgency, ord, expires, who";

    pub fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            seq: row.get(0)?,
            lane: row.get(1)?,
            urgency: row.get(2)?,
            ord: row.get(3)?,
            expires: row.get(4)?,
            who: row.get(5)?,
        })
    }
}

impl Tx {
    /// Puts the messages that were accepted since the last time into the line and the index of external ids.
    pub fn file(&mut self) -> Result<()> {
        if self.books.tally.unfiled > 0 { self.file_the_rest() } else { Ok(()) }
    }

    pub fn file_the_rest(&mut self) -> Result<()> {
        let read =
            |row: &Row| Ok((Entrant::read(row)?, row.get_ref(6)?.as_bytes_or_null()?.map(|id| fingerprint(&[id]))));
        let sql = format!("SELECT {}, external_id FROM messages WHERE seq > ? ORDER BY seq", Entrant::COLUMNS);
        let new = self.all(&sql, [self.books.tally.filed], read)?;
        self.books.tally.filed = new.last().map_or(self.books.tally.filed, |(entrant, _)| entrant.seq);
        // In the order of the index, so that its pages are visited once.
        let mut external_ids: Vec<(i64, Seq)> =
            new.iter().filter_map(|(entrant, id)| Some(((*id)?, entrant.seq))).collect();
        external_ids.sort_unstable();
        external_ids
            .into_iter()
            .try_for_each(|row| self.run("INSERT INTO external_ids VALUES (?, ?)", row).map(drop))?;
        new.iter().try_for_each(|(entrant, _)| self.join_line(entrant))?;
        (self.books.tally.unfiled, self.books.has_urgent) = (0, false);
        self.set_meta("filed", self.books.tally.filed)
    }

    pub fn join_line(&mut self, &Entrant { seq, lane, urgency, ord, expires, who }: &Entrant) -> Result<()> {
        let sql = "SELECT urgency FROM line WHERE lane = ? AND ord = ? ORDER BY seq DESC LIMIT 1";
        let ahead: Option<u8> = ord.map(|ord| self.one(sql, (lane, ord), |row| row.get(0))).transpose()?.flatten();
        if ahead.is_some_and(|ahead| ahead > urgency) {
            // An urgent message cannot overtake those to the same recipient, so it hurries them along.
            self.run(
                "UPDATE line INDEXED BY line_order SET urgency = ?3 WHERE lane = ?1 AND ord = ?2 AND urgency > ?3",
                (lane, ord, urgency),
            )?;
        }
        self.run(
            "INSERT INTO line VALUES (?, ?, ?, ?, ?, 0, ?, ?)",
            (seq, lane, urgency, ord, ahead.is_some(), expires, who),
        )?;
        self.books.announce(lane, urgency);
        Ok(())
    }

    /// A retried message goes before the later ones with its `ord`, unless one is on its way already.
    pub fn reclaim_turn(&self, &Entrant { seq, lane, ord, .. }: &Entrant) -> Result<()> {
        let sql = "UPDATE line INDEXED BY line_order SET held = 1 WHERE lane = ? AND ord = ? AND seq > ? AND held = 0
                   AND (SELECT state FROM messages WHERE messages.seq = line.seq) = 0";
        if self.run(sql, (lane, ord, seq))? > 0 {
            self.run("UPDATE line SET held = 0 WHERE seq = ?", [seq])?;
        }
        Ok(())
    }

    /// Takes a message out, and lets the next with its `ord` go.
    pub fn leave_line(&mut self, seq: Seq) -> Result<()> {
        let read = |row: &Row| Ok((row.get(0)?, row.get::<_, Option<i64>>(1)?, row.get::<_, bool>(2)?));
        let Some((lane, ord, held)) = self.one("SELECT lane, ord, held FROM line WHERE seq = ?", [seq], read)? else {
            return Ok(());
        };
        self.run("DELETE FROM line WHERE seq = ?", [seq])?;
        self.books.leave(lane);
        let sql = "SELECT seq, urgency FROM line WHERE lane = ? AND ord = ? ORDER BY seq LIMIT 1";
        if let Some(ord) = ord.filter(|_| !held)
            && let Some((next, urgency)) = self.one(sql, (lane, ord), |row| Ok((row.get::<_, Seq>(0)?, row.get(1)?)))?
        {
            self.run("UPDATE line SET held = 0 WHERE seq = ?", [next])?;
            self.books.announce(lane, urgency);
        }
        Ok(())
    }

    pub fn defer(&mut self, seq: Seq, not_before: Wall) -> Result<()> {
        let sql = "UPDATE line SET not_before = ?2 WHERE seq = ?1 RETURNING lane, urgency";
        if let Some((lane, urgency)) = self.one(sql, (seq, time(not_before)), |row| Ok((row.get(0)?, row.get(1)?)))? {
            self.books.announce(lane, urgency);
        }
        Ok(())
    }

    pub fn front(&self, lane: i64, limit: usize) -> Result<Front> {
        let sql = "SELECT line.seq, line.urgency, attempts, routing FROM line INDEXED BY line_front CROSS JOIN messages USING (seq)
                   WHERE line.lane = ? AND held = 0 AND not_before <= ? AND state = 0 ORDER BY line.urgency, line.seq";
        let read = |row: &Row| {
            Ok(Ready { seq: row.get(0)?, urgency: row.get(1)?, attempts: row.get(2)?, routing: decoded(row, 3)? })
        };
        let ready = self
            .db
            .prepare_cached(sql)?
            .query_map((lane, time(self.now)), read)?
            .take(limit)
            .collect::<Result<Vec<_>>>()?;
        let sql =
            "SELECT not_before FROM line WHERE lane = ? AND held = 0 AND not_before > ? ORDER BY not_before LIMIT 1";
        let next_due =
            if ready.len() < limit { self.one(sql, (lane, time(self.now)), |row| wall(row, 0))? } else { None };
        Ok(Front { ready, next_due })
    }
}
