//! A bucket is known to be whole by some time at the rate that last charged it. An edit or another plan may be slower.

use ahash::HashMap;

use super::{Policy, Quota};
use crate::claim::QuotaId;
use crate::limit::{Counter, Limit};
use crate::time::Mono;

/// Each quota's limits under all of its plans.
#[derive(Default)]
pub struct Refills(HashMap<QuotaId, Vec<Limit>>);

impl Refills {
    /// Those of a policy.
    pub fn of(policy: &Policy) -> Self {
        let limits = |quota: &Quota| {
            let limit_sets = quota.plans.iter().map(|(_, limit_set)| limit_set).chain([&quota.base]);
            (quota.base.id, limit_sets.flat_map(|limit_set| limit_set.limits.iter().copied()).collect())
        };
        Self(policy.quotas.iter().map(limits).collect())
    }

    /// One quota's.
    pub(crate) fn limits(&self, quota: QuotaId) -> &[Limit] {
        self.0.get(&quota).map_or(&[], Vec::as_slice)
    }

    /// When the counters are whole at any of those rates. That is put off by one period at most, or a large plan's
    /// keys would stay for as long as a small plan needs to refill them.
    pub fn full_at<'c>(
        &self,
        quota: QuotaId,
        counters: impl IntoIterator<Item = &'c Counter>,
        as_charged: Mono,
    ) -> Mono {
        let under_each_limit = |counter: &'c Counter| {
            let limits = self.limits(quota).iter().filter(|limit| counter.counts(limit));
            limits.filter_map(move |limit| match *counter {
                Counter::Bucket { used: 1.., at, .. } => {
                    Some((at + counter.reset(limit, at)).min(as_charged + limit.period))
                }
                _ => None,
            })
        };
        counters.into_iter().flat_map(under_each_limit).fold(as_charged, Mono::max)
    }
}
