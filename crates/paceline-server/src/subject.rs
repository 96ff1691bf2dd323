//! Finds the counters and pauses of one *subject*: one value of one key, such as a certain account or sender.
//!
//! Operators look up and reset usage by subject. A counter is stored under its quota's id and the joined values of all
//! the quota's keys, so a subject's counters are found by comparing one position of those joined values.

use std::sync::Arc;

use compact_str::CompactString;
use paceline_core::claim::{KEY_SEPARATOR, LimitSet, QuotaId};
use paceline_core::plans::Plans;
use paceline_core::policy::{ACCOUNT, ALL_ACCOUNTS, KeyIndex, Policy, Side};
use paceline_core::time::Wall;
use paceline_queue::message::Lane;
use paceline_queue::store::StoreError;

use crate::node::Node;

/// One value of one of the policy's keys.
#[derive(Clone)]
pub(crate) struct Subject {
    pub policy: Arc<Policy>,
    pub key: KeyIndex,
    pub value: CompactString,
    /// The quotas that are counted by the key, sorted by id.
    keyed_quotas: Vec<KeyedQuota>,
}

/// A quota that is counted by the subject's key.
#[derive(PartialEq, Eq, PartialOrd, Ord, Clone)]
struct KeyedQuota {
    id: QuotaId,
    /// The quota's index in the policy.
    index: usize,
    /// The key's position in the quota's `per`, and so in a counter's joined values.
    key_position: usize,
}

impl Subject {
    pub fn new(policy: Arc<Policy>, key: KeyIndex, value: CompactString) -> Self {
        let mut keyed_quotas = Vec::new();
        for (index, quota) in policy.quotas.iter().enumerate() {
            if let Some(key_position) = quota.per.iter().position(|&other| other == key) {
                keyed_quotas.push(KeyedQuota { id: quota.base.id, index, key_position });
            }
        }
        keyed_quotas.sort_unstable();
        Self { policy, key, value, keyed_quotas }
    }

    pub fn key_name(&self) -> &str {
        &self.policy.keys[self.key].name
    }

    /// Returns the index in the policy of the quota `id`, if that quota's counter for `joined` belongs to the subject.
    fn quota_of(&self, id: QuotaId, joined: &str) -> Option<usize> {
        let found = self.keyed_quotas.binary_search_by_key(&id, |quota| quota.id).ok()?;
        let KeyedQuota { index, key_position, .. } = self.keyed_quotas[found];
        // `contains` rules most counters out more cheaply than splitting does.
        let is_own =
            |value: &str| joined.contains(value) && joined.split(KEY_SEPARATOR).nth(key_position) == Some(value);
        self.values().any(is_own).then_some(index)
    }

    /// Returns the values that stand for the subject in counters. A counter that all of a caller's accounts share
    /// belongs to each of those accounts.
    pub fn values(&self) -> impl Iterator<Item = &str> {
        let has_shared = self.key == ACCOUNT && self.policy.side == Side::Caller;
        [self.value.as_str()].into_iter().chain(has_shared.then_some(ALL_ACCOUNTS))
    }

    /// Whether the counter of the quota `id` for the `joined` values belongs to the subject.
    pub fn has(&self, id: QuotaId, joined: &str) -> bool {
        self.quota_of(id, joined).is_some()
    }

    /// Returns the limits on a counter, if the counter belongs to the subject.
    pub fn limit_set(&self, id: QuotaId, joined: &str, plans: &Plans) -> Option<&Arc<LimitSet>> {
        let quota = &self.policy.quotas[self.quota_of(id, joined)?];
        Some(self.policy.limit_set_of_counter(quota, joined, plans))
    }
}

impl Node {
    /// Forgets the subject's usage and pauses on this node. This scans every counter, and so may be slow.
    pub fn reset_subject(&self, subject: &Subject) {
        let remembered = subject.clone();
        self.engine.counters.reset(move |id, joined| remembered.has(id, joined));
        self.engine.turns.reset_scopes(|id, joined| subject.has(id, joined));
    }

    /// Ends the subject's pauses in the queue's store, and the waits of the messages that those pauses may have held.
    pub async fn release_messages(&self, subject: &Subject) -> Result<(), StoreError> {
        let is_paced = |lane: &Lane| {
            subject.policy.routes.iter().any(|route| route.pattern == lane.route && !route.pace.is_empty())
        };
        // A paced message that is released too early is held again by the pacer. On a route without a quota, only the
        // message's stored wait honours a `Retry-After`, so only a reset of the message's own account may end that
        // wait.
        let may_be_held = |lane: &Lane| (subject.key == ACCOUNT && lane.account == subject.value) || is_paced(lane);
        self.queue.shorten_pauses(Wall(0), |id, joined| subject.has(id, joined), may_be_held).await
    }
}
