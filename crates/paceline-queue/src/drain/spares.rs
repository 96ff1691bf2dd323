//! Remembers the credentials that named accounts have recently used, so that a backlog survives a key rotation.
//!
//! When the upstream refuses the credential that a message was stored with, the drain sends the message with another
//! credential of the same account, a *spare*. The cache is bounded, and is never written to disk.

use ahash::HashMap;
use compact_str::CompactString;
use http::HeaderValue;
use paceline_core::policy::Policy;
use parking_lot::RwLock;

/// The cache is emptied when it reaches this many accounts.
const MAX_ACCOUNTS: usize = 100_000;
const MAX_PER_ACCOUNT: usize = 8;

/// Each account's credentials, the newest last.
#[derive(Default)]
pub struct Spares(RwLock<HashMap<CompactString, Vec<HeaderValue>>>);

impl Spares {
    /// Remembers the credential of a request that has been queued or has succeeded.
    pub fn offer(&self, account: &str, credential: &HeaderValue) {
        if self.0.read().get(account).is_some_and(|known| known.contains(credential)) {
            return;
        }
        let mut accounts = self.0.write();
        if accounts.len() >= MAX_ACCOUNTS {
            accounts.clear();
        }
        let known = accounts.entry(account.into()).or_default();
        if known.len() >= MAX_PER_ACCOUNT {
            known.remove(0);
        }
        // The bytes are copied, because a clone would keep the connection's whole buffer alive.
        if let Ok(copy) = HeaderValue::from_bytes(credential.as_bytes()) {
            known.push(copy);
        }
    }

    /// Returns the remembered credentials that still belong to the account. A reload may have removed a credential, or
    /// given it to another account.
    pub(super) fn of(&self, policy: &Policy, account: &str) -> Vec<HeaderValue> {
        let auth = &policy.auth;
        let mut known = self.0.read().get(account).cloned().unwrap_or_default();
        known.retain(|credential| {
            auth.lookup.is_some() || auth.account(credential).is_some_and(|owner| owner.name == account)
        });
        known
    }
}
