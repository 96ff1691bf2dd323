//! The business that each sender belongs to, as the provider's replies last named it. A queued reply must have that id
//! before the provider has seen the message.

use ahash::HashMap;
use paceline_core::time::{Span, Wall};
use parking_lot::{Mutex, RwLock};

use crate::Queue;
use crate::message::fingerprint;
use crate::store::Result;

/// Far more numbers than anyone sends from.
const MAX_SENDERS: usize = 250_000;
const MAX_ID_LENGTH: usize = 64;
/// Room for a commit that is slow, and for another node's clock.
const READ_OVERLAP: Span = Span::secs(5);

#[derive(Default)]
pub(crate) struct Businesses {
    /// By a fingerprint of the account and the sender, so that no account learns another's.
    known: RwLock<HashMap<i64, String>>,
    read_at: Mutex<Wall>,
}

fn key(account: &str, sender: &str) -> i64 {
    fingerprint(&[account.as_bytes(), sender.as_bytes()])
}

impl Queue {
    /// The id of a sender's business, if a reply has named it.
    pub fn business(&self, account: &str, sender: &str) -> Option<String> {
        self.businesses.known.read().get(&key(account, sender)).cloned()
    }

    /// Notes the id that a reply has named. If the store fails, a later reply tells it again.
    pub async fn note_business(&self, account: &str, sender: &str, business: String) {
        let key = key(account, sender);
        let is_new = {
            let known = self.businesses.known.read();
            known.get(&key).map_or(known.len() < MAX_SENDERS, |known| *known != business)
        };
        if is_new && business.len() <= MAX_ID_LENGTH && self.store.set_business(key, business.clone()).await.is_ok() {
            self.businesses.known.write().insert(key, business);
        }
    }

    /// Reads what earlier processes and other nodes have noted.
    pub(crate) async fn read_businesses(&self, now: Wall) -> Result<()> {
        let since = *self.businesses.read_at.lock() - READ_OVERLAP;
        let updates = self.store.businesses(since).await?;
        self.businesses.known.write().extend(updates);
        *self.businesses.read_at.lock() = now;
        Ok(())
    }
}
