//! The keyed pacer.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use paceline_core::claim::{Allowance, Claim, Owner};
use paceline_core::headers::{Dialect, Report};
use paceline_core::judge::{Judgement, Outcome, Retries, Throttle};
use paceline_core::limit::{InvalidLimit, Limit};
use paceline_core::policy::Policy;
use paceline_core::schedule::{Bounds, Class, Refusal, Step, Terms};
use paceline_core::time::Span;

use super::{Course, Turn, Turns};
use crate::limits::Limits;

/// Holds calls until their key has room, in order of urgency and arrival. Clones share one quota.
///
/// It spreads calls evenly, and when told of throttles it slows down and finds the real limit.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// use paceline::{Pacer, Tried};
///
/// let pacer = Pacer::builder().limit("80/s".parse()?).build()?;
/// let answer = pacer.run("+15550100001", || async { Tried::Done("sent") }).await?;
/// assert_eq!(answer, "sent");
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Pacer(Arc<Shared>);

struct Shared {
    turns: Turns,
    limits: Limits,
    max_wait: Span,
    max_attempts: u32,
}

impl Pacer {
    /// Starts a pacer with no limits. One that is given none learns from throttles alone.
    pub fn builder() -> PacerBuilder {
        let defaults = Policy::learning();
        let (bounds, max_wait, max_attempts) =
            (Bounds::of(&defaults), defaults.max_wait(), defaults.upstream.max_attempts);
        PacerBuilder { limits: Vec::new(), bounds, max_wait, max_attempts }
    }

    /// A pacer for one quota of a policy, if it has that quota, within the policy's `[upstream]` bounds. A key is a
    /// value of the last key in the quota's `per`.
    pub fn from_policy(policy: Policy, quota: &str) -> Option<Self> {
        let policy = policy.for_caller();
        let (bounds, max_wait, max_attempts) = (Bounds::of(&policy), policy.max_wait(), policy.upstream.max_attempts);
        let limits = Limits::of_quota(policy, quota)?;
        Some(Self(Arc::new(Shared { turns: Turns::new(bounds), limits, max_wait, max_attempts })))
    }

    /// Shares its rate, its pauses and what it learns with every pacer that uses a store of the same name.
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn shared(self, store: crate::redis::Store) -> Self {
        self.share(store);
        self
    }

    #[cfg(feature = "redis")]
    pub(crate) fn share(&self, store: crate::redis::Store) {
        self.0.turns.share(store);
    }

    /// Waits for one turn. Dropping the future gives up the place in line, at no charge.
    pub async fn turn<'k>(&self, call: impl Into<Call<'k>>) -> Result<Turn, NoTurn> {
        let mut turn = self.course(call.into(), None, |_| {}).turn().await?;
        turn.depart();
        Ok(turn)
    }

    /// Makes a call in its turn, and again when that is safe and worth it. Returns the last attempt's value.
    pub async fn run<'k, T, F>(&self, call: impl Into<Call<'k>>, mut attempt: impl FnMut() -> F) -> Result<T, NoTurn>
    where
        F: Future<Output = Tried<T>>,
    {
        let (mut course, mut last) = (self.course(call.into(), None, |_| {}), None);
        loop {
            let mut turn = match course.turn().await {
                Ok(turn) => turn,
                Err(refusal) => return last.ok_or(refusal.into()),
            };
            turn.depart();
            let (value, judgement) = attempt().await.judge();
            match course.settle_judged(&mut turn, &judgement, None) {
                Step::Retry(_) => last = Some(value),
                Step::Done | Step::GiveUp(_) => return Ok(value),
            }
        }
    }

    pub(crate) fn course(&self, call: Call, method: Option<Method>, adjust: impl FnOnce(&mut Terms)) -> Course<'_> {
        let Shared { turns, limits, max_wait, max_attempts } = &*self.0;
        let part = limits.part(call.key);
        let claim =
            Claim { cost: call.cost, owner: Owner::named(&part.key, true), parts: [part].into_iter().collect() };
        let retries = Retries { throttled: true, unknown: call.idempotent };
        let mut terms = Terms {
            class: Class::Direct,
            urgency: call.urgency,
            retries,
            max_attempts: *max_attempts,
            max_wait: *max_wait,
            bytes: Some(0),
        };
        adjust(&mut terms);
        Course::new(turns, claim, method, terms)
    }
}

