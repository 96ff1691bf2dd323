//! Moving messages from one state to the next.

use std::sync::LazyLock;

use paceline_core::claim::QuotaId;
use rusqlite::{Result, Row, params};

use super::books::{Load, lane};
use super::filing::Alias;
use super::line::{Spot, UNORDERED};
use super::piles::{Drawer, Errand};
use super::{SIZE, Tx, read, state, text, time, wall};
use crate::message::{Change, Lane, NewMessage, Payload, Receipt, Seq, Settlement, State, StoredThrottle, fingerprint};
use crate::reconcile::{Event, MAX_NAMESAKES, Proof};
use crate::store::{Accepted, Begun, Capacity, Rekey, Rekeyed, TIDY_BATCH};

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
    pub fn of(message: NewMessage) -> Self {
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
        if let Some(earlier) = idempotency.as_ref().map(|key| self.recall_queued(key)).transpose()?.flatten() {
            return Ok(earlier);
        }
        let in_line = self.books.in_line(&names.account);
        let bytes = (routing.len() + payload.sealed.len() + payload.body.len()) as u64;
        if in_line.messages as u64 >= capacity.messages || in_line.bytes as u64 + bytes > capacity.bytes {
            return Ok(Accepted::Full);
        }
        if !self.space.claim(&self.db, bytes) {
            return Ok(Accepted::NoSpace);
        }
        if in_line.messages == 0 {
            self.run("INSERT OR IGNORE INTO proven VALUES (?)", [names.account.as_str()])?;
        }
        let (now, seq) = (time(self.now), self.stamp());
        self.books.tally.by_state[State::Waiting as usize] += 1;
        self.books.enter(lane, names, Load { messages: 1, bytes: bytes as i64 });
        let (account, route, sender) = (names.account.as_str(), names.route.as_str(), names.sender.as_str());
        self.run(
            "INSERT INTO messages VALUES (?, 0, 0, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                seq,
                now,
                time(*expires),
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
        alias.map(|alias| self.put_off_alias(alias, seq)).transpose()?;
        self.put_off(Errand::Join(*urgency), Spot { lane, ord, seq })?;
        if self.books.piles.is_news(lane, *urgency) {
            self.books.announce(lane, *urgency);
        }
        Ok(Accepted::Stored(seq))
    }

    pub fn begin(&mut self, seq: Seq) -> Result<Option<Begun>> {
        let read = |row: &Row| {
            Ok((
                Spot::read(row)?,
                wall(row, 3)?,
                Payload { sealed: row.get(4)?, body: row.get::<_, Vec<u8>>(5)?.into() },
            ))
        };
        let sql = "SELECT lane, ord, seq, expires, sealed, body FROM messages WHERE seq = ? AND state = 0 AND seq NOT IN (SELECT seq FROM sending)";
        match self.one(sql, [seq], read)? {
            Some((spot, ..)) if self.is_held(spot)? => Ok(None),
            Some((_, expires, _)) if expires <= self.now => {
                self.move_to(seq, State::Waiting, State::Expired).map(|_| None)
            }
            Some((spot, _, payload)) => {
                self.move_to(seq, State::Waiting, State::Sending)?;
                Ok(Some(Begun { payload, lane: spot.lane, send_by: None }))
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
            self.run(sql, (quota.0, key.as_str(), time(*until)))?;
        }
        if matches!(receipt.reply, Some((401, _))) {
            self.run("DELETE FROM proven WHERE account = (SELECT account FROM messages WHERE seq = ?)", [seq])?;
        }
        if !self.move_to(seq, State::Sending, *state)? {
            return Ok(());
        }
        if *state == State::Waiting {
            self.defer(seq, *not_before)?;
        }
        self.keep(seq, receipt)
    }

    /// The one place where a state changes. The message is in `from`, except that one that is no longer sending is left
    /// alone, and false returned.
    pub fn move_to(&mut self, seq: Seq, from: State, to: State) -> Result<bool> {
        let was_sending = from == State::Sending;
        if was_sending && self.run("DELETE FROM sending WHERE seq = ?", [seq])? == 0 {
            return Ok(false);
        }
        self.books.moved(from, to);
        if to == State::Sending {
            return self.run("INSERT INTO sending VALUES (?, ?)", (seq, time(self.now))).map(|_| true);
        }
        // Read first, because the size includes the headers that the update may erase.
        static FOUND: LazyLock<String> =
            LazyLock::new(|| format!("SELECT lane, ord, seq, coalesce({SIZE}, 0) FROM messages WHERE seq = ?"));
        let (spot, bytes) =
            self.db.prepare_cached(&FOUND)?.query_row([seq], |row| Ok((Spot::read(row)?, row.get(3)?)))?;
        let sql = match to.needs_headers() {
            true => "UPDATE messages SET state = ?, updated = ?, attempts = attempts + ? WHERE seq = ?",
            false if self.space.is_short() => {
                "UPDATE messages SET state = ?, updated = ?, attempts = attempts + ?, sealed = NULL, body = x'' WHERE seq = ?"
            }
            false => "UPDATE messages SET state = ?, updated = ?, attempts = attempts + ?, sealed = NULL WHERE seq = ?",
        };
        self.run(sql, (to as u8, time(self.now), was_sending, seq))?;
        if !to.is_in_line() {
            let at = self.stamp();
            self.run("INSERT INTO endings VALUES (?, ?, ?, ?)", (at, spot.lane, spot.ord, seq))?;
            if from.is_in_line() {
                self.books.leave(spot.lane, bytes);
                self.leave_line(spot, was_sending)?;
            }
        } else if !from.is_in_line() {
            let sql = "SELECT urgency, account, route, sender FROM messages WHERE seq = ?";
            let (urgency, lane) =
                self.db.prepare_cached(sql)?.query_row([seq], |row| Ok((row.get(0)?, lane(row, 1)?)))?;
            self.books.enter(spot.lane, &lane, Load { messages: 1, bytes });
            self.rejoin_line(spot, urgency)?;
        }
        Ok(true)
    }

    /// Follows the message's move.
    fn keep(&mut self, seq: Seq, Receipt { provider_id, note, reply }: &Receipt) -> Result<()> {
        let (status, mut body) = reply.as_ref().map(|(status, body)| (status, &body[..])).unzip();
        if !self.space.claim(&self.db, body.map_or(0, <[u8]>::len) as u64) {
            body = body.map(|_| &[][..]);
        }
        self.run("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?, ?)", (seq, provider_id, note, status, body))?;
        provider_id.iter().try_for_each(|id| self.put_off_alias(Alias::Provider(id).fingerprint(), seq))
    }

    pub fn change(&mut self, seq: Seq, change: &Change) -> Result<Option<State>> {
        let from =
            self.one("SELECT state + (seq IN (SELECT seq FROM sending)) FROM messages WHERE seq = ?", [seq], |row| {
                state(row, 0)
            })?;
        let Some((from, to)) = from.and_then(|from| Some((from, change.leads(from)?))) else { return Ok(from) };
        if let Change::Retry(expires) = change {
            self.run("UPDATE messages SET expires = ? WHERE seq = ?", (time(*expires), seq))?;
        }
        self.move_to(seq, from, to)?;
        if let Some((provider_id, note)) = change.annotation() {
            let sql = "INSERT INTO receipts (seq, provider_id, note) VALUES (?1, ?2, ?3)
                       ON CONFLICT DO UPDATE SET provider_id = ?2, note = ?3";
            self.run(sql, (seq, provider_id, note))?;
            if let Some(id) = provider_id {
                self.put_off_alias(Alias::Provider(id).fingerprint(), seq)?;
            }
        }
        Ok(Some(from))
    }

    pub fn rekey(&mut self, rekey: &Rekey, state: State, after: Seq) -> Result<Rekeyed> {
        let (who, mask) = read::who(Some(&rekey.from), None);
        let sql = "SELECT seq, who & ? = ? FROM messages INDEXED BY messages_by_state
                   WHERE state = ? AND seq > ? ORDER BY seq LIMIT ?";
        let page: Vec<(Seq, bool)> =
            self.all(sql, (mask, who, state as u8, after, TIDY_BATCH as i64), |row| row.try_into())?;
        let mut done = Rekeyed::default();
        let mut budget = self.bytes_for_a_batch();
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
    fn rekey_one(&mut self, rekey: &Rekey, seq: Seq, state: State, done: &mut Rekeyed) -> Result<i64> {
        let sql =
            "SELECT lane, ord, seq, account, route, sender, sealed, length(body), seq IN (SELECT seq FROM sending)
                   FROM messages WHERE seq = ? AND account = ?";
        let read =
            |row: &Row| Ok((Spot::read(row)?, lane(row, 3)?, row.get::<_, Vec<u8>>(6)?, row.get(7)?, row.get(8)?));
        let Some((spot, old_lane, sealed, bytes, is_sending)) = self.one(sql, (seq, rekey.from.as_str()), read)? else {
            return Ok(0);
        };
        let Some(sealed) = (rekey.reseal)(&sealed) else { return Ok(0) };
        let is_in_line = state.is_in_line();
        if is_sending || is_in_line && rekey.from != rekey.to && self.is_held(spot)? {
            done.left += 1;
            return Ok(0);
        }
        // It leaves one line and joins the other as an expired message that is retried would.
        if is_in_line {
            self.move_to(seq, state, State::Expired)?;
        }
        let lane = Lane { account: rekey.to.clone(), ..old_lane };
        let (who, _) = read::who(Some(&lane.account), Some(&lane.sender));
        let sql = "UPDATE messages SET account = ?, lane = ?, who = ?, sealed = ? WHERE seq = ?";
        self.run(sql, (lane.account.as_str(), lane.id(), who, sealed, seq))?;
        if is_in_line {
            self.move_to(seq, State::Expired, state)?;
        }
        done.moved += 1;
        Ok(bytes)
    }

    pub fn give_up_on_the_sending(&mut self) -> Result<()> {
        for seq in self.all("SELECT seq FROM sending", [], |row| row.get(0))? {
            self.books.moved(State::Waiting, State::Sending);
            self.move_to(seq, State::Sending, State::Unknown)?;
            self.keep(
                seq,
                &Receipt { note: Some("paceline stopped while it was being sent".into()), ..Receipt::default() },
            )?;
        }
        Ok(())
    }

    pub fn witness(&mut self, event: &Event) -> Result<()> {
        self.file(Drawer::of_alias(Alias::External(&event.external_id).fingerprint()))?;
        let namesakes = read::namesakes(&self.db, &event.external_id, Seq::MAX, MAX_NAMESAKES, |_| true)?;
        match event.proof(&namesakes) {
            Proof::Settles(_) if self.is_claimed(&event.provider_id)? => {}
            Proof::Settles(seq) => {
                self.move_to(seq, State::Unknown, State::Sent)?;
                let (provider_id, note) = (Some(event.provider_id.clone()), Some("settled by a webhook".into()));
                self.keep(seq, &Receipt { provider_id, note, reply: None })?;
            }
            Proof::NotYet => {
                self.books.tally.has_events = true;
                let text = serde_json::json!(event).to_string();
                return self.run("INSERT OR IGNORE INTO events VALUES (?, ?)", (&event.provider_id, text)).map(drop);
            }
            Proof::Nothing => {}
        }
        self.run("DELETE FROM events WHERE provider_id = ?", [&event.provider_id]).map(drop)
    }

    fn is_claimed(&mut self, provider_id: &str) -> Result<bool> {
        self.file(Drawer::of_alias(Alias::Provider(provider_id).fingerprint()))?;
        read::is_claimed(&self.db, provider_id)
    }

    pub fn reconsider_events(&mut self) -> Result<()> {
        self.books.tally.has_events = false;
        let events = self.all("SELECT event FROM events", [], |row| row.get::<_, String>(0))?;
        events.iter().filter_map(|text| serde_json::from_str(text).ok()).try_for_each(|event| self.witness(&event))
    }

    pub fn throttles(&self) -> Result<Vec<StoredThrottle>> {
        let read =
            |row: &Row| Ok(StoredThrottle { quota: QuotaId(row.get(0)?), key: text(row, 1)?, until: wall(row, 2)? });
        self.all("SELECT quota, key, until FROM throttles WHERE until > ?", [time(self.now)], read)
    }
}
