//! A limiter's answer.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use paceline_core::claim::LimitSet;
use paceline_core::decision::{Decision, OwnedDecision};
use paceline_core::headers::{self, Dialect};
use paceline_engine::Clock;
use paceline_engine::store::Permit;

use crate::Limit;

/// A limiter's answer. Under [`Limit::in_flight`], an admitted request is in flight until this is dropped.
#[must_use]
pub struct Verdict<'l> {
    pub(crate) style: &'l HeaderStyle,
    pub(crate) limit_set: &'l Arc<LimitSet>,
    pub(crate) decision: Decision<'l>,
    pub(crate) permit: Option<Permit>,
}

impl Verdict<'_> {
    /// Whether the request may go. If not, it was charged nothing.
    #[inline]
    pub fn is_admitted(&self) -> bool {
        !self.decision.refused
    }

    /// How long the same request would have to wait now.
    pub fn retry_after(&self) -> Duration {
        self.decision.wait.into()
    }

    /// If admitted, the limit with the least remaining; if refused, the one with the longest wait.
    pub fn limit(&self) -> Option<&Limit> {
        self.decision.limit_status.map(|limit_status| limit_status.limit())
    }

    /// The units left of that limit.
    pub fn remaining(&self) -> Option<u32> {
        self.decision.limit_status.map(|limit_status| limit_status.remaining)
    }

    /// If admitted, the time until that limit is whole again; if refused, the wait.
    pub fn reset(&self) -> Option<Duration> {
        self.decision.limit_status.map(|limit_status| limit_status.reset.into())
    }

    /// Adds the `RateLimit` headers, and `Retry-After` where it applies, to a response's.
    pub fn write_headers(&self, headers: &mut HeaderMap) {
        let now = || self.style.clock.now().wall;
        headers::write(headers, self.style.dialect, &[self.limit_set], &self.decision, now);
    }
}

impl std::fmt::Debug for Verdict<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        (f.debug_struct("Verdict").field("admitted", &self.is_admitted()).field("limit", &self.limit()))
            .field("remaining", &self.remaining())
            .field("retry_after", &self.retry_after())
            .finish()
    }
}

/// What it takes to write a verdict's headers.
#[derive(Clone)]
pub(crate) struct HeaderStyle {
    pub dialect: Dialect,
    pub clock: Clock,
}

/// A verdict that borrows nothing from its limiter, and so can wait for a response.
pub(crate) struct OwnedVerdict {
    style: HeaderStyle,
    limit_set: Arc<LimitSet>,
    owned_decision: OwnedDecision,
    #[cfg_attr(not(feature = "tower"), expect(dead_code, reason = "it is held for its drop"))]
    pub permit: Option<Permit>,
}

impl From<Verdict<'_>> for OwnedVerdict {
    fn from(Verdict { style, limit_set, decision, permit }: Verdict) -> Self {
        Self {
            style: style.clone(),
            limit_set: limit_set.clone(),
            owned_decision: decision.detach(|_| Some(0)),
            permit,
        }
    }
}

impl OwnedVerdict {
    /// The verdict again, without its units in flight.
    pub fn view(&self) -> Verdict<'_> {
        let decision = self.owned_decision.attach(|_| &self.limit_set);
        Verdict { style: &self.style, limit_set: &self.limit_set, decision, permit: None }
    }
}
