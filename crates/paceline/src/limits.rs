//! This module resolves a key to its limits. The limiter and the pacer both use it, so they treat keys and plans alike.

use std::sync::Arc;

use paceline_core::claim::{LimitSet, Part};
use paceline_core::plans::Plans;
use paceline_core::policy::Policy;
use paceline_core::request::{MAX_VALUE, shorten};

/// The source of a keyed limiter's or pacer's limits.
pub(crate) enum LimitSource {
    /// The same limits for every key.
    Fixed(Arc<LimitSet>),
    /// The limits of the policy's quota at this index, under the plan that the policy assigns to the key.
    OfQuota(Box<Policy>, usize),
}

impl LimitSource {
    pub fn of_quota(policy: Box<Policy>, name: &str) -> Option<Self> {
        let quota = policy.quotas.iter().position(|known| known.base.name == name)?;
        Some(Self::OfQuota(policy, quota))
    }

    /// Builds the part of a claim that charges `cost` units to `key`. A key that is too long is shortened first.
    #[inline(never)]
    pub fn part(&self, key: &str, cost: u32) -> Part<'_> {
        let key = if key.len() > MAX_VALUE { shorten(key) } else { key.into() };
        let (policy, quota) = match self {
            Self::Fixed(limit_set) => return Part::new(limit_set, key, cost),
            Self::OfQuota(policy, quota) => (policy, &policy.quotas[*quota]),
        };
        // A quota without `per` has one counter for all keys.
        let Some(&last_key) = quota.per.last() else { return Part::new(&quota.base, "".into(), cost) };
        let key = policy.keys[last_key].canonical(&key);
        let limit_set = policy.limit_set(quota, |index| (index == last_key).then_some(&key), &Plans::default());
        Part::new(limit_set, key, cost)
    }
}
