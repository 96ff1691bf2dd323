//! Keeping up the indexes in which neighbours in time lie far apart: `line` and `aliases`.
//!
//! Made at once, each change to them would cost a page of the log, and another at the checkpoint. So under load changes
//! gather for a while, and those for the same pages are made together. Whoever needs a drawer has it filed first.
//! A crash loses none, because `messages` and `endings` say what they were.

use paceline_core::time::Span;
use rusqlite::{Result, Row};

use super::books::{Load, lane};
use super::line::Spot;
use super::piles::{Drawer, Errand, Slip};
use super::{Tx, time};
use crate::message::{Seq, State, fingerprint};

const GATHER_FOR: Span = Span::secs(30);
/// About 10 MB of them.
const MAX_SLIPS: usize = 240_000;
/// Filing a pile stalls every other message, this one for about 50 ms.
const MAX_PILE: usize = 8_192;
/// With so few to file there is nothing to gain by waiting.
const FEW: usize = 8;
/// How many more slips a transaction files than it has added, so that the piles shrink.
const GAIN: usize = 256;

/// The names that a message is looked for by.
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

impl Tx {
    /// The next number for a message or an ending.
    pub fn stamp(&mut self) -> Seq {
        self.books.tally.last = time(self.now).max(self.books.tally.last + 1);
        self.books.tally.last
    }

    /// Leaves a change to the line for later. Its message or its ending has just been stamped.
    pub fn put_off(&mut self, errand: Errand, Spot { lane, ord, seq }: Spot) -> Result<()> {
        self.pile_up(Drawer::Lane(lane), Slip { errand, fingerprint: ord, seq, stamp: self.books.tally.last })
    }

    /// The same, for an alias.
    pub fn put_off_alias(&mut self, fingerprint: i64, seq: Seq) -> Result<()> {
        let slip = Slip { errand: Errand::Alias, fingerprint, seq, stamp: self.books.tally.last };
        self.pile_up(Drawer::of_alias(fingerprint), slip)
    }

    fn pile_up(&mut self, drawer: Drawer, slip: Slip) -> Result<()> {
        if self.books.piles.add(drawer, slip) >= MAX_PILE { self.file(drawer) } else { Ok(()) }
    }

    pub fn file(&mut self, drawer: Drawer) -> Result<()> {
        let mut slips = self.books.piles.take(drawer);
        let Drawer::Lane(lane) = drawer else {
            slips.sort_unstable_by_key(|slip| slip.fingerprint);
            let add =
                |slip: &Slip| self.run("INSERT OR IGNORE INTO aliases VALUES (?, ?)", (slip.fingerprint, slip.seq));
            return slips.iter().try_for_each(|slip| add(slip).map(drop));
        };
        // Those that leave go first, so that none holds back one that joins.
        slips.sort_by_key(|slip| slip.errand != Errand::Leave);
        slips.into_iter().try_for_each(|Slip { errand, fingerprint: ord, seq, .. }| match errand {
            Errand::Join(urgency) => self.join_line(Spot { lane, ord, seq }, urgency),
            _ => self.strike_out(Spot { lane, ord, seq }),
        })
    }

    pub fn file_everything(&mut self) -> Result<()> {
        while let Some((_, drawer)) = self.books.piles.oldest() {
            self.file(drawer)?;
        }
        Ok(())
    }

    /// Near the end of each transaction, which began with so many slips and with the stamp `last`.
    pub fn file_what_is_due(&mut self, (before, last): (usize, Seq), is_lull: bool) -> Result<()> {
        let (enough, due) = (before.saturating_sub(GAIN), time(self.now - GATHER_FOR));
        while let Some((stamp, drawer)) = self.books.piles.oldest() {
            let count = self.books.piles.count();
            if count <= enough || !(is_lull || stamp <= due || count <= FEW || count > MAX_SLIPS) {
                break;
            }
            self.file(drawer)?;
        }
        if self.books.piles.has_taken() || self.books.piles.count() == 0 && self.books.tally.last > last {
            self.set_meta("filed", self.filed())?;
            self.run("DELETE FROM endings WHERE at <= ?", [self.filed()])?;
        }
        Ok(())
    }

    /// Nothing up to this stamp is still to be filed.
    pub fn filed(&self) -> Seq {
        self.books.piles.oldest().map_or(self.books.tally.last, |(stamp, _)| stamp - 1)
    }

    /// After a start, takes out of the line what had left it.
    pub fn strike_out_the_finished(&mut self) -> Result<()> {
        let sql = "SELECT endings.lane, endings.ord, seq FROM endings LEFT JOIN messages USING (seq)
                   WHERE state IS NOT 0 ORDER BY 1";
        self.all(sql, [], Spot::read)?.into_iter().try_for_each(|spot| self.strike_out(spot))
    }

    /// After a start, writes the other slips again.
    pub fn recover_slips(&mut self) -> Result<()> {
        let filed = self.meta("filed")?.unwrap_or(0);
        // They all get the first stamp that is in doubt.
        self.books.tally.last = filed + 1;
        let mut after = filed;
        while let messages @ [.., (last, ..)] = &self.all(UNFILED, [after], unfiled)?[..] {
            for (spot, alias, joins) in messages {
                alias.map(|alias| self.put_off_alias(alias, spot.seq)).transpose()?;
                if let Some((urgency, lane)) = joins {
                    self.books.enter(spot.lane, lane, Load { messages: 1, bytes: 0 });
                    self.books.announce(spot.lane, 0);
                    self.books.tally.by_state[State::Waiting as usize] += 1;
                    self.put_off(Errand::Join(*urgency), *spot)?;
                }
            }
            after = last.seq;
        }
        let sql = "SELECT seq, provider_id FROM endings CROSS JOIN receipts USING (seq) WHERE provider_id IS NOT NULL";
        let read = |row: &Row| Ok((row.get(0)?, Alias::Provider(row.get_ref(1)?.as_str()?).fingerprint()));
        self.all(sql, [], read)?.into_iter().try_for_each(|(seq, alias)| self.put_off_alias(alias, seq))?;

        let ended = self.one("SELECT at FROM endings ORDER BY at DESC", [], |row| row.get(0))?;
        self.books.tally.last = after.max(ended.unwrap_or(0));
        Ok(())
    }
}

const UNFILED: &str = "
    SELECT lane, ord, seq, external_id, urgency, account, route, sender,
        state = 0 AND NOT EXISTS (SELECT 1 FROM line WHERE lane = own.lane AND ord = own.ord AND seq = own.seq)
    FROM messages AS own WHERE seq > ? ORDER BY seq LIMIT 4096";

/// A message, its alias, and its urgency and lane if it has yet to join the line.
type Unfiled = (Spot, Option<i64>, Option<(u8, crate::message::Lane)>);

fn unfiled(row: &Row) -> Result<Unfiled> {
    let alias = row.get_ref(3)?.as_str_or_null()?.map(|id| Alias::External(id).fingerprint());
    let joins = if row.get(8)? { Some((row.get(4)?, lane(row, 5)?)) } else { None };
    Ok((Spot::read(row)?, alias, joins))
}
