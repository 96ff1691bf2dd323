//! Looks messages up. These functions only read, so they run on either the reader's or the writer's connection.
//!
//! The indexes hold fingerprints, which may collide. Every message that an index yields is therefore checked against
//! the full values before it is returned.

use rusqlite::{Connection, OptionalExtension, Result, Row};

use super::index_flush::Alias;
use super::sql::{CachedQueries, lane, routing, state, wall};
use crate::message::{Lane, Message, Receipt, Seq, State, fingerprint};
use crate::store::Filter;

/// A pattern for the column `who`, which holds 16 bits each of the account's and the sender's fingerprints. The column
/// lets a query skip other owners' messages without leaving the index `messages_by_state`.
pub(super) struct OwnerBits {
    pub value: i64,
    /// The bits of `value` that must match.
    pub mask: i64,
}

impl OwnerBits {
    /// An absent name matches every name.
    pub fn new(account: Option<&str>, sender: Option<&str>) -> Self {
        let value = |name: Option<&str>| name.map_or(0, |name| fingerprint(&[name.as_bytes()]) & 0xffff);
        let mask = |name: Option<&str>| if name.is_some() { 0xffff } else { 0 };
        Self { value: value(account) << 16 | value(sender), mask: mask(account) << 16 | mask(sender) }
    }

    /// Returns the value of `who` for a lane's messages.
    pub fn of_lane(lane: &Lane) -> i64 {
        Self::new(Some(&lane.account), Some(&lane.sender)).value
    }
}

pub(super) fn sealed_headers(db: &Connection, seqs: Vec<Seq>) -> Result<Vec<(Seq, Vec<u8>)>> {
    let sql = "SELECT seq, sealed FROM messages WHERE seq = ? AND sealed NOT NULL";
    seqs.into_iter().filter_map(|seq| db.query_opt(sql, [seq], |row| row.try_into()).transpose()).collect()
}

fn message(db: &Connection, seq: Seq) -> Result<Option<Message>> {
    let sql =
        "SELECT seq, account, route, sender, routing, state + (began NOTNULL), external_id, coalesce(began, updated),
                   attempts + (began NOTNULL), body, provider_id, note, status, reply,
                   state = 0 AND EXISTS (
                       SELECT 1 FROM line WHERE (lane, ord, seq, parked) = (messages.lane, messages.ord, messages.seq, 1)
                   )
               FROM messages LEFT JOIN sending USING (seq) LEFT JOIN receipts USING (seq) WHERE seq = ?";
    let read = |row: &Row| {
        let reply = row.get::<_, Option<u16>>(12)?.zip(row.get::<_, Option<Vec<u8>>>(13)?.map(Into::into));
        Ok(Message {
            seq,
            created: wall(row, 0)?,
            lane: lane(row, 1)?,
            routing: routing(row, 4)?,
            state: state(row, 5)?,
            external_id: row.get(6)?,
            updated: wall(row, 7)?,
            attempts: row.get(8)?,
            is_parked: row.get(14)?,
            body: row.get::<_, Vec<u8>>(9)?.into(),
            receipt: Receipt { provider_id: row.get(10)?, note: row.get(11)?, reply },
        })
    };
    db.prepare_cached(sql)?.query_row([seq], read).optional()
}

pub(super) fn messages(db: &Connection, seqs: Vec<Seq>) -> Result<Vec<Message>> {
    seqs.into_iter().filter_map(|seq| message(db, seq).transpose()).collect()
}

/// Loads the messages whose numbers `sql` selects, and returns the first `limit` of them that `wanted` confirms.
fn first_matching(
    db: &Connection,
    sql: &str,
    params: impl rusqlite::Params,
    limit: usize,
    wanted: impl Fn(&Message) -> bool,
) -> Result<Vec<Message>> {
    let mut statement = db.prepare_cached(sql)?;
    let found = statement.query_map(params, |row| message(db, row.get(0)?))?.filter_map(Result::transpose);
    found.filter(|found| found.as_ref().map_or(true, &wanted)).take(limit).collect()
}

const BY_ALIAS: &str = "SELECT seq FROM aliases WHERE fingerprint = ? AND seq < ? ORDER BY seq DESC";

/// Returns the messages with this external id, newest first. The caller must have flushed the alias's partition.
pub(super) fn by_external_id(
    db: &Connection,
    external_id: &str,
    before: Seq,
    limit: usize,
    wanted: impl Fn(&Message) -> bool,
) -> Result<Vec<Message>> {
    let wanted = |message: &Message| message.external_id.as_deref() == Some(external_id) && wanted(message);
    first_matching(db, BY_ALIAS, (Alias::External(external_id).fingerprint(), before), limit, wanted)
}

/// Returns whether any message has this id from the provider. The caller must have flushed the alias's partition.
pub(super) fn has_provider_id(db: &Connection, provider_id: &str) -> Result<bool> {
    let has_id = |message: &Message| message.receipt.provider_id.as_deref() == Some(provider_id);
    Ok(!first_matching(db, BY_ALIAS, (Alias::Provider(provider_id).fingerprint(), Seq::MAX), 1, has_id)?.is_empty())
}

pub(super) fn list(
    db: &Connection,
    Filter { state, lanes, route, external_id, before, limit }: &Filter,
) -> Result<Vec<Message>> {
    let before = before.unwrap_or(Seq::MAX);
    let owner = OwnerBits::new(lanes.account.as_deref(), lanes.sender.as_deref());
    let matches_filter = |message: &Message, state: Option<State>| {
        state.is_none_or(|state| message.state == state)
            && lanes.covers(Some(&message.lane.account), Some(&message.lane.sender))
            && route.as_ref().is_none_or(|route| message.lane.route == route)
    };
    if let Some(external_id) = external_id {
        return by_external_id(db, external_id, before, *limit, |message| matches_filter(message, *state));
    }
    // The index is ordered by state first, so each state's newest messages are read apart and then merged.
    let mut page = Vec::new();
    for state in State::ALL.into_iter().filter(|each| state.is_none_or(|state| state == *each)) {
        let sql = match state {
            // `WHERE ?` only consumes the state's parameter, so that both statements take the same parameters.
            State::Sending => {
                "SELECT seq FROM sending CROSS JOIN messages USING (seq) WHERE ? AND seq < ? AND who & ? = ? ORDER BY seq DESC"
            }
            _ => {
                "SELECT seq FROM messages INDEXED BY messages_by_state WHERE state = ? AND seq < ? AND who & ? = ? ORDER BY seq DESC"
            }
        };
        page.extend(first_matching(db, sql, (state as u8, before, owner.mask, owner.value), *limit, |message| {
            matches_filter(message, Some(state))
        })?);
        page.sort_unstable_by_key(|message| std::cmp::Reverse(message.seq));
        page.truncate(*limit);
    }
    Ok(page)
}
