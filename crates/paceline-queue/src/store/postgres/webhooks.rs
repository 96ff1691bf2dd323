//! Settles `unknown` messages from the provider's webhooks, with optimistic concurrency.
//!
//! The webhook is matched to a message here, outside the database's lock. `paceline.witness` then settles the message
//! only if no candidate has changed its state meanwhile. An event that cannot be decided yet is stored, and is tried
//! again at each sweep.

use super::{Postgres, rows, values};
use crate::reconcile::{Event, MAX_WITH_EXTERNAL_ID, Proof};
use crate::store::{Filter, MessageStore, Result};

impl Postgres {
    pub(super) async fn apply_or_store_webhook(&self, event: &Event) -> Result<()> {
        let provider_id = Vec::from(event.provider_id.as_bytes());
        let external_id = Some(event.external_id.clone());
        let candidates = self.list(Filter { external_id, limit: MAX_WITH_EXTERNAL_ID, ..Filter::default() }).await?;
        let is_decided = match event.proof(&candidates) {
            Proof::Settles(seq) => {
                let seqs: Vec<i64> = candidates.iter().map(|message| message.seq).collect();
                let states: Vec<i16> = candidates.iter().map(|message| message.state as i16).collect();
                let values = values![self.node.id, self.now(), seq, provider_id.clone(), seqs, states];
                self.query("SELECT paceline.witness($1, $2, $3, $4, $5, $6)", values).await?[0].get(0)
            }
            Proof::NotYet => false,
            Proof::Nothing => true,
        };
        if is_decided {
            self.execute("DELETE FROM paceline.events WHERE provider_id = $1", values![provider_id]).await
        } else {
            let json = serde_json::json!(event).to_string().into_bytes();
            let sql = "INSERT INTO paceline.events VALUES ($1, $2) ON CONFLICT DO NOTHING";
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
