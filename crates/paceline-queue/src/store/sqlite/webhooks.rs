//! Settles `unknown` messages from the provider's webhooks.
//!
//! A webhook can arrive while its message is still `sending`. Such an event is stored in the table `events`, and is
//! tried again when an attempt ends. A webhook never gives a message a provider's id that another message has.

use rusqlite::Result;

use super::index_flush::Alias;
use super::pending_writes::Partition;
use super::sql::CachedQueries;
use super::{Tx, read};
use crate::message::{Receipt, Seq, State};
use crate::reconcile::{Event, MAX_WITH_EXTERNAL_ID, Proof};

impl Tx {
    pub fn apply_webhook(&mut self, event: &Event) -> Result<()> {
        self.flush(Partition::of_alias(Alias::External(&event.external_id).fingerprint()))?;
        let candidates = read::by_external_id(&self.db, &event.external_id, Seq::MAX, MAX_WITH_EXTERNAL_ID, |_| true)?;
        match event.proof(&candidates) {
            Proof::Settles(_) if self.has_provider_id(&event.provider_id)? => {}
            Proof::Settles(seq) => {
                self.move_to(seq, State::Unknown, State::Sent)?;
                let receipt = Receipt {
                    provider_id: Some(event.provider_id.clone()),
                    note: Some("settled by a webhook".into()),
                    reply: None,
                };
                self.save_receipt(seq, &receipt)?;
            }
            Proof::NotYet => {
                self.stats.counters.has_webhooks = true;
                let json = serde_json::json!(event).to_string();
                self.db.execute_cached("INSERT OR IGNORE INTO events VALUES (?, ?)", (&event.provider_id, json))?;
                return Ok(());
            }
            Proof::Nothing => {}
        }
        self.db.execute_cached("DELETE FROM events WHERE provider_id = ?", [&event.provider_id])?;
        Ok(())
    }

    fn has_provider_id(&mut self, provider_id: &str) -> Result<bool> {
        self.flush(Partition::of_alias(Alias::Provider(provider_id).fingerprint()))?;
        read::has_provider_id(&self.db, provider_id)
    }

    /// Applies the stored webhooks again.
    pub fn retry_webhooks(&mut self) -> Result<()> {
        self.stats.counters.has_webhooks = false;
        for json in self.db.query_all("SELECT event FROM events", [], |row| row.get::<_, String>(0))? {
            if let Ok(event) = serde_json::from_str(&json) {
                self.apply_webhook(&event)?;
            }
        }
        Ok(())
    }
}
