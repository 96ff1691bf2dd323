//! Gives an account's messages a new credential, in batches that are small enough not to stall other jobs.
//!
//! A message that is `sending` is skipped. A held message does not move to another account's lane either, because
//! there it could overtake the message that holds it.

use rusqlite::{Result, Row};

use super::Tx;
use super::lane_index::EntryKey;
use super::read::OwnerBits;
use super::sql::{CachedQueries, lane};
use crate::message::{Lane, Seq, State};
use crate::store::{Rekey, RekeyBatch, SWEEP_BATCH};

/// A message of the account that is being rekeyed.
struct Candidate {
    key: EntryKey,
    lane: Lane,
    sealed: Vec<u8>,
    body_bytes: i64,
    is_sending: bool,
}

impl Candidate {
    const SELECT: &str = "
        SELECT lane, ord, seq, account, route, sender, sealed, length(body), seq IN (SELECT seq FROM sending)
        FROM messages WHERE seq = ? AND account = ?";

    fn read(row: &Row) -> Result<Self> {
        Ok(Self {
            key: EntryKey::read(row)?,
            lane: lane(row, 3)?,
            sealed: row.get(6)?,
            body_bytes: row.get(7)?,
            is_sending: row.get(8)?,
        })
    }
}

impl Tx {
    pub fn rekey(&mut self, rekey: &Rekey, state: State, after: Seq) -> Result<RekeyBatch> {
        let owner = OwnerBits::new(Some(&rekey.from), None);
        let sql = "SELECT seq, who & ? = ? FROM messages INDEXED BY messages_by_state
                   WHERE state = ? AND seq > ? ORDER BY seq LIMIT ?";
        let params = (owner.mask, owner.value, state as u8, after, SWEEP_BATCH as i64);
        let page: Vec<(Seq, bool)> = self.db.query_all(sql, params, |row| row.try_into())?;
        let mut batch = RekeyBatch::default();
        let mut budget = self.space.batch_bytes();
        for (seq, may_match_account) in page {
            if budget <= 0 {
                break;
            }
            batch.next = Some(seq);
            if may_match_account {
                budget -= self.rekey_one(rekey, seq, state, &mut batch)?;
            }
        }
        Ok(batch)
    }

    /// Rekeys one message, and counts it in `batch`. Returns how many bytes of body were rewritten.
    fn rekey_one(&mut self, rekey: &Rekey, seq: Seq, state: State, batch: &mut RekeyBatch) -> Result<i64> {
        let Some(message) = self.db.query_opt(Candidate::SELECT, (seq, rekey.from.as_str()), Candidate::read)? else {
            return Ok(0);
        };
        let Some(sealed) = (rekey.reseal)(&message.sealed) else { return Ok(0) };
        let is_in_backlog = state.is_in_backlog();
        if message.is_sending || (is_in_backlog && rekey.from != rekey.to && self.is_held(message.key)?) {
            batch.left += 1;
            return Ok(0);
        }
        // The message leaves its old lane by expiring, and joins its new lane as a retried message would.
        if is_in_backlog {
            self.move_to(seq, state, State::Expired)?;
        }
        let lane = Lane { account: rekey.to.clone(), ..message.lane };
        let sql = "UPDATE messages SET account = ?, lane = ?, who = ?, sealed = ? WHERE seq = ?";
        self.db.execute_cached(sql, (lane.account.as_str(), lane.id(), OwnerBits::of_lane(&lane), sealed, seq))?;
        if is_in_backlog {
            self.move_to(seq, State::Expired, state)?;
        }
        batch.moved += 1;
        Ok(message.body_bytes)
    }
}
