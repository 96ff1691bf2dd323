//! The 429 of an enforced quota. A flood of them is the load that a limiter must bear best, and in a flood each has the
//! headers of the one before, which cost a quarter as much to copy as to write.

use std::cell::RefCell;
use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Response};
use paceline_core::claim::LimitSet;
use paceline_core::decision::LimitStatus;
use paceline_engine::Evaluation;
use smallvec::SmallVec;

use super::Exchange;
use crate::metrics::Fate;
use crate::upstream::Body;

/// A thread's last refusal under one policy.
#[derive(Default)]
pub(crate) struct RefusalCache(RefCell<Option<(CacheKey, HeaderMap)>>);

/// All that a refusal's headers depend on, besides the policy, which keeps these addresses taken.
#[derive(PartialEq)]
struct CacheKey {
    quotas: SmallVec<[*const LimitSet; 4]>,
    /// The quota, its limit, the units left, and the seconds to its reset.
    limit_status: Option<(*const LimitSet, u32, u32, u64)>,
    wait_seconds: u64,
}

impl CacheKey {
    fn of(Evaluation { claim, decision, .. }: &Evaluation) -> Self {
        Self {
            quotas: claim.parts.iter().map(|part| Arc::as_ptr(part.limit_set)).collect(),
            limit_status: decision.limit_status.map(|LimitStatus { limit_set, index, remaining, reset }| {
                (&raw const *limit_set, index, remaining, reset.ceil_secs())
            }),
            wait_seconds: decision.wait.ceil_secs(),
        }
    }
}

impl Exchange<'_> {
    pub(super) fn refuse_over_quota(&mut self, refused: &Evaluation) -> Response<Body> {
        let policy = self.policy;
        let problem = &refused.problem();
        if refused.decision.can_never_fit() {
            return self.reject(problem);
        }
        let cache_key = CacheKey::of(refused);
        let mut last = self.refusal_cache.0.borrow_mut();
        if let Some((_, headers)) = last.as_ref().filter(|(known, _)| *known == cache_key) {
            self.record.fate = Fate::Refused;
            let mut response = Response::new(problem.body(&policy.responses.errors, self.id.as_bytes()).into());
            (*response.status_mut(), *response.headers_mut()) = (problem.status(), headers.clone());
            return response;
        }
        let mut response = self.reject(problem);
        refused.write_headers(&self.connection_state.worker.node.engine, response.headers_mut());
        let mut headers = response.headers().clone();
        // A copy has no room to spare, so it keeps a place for the id.
        headers.insert(&policy.responses.request_id, HeaderValue::from_static(""));
        *last = Some((cache_key, headers));
        response
    }
}
