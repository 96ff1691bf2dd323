//! The accounts whose credential the upstream has accepted.

use ahash::HashSet;
use compact_str::CompactString;
use parking_lot::RwLock;

/// When the newer generation reaches this, the older is forgotten. Its accounts are proved again by their next 2xx.
const GENERATION_SIZE: usize = 250_000;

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

    /// Returns whether it was there.
    pub fn remove(&self, account: &str) -> bool {
        self.contains(account)
            && self.0.write().iter_mut().fold(false, |was, generation| generation.remove(account) | was)
    }
}
