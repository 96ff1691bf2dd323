//! Where a keyed limiter or pacer gets the limits for a key.

use std::sync::Arc;

use paceline_core::claim::{LimitSet, Part};
use paceline_core::plans::Plans;
use paceline_core::policy::Policy;
use paceline_core::request::{MAX_VALUE, shorten};

pub(crate) enum LimitSource {
    Fixed(Arc<LimitSet>),
    OfQuota(Box<Policy>, usize),
}

impl LimitSource {
    pub fn of_quota(policy: Box<Policy>, name: &str) -> Option<Self> {
        let quota = policy.quotas.iter().position(|known| known.base.name == name)?;
        Some(Self::OfQuota(policy, quota))
    }

    /// The claim of `cost` units on `key`.
    #[inline(never)]
    pub fn part(&self, key: &str, cost: u32) -> Part<'_> {
        let key = if key.len() > MAX_VALUE { shorten(key) } else { key.into() };
        let (policy, quota) = match self {
            Self::Fixed(limit_set) => return Part::new(limit_set, key, cost),
            Self::OfQuota(policy, quota) => (policy, &policy.quotas[*quota]),
        };
        let Some(&last) = quota.per.last() else { return Part::new(&quota.base, "".into(), cost) };
        let key = policy.keys[last].canonical(&key);
        let limit_set = policy.limit_set(quota, |index| (index == last).then_some(&key), &Plans::default());
        Part::new(limit_set, key, cost)
    }
}
