//! Moving messages from one state to the next.

use paceline_core::claim::QuotaId;
use paceline_core::time::{Span, Wall};
use rusqlite::{Result, Row, params};

use super::books::lane;
use super::filing::Alias;
use super::line::{Spot, UNORDERED};
use super::piles::{Drawer, Errand};
use super::{Tx, read, state, text, time, wall};
use crate::message::{Change, NewMessage, Payload, Receipt, Seq, Settlement, State, StoredThrottle, fingerprint};
use crate::reconcile::{Event, MAX_NAMESAKES, Proof};
use crate::store::{Accepted, TIDY_BATCH};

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
        max_waiting: u64,
    ) -> Result<Accepted> {
        let NewMessage { lane: names, urgency, external_id, payload, expires, idempotency, .. } = &message;
        if let Some(earlier) = idempotency.as_ref().map(|key| self.recall_queued(key)).transpose()?.flatten() {
            return Ok(earlier);
        }
        if self.books.in_line(&names.account) >= max_waiting {
            return Ok(Accepted::Full);
        }
        if self.books.in_line(&names.account) == 0 {
            self.run("INSERT OR IGNORE INTO proven VALUES (?)", [names.account.as_str()])?;
        }
        let (now, seq) = (time(self.now), self.stamp());
        self.books.tally.by_state[State::Waiting as usize] += 1;
        self.books.enter(lane, names, 1);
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
        Ok(Accepted::Stored(seq, Wall(seq.unsigned_abs())))
    }

    pub fn begin(&mut self, seq: Seq) -> Result<Option<Payload>> {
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
            Some((.., payload)) => self.move_to(seq, State::Waiting, State::Sending).map(|_| Some(payload)),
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
    fn move_to(&mut self, seq: Seq, from: State, to: State) -> Result<bool> {
        let was_sending = from == State::Sending;
        if was_sending && self.run("DELETE FROM sending WHERE seq = ?", [seq])? == 0 {
            return Ok(false);
        }
        self.books.moved(from, to);
        if to == State::Sending {
            return self.run("INSERT INTO sending VALUES (?, ?)", (seq, time(self.now))).map(|_| true);
        }
        self.run(
            "UPDATE messages SET state = ?, updated = ?, attempts = attempts + ?, sealed = iif(?, sealed, NULL) WHERE seq = ?",
            (to as u8, time(self.now), was_sending, to.needs_headers(), seq),
        )?;
        if !to.is_in_line() {
            let spot = self
                .db
                .prepare_cached("SELECT lane, ord, seq FROM messages WHERE seq = ?")?
                .query_row([seq], Spot::read)?;
            let at = self.stamp();
            self.run("INSERT INTO endings VALUES (?, ?, ?, ?)", (at, spot.lane, spot.ord, seq))?;
            from.is_in_line().then(|| self.leave_line(spot, was_sending)).transpose()?;
        } else if !from.is_in_line() {
            let sql = "SELECT lane, ord, seq, urgency, account, route, sender FROM messages WHERE seq = ?";
            let (spot, urgency, lane) =
                self.db.query_row(sql, [seq], |row| Ok((Spot::read(row)?, row.get(3)?, lane(row, 4)?)))?;
            self.books.enter(spot.lane, &lane, 1);
            self.rejoin_line(spot, urgency)?;
        }
        Ok(true)
    }

    /// Follows the message's move.
    fn keep(&mut self, seq: Seq, Receipt { provider_id, note, reply }: &Receipt) -> Result<()> {
        let (status, body) = reply.as_ref().map(|(status, body)| (status, &body[..])).unzip();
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
        change.receipt().map(|receipt| self.keep(seq, &receipt)).transpose().map(|_| Some(from))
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

    pub fn tidy(&mut self, retention: Span) -> Result<bool> {
        // An alias that was filed after its message had gone would stay for ever.
        let filed = self.books.piles.oldest().map_or(Seq::MAX, |_| self.filed());
        let (now, cutoff, batch) = (time(self.now), time(self.now - retention).min(filed), TIDY_BATCH as i64);
        let sql = "SELECT seq FROM messages INDEXED BY messages_expiry WHERE expires <= ? AND state = 0 AND seq NOT IN (SELECT seq FROM sending) LIMIT ?";
        let expired = self.all(sql, (now, batch), |row| row.get(0))?;
        expired.iter().try_for_each(|&seq| self.move_to(seq, State::Waiting, State::Expired).map(drop))?;
        let mut most = expired.len();

        for state in [State::Sent, State::Failed, State::Expired, State::Cancelled] {
            // Only the oldest are looked at, so one that finished late keeps those behind it a little longer.
            let sql = "SELECT seq, updated, external_id, provider_id FROM messages INDEXED BY messages_by_state
                       LEFT JOIN receipts USING (seq) WHERE state = ? AND seq <= ? ORDER BY seq LIMIT ?";
            let read = |row: &Row| {
                let (external, provider) = (row.get_ref(2)?.as_str_or_null()?, row.get_ref(3)?.as_str_or_null()?);
                let aliases = [external.map(Alias::External), provider.map(Alias::Provider)];
                Ok((row.get::<_, Seq>(0)?, row.get::<_, i64>(1)?, aliases.map(|alias| alias.map(Alias::fingerprint))))
            };
            let mut old = self.all(sql, (state as u8, cutoff, 2 * batch), read)?;
            old.retain(|(_, updated, _)| *updated <= cutoff);
            for (seq, _, aliases) in &old {
                self.run("DELETE FROM messages WHERE seq = ?", [seq])?;
                self.run("DELETE FROM receipts WHERE seq = ?", [seq])?;
                for alias in aliases.iter().flatten() {
                    self.run("DELETE FROM aliases WHERE fingerprint = ? AND seq = ?", (alias, seq))?;
                }
            }
            self.books.tally.by_state[state as usize] -= old.len() as i64;
            most = most.max(old.len());
        }
        self.run("DELETE FROM throttles WHERE until <= ?", [now])?;
        let sql = "DELETE FROM idempotency WHERE rowid IN (SELECT rowid FROM idempotency WHERE expires <= ? LIMIT ?)";
        Ok(most.max(self.run(sql, (now, batch))?) >= TIDY_BATCH)
    }

    pub fn throttles(&self) -> Result<Vec<StoredThrottle>> {
        let read =
            |row: &Row| Ok(StoredThrottle { quota: QuotaId(row.get(0)?), key: text(row, 1)?, until: wall(row, 2)? });
        self.all("SELECT quota, key, until FROM throttles WHERE until > ?", [time(self.now)], read)
    }
}
