//! This module is the keyed rate limiter, for programs that enforce limits without routes or HTTP.
//!
//! A [`Limiter`] decides at once and never waits. A check charges all of a key's limits or none of them.

use std::sync::Arc;

use paceline_core::claim::{Claim, LimitSet, Owner, Part};
use paceline_core::request::MAX_VALUE;
use paceline_engine::store::{Counters, OpenCharge, TakeResult};

use crate::limits::LimitSource;
#[cfg(feature = "redis")]
use crate::redis::{Store, Unreachable};
use crate::verdict::HeaderStyle;
use crate::{Clock, Dialect, InvalidLimit, Limit, Policy, Reservation, Verdict};

/// Counts each key against the same limits, all or nothing. Clones share the counts.
///
/// A key is dropped automatically once all its limits are full again. A key in use is never evicted.
#[derive(Clone)]
pub struct Limiter(Arc<LimiterState>);

struct LimiterState {
    counters: Counters,
    style: HeaderStyle,
    limits: LimitSource,
}

/// The single owner of all keys. With only one owner, every new key is refused at `max_keys`.
const OWNER: Owner = Owner { slot: 0, proven: true };

impl Limiter {
    /// Starts to build a limiter with no limits.
    pub fn builder() -> LimiterBuilder {
        LimiterBuilder {
            name: None,
            limits: Vec::new(),
            max_keys: 5_000_000,
            dialect: Dialect::default(),
            clock: Clock::default(),
        }
    }

    /// Creates a limiter for one quota of a policy, or returns `None` if the policy lacks that quota. The key of each
    /// check is a value of the last policy key in the quota's `per`, so that policy key's `format` and `[assign]`
    /// apply.
    pub fn from_policy(policy: Policy, quota: &str) -> Option<Self> {
        let max_keys = policy.0.server.max_keys;
        let dialect = policy.0.responses.headers;
        Some(Self::new(LimitSource::of_quota(policy.0, quota)?, max_keys, dialect, Clock::default()))
    }

    fn new(limits: LimitSource, max_keys: usize, dialect: Dialect, Clock(clock): Clock) -> Self {
        let counters = Counters::new(max_keys, clock.clone());
        Self(Arc::new(LimiterState { counters, style: HeaderStyle { dialect, clock }, limits }))
    }

    /// Takes one unit for `key`.
    #[inline]
    pub fn check(&self, key: &str) -> Verdict<'_> {
        self.check_cost(key, 1)
    }

    /// Takes `cost` units for `key`. A cost that can never fit is refused with a wait of thousands of years.
    #[inline]
    pub fn check_cost(&self, key: &str, cost: u32) -> Verdict<'_> {
        // The fast path borrows the key. Only a long key, or a key under a policy, is rewritten into an owned part.
        let prepared;
        let (limit_set, key) = match &self.0.limits {
            LimitSource::Fixed(limit_set) if key.len() <= MAX_VALUE => (limit_set, key),
            limits => {
                prepared = limits.part(key, cost);
                (prepared.limit_set, prepared.key.as_str())
            }
        };
        let part = Part { limit_set, key, cost, is_estimate: false };
        let (decision, permit) = self.0.counters.take_final(OWNER, part);
        Verdict { style: &self.0.style, limit_set, decision, permit }
    }

    /// Takes `cost` units for `key`, as an estimate that can be settled or cancelled later.
    ///
    /// ```
    /// let limiter = paceline::Limiter::builder().limit("1000/day".parse()?).build()?;
    ///
    /// let reservation = limiter.reserve("alice", 900);
    /// assert!(reservation.is_admitted());
    /// assert!(!limiter.check_cost("alice", 500).is_admitted());
    /// reservation.settle(42);
    /// assert!(limiter.check_cost("alice", 500).is_admitted());
    /// # Ok::<(), paceline::InvalidLimit>(())
    /// ```
    pub fn reserve(&self, key: &str, cost: u32) -> Reservation {
        let claim = self.estimate(key, cost);
        self.reservation(&claim, self.0.counters.take(&claim))
    }

    /// Builds a claim whose cost may be settled later.
    fn estimate(&self, key: &str, cost: u32) -> Claim<'_> {
        Claim::single(OWNER, Part { is_estimate: true, ..self.0.limits.part(key, cost) })
    }

    fn reservation<'l>(
        &'l self,
        claim: &Claim<'l>,
        TakeResult { decision, permit, receipt }: TakeResult<'l>,
    ) -> Reservation {
        let verdict = Verdict { style: &self.0.style, limit_set: claim.parts[0].limit_set, decision, permit };
        Reservation { verdict: verdict.into(), charge: OpenCharge::new(&self.0.counters, claim, receipt) }
    }

    /// The number of keys that the limiter holds now.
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
    /// Counts in `store`, together with the other nodes' limiters of the same [name](LimiterBuilder::name). An unnamed
    /// limiter shares its counts with the unnamed limiters that have the same limits.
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
        let claim = Claim::single(OWNER, limiter.limits.part(key, cost));
        let TakeResult { decision, permit, .. } = store.0.take(&limiter.counters, &claim).await?;
        Ok(Verdict { style: &limiter.style, limit_set: claim.parts[0].limit_set, decision, permit })
    }

    /// Takes `cost` units for `key`, as an estimate that can be settled or cancelled later.
    pub async fn reserve(&self, key: &str, cost: u32) -> Result<Reservation, Unreachable> {
        let Self(limiter, store) = self;
        let claim = limiter.estimate(key, cost);
        let taken = store.0.take(&limiter.0.counters, &claim).await?;
        Ok(limiter.reservation(&claim, taken))
    }
}

/// Sets up a [`Limiter`].
#[must_use]
pub struct LimiterBuilder {
    name: Option<String>,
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

    /// Sets the quota's name in headers, errors and a shared store: a letter, then letters, digits, `_` and `-`. A
    /// named limiter keeps its usage in a shared store when its limits change.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Sets the most keys to hold, 5,000,000 by default. At that bound, new keys are refused until other keys are full
    /// again and have been dropped.
    pub fn max_keys(self, max_keys: usize) -> Self {
        Self { max_keys, ..self }
    }

    /// Sets the dialect of the headers that [`Verdict::write_headers`] writes.
    pub fn dialect(self, dialect: Dialect) -> Self {
        Self { dialect, ..self }
    }

    /// Sets the clock to count by.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// Validates the limits and builds the limiter.
    pub fn build(self) -> Result<Limiter, InvalidLimit> {
        let limits = LimitSource::Fixed(LimitSet::keyed(self.name.as_deref(), self.limits)?.into());
        Ok(Limiter::new(limits, self.max_keys, self.dialect, self.clock))
    }
}
