//! Conversions between the queue's types and PostgreSQL's rows.
//!
//! The structs here mirror the composite types in `tables.sql`, which let one statement carry a whole batch. Their
//! fields are matched by name, so the names must stay those of the SQL types.

use paceline_core::time::Wall;
use postgres_types::ToSql;
use tokio_postgres::Row;

use crate::message::{
    Lane, Message, NewMessage, Receipt, Routing, Seq, Settlement, State, StoredThrottle, fingerprint,
};
use crate::store::{Capacity, Result, StoreError, to_micros};

/// A new message, as the SQL type `paceline.arrival`.
#[derive(Debug, ToSql)]
#[postgres(name = "arrival")]
pub(super) struct NewMessageRow {
    lane: i64,
    pub ord: Option<i64>,
    /// The result of [`external_id_hash`].
    namesake: Option<i64>,
    expires: i64,
    max_waiting: i64,
    urgency: i16,
    /// Whether an earlier message of the same batch has the same `ord`.
    pub follows_another: bool,
    account: Vec<u8>,
    route: Vec<u8>,
    sender: Vec<u8>,
    external_id: Option<Vec<u8>>,
    routing: Vec<u8>,
    sealed: Vec<u8>,
    pub body: Vec<u8>,
    pub key: Option<Vec<u8>>,
    request: Option<Vec<u8>>,
    key_expires: Option<i64>,
    max_waiting_bytes: i64,
}

impl NewMessageRow {
    pub fn new(message: NewMessage, capacity: Capacity) -> Self {
        let NewMessage { lane, routing, urgency, order, external_id, payload, expires, idempotency } = message;
        let id = lane.id();
        Self {
            lane: id,
            ord: order.map(|value| ord(id, &value)),
            namesake: external_id.as_deref().map(external_id_hash),
            expires: to_micros(expires),
            max_waiting: capacity.messages.try_into().unwrap_or(i64::MAX),
            max_waiting_bytes: capacity.bytes.try_into().unwrap_or(i64::MAX),
            urgency: urgency.into(),
            follows_another: false,
            account: lane.account.as_bytes().into(),
            route: lane.route.as_bytes().into(),
            sender: lane.sender.as_bytes().into(),
            external_id: external_id.map(Into::into),
            routing: routing.encode(),
            sealed: payload.sealed,
            body: payload.body.into(),
            key: idempotency.map(|idempotency| idempotency.key.into()),
            request: idempotency.map(|idempotency| idempotency.request.into()),
            key_expires: idempotency.map(|idempotency| to_micros(idempotency.expires)),
        }
    }
}

/// Returns the column `ord` for a message's ordering key, which is its value of `ordered_by`.
pub(super) fn ord(lane: i64, value: &str) -> i64 {
    fingerprint(&[&lane.to_be_bytes(), value.as_bytes()])
}

/// Returns the column `namesake`, by which messages are looked up by their external id.
pub(super) fn external_id_hash(external_id: &str) -> i64 {
    fingerprint(&[external_id.as_bytes()])
}

/// The end of an attempt, as the SQL type `paceline.ending`.
#[derive(Debug, ToSql)]
#[postgres(name = "ending")]
pub(super) struct SettlementRow {
    seq: i64,
    state: i16,
    not_before: i64,
    provider_id: Option<Vec<u8>>,
    note: Option<Vec<u8>>,
    status: Option<i16>,
    reply: Option<Vec<u8>>,
}

/// A pause, as the SQL type `paceline.throttle`.
#[derive(Debug, ToSql)]
#[postgres(name = "throttle")]
pub(super) struct ThrottleRow {
    quota: i64,
    key: Vec<u8>,
    until: i64,
}

impl SettlementRow {
    pub fn new(seq: Seq, Settlement { state, not_before, receipt, .. }: Settlement) -> Self {
        Self {
            seq,
            state: state as i16,
            not_before: to_micros(not_before),
            provider_id: receipt.provider_id.map(Into::into),
            note: receipt.note.map(Into::into),
            status: receipt.reply.as_ref().map(|(status, _)| *status as i16),
            reply: receipt.reply.map(|(_, body)| body.into()),
        }
    }
}

impl ThrottleRow {
    pub fn new(throttle: &StoredThrottle) -> Self {
        Self { quota: throttle.quota.0.into(), key: throttle.key.as_bytes().into(), until: to_micros(throttle.until) }
    }
}

pub(super) fn wall(micros: i64) -> Wall {
    Wall(micros.unsigned_abs())
}

/// Reads text that is stored as `bytea`.
pub(super) fn text<T: for<'a> From<&'a str>>(bytes: &[u8]) -> T {
    (*String::from_utf8_lossy(bytes)).into()
}

pub(super) fn state(number: i16) -> Result<State> {
    State::ALL.get(number as usize).copied().ok_or_else(damaged)
}

pub(super) fn routing(row: &Row) -> Result<Routing> {
    Routing::decode(row.get("routing")).map_err(|_| damaged())
}

fn damaged() -> StoreError {
    StoreError::new("a stored message is damaged")
}

pub(super) fn lane(row: &Row) -> Lane {
    Lane { account: text(row.get("account")), route: text(row.get("route")), sender: text(row.get("sender")) }
}

/// The start of a query whose rows [`message`] can read.
pub(super) const MESSAGES: &str = "
    SELECT seq, account, route, sender, routing, state, external_id, updated, attempts, parked, body,
        provider_id, note, status, reply
    FROM paceline.messages LEFT JOIN paceline.receipts USING (seq)";

pub(super) fn message(row: &Row) -> Result<Message> {
    let optional = |column| row.get::<_, Option<&[u8]>>(column).map(text);
    let reply = row.get::<_, Option<i16>>("status").zip(row.get::<_, Option<Vec<u8>>>("reply"));
    Ok(Message {
        seq: row.get("seq"),
        lane: lane(row),
        routing: routing(row)?,
        state: state(row.get("state"))?,
        external_id: optional("external_id"),
        created: wall(row.get("seq")),
        updated: wall(row.get("updated")),
        attempts: row.get::<_, i32>("attempts").unsigned_abs(),
        is_parked: row.get("parked"),
        body: row.get::<_, Vec<u8>>("body").into(),
        receipt: Receipt {
            provider_id: optional("provider_id"),
            note: optional("note"),
            reply: reply.map(|(status, body)| (status.unsigned_abs(), body.into())),
        },
    })
}
