//! Moving messages from one state to the next.

use std::sync::LazyLock;

use paceline_core::claim::QuotaId;
use rusqlite::{Result, Row, params};

use super::index_flush::Alias;
use super::lane_index::{LaneKey, UNORDERED};
use super::pending_writes::{OpKind, Partition};
use super::stats::{Load, lane};
use super::{SIZE, Tx, read, state, text, to_micros, wall};
use crate::message::{Change, Lane, NewMessage, Payload, Receipt, Seq, Settlement, State, StoredThrottle, fingerprint};
use crate::reconcile::{Event, MAX_NAMESAKES, Proof};
use crate::store::{Accepted, Capacity, Rekey, RekeyBatch, SWEEP_BATCH, StartedAttempt};

/// A new message, with all that can be worked out before it reaches the writer's thread.
pub(super) struct NewRow {
    message: NewMessage,
    lane: i64,
    ord: i64,
    who: i64,
    alias: Option<i64>,
    routing: Vec<u8>,
}

impl NewRow {
    pub fn new(message: NewMessage) -> Self {
        Self {
            lane: message.lane.id(),
            ord: message.order.as_ref().map_or(UNORDERED, |value| fingerprint(&[value.as_bytes()])),
            alias: message.external_id.as_ref().map(|id| Alias::External(id).fingerprint()),
            who: read::who(Some(&message.lane.account), Some(&message.lane.sender)).0,
            routing: message.routing.encode(),
            message,
        }
    }
}

