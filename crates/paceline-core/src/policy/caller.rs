//! Adapts a provider's policy for a caller, so that one file can describe both sides of an API. The limits that the
//! provider enforces are the limits that a caller paces to.

use super::{Policy, Route};
use crate::time::Span;

/// The side from which a policy is interpreted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The API's owner, who refuses excess requests.
    Owner,
    /// A caller of the API, who delays excess requests.
    Caller,
}

/// The policy for an API whose limits must be learned.
const UNKNOWN_API: &str = r#"
auth.header = "Authorization"
upstream.idempotency = "upstream"
quotas.upstream = { per = ["account"], limits = [] }
routes."/*".pace = ["upstream"]
"#;

impl Route {
    fn pace_enforced_quotas(&mut self) {
        self.pace.retain(|quota| !self.enforce.contains(quota));
        self.pace.splice(..0, std::mem::take(&mut self.enforce));
        if let Some(fallback) = &mut self.without_shadow_keys {
            fallback.pace_enforced_quotas();
        }
    }
}

impl Policy {
    /// Converts to the caller's side, by moving each route's `enforce` quotas to the front of its `pace`.
    #[must_use]
    pub fn for_caller(mut self) -> Self {
        for route in &mut self.routes {
            route.pace_enforced_quotas();
        }
        Self { side: Side::Caller, ..self }
    }

    /// Returns the policy as `side` interprets it.
    #[must_use]
    pub fn for_side(self, side: Side) -> Self {
        if side == Side::Caller { self.for_caller() } else { self }
    }

    /// Returns a caller's policy for an API whose limits are unknown. Each credential has one quota, whose limits are
    /// learned from the responses.
    pub fn learning() -> Self {
        let mut policy = Self::parse("built-in", UNKNOWN_API, &|_| None).expect("a test loads it");
        policy.auth.detects_header = true;
        policy.for_caller()
    }

    /// Returns the longest that a request waits for a turn. The owner's default is shorter, because a gateway's clients
    /// do not expect to wait.
    pub fn max_wait(&self) -> Span {
        self.upstream.max_wait.unwrap_or(Span::secs(if self.side == Side::Owner { 5 } else { 30 }))
    }
}
