//! The state machine of a stored message.
//!
//! Every transition goes through [`Tx::move_to`], which keeps the statistics and the lane index in step with the
//! tables. A message that is `sending` keeps the state `waiting` in `messages`, and has a row in the table `sending`.

use std::sync::LazyLock;

use rusqlite::{Result, Row};

use super::index_flush::Alias;
use super::lane_index::EntryKey;
use super::settings::SettingsTables;
use super::sql::{CachedQueries, lane, state, wall};
use super::stats::BacklogSize;
use super::{SIZE, Tx, to_micros};
use crate::message::{Annotation, Change, Payload, Receipt, Seq, Settlement, State};
use crate::store::StartedAttempt;

impl Tx {
    pub fn begin(&mut self, seq: Seq) -> Result<Option<StartedAttempt>> {
        let sql = "SELECT lane, ord, seq, expires, sealed, body FROM messages
                   WHERE seq = ? AND state = 0 AND seq NOT IN (SELECT seq FROM sending)";
        let read = |row: &Row| {
            let payload = Payload { sealed: row.get(4)?, body: row.get::<_, Vec<u8>>(5)?.into() };
            Ok((EntryKey::read(row)?, wall(row, 3)?, payload))
        };
        let Some((key, expires, payload)) = self.db.query_opt(sql, [seq], read)? else { return Ok(None) };
        if self.is_held(key)? {
            return Ok(None);
        }
        if expires <= self.now {
            self.move_to(seq, State::Waiting, State::Expired)?;
            return Ok(None);
        }
        self.move_to(seq, State::Waiting, State::Sending)?;
        Ok(Some(StartedAttempt { payload, lane: key.lane, send_by: None }))
    }

    pub fn settle(&mut self, seq: Seq, settlement: &Settlement) -> Result<()> {
        let Settlement { state, not_before, receipt, throttles } = settlement;
        SettingsTables(&self.db).extend_throttles(throttles)?;
        if matches!(receipt.reply, Some((401, _))) {
            let sql = "DELETE FROM proven WHERE account = (SELECT account FROM messages WHERE seq = ?)";
            self.db.execute_cached(sql, [seq])?;
        }
        if !self.move_to(seq, State::Sending, *state)? {
            return Ok(());
        }
        if *state == State::Waiting {
            self.defer(seq, *not_before)?;
        }
        self.save_receipt(seq, receipt)
    }

    /// Returns the state that the message was in before.
    pub fn change(&mut self, seq: Seq, change: &Change) -> Result<Option<State>> {
        let sql = "SELECT state + (seq IN (SELECT seq FROM sending)) FROM messages WHERE seq = ?";
        let Some(from) = self.db.query_opt(sql, [seq], |row| state(row, 0))? else { return Ok(None) };
        let Some(to) = change.target_state(from) else { return Ok(Some(from)) };
        if let Change::Retry(expires) = change {
            self.db.execute_cached("UPDATE messages SET expires = ? WHERE seq = ?", (to_micros(*expires), seq))?;
        }
        self.move_to(seq, from, to)?;
        if let Some(Annotation { provider_id, note }) = change.annotation() {
            let sql = "INSERT INTO receipts (seq, provider_id, note) VALUES (?1, ?2, ?3)
                       ON CONFLICT DO UPDATE SET provider_id = ?2, note = ?3";
            self.db.execute_cached(sql, (seq, provider_id, note))?;
            if let Some(id) = provider_id {
                self.defer_alias(Alias::Provider(id).fingerprint(), seq)?;
            }
        }
        Ok(Some(from))
    }

    /// Changes a message's state. The caller makes sure that the message is in the state `from`, unless `from` is
    /// `Sending`: a message that is no longer sending is left alone, and the result is then false.
    pub fn move_to(&mut self, seq: Seq, from: State, to: State) -> Result<bool> {
        static KEY_AND_SIZE: LazyLock<String> =
            LazyLock::new(|| format!("SELECT lane, ord, seq, coalesce({SIZE}, 0) FROM messages WHERE seq = ?"));

        let was_sending = from == State::Sending;
        if was_sending && self.db.execute_cached("DELETE FROM sending WHERE seq = ?", [seq])? == 0 {
            return Ok(false);
        }
        self.stats.count_transition(from, to);
        if to == State::Sending {
            self.db.execute_cached("INSERT INTO sending VALUES (?, ?)", (seq, to_micros(self.now)))?;
            return Ok(true);
        }
        // The size is read first, because it includes the headers that the update may erase.
        let (key, bytes) =
            self.db.prepare_cached(&KEY_AND_SIZE)?.query_row([seq], |row| Ok((EntryKey::read(row)?, row.get(3)?)))?;
        let sql = if to.needs_headers() {
            "UPDATE messages SET state = ?, updated = ?, attempts = attempts + ? WHERE seq = ?"
        } else if self.space.is_short() {
            "UPDATE messages SET state = ?, updated = ?, attempts = attempts + ?, sealed = NULL, body = x''
             WHERE seq = ?"
        } else {
            "UPDATE messages SET state = ?, updated = ?, attempts = attempts + ?, sealed = NULL WHERE seq = ?"
        };
        self.db.execute_cached(sql, (to as u8, to_micros(self.now), was_sending, seq))?;

        if !to.is_in_backlog() {
            let log_seq = self.next_seq();
            self.db.execute_cached("INSERT INTO endings VALUES (?, ?, ?, ?)", (log_seq, key.lane, key.ord, seq))?;
            if from.is_in_backlog() {
                self.stats.remove_from_backlog(key.lane, bytes);
                self.dequeue(key, was_sending)?;
            }
        } else if !from.is_in_backlog() {
            let sql = "SELECT urgency, account, route, sender FROM messages WHERE seq = ?";
            let (urgency, lane) =
                self.db.prepare_cached(sql)?.query_row([seq], |row| Ok((row.get(0)?, lane(row, 1)?)))?;
            self.stats.add_to_backlog(key.lane, &lane, BacklogSize { messages: 1, bytes });
            self.requeue(key, urgency)?;
        }
        Ok(true)
    }

    /// Stores a receipt, with an empty reply if the disk is full. Call this after [`Self::move_to`], whose row of
    /// `endings` lets recovery index the provider's id again.
    pub fn save_receipt(&mut self, seq: Seq, Receipt { provider_id, note, reply }: &Receipt) -> Result<()> {
        let status = reply.as_ref().map(|(status, _)| status);
        let mut body = reply.as_ref().map(|(_, body)| &body[..]);
        let has_room = self.space.claim(&self.db, body.map_or(0, <[u8]>::len) as u64);
        if !has_room && body.is_some() {
            body = Some(&[]);
        }
        let sql = "INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?, ?)";
        self.db.execute_cached(sql, (seq, provider_id, note, status, body))?;
        if let Some(id) = provider_id {
            self.defer_alias(Alias::Provider(id).fingerprint(), seq)?;
        }
        Ok(())
    }
}
