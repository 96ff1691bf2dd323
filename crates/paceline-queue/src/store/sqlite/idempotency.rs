//! The table `idempotency`, which lets a repeated request find the outcome of the first.
//!
//! A queued message's key is inserted in the same transaction as the message, so neither is committed without the
//! other. A live request's key is inserted before the request is forwarded, and gets its response afterwards.

use rusqlite::{Connection, Result, Row};

use super::sql::CachedQueries;
use super::to_micros;
use crate::message::{Idempotency, Seq};
use crate::store::{Accepted, IdempotencyState, StoredKey};

/// The statements behind [`IdempotencyStore`](crate::store::IdempotencyStore).
pub(super) struct IdempotencyKeys<'db>(pub &'db Connection);

impl IdempotencyKeys<'_> {
    fn find(&self, Idempotency { key, request, .. }: &Idempotency) -> Result<Option<IdempotencyState>> {
        let sql = "SELECT request = ?, seq, answer FROM idempotency WHERE key = ?";
        let read = |row: &Row| Ok(StoredKey { is_same_request: row.get(0)?, seq: row.get(1)?, response: row.get(2)? });
        Ok(self.0.query_opt(sql, (request, key), read)?.map(StoredKey::into_state))
    }

    /// Stores the key of the message `seq`, or of a live request if there is no `seq`.
    pub fn insert(&self, Idempotency { key, request, expires }: &Idempotency, seq: Option<Seq>) -> Result<()> {
        let sql = "INSERT INTO idempotency VALUES (?, ?, ?, ?, NULL)";
        self.0.execute_cached(sql, (key, request, to_micros(*expires), seq))?;
        Ok(())
    }

    /// Returns the outcome for a new message whose key is already in use, or `None` if the key is free.
    pub fn check_new_message(&self, idempotency: &Idempotency) -> Result<Option<Accepted>> {
        Ok(self.find(idempotency)?.map(|state| match state {
            IdempotencyState::Queued(seq) => Accepted::Repeated(seq),
            _ => Accepted::KeyReused,
        }))
    }

    pub fn begin(&self, idempotency: &Idempotency, record: bool) -> Result<Option<IdempotencyState>> {
        let state = self.find(idempotency)?;
        if state.is_none() && record {
            self.insert(idempotency, None)?;
        }
        Ok(state)
    }

    pub fn finish(&self, key: [u8; 32], response: Option<Vec<u8>>) -> Result<()> {
        if let Some(response) = response {
            self.0
                .execute_cached("UPDATE idempotency SET answer = ? WHERE key = ? AND seq IS NULL", (response, key))?;
        } else {
            self.0.execute_cached("DELETE FROM idempotency WHERE key = ? AND seq IS NULL", [key])?;
        }
        Ok(())
    }

    pub fn message_of(&self, key: [u8; 32]) -> Result<Option<Seq>> {
        Ok(self.0.query_opt("SELECT seq FROM idempotency WHERE key = ?", [key], |row| row.get(0))?.flatten())
    }

    pub fn free(&self, key: [u8; 32], seq: Seq) -> Result<()> {
        self.0.execute_cached("DELETE FROM idempotency WHERE key = ? AND seq = ?", (key, seq))?;
        Ok(())
    }

    /// Records that the live requests which were in progress at a crash have an unknown outcome.
    pub fn mark_in_progress_unknown(&self) -> Result<()> {
        self.0.execute_cached("UPDATE idempotency SET answer = x'' WHERE seq IS NULL AND answer IS NULL", [])?;
        Ok(())
    }
}