/// Sets up a [`Pacer`].
#[must_use]
pub struct PacerBuilder {
    limits: Vec<Limit>,
    bounds: Bounds,
    max_wait: Span,
    max_attempts: u32,
}

impl PacerBuilder {
    /// Adds one of the upstream's limits.
    pub fn limit(mut self, limit: Limit) -> Self {
        self.limits.push(limit);
        self
    }

    /// How long a call may wait for turns in all, 30 seconds by default.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait: max_wait.into(), ..self }
    }

    /// The most attempts for one call, 5 by default.
    pub fn max_attempts(self, max_attempts: u32) -> Self {
        Self { max_attempts, ..self }
    }

    /// The most calls in flight over all keys, 4,096 by default.
    pub fn max_in_flight(self, max_in_flight: u32) -> Self {
        Self { bounds: Bounds { max_in_flight, ..self.bounds }, ..self }
    }

    /// The most calls waiting, 10,000 by default. Past it, the key with most loses its last in line.
    pub fn max_held(self, max_held: usize) -> Self {
        Self { bounds: Bounds { max_held, ..self.bounds }, ..self }
    }

    /// Checks the limits.
    pub fn build(self) -> Result<Pacer, InvalidLimit> {
        let Self { limits, bounds, max_wait, max_attempts } = self;
        let limits = Limits::Fixed(Allowance::new("default", &["key"], limits, Dialect::default())?.into());
        Ok(Pacer(Arc::new(Shared { turns: Turns::new(bounds), limits, max_wait, max_attempts })))
    }
}

/// A call to be paced. A plain `&str` is a call with that key and the defaults.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Call<'k> {
    key: &'k str,
    cost: u32,
    urgency: u8,
    idempotent: bool,
}

impl<'k> Call<'k> {
    /// A call that counts under `key`.
    pub fn new(key: &'k str) -> Self {
        Self { key, cost: 1, urgency: 3, idempotent: false }
    }

    /// The units that it takes, 1 by default.
    pub fn cost(self, cost: u32) -> Self {
        Self { cost, ..self }
    }

    /// From 0, which goes first, to 7; 3 by default.
    pub fn urgency(self, urgency: u8) -> Self {
        Self { urgency, ..self }
    }

    /// Says that making it twice is harmless, so that it is retried after [`Tried::Unknown`] too.
    pub fn idempotent(self) -> Self {
        Self { idempotent: true, ..self }
    }
}

impl<'k> From<&'k str> for Call<'k> {
    fn from(key: &'k str) -> Self {
        Self::new(key)
    }
}

/// How an attempt went, with the value to return if it is the last.
#[derive(Clone, Copy, Debug)]
pub enum Tried<T> {
    /// It succeeded, or failed for good.
    Done(T),
    /// The upstream said to slow down, and perhaps how long to wait. It is retried.
    Throttled(T, Option<Duration>),
    /// It certainly did not reach the upstream. It is retried.
    NotSent(T),
    /// It may have had its effect. Only an [idempotent](Call::idempotent) call is retried.
    Unknown(T),
}

impl<T> Tried<T> {
    fn judge(self) -> (T, Judgement) {
        match self {
            Self::Done(value) => (value, Judgement::bare(Outcome::Succeeded)),
            Self::NotSent(value) => (value, Judgement::bare(Outcome::NotSent)),
            Self::Unknown(value) => (value, Judgement::bare(Outcome::Unknown)),
            Self::Throttled(value, wait) => {
                let report = Report { retry_after: wait.map(Into::into), ..Report::default() };
                (value, Judgement { throttle: Some(Throttle::default()), report, ..Judgement::bare(Outcome::Refused) })
            }
        }
    }
}

/// A call was not made: it could not go within `max_wait`, too many were waiting, or a shared store denied it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("no turn for this call; try again in {retry_after:?}")]
#[non_exhaustive]
pub struct NoTurn {
    /// When it may be worth asking again.
    pub retry_after: Duration,
}

impl From<Refusal> for NoTurn {
    fn from(refusal: Refusal) -> Self {
        Self { retry_after: refusal.retry_after.into() }
    }
}
