//! Idempotency keys.

use rusqlite::Result;

use super::{Tx, time};
use crate::message::{Idempotency, Seq};
use crate::store::{Accepted, KnownKey, Recalled};

impl Tx {
    fn known(&self, Idempotency { key, request, .. }: &Idempotency) -> Result<Option<KnownKey>> {
        let sql = "SELECT request = ?, seq, answer FROM idempotency WHERE key = ?";
        self.one(sql, (request, key), |row| Ok((row.get(0)?, row.get(1)?, row.get(2)?)))
    }

    pub fn record_key(&self, Idempotency { key, request, expires }: &Idempotency, seq: Option<Seq>) -> Result<()> {
        self.run("INSERT INTO idempotency VALUES (?, ?, ?, ?, NULL)", (key, request, time(*expires), seq)).map(drop)
    }

    pub fn recall_queued(&self, idempotency: &Idempotency) -> Result<Option<Accepted>> {
        Ok(self.known(idempotency)?.map(|known| match known {
            (true, Some(seq), _) => Accepted::Repeated(seq),
            _ => Accepted::KeyReused,
        }))
    }

    pub fn recall(&self, idempotency: &Idempotency, record: bool) -> Result<Option<Recalled>> {
        let known = self.known(idempotency)?;
        if known.is_none() && record {
            self.record_key(idempotency, None)?;
        }
        Ok(known.map(Recalled::of))
    }

    pub fn conclude(&self, key: [u8; 32], answer: Option<Vec<u8>>) -> Result<()> {
        match answer {
            Some(answer) => self.run("UPDATE idempotency SET answer = ? WHERE key = ? AND seq IS NULL", (answer, key)),
            None => self.run("DELETE FROM idempotency WHERE key = ? AND seq IS NULL", [key]),
        }
        .map(drop)
    }
}
