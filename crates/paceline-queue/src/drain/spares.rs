//! The credentials that named accounts have lately used, any of which can stand in for one that has stopped working.
//! They are kept in memory alone.

use ahash::HashMap;
use compact_str::CompactString;
use http::HeaderValue;
use paceline_core::policy::Policy;
use parking_lot::RwLock;

const MAX_ACCOUNTS: usize = 100_000;
const MAX_PER_ACCOUNT: usize = 8;

/// Each account's credentials, the newest last.
#[derive(Default)]
pub struct Spares(RwLock<HashMap<CompactString, Vec<HeaderValue>>>);

impl Spares {
    /// Notes the credential of a request that has been queued or has succeeded.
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
        // A copy, because the value itself would keep its connection's whole buffer alive.
        known.extend(HeaderValue::from_bytes(credential.as_bytes()));
    }

    /// Those that are still the account's. A reload may have taken one away, or given it to another.
    pub(super) fn of(&self, policy: &Policy, account: &str) -> Vec<HeaderValue> {
        let auth = &policy.auth;
        let mut known = self.0.read().get(account).cloned().unwrap_or_default();
        known.retain(|credential| {
            auth.lookup.is_some() || auth.account(credential).is_some_and(|owner| owner.name == account)
        });
        known
    }
}
