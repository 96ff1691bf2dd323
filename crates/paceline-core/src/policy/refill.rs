//! Works out when a key's token buckets are certainly full, so that its counters can be dropped.
//!
//! The time that is recorded with a charge assumes the refill rate then in force. After a policy edit or a change of
//! plan the rate may be slower, and dropping the counters at the recorded time would forget usage.

use ahash::HashMap;

use super::{Policy, Quota};
use crate::claim::QuotaId;
use crate::limit::{Counter, Limit};
use crate::time::Mono;

/// Each quota's limits under all of its plans.
#[derive(Default)]
pub struct Refills(HashMap<QuotaId, Vec<Limit>>);

impl Refills {
    /// Collects the limits of every quota in `policy`.
    pub fn of(policy: &Policy) -> Self {
        let limits = |quota: &Quota| {
            let limit_sets = quota.plans.iter().map(|(_, limit_set)| limit_set).chain([&quota.base]);
            (quota.base.id, limit_sets.flat_map(|limit_set| limit_set.limits.iter().copied()).collect())
        };
        Self(policy.quotas.iter().map(limits).collect())
    }

    /// Returns one quota's limits under all of its plans.
    pub(crate) fn limits(&self, quota: QuotaId) -> &[Limit] {
        self.0.get(&quota).map_or(&[], Vec::as_slice)
    }

    /// Returns when the counters are full under the slowest of the quota's plans. `as_charged` is the time that was
    /// recorded with the last charge.
    ///
    /// The result is at most one period after `as_charged`. Otherwise the keys of a large plan would be kept for as
    /// long as a small plan needs to refill them.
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
