//! Accepting a new message: deduplication, admission control, and the insert.
//!
//! The checks and the insert run in one job on the writer's thread, so concurrent requests can neither exceed an
//! account's capacity nor store two messages under one idempotency key.

use rusqlite::{Result, params};

use super::idempotency::IdempotencyKeys;
use super::index_flush::Alias;
use super::lane_index::{EntryKey, UNORDERED};
use super::pending_writes::OpKind;
use super::read::OwnerBits;
use super::sql::CachedQueries;
use super::stats::BacklogSize;
use super::{Tx, to_micros};
use crate::message::{NewMessage, State, fingerprint};
use crate::store::{Accepted, Capacity};

/// A new message with its hashes and encodings, which the caller computes so that the writer's thread need not.
pub(super) struct NewRow {
    message: NewMessage,
    lane_id: i64,
    ord: i64,
    owner_bits: i64,
    alias: Option<i64>,
    routing: Vec<u8>,
}

impl NewRow {
    pub fn new(message: NewMessage) -> Self {
        Self {
            lane_id: message.lane.id(),
            ord: message.order.as_ref().map_or(UNORDERED, |value| fingerprint(&[value.as_bytes()])),
            alias: message.external_id.as_ref().map(|id| Alias::External(id).fingerprint()),
            owner_bits: OwnerBits::of_lane(&message.lane),
            routing: message.routing.encode(),
            message,
        }
    }
}

impl Tx {
    pub fn accept(&mut self, row: NewRow, capacity: Capacity) -> Result<Accepted> {
        let NewRow { message, lane_id, ord, owner_bits, alias, routing } = row;
        let NewMessage { lane, urgency, external_id, payload, expires, idempotency, .. } = &message;
        if let Some(idempotency) = idempotency
            && let Some(outcome) = IdempotencyKeys(&self.db).check_new_message(idempotency)?
        {
            return Ok(outcome);
        }
        let backlog = self.stats.account_backlog(&lane.account);
        let bytes = (routing.len() + payload.sealed.len() + payload.body.len()) as u64;
        if backlog.messages as u64 >= capacity.messages || backlog.bytes as u64 + bytes > capacity.bytes {
            return Ok(Accepted::Full);
        }
        if !self.space.claim(&self.db, bytes) {
            return Ok(Accepted::NoSpace);
        }
        if backlog.messages == 0 {
            self.db.execute_cached("INSERT OR IGNORE INTO proven VALUES (?)", [lane.account.as_str()])?;
        }

        let seq = self.next_seq();
        self.stats.counters.by_state[State::Waiting as usize] += 1;
        self.stats.add_to_backlog(lane_id, lane, BacklogSize { messages: 1, bytes: bytes as i64 });
        self.db.execute_cached(
            "INSERT INTO messages VALUES (?, 0, 0, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                seq,
                to_micros(self.now),
                to_micros(*expires),
                urgency,
                lane_id,
                ord,
                owner_bits,
                lane.account.as_str(),
                lane.route.as_str(),
                lane.sender.as_str(),
                external_id,
                routing,
                payload.sealed,
                &payload.body[..]
            ],
        )?;
        if let Some(idempotency) = idempotency {
            IdempotencyKeys(&self.db).insert(idempotency, Some(seq))?;
        }
        if let Some(alias) = alias {
            self.defer_alias(alias, seq)?;
        }
        self.defer_lane_op(OpKind::Insert(*urgency), EntryKey { lane: lane_id, ord, seq })?;
        if self.pending.needs_wakeup(lane_id, *urgency) {
            self.stats.queue_wakeup(lane_id, *urgency);
        }
        Ok(Accepted::Stored(seq))
    }
}
