//! Crash recovery, which runs at every start.
//!
//! The writer's statistics and pending index writes live in memory, and are rebuilt here. The tables `messages` and
//! `endings` serve as the redo log: every index write that may be missing comes from a row whose sequence number is
//! above `meta.filed`. A message that was `sending` becomes `unknown`, and so is never sent twice.

use ahash::HashMap;
use rusqlite::{Result, Row};

use super::idempotency::IdempotencyKeys;
use super::index_flush::Alias;
use super::lane_index::{EntryKey, LaneIndex};
use super::pending_writes::OpKind;
use super::sql::{CachedQueries, lane};
use super::stats::BacklogSize;
use super::{SIZE, Tx};
use crate::message::{Lane, Receipt, Seq, State};

/// A message whose index writes may have been lost.
struct UnflushedMessage {
    key: EntryKey,
    alias: Option<i64>,
    /// The message's urgency and lane, if the message is waiting and the lane index lacks it.
    missing_entry: Option<(u8, Lane)>,
}

impl UnflushedMessage {
    const PAGE: &str = "
        SELECT lane, ord, seq, external_id, urgency, account, route, sender,
            state = 0 AND NOT EXISTS (SELECT 1 FROM line WHERE lane = own.lane AND ord = own.ord AND seq = own.seq)
        FROM messages AS own WHERE seq > ? ORDER BY seq LIMIT 4096";

    fn read(row: &Row) -> Result<Self> {
        let alias = row.get_ref(3)?.as_str_or_null()?.map(|id| Alias::External(id).fingerprint());
        let missing_entry = if row.get(8)? { Some((row.get(4)?, lane(row, 5)?)) } else { None };
        Ok(Self { key: EntryKey::read(row)?, alias, missing_entry })
    }
}

impl Tx {
    pub fn recover(&mut self) -> Result<()> {
        self.stats.load_counters(&self.db)?;
        self.remove_finished_entries()?;
        self.count_indexed_messages()?;
        self.recover_index_ops()?;
        self.count_backlog_bytes()?;
        self.stats.counters.has_webhooks = true;
        self.mark_sending_unknown()?;
        IdempotencyKeys(&self.db).mark_in_progress_unknown()
    }

    /// Redoes the removals from the lane index.
    fn remove_finished_entries(&self) -> Result<()> {
        let sql = "SELECT endings.lane, endings.ord, seq FROM endings LEFT JOIN messages USING (seq)
                   WHERE state IS NOT 0 ORDER BY 1";
        for key in self.db.query_all(sql, [], EntryKey::read)? {
            LaneIndex(&self.db).remove(key)?;
        }
        Ok(())
    }

    fn count_indexed_messages(&mut self) -> Result<()> {
        let sql = "SELECT id, messages, account, route, sender
                   FROM (SELECT lane AS id, count(*) AS messages, min(seq) AS first FROM line GROUP BY lane)
                   JOIN messages ON seq = first";
        for (id, messages, lane) in self.db.query_all(sql, [], |row| Ok((row.get(0)?, row.get(1)?, lane(row, 2)?)))? {
            self.count_waiting(id, &lane, messages);
        }
        Ok(())
    }

    /// Counts messages as waiting, and wakes their lane. Their bytes are added later.
    fn count_waiting(&mut self, id: i64, lane: &Lane, messages: i64) {
        self.stats.add_to_backlog(id, lane, BacklogSize { messages, bytes: 0 });
        self.stats.queue_wakeup(id, 0);
        self.stats.counters.by_state[State::Waiting as usize] += messages;
    }

    /// Queues the insertions into both indexes again, and finds the last sequence number in use.
    fn recover_index_ops(&mut self) -> Result<()> {
        let flushed_through = self.db.meta("filed")?.unwrap_or(0);
        // Every recovered operation gets the first unflushed number, so that `meta.filed` stays where it is until all
        // of them are flushed.
        self.stats.counters.last_seq = flushed_through + 1;
        let mut after = flushed_through;
        loop {
            let page = self.db.query_all(UnflushedMessage::PAGE, [after], UnflushedMessage::read)?;
            if page.is_empty() {
                break;
            }
            for UnflushedMessage { key, alias, missing_entry } in page {
                if let Some(alias) = alias {
                    self.defer_alias(alias, key.seq)?;
                }
                if let Some((urgency, lane)) = missing_entry {
                    self.count_waiting(key.lane, &lane, 1);
                    self.defer_lane_op(OpKind::Insert(urgency), key)?;
                }
                after = key.seq;
            }
        }

        let sql = "SELECT seq, provider_id FROM endings CROSS JOIN receipts USING (seq) WHERE provider_id IS NOT NULL";
        let read = |row: &Row| Ok((row.get(0)?, Alias::Provider(row.get_ref(1)?.as_str()?).fingerprint()));
        for (seq, alias) in self.db.query_all(sql, [], read)? {
            self.defer_alias(alias, seq)?;
        }

        let last_ending = self.db.query_opt("SELECT at FROM endings ORDER BY at DESC", [], |row| row.get(0))?;
        self.stats.counters.last_seq = Seq::max(after, last_ending.unwrap_or(0));
        Ok(())
    }

    fn count_backlog_bytes(&mut self) -> Result<()> {
        let mut by_lane = HashMap::<i64, i64>::default();
        let sql = format!("SELECT lane, {SIZE} FROM messages INDEXED BY messages_expiry WHERE state = 0");
        let mut statement = self.db.prepare_cached(&sql)?;
        let mut rows = statement.query([])?;
        while let Some(row) = rows.next()? {
            *by_lane.entry(row.get(0)?).or_default() += row.get::<_, i64>(1)?;
        }
        for (lane, bytes) in by_lane {
            self.stats.adjust_backlog(lane, BacklogSize { messages: 0, bytes });
        }
        Ok(())
    }

    fn mark_sending_unknown(&mut self) -> Result<()> {
        let receipt = Receipt { note: Some("paceline stopped while it was being sent".into()), ..Receipt::default() };
        for seq in self.db.query_all("SELECT seq FROM sending", [], |row| row.get(0))? {
            // The earlier steps have counted the message as waiting.
            self.stats.count_transition(State::Waiting, State::Sending);
            self.move_to(seq, State::Sending, State::Unknown)?;
            self.save_receipt(seq, &receipt)?;
        }
        Ok(())
    }
}
