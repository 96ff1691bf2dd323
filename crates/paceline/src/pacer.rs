//! The keyed pacer.

use std::sync::Arc;
use std::time::Duration;

use http::Method;
use paceline_core::claim::{Claim, LimitSet, Owner, Part};
use paceline_core::judge::{Attempt, Judge, Judgement, Retries};
use paceline_core::policy;
use paceline_core::schedule::{Bounds, Class, RetryPolicy, TurnRefusal};
use paceline_core::time::Span;
use paceline_engine::meter::Amend;
use paceline_engine::pacing::{self, NoReply, RetryState, Sender, Turns};

use crate::limits::LimitSource;
use crate::{Clock, InvalidLimit, Limit, Policy};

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
pub struct Pacer(Arc<PacerState>);

struct PacerState {
    turns: Turns,
    limits: LimitSource,
    max_wait: Span,
    max_attempts: u32,
}

impl Pacer {
    /// Starts a pacer with no limits. One that is given none learns from throttles alone.
    pub fn builder() -> PacerBuilder {
        let defaults = policy::Policy::learning();
        let (bounds, max_wait, max_attempts) =
            (Bounds::of(&defaults), defaults.max_wait(), defaults.upstream.max_attempts);
        PacerBuilder { name: None, limits: Vec::new(), clock: Clock::default(), bounds, max_wait, max_attempts }
    }

    /// A pacer for one quota of a policy, if it has that quota, within the policy's `[upstream]` bounds. A key is a
    /// value of the last key in the quota's `per`.
    pub fn from_policy(policy: Policy, quota: &str) -> Option<Self> {
        let policy = Box::new(policy.0.for_caller());
        let (bounds, max_wait, max_attempts) = (Bounds::of(&policy), policy.max_wait(), policy.upstream.max_attempts);
        let limits = LimitSource::of_quota(policy, quota)?;
        Some(Self(Arc::new(PacerState {
            turns: Turns::new(bounds, Default::default()),
            limits,
            max_wait,
            max_attempts,
        })))
    }

    /// Shares its rate, its pauses and what it learns with the other nodes' pacers of the same
    /// [name](PacerBuilder::name). One with no name shares with those that have no name and the same limits.
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn shared(self, store: crate::redis::Store) -> Self {
        self.share(store);
        self
    }

    #[cfg(feature = "redis")]
    pub(crate) fn share(&self, store: crate::redis::Store) {
        self.0.turns.share(store.0);
    }

    /// Waits for one turn. Dropping the future gives up the place in line, at no charge.
    pub async fn turn<'k>(&self, call: impl Into<Call<'k>>) -> Result<Turn, NoTurn> {
        let mut retry_state = self.retry_state(call.into(), None, |_| {});
        let mut turn = retry_state.turn().await?;
        turn.depart();
        Ok(Turn { turn, judgement: Some(Judgement::done()) })
    }

    /// Makes a call in its turn, and again when that is safe and worth it. Returns the last attempt's value.
    pub async fn run<'k, T, F>(&self, call: impl Into<Call<'k>>, attempt: impl FnMut() -> F) -> Result<T, NoTurn>
    where
        F: Future<Output = Tried<T>>,
    {
        match self.retry_state(call.into(), None, |_| {}).run(&mut ClosureSender(attempt)).await {
            Ok((tried, _)) => Ok(tried.into_value()),
            Err(NoReply::Refused(refusal)) => Err(refusal.into()),
            Err(NoReply::Abandoned) => unreachable!("a call is abandoned only by dropping it"),
        }
    }

    pub(crate) fn retry_state(
        &self,
        call: Call,
        method: Option<Method>,
        adjust: impl FnOnce(&mut RetryPolicy),
    ) -> RetryState<'_> {
        let PacerState { turns, limits, max_wait, max_attempts } = &*self.0;
        let part = Part { is_estimate: call.is_estimate, ..limits.part(call.key, call.cost) };
        let claim = Claim::single(Owner::named(&part.key, true), part);
        let retries = Retries { throttled: true, unknown: call.idempotent };
        let mut retry_policy = RetryPolicy {
            class: Class::Direct,
            urgency: call.urgency,
            retries,
            max_attempts: *max_attempts,
            max_wait: *max_wait,
            bytes: Some(0),
        };
        adjust(&mut retry_policy);
        RetryState::new(turns, claim, method, retry_policy)
    }
}

