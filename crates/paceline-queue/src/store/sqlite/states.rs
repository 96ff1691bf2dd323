//! Moving messages from one state to the next.

use paceline_core::claim::QuotaId;
use paceline_core::time::{Span, Wall};
use rusqlite::{Result, Row, params};

use super::books::lane;
use super::line::Entrant;
use super::{Tx, read, state, text, time, wall};
use crate::message::{Change, NewMessage, Payload, Receipt, Seq, Settlement, State, StoredThrottle, fingerprint};
use crate::reconcile::{Event, MAX_NAMESAKES, Proof};
use crate::store::{Accepted, TIDY_BATCH};

/// A new message, with all that can be worked out before it reaches the writer's thread.
pub(super) struct NewRow {
    message: NewMessage,
    lane: i64,
    ord: Option<i64>,
    who: i64,
    routing: Vec<u8>,
}

impl NewRow {
    pub fn of(message: NewMessage) -> Self {
        Self {
            lane: message.lane.id(),
            ord: message.order.as_ref().map(|value| fingerprint(&[value.as_bytes()])),
            who: read::who(Some(&message.lane.account), Some(&message.lane.sender)).0,
            routing: message.routing.encode(),
            message,
        }
    }
}

impl Tx {
    pub fn accept(
        &mut self,
        NewRow { message, lane, ord, who, routing }: NewRow,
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
        let (now, tally) = (time(self.now), &mut self.books.tally);
        let seq = now.max(tally.last + 1);
        (tally.last, tally.unfiled) = (seq, tally.unfiled + 1);
        tally.by_state[State::Waiting as usize] += 1;
        self.books.enter(lane, names, 1);
        self.books.has_urgent |= *urgency < 3;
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
        Ok(Accepted::Stored(seq, Wall(seq.unsigned_abs())))
    }

    pub fn begin(&mut self, seq: Seq) -> Result<Option<Payload>> {
        let read =
            |row: &Row| Ok((wall(row, 0)?, Payload { sealed: row.get(1)?, body: row.get::<_, Vec<u8>>(2)?.into() }));
        let sql = "SELECT messages.expires, sealed, body FROM messages LEFT JOIN line USING (seq) WHERE seq = ? AND state = 0 AND held IS NOT 1";
        match self.one(sql, [seq], read)? {
            Some((expires, _)) if expires <= self.now => {
                self.move_to(seq, State::Waiting, State::Expired).map(|_| None)
            }
            Some((_, payload)) => self.move_to(seq, State::Waiting, State::Sending).map(|_| Some(payload)),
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

    /// The one place where a state changes. Returns false if the message was not in `from`.
    fn move_to(&mut self, seq: Seq, from: State, to: State) -> Result<bool> {
        let sql = match to {
            State::Sending => {
                "UPDATE messages SET state = ?3, updated = ?4, attempts = attempts + 1 WHERE seq = ?1 AND state = ?2"
            }
            _ if to.needs_headers() => "UPDATE messages SET state = ?3, updated = ?4 WHERE seq = ?1 AND state = ?2",
            _ => "UPDATE messages SET state = ?3, updated = ?4, sealed = NULL WHERE seq = ?1 AND state = ?2",
        };
        if self.run(sql, (seq, from as u8, to as u8, time(self.now)))? == 0 {
            return Ok(false);
        }
        self.books.moved(from, to);
        if from.is_in_line() && !to.is_in_line() {
            self.leave_line(seq)?;
        } else if to.is_in_line() && !from.is_in_line() {
            let sql = format!("SELECT {}, account, route, sender FROM messages WHERE seq = ?", Entrant::COLUMNS);
            let (entrant, lane) = self.db.query_row(&sql, [seq], |row| Ok((Entrant::read(row)?, lane(row, 6)?)))?;
            self.books.enter(lane.id(), &lane, 1);
            self.join_line(&entrant)?;
            self.reclaim_turn(&entrant)?;
        }
        Ok(true)
    }

    fn keep(&self, seq: Seq, Receipt { provider_id, note, reply }: &Receipt) -> Result<()> {
        let (status, body) = reply.as_ref().map(|(status, body)| (status, &body[..])).unzip();
        self.run("INSERT OR REPLACE INTO receipts VALUES (?, ?, ?, ?, ?)", (seq, provider_id, note, status, body))
            .map(drop)
    }

    pub fn change(&mut self, seq: Seq, change: &Change) -> Result<Option<State>> {
        self.file()?;
        let from = self.one("SELECT state FROM messages WHERE seq = ?", [seq], |row| state(row, 0))?;
        let Some((from, to)) = from.and_then(|from| Some((from, change.leads(from)?))) else { return Ok(from) };
        if let Change::Retry(expires) = change {
            self.run("UPDATE messages SET expires = ? WHERE seq = ?", (time(*expires), seq))?;
        }
        change.receipt().map(|receipt| self.keep(seq, &receipt)).transpose()?;
        self.move_to(seq, from, to).map(|_| Some(from))
    }

    pub fn give_up_on_the_sending(&mut self) -> Result<()> {
        for seq in self.all("SELECT seq FROM messages WHERE state > 0 AND state = 1", [], |row| row.get(0))? {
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
        self.file()?;
        let namesakes = read::namesakes(&self.db, &event.external_id, Seq::MAX, MAX_NAMESAKES, |_| true)?;
        match event.proof(&namesakes) {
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

    pub fn reconsider_events(&mut self) -> Result<()> {
        self.books.tally.has_events = false;
        let events = self.all("SELECT event FROM events", [], |row| row.get::<_, String>(0))?;
        events.iter().filter_map(|text| serde_json::from_str(text).ok()).try_for_each(|event| self.witness(&event))
    }

    pub fn tidy(&mut self, retention: Span) -> Result<bool> {
        self.file()?;
        let (now, cutoff, batch) = (time(self.now), time(self.now - retention), TIDY_BATCH as i64);
        let sql = "SELECT seq FROM line CROSS JOIN messages USING (seq) WHERE line.expires <= ? AND state = 0 LIMIT ?";
        let expired = self.all(sql, (now, batch), |row| row.get(0))?;
        expired.iter().try_for_each(|&seq| self.move_to(seq, State::Waiting, State::Expired).map(drop))?;
        let mut most = expired.len();

        for state in [State::Sent, State::Failed, State::Expired, State::Cancelled] {
            // Only the oldest are looked at, so one that finished late keeps those behind it a little longer.
            let sql = "SELECT seq, external_id, updated FROM messages WHERE state > 0 AND state = ? AND seq <= ? ORDER BY seq LIMIT ?";
            let read = |row: &Row| Ok((row.get::<_, Seq>(0)?, row.get::<_, Option<String>>(1)?, row.get::<_, i64>(2)?));
            let mut old = self.all(sql, (state as u8, cutoff, 2 * batch), read)?;
            old.retain(|(_, _, updated)| *updated <= cutoff);
            for (seq, external_id, _) in &old {
                self.run("DELETE FROM messages WHERE seq = ?", [seq])?;
                self.run("DELETE FROM receipts WHERE seq = ?", [seq])?;
                let fingerprint = external_id.as_ref().map(|id| fingerprint(&[id.as_bytes()]));
                self.run("DELETE FROM external_ids WHERE fingerprint = ? AND seq = ?", (fingerprint, seq))?;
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
