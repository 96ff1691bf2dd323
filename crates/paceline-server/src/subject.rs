//! One value of one key, such as an account or a sender, and the counters that are its own.

use std::sync::Arc;

use compact_str::CompactString;
use paceline::Policy;
use paceline_core::claim::{Allowance, KEY_SEPARATOR, QuotaId};
use paceline_core::plans::Plans;
use paceline_core::policy::KeyIndex;

use crate::node::Node;

pub(crate) struct Subject {
    pub policy: Arc<Policy>,
    pub key: KeyIndex,
    pub value: CompactString,
    /// The quotas that have the key: each one's id, its place in the policy, and the key's place in its `per`.
    places: Vec<(QuotaId, usize, usize)>,
}

impl Subject {
    pub fn new(policy: Arc<Policy>, key: KeyIndex, value: CompactString) -> Self {
        let quotas = policy.quotas.iter().enumerate();
        let mut places: Vec<_> = quotas
            .filter_map(|(index, quota)| Some((quota.base.id, index, quota.per.iter().position(|&own| own == key)?)))
            .collect();
        places.sort_unstable();
        Self { policy, key, value, places }
    }

    pub fn key_name(&self) -> &str {
        &self.policy.keys[self.key].name
    }

    fn quota_of(&self, id: QuotaId, joined: &str) -> Option<usize> {
        let (_, quota, place) = self.places[self.places.binary_search_by_key(&id, |&(id, _, _)| id).ok()?];
        (joined.contains(self.value.as_str()) && joined.split(KEY_SEPARATOR).nth(place) == Some(&self.value))
            .then_some(quota)
    }

    /// Whether the counter of a quota for the `joined` values is the subject's.
    pub fn has(&self, id: QuotaId, joined: &str) -> bool {
        self.quota_of(id, joined).is_some()
    }

    /// The limits on one of its counters.
    pub fn allowance(&self, id: QuotaId, joined: &str, plans: &Plans) -> Option<&Arc<Allowance>> {
        Some(self.policy.allowance_of_counter(&self.policy.quotas[self.quota_of(id, joined)?], joined, plans))
    }
}

impl Node {
    /// Forgets the subject's usage and pauses on this node. It goes through every key.
    pub fn forget(&self, subject: &Subject) {
        self.enforcer.counters.reset(|id, joined| subject.has(id, joined));
        self.turns.paused(|id, joined| subject.has(id, joined));
    }
}