/// Sets up a [`Pacer`].
#[must_use]
pub struct PacerBuilder {
    name: Option<String>,
    limits: Vec<Limit>,
    clock: Clock,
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

    /// Its name in a shared store: a letter, then letters, digits, `_` and `-`. With a name, its usage there outlasts a
    /// change of its limits.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// The clock to pace by. Under a [manual](Clock::manual) one, turns come when it is advanced.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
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
        let Self { name, limits, clock, bounds, max_wait, max_attempts } = self;
        let limits = LimitSource::Fixed(LimitSet::keyed(name.as_deref(), limits)?.into());
        Ok(Pacer(Arc::new(PacerState { turns: Turns::new(bounds, clock.0), limits, max_wait, max_attempts })))
    }
}

/// A call to be paced. A plain `&str` is a call with that key and the defaults.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Call<'k> {
    key: &'k str,
    cost: u32,
    is_estimate: bool,
    urgency: u8,
    idempotent: bool,
}

impl<'k> Call<'k> {
    /// A call that counts under `key`.
    pub fn new(key: &'k str) -> Self {
        Self { key, cost: 1, is_estimate: false, urgency: 3, idempotent: false }
    }

    /// The units that it takes, 1 by default.
    pub fn cost(self, cost: u32) -> Self {
        Self { cost, ..self }
    }

    /// The units that it reserves, until [`Turn::settle`] or [`Tried::Used`] gives the true cost. Unlike with
    /// [`cost`](Self::cost), a call behind it is not refused early for want of units that may yet come back.
    pub fn estimate(self, cost: u32) -> Self {
        Self { cost, is_estimate: true, ..self }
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
    /// The same, and it has cost this many units in place of those that it reserved.
    Used(T, u32),
    /// The upstream said to slow down, and perhaps how long to wait. It is retried.
    Throttled(T, Option<Duration>),
    /// It certainly did not reach the upstream. Its units are given back, and it is retried.
    NotSent(T),
    /// It may have had its effect. Only an [idempotent](Call::idempotent) call is retried.
    Unknown(T),
}

impl<T> Tried<T> {
    fn into_value(self) -> T {
        let (Self::Done(value)
        | Self::Used(value, _)
        | Self::Throttled(value, _)
        | Self::NotSent(value)
        | Self::Unknown(value)) = self;
        value
    }
}

/// A program's own closure, as the retry driver's way to make attempts.
struct ClosureSender<A>(A);

impl<A: FnMut() -> F, F: Future<Output = Tried<T>>, T> Sender for ClosureSender<A> {
    type Reply = Tried<T>;

    async fn send(&mut self, turn: &mut pacing::Turn, _: Judge<'_, '_>) -> Tried<T> {
        turn.depart();
        let tried = (self.0)().await;
        if let Tried::Used(_, units) = tried {
            turn.amend(0, units);
        }
        tried
    }

    fn attempt(tried: &Tried<T>) -> Option<Attempt<'_>> {
        Some(match tried {
            Tried::Done(_) | Tried::Used(..) => Attempt::Done,
            Tried::Throttled(_, wait) => Attempt::Throttled(wait.map(Into::into)),
            Tried::NotSent(_) => Attempt::NotSent,
            Tried::Unknown(_) => Attempt::MaybeSent,
        })
    }
}

/// Leave to make one call, which is in flight until this is dropped or told how the call went.
#[must_use]
pub struct Turn {
    turn: pacing::Turn,
    /// What the pacer learns when the turn ends. A call that was not made teaches nothing.
    judgement: Option<Judgement>,
}

impl Turn {
    /// Says that the call went through and cost `actual` units. More than was reserved is a debt.
    pub fn settle(mut self, actual: u32) {
        self.turn.amend(0, actual);
    }

    /// Gives the turn's units back, because the call was not made.
    pub fn cancel(mut self) {
        self.judgement = None;
        self.turn.cancel();
    }

    /// Says that the upstream throttled the call, and perhaps how long to wait. The key pauses, and then goes more slowly
    /// until enough turns have ended without a throttle.
    pub fn throttled(mut self, retry_after: Option<Duration>) {
        self.judgement = Some(Judgement::throttled(retry_after.map(Into::into)));
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(judgement) = &self.judgement {
            self.turn.learn(judgement);
        }
    }
}

impl std::fmt::Debug for Turn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Turn").finish_non_exhaustive()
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

impl From<TurnRefusal> for NoTurn {
    fn from(refusal: TurnRefusal) -> Self {
        Self { retry_after: refusal.retry_after.into() }
    }
}
