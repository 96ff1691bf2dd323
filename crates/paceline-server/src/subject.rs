//! One value of one key, such as an account or a sender, and the counters that are its own.

use std::sync::Arc;

use compact_str::CompactString;
use paceline_core::claim::{KEY_SEPARATOR, LimitSet, QuotaId};
use paceline_core::plans::Plans;
use paceline_core::policy::ALL_ACCOUNTS;
use paceline_core::policy::Policy;
use paceline_core::policy::{ACCOUNT, KeyIndex, Side};
use paceline_core::time::Wall;
use paceline_queue::message::Lane;
use paceline_queue::store::StoreError;

use crate::node::Node;

pub(crate) struct Subject {
    pub policy: Arc<Policy>,
    pub key: KeyIndex,
    pub value: CompactString,
    /// The quotas that have the key: each one's id, its place in the policy, and the key's place in its `per`.
    keyed_quotas: Vec<(QuotaId, usize, usize)>,
}

impl Subject {
    pub fn new(policy: Arc<Policy>, key: KeyIndex, value: CompactString) -> Self {
        let quotas = policy.quotas.iter().enumerate();
        let mut keyed_quotas: Vec<_> = quotas
            .filter_map(|(index, quota)| Some((quota.base.id, index, quota.per.iter().position(|&own| own == key)?)))
            .collect();
        keyed_quotas.sort_unstable();
        Self { policy, key, value, keyed_quotas }
    }

    pub fn key_name(&self) -> &str {
        &self.policy.keys[self.key].name
    }

    fn quota_of(&self, id: QuotaId, joined: &str) -> Option<usize> {
        let (_, quota, key_position) =
            self.keyed_quotas[self.keyed_quotas.binary_search_by_key(&id, |&(id, _, _)| id).ok()?];
        let is_own =
            |value: &str| joined.contains(value) && joined.split(KEY_SEPARATOR).nth(key_position) == Some(value);
        self.values().any(is_own).then_some(quota)
    }

    /// What stands for it in counters. Those that a caller's accounts share are each one's own.
    pub fn values(&self) -> impl Iterator<Item = &str> {
        let has_shared = self.key == ACCOUNT && self.policy.side == Side::Caller;
        [self.value.as_str()].into_iter().chain(has_shared.then_some(ALL_ACCOUNTS))
    }

    /// Whether the counter of a quota for the `joined` values is the subject's.
    pub fn has(&self, id: QuotaId, joined: &str) -> bool {
        self.quota_of(id, joined).is_some()
    }

    /// The limits on one of its counters.
    pub fn limit_set(&self, id: QuotaId, joined: &str, plans: &Plans) -> Option<&Arc<LimitSet>> {
        Some(self.policy.limit_set_of_counter(&self.policy.quotas[self.quota_of(id, joined)?], joined, plans))
    }
}

impl Node {
    /// Forgets the subject's usage and pauses on this node. It goes through every key.
    pub fn forget(&self, subject: &Subject) {
        self.engine.counters.reset(|id, joined| subject.has(id, joined));
        self.engine.turns.paused(|id, joined| subject.has(id, joined));
    }

    /// Ends the subject's pauses in the queue's store, and the waits of the messages that they may have held.
    pub async fn release_messages(&self, subject: &Subject) -> Result<(), StoreError> {
        let is_paced = |lane: &Lane| {
            subject.policy.routes.iter().any(|route| route.pattern == lane.route && !route.pace.is_empty())
        };
        // Without a quota, a message's own wait is all that keeps a `Retry-After`, so no other subject may end it.
        let may_be_held = |lane: &Lane| subject.key == ACCOUNT && lane.account == subject.value || is_paced(lane);
        self.queue.shorten_pauses(Wall(0), |id, joined| subject.has(id, joined), may_be_held).await
    }
}
