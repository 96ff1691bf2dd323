//! Keeping up the indexes in which neighbours in time lie far apart: `line` and `aliases`.
//!
//! Made at once, each change to them would cost a page of the log, and another at the checkpoint. So under load changes
//! gather for a while, and those for the same pages are made together. Whoever needs a drawer has it filed first.
//! A crash loses none, because `messages` and `endings` say what they were.

use paceline_core::time::Span;
use rusqlite::{Result, Row};

use super::lane_index::LaneKey;
use super::pending_writes::{IndexOp, OpKind, Partition};
use super::stats::{Load, lane};
use super::{Tx, to_micros};
use crate::message::{Seq, State, fingerprint};

const MAX_DELAY: Span = Span::secs(30);
/// About 10 MB of them.
const MAX_PENDING: usize = 240_000;
/// Filing a pile stalls every other message, this one for about 50 ms.
const MAX_PER_PARTITION: usize = 8_192;
/// With so few to file there is nothing to gain by waiting.
const FLUSH_AT_ONCE: usize = 8;
/// How many more slips a transaction files than it has added, so that the piles shrink.
const EXTRA_FLUSHED: usize = 256;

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
    pub fn next_seq(&mut self) -> Seq {
        self.stats.counters.last = to_micros(self.now).max(self.stats.counters.last + 1);
        self.stats.counters.last
    }

    /// Leaves a change to the line for later. Its message or its ending has just been stamped.
    pub fn defer_lane_op(&mut self, kind: OpKind, LaneKey { lane, ord, seq }: LaneKey) -> Result<()> {
        self.defer_op(Partition::Lane(lane), IndexOp { kind, fingerprint: ord, seq, log_seq: self.stats.counters.last })
    }

    /// The same, for an alias.
    pub fn defer_alias(&mut self, fingerprint: i64, seq: Seq) -> Result<()> {
        let op = IndexOp { kind: OpKind::Alias, fingerprint, seq, log_seq: self.stats.counters.last };
        self.defer_op(Partition::of_alias(fingerprint), op)
    }

    fn defer_op(&mut self, partition: Partition, op: IndexOp) -> Result<()> {
        if self.stats.pending.add(partition, op) >= MAX_PER_PARTITION { self.flush(partition) } else { Ok(()) }
    }

    pub fn flush(&mut self, partition: Partition) -> Result<()> {
        let mut ops = self.stats.pending.take(partition);
        let Partition::Lane(lane) = partition else {
            ops.sort_unstable_by_key(|op| op.fingerprint);
            let add = |op: &IndexOp| {
                self.execute_cached("INSERT OR IGNORE INTO aliases VALUES (?, ?)", (op.fingerprint, op.seq))
            };
            return ops.iter().try_for_each(|op| add(op).map(drop));
        };
        // Those that leave go first, so that none holds back one that joins.
        ops.sort_by_key(|op| op.kind != OpKind::Remove);
        ops.into_iter().try_for_each(|IndexOp { kind, fingerprint: ord, seq, .. }| match kind {
            OpKind::Insert(urgency) => self.insert_entry(LaneKey { lane, ord, seq }, urgency),
            _ => self.remove_entry(LaneKey { lane, ord, seq }),
        })
    }

    pub fn flush_all(&mut self) -> Result<()> {
        while let Some((_, partition)) = self.stats.pending.oldest() {
            self.flush(partition)?;
        }
        Ok(())
    }

    /// Near the end of each transaction, which began with so many slips and with the stamp `last`.
    pub fn flush_due(&mut self, (before, last): (usize, Seq), is_idle: bool) -> Result<()> {
        let (enough, due) = (before.saturating_sub(EXTRA_FLUSHED), to_micros(self.now - MAX_DELAY));
        while let Some((log_seq, partition)) = self.stats.pending.oldest() {
            let count = self.stats.pending.count();
            if count <= enough || !(is_idle || log_seq <= due || count <= FLUSH_AT_ONCE || count > MAX_PENDING) {
                break;
            }
            self.flush(partition)?;
        }
        if self.stats.pending.has_taken() || self.stats.pending.count() == 0 && self.stats.counters.last > last {
            self.set_meta("filed", self.flushed_through())?;
            self.execute_cached("DELETE FROM endings WHERE at <= ?", [self.flushed_through()])?;
        }
        Ok(())
    }

    /// Nothing up to this stamp is still to be filed.
    pub fn flushed_through(&self) -> Seq {
        self.stats.pending.oldest().map_or(self.stats.counters.last, |(log_seq, _)| log_seq - 1)
    }

    /// After a start, takes out of the line what had left it.
    pub fn remove_finished_entries(&mut self) -> Result<()> {
        let sql = "SELECT endings.lane, endings.ord, seq FROM endings LEFT JOIN messages USING (seq)
                   WHERE state IS NOT 0 ORDER BY 1";
        self.query_all(sql, [], LaneKey::read)?.into_iter().try_for_each(|key| self.remove_entry(key))
    }

    /// After a start, writes the other slips again.
    pub fn recover_index_ops(&mut self) -> Result<()> {
        let flushed_through = self.meta("filed")?.unwrap_or(0);
        // They all get the first stamp that is in doubt.
        self.stats.counters.last = flushed_through + 1;
        let mut after = flushed_through;
        while let messages @ [.., (last, ..)] = &self.query_all(UNFLUSHED, [after], unflushed)?[..] {
            for (key, alias, joins) in messages {
                alias.map(|alias| self.defer_alias(alias, key.seq)).transpose()?;
                if let Some((urgency, lane)) = joins {
                    self.stats.enter(key.lane, lane, Load { messages: 1, bytes: 0 });
                    self.stats.queue_wakeup(key.lane, 0);
                    self.stats.counters.by_state[State::Waiting as usize] += 1;
                    self.defer_lane_op(OpKind::Insert(*urgency), *key)?;
                }
            }
            after = last.seq;
        }
        let sql = "SELECT seq, provider_id FROM endings CROSS JOIN receipts USING (seq) WHERE provider_id IS NOT NULL";
        let read = |row: &Row| Ok((row.get(0)?, Alias::Provider(row.get_ref(1)?.as_str()?).fingerprint()));
        self.query_all(sql, [], read)?.into_iter().try_for_each(|(seq, alias)| self.defer_alias(alias, seq))?;

        let ended = self.query_opt("SELECT at FROM endings ORDER BY at DESC", [], |row| row.get(0))?;
        self.stats.counters.last = after.max(ended.unwrap_or(0));
        Ok(())
    }
}

const UNFLUSHED: &str = "
    SELECT lane, ord, seq, external_id, urgency, account, route, sender,
        state = 0 AND NOT EXISTS (SELECT 1 FROM line WHERE lane = own.lane AND ord = own.ord AND seq = own.seq)
    FROM messages AS own WHERE seq > ? ORDER BY seq LIMIT 4096";

/// A message, its alias, and its urgency and lane if it has yet to join the line.
type Unflushed = (LaneKey, Option<i64>, Option<(u8, crate::message::Lane)>);

fn unflushed(row: &Row) -> Result<Unflushed> {
    let alias = row.get_ref(3)?.as_str_or_null()?.map(|id| Alias::External(id).fingerprint());
    let joins = if row.get(8)? { Some((row.get(4)?, lane(row, 5)?)) } else { None };
    Ok((LaneKey::read(row)?, alias, joins))
}
