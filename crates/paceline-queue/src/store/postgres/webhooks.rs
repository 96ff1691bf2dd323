//! Settling by a webhook. The proof is made here, and holds if the messages have not moved meanwhile.

use super::{Postgres, rows, values};
use crate::reconcile::{Event, MAX_NAMESAKES, Proof};
use crate::store::{Filter, QueueStore, Result};

impl Postgres {
    pub(super) async fn match_webhook(&self, event: &Event) -> Result<()> {
        let (external_id, id) = (Some(event.external_id.clone()), Vec::from(event.provider_id.as_bytes()));
        let candidates = self.list(Filter { external_id, limit: MAX_NAMESAKES, ..Filter::default() }).await?;
        let is_done = match event.proof(&candidates) {
            Proof::Settles(seq) => {
                let (seqs, states): (Vec<i64>, Vec<i16>) = candidates.iter().map(|m| (m.seq, m.state as i16)).unzip();
                let values = values![self.node.id, self.now(), seq, id.clone(), seqs, states];
                self.query("SELECT paceline.witness($1, $2, $3, $4, $5, $6)", values).await?[0].get(0)
            }
            Proof::NotYet => false,
            Proof::Nothing => true,
        };
        if is_done {
            return self.query("DELETE FROM paceline.events WHERE provider_id = $1", values![id]).await.map(drop);
        }
        let text = serde_json::json!(event).to_string().into_bytes();
        self.query("INSERT INTO paceline.events VALUES ($1, $2) ON CONFLICT DO NOTHING", values![id, text])
            .await
            .map(drop)
    }

    pub(super) async fn retry_webhooks(&self) -> Result<()> {
        for row in self.query("SELECT event FROM paceline.events", values![]).await? {
            if let Ok(event) = serde_json::from_str(&rows::text::<String>(row.get(0))) {
                self.match_webhook(&event).await?;
            }
        }
        Ok(())
    }
}
