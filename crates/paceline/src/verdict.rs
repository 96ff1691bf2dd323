//! This module defines the result of a limiter's check.
//!
//! A [`Verdict`] borrows from its limiter, which keeps reference counting out of a check. An [`OwnedVerdict`] is the
//! form for a verdict that must outlive the borrow.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use paceline_core::claim::LimitSet;
use paceline_core::decision::{Decision, OwnedDecision};
use paceline_core::headers::{self, Dialect};
use paceline_engine::Clock;
use paceline_engine::store::Permit;

use crate::Limit;

/// A limiter's decision on one request. Under [`Limit::in_flight`], an admitted request is in flight until its verdict
/// is dropped.
#[must_use]
pub struct Verdict<'l> {
    pub(crate) style: &'l HeaderStyle,
    pub(crate) limit_set: &'l Arc<LimitSet>,
    pub(crate) decision: Decision<'l>,
    pub(crate) permit: Option<Permit>,
}

impl Verdict<'_> {
    /// Whether the request was admitted. A refused request was charged nothing.
    #[inline]
    pub fn is_admitted(&self) -> bool {
        !self.decision.refused
    }

    /// How long the same request would have to wait now.
    pub fn retry_after(&self) -> Duration {
        self.decision.wait.into()
    }

    /// The limit that the verdict reports. For an admitted request, this is the limit with the fewest units remaining.
    /// For a refused request, it is the limit with the longest wait.
    pub fn limit(&self) -> Option<&Limit> {
        self.decision.limit_status.map(|limit_status| limit_status.limit())
    }

    /// The units left of the [reported limit](Self::limit).
    pub fn remaining(&self) -> Option<u32> {
        self.decision.limit_status.map(|limit_status| limit_status.remaining)
    }

    /// For an admitted request, the time until the [reported limit](Self::limit) is full again. For a refused request,
    /// the wait.
    pub fn reset(&self) -> Option<Duration> {
        self.decision.limit_status.map(|limit_status| limit_status.reset.into())
    }

    /// Adds the `RateLimit` headers, and `Retry-After` where that header applies, to a response's `headers`.
    pub fn write_headers(&self, headers: &mut HeaderMap) {
        let now = || self.style.clock.now().wall;
        headers::write(headers, self.style.dialect, &[self.limit_set], &self.decision, now);
    }
}

impl std::fmt::Debug for Verdict<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Verdict")
            .field("admitted", &self.is_admitted())
            .field("limit", &self.limit())
            .field("remaining", &self.remaining())
            .field("retry_after", &self.retry_after())
            .finish()
    }
}

/// The settings that are needed to write a verdict's headers.
#[derive(Clone)]
pub(crate) struct HeaderStyle {
    pub dialect: Dialect,
    pub clock: Clock,
}

/// A verdict that borrows nothing from its limiter, and so can be kept until a response arrives.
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
    /// Borrows this verdict as a [`Verdict`]. The permit for the units in flight stays here.
    pub fn view(&self) -> Verdict<'_> {
        let decision = self.owned_decision.attach(|_| &self.limit_set);
        Verdict { style: &self.style, limit_set: &self.limit_set, decision, permit: None }
    }
}