impl Tx {
    pub fn accept(
        &mut self,
        NewRow { message, lane, ord, who, alias, routing }: NewRow,
        capacity: Capacity,
    ) -> Result<Accepted> {
        let NewMessage { lane: names, urgency, external_id, payload, expires, idempotency, .. } = &message;
        if let Some(earlier) = idempotency.as_ref().map(|key| self.check_queued_key(key)).transpose()?.flatten() {
            return Ok(earlier);
        }
        let backlog = self.stats.backlog(&names.account);
        let bytes = (routing.len() + payload.sealed.len() + payload.body.len()) as u64;
        if backlog.messages as u64 >= capacity.messages || backlog.bytes as u64 + bytes > capacity.bytes {
            return Ok(Accepted::Full);
        }
        if !self.space.claim(&self.db, bytes) {
            return Ok(Accepted::NoSpace);
        }
        if backlog.messages == 0 {
            self.execute_cached("INSERT OR IGNORE INTO proven VALUES (?)", [names.account.as_str()])?;
        }
        let (now, seq) = (to_micros(self.now), self.next_seq());
        self.stats.counters.by_state[State::Waiting as usize] += 1;
        self.stats.enter(lane, names, Load { messages: 1, bytes: bytes as i64 });
        let (account, route, sender) = (names.account.as_str(), names.route.as_str(), names.sender.as_str());
        self.execute_cached(
            "INSERT INTO messages VALUES (?, 0, 0, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                seq,
                now,
                to_micros(*expires),
                urgency,
                lane,
                ord,
                who,
                account,
                route,
                sender,
                external_id,
                routing,
                payload.sealed,
                &payload.body[..]
            ],
        )?;
        idempotency.as_ref().map(|key| self.record_key(key, Some(seq))).transpose()?;
        alias.map(|alias| self.defer_alias(alias, seq)).transpose()?;
        self.defer_lane_op(OpKind::Insert(*urgency), LaneKey { lane, ord, seq })?;
        if self.stats.pending.needs_wakeup(lane, *urgency) {
            self.stats.queue_wakeup(lane, *urgency);
        }
        Ok(Accepted::Stored(seq))
    }

    pub fn begin(&mut self, seq: Seq) -> Result<Option<StartedAttempt>> {
        let read = |row: &Row| {
            Ok((
                LaneKey::read(row)?,
                wall(row, 3)?,
                Payload { sealed: row.get(4)?, body: row.get::<_, Vec<u8>>(5)?.into() },
            ))
        };
        let sql = "SELECT lane, ord, seq, expires, sealed, body FROM messages WHERE seq = ? AND state = 0 AND seq NOT IN (SELECT seq FROM sending)";
        match self.query_opt(sql, [seq], read)? {
            Some((key, ..)) if self.is_held(key)? => Ok(None),
            Some((_, expires, _)) if expires <= self.now => {
                self.move_to(seq, State::Waiting, State::Expired).map(|_| None)
            }
            Some((key, _, payload)) => {
                self.move_to(seq, State::Waiting, State::Sending)?;
                Ok(Some(StartedAttempt { payload, lane: key.lane, send_by: None }))
            }
            None => Ok(None),
        }
    }

    pub fn settle(
        &mut self,
        seq: Seq,
        Settlement { state, not_before, receipt, throttles }: &Settlement,
    ) -> Result<()> {
        for StoredThrottle { quota, key, until } in throttles {
            let sql = "INSERT INTO throttles VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET until = max(until, ?3)";
            self.execute_cached(sql, (quota.0, key.as_str(), to_micros(*until)))?;
        }
        if matches!(receipt.reply, Some((401, _))) {
            self.execute_cached(
                "DELETE FROM proven WHERE account = (SELECT account FROM messages WHERE seq = ?)",
                [seq],
            )?;
        }
        if !self.move_to(seq, State::Sending, *state)? {
            return Ok(());
        }
        if *state == State::Waiting {
            self.defer(seq, *not_before)?;
        }
        self.save_receipt(seq, receipt)
    }

    /// The one place where a state changes. The message is in `from`, except that one that is no longer sending is left
    /// alone, and false returned.
    pub fn move_to(&mut self, seq: Seq, from: State, to: State) -> Result<bool> {
        let was_sending = from == State::Sending;
        if was_sending && self.execute_cached("DELETE FROM sending WHERE seq = ?", [seq])? == 0 {
            return Ok(false);
        }
        self.stats.moved(from, to);
        if to == State::Sending {
            return self.execute_cached("INSERT INTO sending VALUES (?, ?)", (seq, to_micros(self.now))).map(|_| true);
        }
        // Read first, because the size includes the headers that the update may erase.
        static FOUND: LazyLock<String> =
            LazyLock::new(|| format!("SELECT lane, ord, seq, coalesce({SIZE}, 0) FROM messages WHERE seq = ?"));
        let (key, bytes) =
            self.db.prepare_cached(&FOUND)?.query_row([seq], |row| Ok((LaneKey::read(row)?, row.get(3)?)))?;
        let sql = match to.needs_headers() {
            true => "UPDATE messages SET state = ?, updated = ?, attempts = attempts + ? WHERE seq = ?",
            false if self.space.is_short() => {
                "UPDATE messages SET state = ?, updated = ?, attempts = attempts + ?, sealed = NULL, body = x'' WHERE seq = ?"
            }
            false => "UPDATE messages SET state = ?, updated = ?, attempts = attempts + ?, sealed = NULL WHERE seq = ?",
        };
        self.execute_cached(sql, (to as u8, to_micros(self.now), was_sending, seq))?;
        if !to.is_in_backlog() {
            let at = self.next_seq();
            self.execute_cached("INSERT INTO endings VALUES (?, ?, ?, ?)", (at, key.lane, key.ord, seq))?;
            if from.is_in_backlog() {
                self.stats.leave(key.lane, bytes);
                self.dequeue(key, was_sending)?;
            }
        } else if !from.is_in_backlog() {
            let sql = "SELECT urgency, account, route, sender FROM messages WHERE seq = ?";
            let (urgency, lane) =
                self.db.prepare_cached(sql)?.query_row([seq], |row| Ok((row.get(0)?, lane(row, 1)?)))?;
            self.stats.enter(key.lane, &lane, Load { messages: 1, bytes });
            self.requeue(key, urgency)?;
        }
        Ok(true)
    }

    /// Follows the message's move.
    fn save_receipt(&mut self, seq: Seq, Receipt { provider_id, note, reply }: &Receipt) -> Result<()> {
        let (status, mut body) = reply.as_ref().map(|(status, body)| (status, &body[..])).unzip();
        if !self.space.claim(&self.db, body.map_or(0, <[u8]>::len) as u64) {
            body = body.map(|_| &[][..]);
        }
        self.execute_cached(
            "INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?, ?)",
            (seq, provider_id, note, status, body),
        )?;
        provider_id.iter().try_for_each(|id| self.defer_alias(Alias::Provider(id).fingerprint(), seq))
    }

    pub fn change(&mut self, seq: Seq, change: &Change) -> Result<Option<State>> {
        let from = self.query_opt(
            "SELECT state + (seq IN (SELECT seq FROM sending)) FROM messages WHERE seq = ?",
            [seq],
            |row| state(row, 0),
        )?;
        let Some((from, to)) = from.and_then(|from| Some((from, change.target_state(from)?))) else { return Ok(from) };
        if let Change::Retry(expires) = change {
            self.execute_cached("UPDATE messages SET expires = ? WHERE seq = ?", (to_micros(*expires), seq))?;
        }
        self.move_to(seq, from, to)?;
        if let Some((provider_id, note)) = change.annotation() {
            let sql = "INSERT INTO receipts (seq, provider_id, note) VALUES (?1, ?2, ?3)
                       ON CONFLICT DO UPDATE SET provider_id = ?2, note = ?3";
            self.execute_cached(sql, (seq, provider_id, note))?;
            if let Some(id) = provider_id {
                self.defer_alias(Alias::Provider(id).fingerprint(), seq)?;
            }
        }
        Ok(Some(from))
    }

    pub fn rekey(&mut self, rekey: &Rekey, state: State, after: Seq) -> Result<RekeyBatch> {
        let (who, mask) = read::who(Some(&rekey.from), None);
        let sql = "SELECT seq, who & ? = ? FROM messages INDEXED BY messages_by_state
                   WHERE state = ? AND seq > ? ORDER BY seq LIMIT ?";
        let page: Vec<(Seq, bool)> =
            self.query_all(sql, (mask, who, state as u8, after, SWEEP_BATCH as i64), |row| row.try_into())?;
        let mut done = RekeyBatch::default();
        let mut budget = self.batch_bytes();
        for (seq, may_be_the_accounts) in page {
            if budget <= 0 {
                break;
            }
            done.next = Some(seq);
            if may_be_the_accounts {
                budget -= self.rekey_one(rekey, seq, state, &mut done)?;
            }
        }
        Ok(done)
    }

    /// Returns how many bytes it has rewritten.
    fn rekey_one(&mut self, rekey: &Rekey, seq: Seq, state: State, done: &mut RekeyBatch) -> Result<i64> {
        let sql =
            "SELECT lane, ord, seq, account, route, sender, sealed, length(body), seq IN (SELECT seq FROM sending)
                   FROM messages WHERE seq = ? AND account = ?";
        let read =
            |row: &Row| Ok((LaneKey::read(row)?, lane(row, 3)?, row.get::<_, Vec<u8>>(6)?, row.get(7)?, row.get(8)?));
        let Some((key, old_lane, sealed, bytes, is_sending)) = self.query_opt(sql, (seq, rekey.from.as_str()), read)?
        else {
            return Ok(0);
        };
        let Some(sealed) = (rekey.reseal)(&sealed) else { return Ok(0) };
        let is_in_backlog = state.is_in_backlog();
        if is_sending || is_in_backlog && rekey.from != rekey.to && self.is_held(key)? {
            done.left += 1;
            return Ok(0);
        }
        // It leaves one line and joins the other as an expired message that is retried would.
        if is_in_backlog {
            self.move_to(seq, state, State::Expired)?;
        }
        let lane = Lane { account: rekey.to.clone(), ..old_lane };
        let (who, _) = read::who(Some(&lane.account), Some(&lane.sender));
        let sql = "UPDATE messages SET account = ?, lane = ?, who = ?, sealed = ? WHERE seq = ?";
        self.execute_cached(sql, (lane.account.as_str(), lane.id(), who, sealed, seq))?;
        if is_in_backlog {
            self.move_to(seq, State::Expired, state)?;
        }
        done.moved += 1;
        Ok(bytes)
    }

    pub fn mark_sending_unknown(&mut self) -> Result<()> {
        for seq in self.query_all("SELECT seq FROM sending", [], |row| row.get(0))? {
            self.stats.moved(State::Waiting, State::Sending);
            self.move_to(seq, State::Sending, State::Unknown)?;
            self.save_receipt(
                seq,
                &Receipt { note: Some("paceline stopped while it was being sent".into()), ..Receipt::default() },
            )?;
        }
        Ok(())
    }

    pub fn apply_webhook(&mut self, event: &Event) -> Result<()> {
        self.flush(Partition::of_alias(Alias::External(&event.external_id).fingerprint()))?;
        let by_external_id = read::by_external_id(&self.db, &event.external_id, Seq::MAX, MAX_NAMESAKES, |_| true)?;
        match event.proof(&by_external_id) {
            Proof::Settles(_) if self.is_claimed(&event.provider_id)? => {}
            Proof::Settles(seq) => {
                self.move_to(seq, State::Unknown, State::Sent)?;
                let (provider_id, note) = (Some(event.provider_id.clone()), Some("settled by a webhook".into()));
                self.save_receipt(seq, &Receipt { provider_id, note, reply: None })?;
            }
            Proof::NotYet => {
                self.stats.counters.has_webhooks = true;
                let text = serde_json::json!(event).to_string();
                return self
                    .execute_cached("INSERT OR IGNORE INTO events VALUES (?, ?)", (&event.provider_id, text))
                    .map(drop);
            }
            Proof::Nothing => {}
        }
        self.execute_cached("DELETE FROM events WHERE provider_id = ?", [&event.provider_id]).map(drop)
    }

    fn is_claimed(&mut self, provider_id: &str) -> Result<bool> {
        self.flush(Partition::of_alias(Alias::Provider(provider_id).fingerprint()))?;
        read::is_claimed(&self.db, provider_id)
    }

    pub fn retry_webhooks(&mut self) -> Result<()> {
        self.stats.counters.has_webhooks = false;
        let events = self.query_all("SELECT event FROM events", [], |row| row.get::<_, String>(0))?;
        events
            .iter()
            .filter_map(|text| serde_json::from_str(text).ok())
            .try_for_each(|event| self.apply_webhook(&event))
    }

    pub fn throttles(&self) -> Result<Vec<StoredThrottle>> {
        let read =
            |row: &Row| Ok(StoredThrottle { quota: QuotaId(row.get(0)?), key: text(row, 1)?, until: wall(row, 2)? });
        self.query_all("SELECT quota, key, until FROM throttles WHERE until > ?", [to_micros(self.now)], read)
    }
}
