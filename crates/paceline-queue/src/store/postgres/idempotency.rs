//! [`IdempotencyStore`] for PostgreSQL.
//!
//! The table's primary key decides between nodes that begin the same key at once. Only the node that inserted a key
//! may finish that key.

use std::time::Duration;

use async_trait::async_trait;

use super::{Postgres, values};
use crate::message::{Idempotency, Seq};
use crate::store::{IdempotencyState, IdempotencyStore, Result, StoredKey, to_micros};

impl Postgres {
    /// Stores a key as in progress. Returns false if the key exists already.
    async fn insert_key(&self, Idempotency { key, request, expires }: Idempotency) -> Result<bool> {
        self.node.ensure_available()?;
        let token = fastrand::i64(..);
        let sql =
            "INSERT INTO paceline.idempotency VALUES ($1, $2, $3, NULL, $4, $5) ON CONFLICT DO NOTHING RETURNING true";
        let inserted = self.query(sql, values![key, request, to_micros(expires), self.node.id, token]).await;
        if inserted.is_err() {
            self.undo_insert_in_background(key, token);
        }
        Ok(!inserted?.is_empty())
    }

    /// An insert that reported a failure may have been committed, and its key would then stay in progress. The random
    /// `token` makes sure that only the row of that insert is deleted.
    fn undo_insert_in_background(&self, key: [u8; 32], token: i64) {
        let node = self.node.clone();
        drop(self.spawn(async move {
            let sql = "DELETE FROM paceline.idempotency WHERE key = $1 AND token = $2";
            while node.database.query(sql, &values![key, token]).await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
            Ok(())
        }));
    }
}

#[async_trait]
impl IdempotencyStore for Postgres {
    async fn begin_idempotent(&self, idempotency: Idempotency, record: bool) -> Result<Option<IdempotencyState>> {
        let sql = "SELECT request = $2, seq, answer FROM paceline.idempotency WHERE key = $1";
        loop {
            if record && self.insert_key(idempotency).await? {
                return Ok(None);
            }
            if let Some(row) = self.query(sql, values![idempotency.key, idempotency.request]).await?.first() {
                let stored = StoredKey { is_same_request: row.get(0), seq: row.get(1), response: row.get(2) };
                return Ok(Some(stored.into_state()));
            }
            if !record {
                return Ok(None);
            }
            // The key was freed between the two statements, so the insert is tried again.
        }
    }

    async fn finish_idempotent(&self, key: [u8; 32], response: Option<Vec<u8>>) -> Result<()> {
        if let Some(response) = response {
            let sql = "UPDATE paceline.idempotency SET answer = $3 WHERE key = $1 AND node = $2 AND seq IS NULL";
            self.execute(sql, values![key, self.node.id, response]).await
        } else {
            let sql = "DELETE FROM paceline.idempotency WHERE key = $1 AND node = $2 AND seq IS NULL";
            self.execute(sql, values![key, self.node.id]).await
        }
    }

    async fn accepted_with(&self, keys: Vec<[u8; 32]>) -> Result<Vec<Option<Seq>>> {
        let sql = "SELECT (SELECT seq FROM paceline.idempotency WHERE key = asked) FROM unnest($1::bytea[]) AS asked";
        Ok(self.query(sql, values![keys]).await?.iter().map(|row| row.get(0)).collect())
    }

    async fn free_key(&self, key: [u8; 32], seq: Seq) -> Result<()> {
        self.execute("DELETE FROM paceline.idempotency WHERE key = $1 AND seq = $2", values![key, seq]).await
    }
}
