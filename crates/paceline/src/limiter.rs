//! The keyed limiter.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use paceline_core::claim::{Allowance, Owner, Part};
use paceline_core::classify::MAX_VALUE;
use paceline_core::decision::Decision;
use paceline_core::headers::{self, Dialect};
use paceline_core::limit::{InvalidLimit, Limit};
use paceline_core::policy::Policy;

use crate::Clock;
use crate::counters::{ClaimRef, Counters, Permit};
use crate::limits::Limits;
#[cfg(feature = "redis")]
use crate::redis::{Store, Unreachable};

/// Counts each key against the same limits, all or nothing. Clones share the counts.
///
/// Keys that are whole again are dropped by themselves, and a key in use is never evicted.
#[derive(Clone)]
pub struct Limiter(Arc<Shared>);

struct Shared {
    counters: Counters,
    dialect: Dialect,
    limits: Limits,
}

/// All keys have one owner, so at `max_keys` every new one is refused.
const OWNER: Owner = Owner { slot: 0, proven: true };

impl Limiter {
    /// Starts a limiter with no limits.
    pub fn builder() -> LimiterBuilder {
        let name = "default".into();
        LimiterBuilder {
            name,
            limits: Vec::new(),
            max_keys: 5_000_000,
            dialect: Dialect::default(),
            clock: Clock::default(),
        }
    }

    /// A limiter for one quota of a policy, if it has that quota. A key is a value of the last key in the quota's
    /// `per`: its `format` and `[assign]` apply.
    pub fn from_policy(policy: Policy, quota: &str) -> Option<Self> {
        let (counters, dialect) = (Counters::new(policy.server.max_keys, Clock::default()), policy.responses.headers);
        Some(Self(Arc::new(Shared { counters, dialect, limits: Limits::of_quota(policy, quota)? })))
    }

    /// Takes one unit for `key`.
    #[inline]
    pub fn check(&self, key: &str) -> Verdict<'_> {
        self.check_cost(key, 1)
    }

    /// Takes `cost` units for `key`. A cost that can never fit is refused with a wait of thousands of years.
    #[inline]
    pub fn check_cost(&self, key: &str, cost: u32) -> Verdict<'_> {
        let prepared;
        let (allowance, key) = match &self.0.limits {
            Limits::Fixed(allowance) if key.len() <= MAX_VALUE => (allowance, key),
            limits => {
                prepared = limits.part(key);
                (prepared.allowance, prepared.key.as_str())
            }
        };
        let (decision, permit) =
            self.0.counters.take_ref(ClaimRef { cost, owner: OWNER, parts: &[Part { allowance, key }] });
        Verdict { limiter: &self.0, allowance, decision, permit }
    }

    /// How many keys it holds now.
    pub fn keys(&self) -> usize {
        self.0.counters.keys()
    }
}

/// A [`Limiter`] whose counts are shared with other nodes.
#[cfg(feature = "redis")]
#[derive(Clone)]
pub struct SharedLimiter(Limiter, Store);

#[cfg(feature = "redis")]
impl Limiter {
    /// Counts in `store`, together with every limiter that uses one of the same name.
    pub fn shared(self, store: Store) -> SharedLimiter {
        SharedLimiter(self, store)
    }
}

#[cfg(feature = "redis")]
impl SharedLimiter {
    /// Takes one unit for `key`.
    pub async fn check(&self, key: &str) -> Result<Verdict<'_>, Unreachable> {
        self.check_cost(key, 1).await
    }

    /// Takes `cost` units for `key`.
    pub async fn check_cost(&self, key: &str, cost: u32) -> Result<Verdict<'_>, Unreachable> {
        let Self(Limiter(limiter), store) = self;
        let part = limiter.limits.part(key);
        let (allowance, claim) =
            (part.allowance, paceline_core::claim::Claim { cost, owner: OWNER, parts: [part].into_iter().collect() });
        let (decision, permit) = store.take(&limiter.counters, &claim).await?;
        Ok(Verdict { limiter, allowance, decision, permit })
    }
}

/// Sets up a [`Limiter`].
#[must_use]
pub struct LimiterBuilder {
    name: String,
    limits: Vec<Limit>,
    max_keys: usize,
    dialect: Dialect,
    clock: Clock,
}

impl LimiterBuilder {
    /// Adds a limit.
    pub fn limit(mut self, limit: Limit) -> Self {
        self.limits.push(limit);
        self
    }

    /// The quota's name in headers and errors: a letter, then letters, digits, `_` and `-`.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The most keys to hold, 5,000,000 by default. Past it, new keys are refused until others are whole again.
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { max_keys, ..self }
    }

    /// The headers that [`Verdict::write_headers`] writes.
    pub fn dialect(self, dialect: Dialect) -> Self {
        Self { dialect, ..self }
    }

    /// The clock to count by.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// Checks the limits.
    pub fn build(self) -> Result<Limiter, InvalidLimit> {
        let limits = Limits::Fixed(Allowance::new(&self.name, &["key"], self.limits, self.dialect)?.into());
        Ok(Limiter(Arc::new(Shared {
            counters: Counters::new(self.max_keys, self.clock),
            dialect: self.dialect,
            limits,
        })))
    }
}

/// A limiter's answer. Under [`Limit::in_flight`], an admitted request is in flight until this is dropped.
#[must_use]
pub struct Verdict<'l> {
    limiter: &'l Shared,
    allowance: &'l Arc<Allowance>,
    pub(crate) decision: Decision<'l>,
    #[cfg_attr(not(feature = "tower"), expect(dead_code, reason = "it is held for its drop"))]
    permit: Option<Permit>,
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
        self.decision.standing.map(|standing| standing.limit())
    }

    /// The units left of that limit.
    pub fn remaining(&self) -> Option<u32> {
        self.decision.standing.map(|standing| standing.remaining)
    }

    /// If admitted, the time until that limit is whole again; if refused, the wait.
    pub fn reset(&self) -> Option<Duration> {
        self.decision.standing.map(|standing| standing.reset.into())
    }

    /// Adds the `RateLimit` headers, and `Retry-After` where it applies, to a response's.
    pub fn write_headers(&self, headers: &mut HeaderMap) {
        let now = || self.limiter.counters.clock().now().wall;
        headers::write(headers, self.limiter.dialect, &[self.allowance], &self.decision, now);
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

/// An admitting verdict that borrows nothing, for a future to keep until there is a response.
#[cfg(feature = "tower")]
pub(crate) struct Admission {
    allowance: Arc<Allowance>,
    dialect: Dialect,
    ruling: paceline_core::decision::Ruling,
    permit: Option<Permit>,
}

#[cfg(feature = "tower")]
impl From<Verdict<'_>> for Admission {
    fn from(Verdict { limiter, allowance, decision, permit }: Verdict) -> Self {
        Self { allowance: allowance.clone(), dialect: limiter.dialect, ruling: decision.detach(|_| Some(0)), permit }
    }
}

#[cfg(feature = "tower")]
impl Admission {
    pub fn write_headers(self, headers: &mut HeaderMap) -> Option<Permit> {
        let (decision, now) = (self.ruling.attach(|_| &self.allowance), || Clock::default().now().wall);
        headers::write(headers, self.dialect, &[&self.allowance], &decision, now);
        self.permit
    }
}
