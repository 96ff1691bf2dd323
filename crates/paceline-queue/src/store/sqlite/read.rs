//! Looking messages up.

use rusqlite::{Connection, OptionalExtension, Result, Row};

use super::index_flush::Alias;
use super::stats::lane;
use super::{routing, state, wall};
use crate::message::{Message, Receipt, Seq, State, fingerprint};
use crate::store::Filter;

/// The value of the column `who`, and a mask of the bits that are given.
pub(super) fn who(account: Option<&str>, sender: Option<&str>) -> (i64, i64) {
    let bits = |name: Option<&str>| name.map_or((0, 0), |name| (fingerprint(&[name.as_bytes()]) & 0xffff, 0xffff));
    let (account, sender) = (bits(account), bits(sender));
    (account.0 << 16 | sender.0, account.1 << 16 | sender.1)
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

/// The first `limit` of the messages that `sql` numbers and `wanted` confirms: fingerprints may collide.
fn first(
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

pub(super) fn by_external_id(
    db: &Connection,
    external_id: &str,
    before: Seq,
    limit: usize,
    wanted: impl Fn(&Message) -> bool,
) -> Result<Vec<Message>> {
    let wanted = |message: &Message| message.external_id.as_deref() == Some(external_id) && wanted(message);
    first(db, BY_ALIAS, (Alias::External(external_id).fingerprint(), before), limit, wanted)
}

/// Whether some message has this id from the provider.
pub(super) fn is_claimed(db: &Connection, provider_id: &str) -> Result<bool> {
    let has_it = |message: &Message| message.receipt.provider_id.as_deref() == Some(provider_id);
    Ok(!first(db, BY_ALIAS, (Alias::Provider(provider_id).fingerprint(), Seq::MAX), 1, has_it)?.is_empty())
}

pub(super) fn list(
    db: &Connection,
    Filter { state, lanes, route, external_id, before, limit }: &Filter,
) -> Result<Vec<Message>> {
    let (before, (who, mask)) = (before.unwrap_or(Seq::MAX), who(lanes.account.as_deref(), lanes.sender.as_deref()));
    let is_in = |message: &Message, state: Option<State>| {
        state.is_none_or(|state| message.state == state)
            && lanes.covers(Some(&message.lane.account), Some(&message.lane.sender))
            && route.as_ref().is_none_or(|route| message.lane.route == route)
    };
    if let Some(external_id) = external_id {
        return by_external_id(db, external_id, before, *limit, |message| is_in(message, *state));
    }
    let mut page = Vec::new();
    for state in State::ALL.into_iter().filter(|each| state.is_none_or(|state| state == *each)) {
        let sql = match state {
            State::Sending => {
                "SELECT seq FROM sending CROSS JOIN messages USING (seq) WHERE ? AND seq < ? AND who & ? = ? ORDER BY seq DESC"
            }
            _ => {
                "SELECT seq FROM messages INDEXED BY messages_by_state WHERE state = ? AND seq < ? AND who & ? = ? ORDER BY seq DESC"
            }
        };
        page.extend(first(db, sql, (state as u8, before, mask, who), *limit, |message| is_in(message, Some(state)))?);
        page.sort_unstable_by_key(|message| std::cmp::Reverse(message.seq));
        page.truncate(*limit);
    }
    Ok(page)
}
