//! Idempotency keys.

use rusqlite::Result;

use super::{Tx, to_micros};
use crate::message::{Idempotency, Seq};
use crate::store::{Accepted, IdempotencyState, StoredKey};

impl Tx {
    fn known(&self, Idempotency { key, request, .. }: &Idempotency) -> Result<Option<StoredKey>> {
        let sql = "SELECT request = ?, seq, answer FROM idempotency WHERE key = ?";
        self.query_opt(sql, (request, key), |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))
    }

    pub fn record_key(&self, Idempotency { key, request, expires }: &Idempotency, seq: Option<Seq>) -> Result<()> {
        self.execute_cached(
            "INSERT INTO idempotency VALUES (?, ?, ?, ?, NULL)",
            (key, request, to_micros(*expires), seq),
        )
        .map(drop)
    }

    pub fn check_queued_key(&self, idempotency: &Idempotency) -> Result<Option<Accepted>> {
        Ok(self.known(idempotency)?.map(|known| match known {
            (true, Some(seq), _) => Accepted::Repeated(seq),
            _ => Accepted::KeyReused,
        }))
    }

    pub fn begin_idempotent(&self, idempotency: &Idempotency, record: bool) -> Result<Option<IdempotencyState>> {
        let known = self.known(idempotency)?;
        if known.is_none() && record {
            self.record_key(idempotency, None)?;
        }
        Ok(known.map(IdempotencyState::new))
    }

    pub fn finish_idempotent(&self, key: [u8; 32], answer: Option<Vec<u8>>) -> Result<()> {
        match answer {
            Some(answer) => {
                self.execute_cached("UPDATE idempotency SET answer = ? WHERE key = ? AND seq IS NULL", (answer, key))
            }
            None => self.execute_cached("DELETE FROM idempotency WHERE key = ? AND seq IS NULL", [key]),
        }
        .map(drop)
    }
}
