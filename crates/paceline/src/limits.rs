//! Where a keyed limiter or pacer gets the limits for a key.

use std::sync::Arc;

use paceline_core::claim::{Allowance, Part};
use paceline_core::classify::{MAX_VALUE, shorten};
use paceline_core::plans::Plans;
use paceline_core::policy::Policy;

pub(crate) enum Limits {
    Fixed(Arc<Allowance>),
    OfQuota(Box<Policy>, usize),
}

impl Limits {
    pub fn of_quota(policy: Policy, name: &str) -> Option<Self> {
        let quota = policy.quotas.iter().position(|known| known.base.name == name)?;
        Some(Self::OfQuota(policy.into(), quota))
    }

    #[inline(never)]
    pub fn part(&self, key: &str) -> Part<'_> {
        let key = if key.len() > MAX_VALUE { shorten(key) } else { key.into() };
        let (policy, quota) = match self {
            Self::Fixed(allowance) => return Part { allowance, key },
            Self::OfQuota(policy, quota) => (policy, &policy.quotas[*quota]),
        };
        let Some(&last) = quota.per.last() else { return Part { allowance: &quota.base, key: "".into() } };
        let key = policy.keys[last].canonical(&key);
        Part { allowance: policy.allowance(quota, |index| (index == last).then_some(&key), &Plans::default()), key }
    }
}
