//! This module builds the 429 of an enforced quota, and caches the headers of the latest one.
//!
//! A flood of refused requests is the load that a limiter must bear best. In a flood, consecutive refusals have the
//! same headers, which cost a quarter as much to copy as to write. Cached headers are reused only if every input is
//! equal.

use std::cell::RefCell;
use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Response};
use paceline_core::claim::LimitSet;
use paceline_core::decision::LimitStatus;
use paceline_engine::Evaluation;
use smallvec::SmallVec;

use super::Exchange;
use crate::metrics::RequestOutcome;
use crate::upstream::Body;

/// The headers of one thread's latest refusal under one policy.
#[derive(Default)]
pub(crate) struct RefusalCache(RefCell<Option<(CacheKey, HeaderMap)>>);

/// Everything that a refusal's headers depend on, apart from the policy.
///
/// Limit sets are compared by address. The policy owns them and lives as long as the cache, so no address is reused.
#[derive(PartialEq)]
struct CacheKey {
    quotas: SmallVec<[*const LimitSet; 4]>,
    limit_status: Option<LimitStatusKey>,
    wait_seconds: u64,
}

/// A [`LimitStatus`] at the precision that the headers show.
#[derive(PartialEq)]
struct LimitStatusKey {
    limit_set: *const LimitSet,
    index: u32,
    remaining: u32,
    reset_seconds: u64,
}

impl CacheKey {
    fn of(Evaluation { claim, decision, .. }: &Evaluation) -> Self {
        Self {
            quotas: claim.parts.iter().map(|part| Arc::as_ptr(part.limit_set)).collect(),
            limit_status: decision.limit_status.map(|LimitStatus { limit_set, index, remaining, reset }| {
                LimitStatusKey { limit_set: &raw const *limit_set, index, remaining, reset_seconds: reset.ceil_secs() }
            }),
            wait_seconds: decision.wait.ceil_secs(),
        }
    }
}

impl Exchange<'_> {
    /// Returns the response for a request that a quota has refused.
    pub(super) fn refuse_over_quota(&mut self, refused: &Evaluation) -> Response<Body> {
        let policy = self.policy;
        let problem = &refused.problem();
        if refused.decision.can_never_fit() {
            return self.reject(problem);
        }
        let cache_key = CacheKey::of(refused);
        let mut cached = self.refusal_cache.0.borrow_mut();
        if let Some((cached_key, headers)) = cached.as_ref()
            && *cached_key == cache_key
        {
            self.record.outcome = RequestOutcome::Refused;
            let mut response = Response::new(problem.body(&policy.responses.errors, self.id.as_bytes()).into());
            *response.status_mut() = problem.status();
            *response.headers_mut() = headers.clone();
            return response;
        }
        let mut response = self.reject(problem);
        refused.write_headers(&self.connection_state.worker.node.engine, response.headers_mut());
        let mut headers = response.headers().clone();
        // A cloned map has no spare capacity. This placeholder lets the request id be set without a reallocation.
        headers.insert(&policy.responses.request_id, HeaderValue::from_static(""));
        *cached = Some((cache_key, headers));
        response
    }
}
