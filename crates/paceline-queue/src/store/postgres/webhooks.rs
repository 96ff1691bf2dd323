//! Marks [`Unknown`](crate::message::State::Unknown) messages as sent when the provider's webhooks prove that they
//! arrived, with optimistic concurrency.
//!
//! The candidates for an event are the messages with its `externalId`, which is the caller's own id. They are matched
//! here, outside the lock that serialises the queue's writes. The SQL function `witness`, in `functions.sql`, then marks
//! the message only if no candidate has changed its state meanwhile. A message accepted after the listing is later than
//! the event, and so cannot be its subject.
//!
//! An event that cannot be decided yet is stored, and is tried again at each sweep. It stays only while a candidate is
//! `sending`, so the table holds few rows.

use super::{Postgres, rows, values};
use crate::reconcile::{Event, MAX_WITH_EXTERNAL_ID, Proof};
use crate::store::{Filter, MessageStore, Result};

impl Postgres {
    /// Applies an event and forgets it, or stores it if it cannot be decided yet.
    pub(super) async fn apply_or_store_webhook(&self, event: &Event) -> Result<()> {
        // Text from outside is stored as `bytea`, because PostgreSQL's `text` cannot hold a NUL.
        let provider_id = Vec::from(event.provider_id.as_bytes());
        let external_id = Some(event.external_id.clone());
        let candidates = self.list(Filter { external_id, limit: MAX_WITH_EXTERNAL_ID, ..Filter::default() }).await?;
        let is_decided = match event.proof(&candidates) {
            Proof::Settles(seq) => {
                let seqs: Vec<i64> = candidates.iter().map(|message| message.seq).collect();
                let states: Vec<i16> = candidates.iter().map(|message| message.state as i16).collect();
                let values = values![self.node.id, self.now(), seq, provider_id.clone(), seqs, states];
                // The function returns false if a candidate's state has changed.
                let sql = "SELECT paceline.witness(me => $1, now => $2, proved => $3, theirs => $4, seqs => $5, states => $6)";
                self.query(sql, values).await?[0].get(0)
            }
            Proof::NotYet => false,
            // The event is irrelevant or ambiguous, and waiting would not change that.
            Proof::Nothing => true,
        };
        if is_decided {
            self.execute("DELETE FROM paceline.events WHERE provider_id = $1", values![provider_id]).await
        } else {
            let json = serde_json::json!(event).to_string().into_bytes();
            // Any event about a message proves the same thing, so the first is enough.
            let sql = "INSERT INTO paceline.events (provider_id, event) VALUES ($1, $2) ON CONFLICT DO NOTHING";
            self.execute(sql, values![provider_id, json]).await
        }
    }

    /// Applies the stored webhooks again.
    pub(super) async fn retry_webhooks(&self) -> Result<()> {
        for row in self.query("SELECT event FROM paceline.events", values![]).await? {
            if let Ok(event) = serde_json::from_str(&rows::text::<String>(row.get(0))) {
                self.apply_or_store_webhook(&event).await?;
            }
        }
        Ok(())
    }
}
