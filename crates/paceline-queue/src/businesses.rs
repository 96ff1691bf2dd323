//! Remembers which business each sender belongs to, as the provider's replies last named it.
//!
//! The reply to a queued message must carry the business's id before the provider has seen the message. The ids are
//! therefore kept in a write-through cache, which each node refreshes from the store.

use ahash::HashMap;
use paceline_core::time::{Span, Wall};
use parking_lot::{Mutex, RwLock};

use crate::Queue;
use crate::message::fingerprint;
use crate::store::Result;

/// A bound on the cache, far above the number of senders in real use.
const MAX_SENDERS: usize = 250_000;
const MAX_ID_LENGTH: usize = 64;
/// How far each read of the store overlaps the previous read, to allow for a slow commit and another node's clock.
const READ_OVERLAP: Span = Span::secs(5);

#[derive(Default)]
pub(crate) struct Businesses {
    /// The businesses' ids, by a fingerprint of the account and the sender, so that no account learns another's.
    known: RwLock<HashMap<i64, String>>,
    /// When the store was last read.
    read_at: Mutex<Wall>,
}

fn key(account: &str, sender: &str) -> i64 {
    fingerprint(&[account.as_bytes(), sender.as_bytes()])
}

impl Queue {
    /// Returns the id of a sender's business, if a reply has named it.
    pub fn business(&self, account: &str, sender: &str) -> Option<String> {
        self.businesses.known.read().get(&key(account, sender)).cloned()
    }

    /// Records the id that a reply has named. If the store fails, nothing is cached, so a later reply tries again.
    pub async fn note_business(&self, account: &str, sender: &str, business: String) {
        let key = key(account, sender);
        let is_new = {
            let known = self.businesses.known.read();
            match known.get(&key) {
                Some(current) => *current != business,
                None => known.len() < MAX_SENDERS,
            }
        };
        if !is_new || business.len() > MAX_ID_LENGTH {
            return;
        }
        if self.store.set_business(key, business.clone()).await.is_ok() {
            self.businesses.known.write().insert(key, business);
        }
    }

    /// Reads the ids that earlier processes and other nodes have recorded since the last read.
    pub(crate) async fn read_businesses(&self, now: Wall) -> Result<()> {
        let since = *self.businesses.read_at.lock() - READ_OVERLAP;
        let updates = self.store.businesses(since).await?;
        self.businesses.known.write().extend(updates);
        *self.businesses.read_at.lock() = now;
        Ok(())
    }
}
