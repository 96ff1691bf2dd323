//! A bucket's entry says when it is whole at the rate that last charged it. An edit or another plan may be slower.

use std::collections::HashMap;

use paceline_core::claim::QuotaId;
use paceline_core::limit::{Counter, Limit};
use paceline_core::policy::Policy;
use paceline_core::time::Mono;

/// Each quota's limits under all of its plans.
#[derive(Default)]
pub(super) struct Refills(HashMap<QuotaId, Vec<Limit>, ahash::RandomState>);

impl Refills {
    pub fn of(policy: &Policy) -> Self {
        Self(policy.limits_under_any_plan().collect())
    }

    /// When the counters are whole at any of those rates. That is put off by one period at most, or a large plan's
    /// keys would stay for as long as a small plan needs to refill them.
    pub fn whole_at(&self, quota: QuotaId, counters: &[Counter], as_charged: Mono) -> Mono {
        let under = |limit: &Limit| {
            counters.iter().find(|counter| counter.counts(limit)).and_then(|counter| match *counter {
                Counter::Bucket { at, .. } => {
                    Some((at + counter.reset(limit, at)).min(as_charged + limit.period().into()))
                }
                _ => None,
            })
        };
        self.0.get(&quota).into_iter().flatten().filter_map(under).fold(as_charged, Mono::max)
    }
}
