//! This module remembers the proven accounts: those whose credential the upstream has accepted.
//!
//! Anyone can make up a credential, so only the counters of proven accounts are safe from eviction. The set is a
//! two-generation cache, which bounds its memory. An account that drops out of the set is proven again by its next 2xx
//! response.

use ahash::HashSet;
use compact_str::CompactString;
use parking_lot::RwLock;

/// The size of the newer generation at which the older generation is evicted.
const GENERATION_SIZE: usize = 250_000;

/// The names of the proven accounts, in a newer and an older generation.
#[derive(Default)]
pub(crate) struct ProvenAccounts(RwLock<[HashSet<CompactString>; 2]>);

impl ProvenAccounts {
    pub fn contains(&self, account: &str) -> bool {
        self.0.read().iter().any(|generation| generation.contains(account))
    }

    pub fn insert(&self, account: &str) {
        let [newer, older] = &mut *self.0.write();
        if newer.len() >= GENERATION_SIZE {
            *older = std::mem::take(newer);
        }
        newer.insert(account.into());
    }

    /// Removes `account` from both generations, and returns whether the account was present.
    pub fn remove(&self, account: &str) -> bool {
        // Checking first keeps a flood of invalid credentials off the write lock.
        if !self.contains(account) {
            return false;
        }
        let [newer, older] = &mut *self.0.write();
        let was_in_newer = newer.remove(account);
        let was_in_older = older.remove(account);
        was_in_newer || was_in_older
    }
}
