//! The provider's policy, as its callers must read it.

use super::{Policy, Route};
use crate::time::Span;

/// Whose side a policy is read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The API's owner, who refuses.
    Owner,
    /// A caller, who waits.
    Caller,
}

const UNKNOWN_API: &str = r#"
auth.header = "Authorization"
upstream.idempotency = "upstream"
quotas.upstream = { per = ["account"], limits = [] }
routes."/*".pace = ["upstream"]
"#;

impl Policy {
    /// What the provider enforces, a caller paces.
    #[must_use]
    pub fn for_caller(mut self) -> Self {
        for Route { enforce, pace, .. } in &mut self.routes {
            pace.retain(|quota| !enforce.contains(quota));
            pace.splice(..0, std::mem::take(enforce));
        }
        Self { side: Side::Caller, ..self }
    }

    /// The policy as one side reads it.
    #[must_use]
    pub fn read_by(self, side: Side) -> Self {
        if side == Side::Caller { self.for_caller() } else { self }
    }

    /// For the caller of an API whose limits are unknown: one quota for each credential, learned from the responses.
    pub fn learning() -> Self {
        let mut policy = Self::parse("built-in", UNKNOWN_API, &|_| None).expect("a test loads it");
        policy.auth.detects_header = true;
        policy.for_caller()
    }

    /// How long a request waits for turns. A gateway's clients do not expect to wait long.
    pub fn max_wait(&self) -> Span {
        self.upstream.max_wait.unwrap_or(Span::secs(if self.side == Side::Owner { 5 } else { 30 }))
    }
}
