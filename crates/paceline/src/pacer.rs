//! This module is the keyed pacer, which does client-side rate limiting and retries for any async call.
//!
//! Where a [`Limiter`](crate::Limiter) refuses a call, a [`Pacer`] makes the call wait. Every attempt, including a
//! retry, needs a turn from the engine's scheduler.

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

/// Holds calls until their key has capacity, and releases them in order of urgency and arrival. Clones share one quota.
///
/// A pacer spreads calls evenly. When the program reports throttles, the pacer finds the real limit by additive
/// increase and multiplicative decrease (AIMD).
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
    /// Starts to build a pacer with no limits. A pacer that is given no limits learns from throttles alone.
    pub fn builder() -> PacerBuilder {
        let defaults = policy::Policy::learning();
        PacerBuilder {
            name: None,
            limits: Vec::new(),
            clock: Clock::default(),
            bounds: Bounds::of(&defaults),
            max_wait: defaults.max_wait(),
            max_attempts: defaults.upstream.max_attempts,
        }
    }

    /// Creates a pacer for one quota of a policy, within the policy's `[upstream]` bounds, or returns `None` if the
    /// policy lacks that quota. The key of each call is a value of the last policy key in the quota's `per`.
    pub fn from_policy(policy: Policy, quota: &str) -> Option<Self> {
        let policy = Box::new(policy.0.for_caller());
        let bounds = Bounds::of(&policy);
        let max_wait = policy.max_wait();
        let max_attempts = policy.upstream.max_attempts;
        let limits = LimitSource::of_quota(policy, quota)?;
        Some(Self(Arc::new(PacerState {
            turns: Turns::new(bounds, Default::default()),
            limits,
            max_wait,
            max_attempts,
        })))
    }

    /// Shares the pacer's rate, pauses and learned limits with the other nodes' pacers of the same
    /// [name](PacerBuilder::name). An unnamed pacer shares with the unnamed pacers that have the same limits.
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

    /// Waits for one turn. Dropping the future removes the call from the wait queue, at no charge.
    pub async fn turn<'k>(&self, call: impl Into<Call<'k>>) -> Result<Turn, NoTurn> {
        let mut retry_state = self.retry_state(call.into(), None, |_| {});
        let mut turn = retry_state.turn().await?;
        turn.depart();
        Ok(Turn { turn, judgement: Some(Judgement::done()) })
    }

    /// Makes a call in its turn, and retries the call while a retry is safe and allowed. Returns the last attempt's
    /// value.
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

    /// Begins to pace `call`. `adjust` may change the retry policy, which starts from the pacer's settings.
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

    /// Sets the pacer's name in a shared store: a letter, then letters, digits, `_` and `-`. A named pacer keeps its
    /// usage in the store when its limits change.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Sets the clock to pace by. Under a [manual](Clock::manual) clock, waiting calls get their turns when the clock
    /// is advanced.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock, ..self }
    }

    /// Sets how long a call may wait for all its turns together, 30 seconds by default.
    pub fn max_wait(self, max_wait: Duration) -> Self {
        Self { max_wait: max_wait.into(), ..self }
    }

    /// Sets the most attempts for one call, 5 by default.
    pub fn max_attempts(self, max_attempts: u32) -> Self {
        Self { max_attempts, ..self }
    }

    /// Sets the most calls in flight over all keys, 4,096 by default.
    pub fn max_in_flight(self, max_in_flight: u32) -> Self {
        Self { bounds: Bounds { max_in_flight, ..self.bounds }, ..self }
    }

    /// Sets the most waiting calls, 10,000 by default. Beyond that bound, the key with the most waiting calls loses the
    /// last call in its queue.
    pub fn max_held(self, max_held: usize) -> Self {
        Self { bounds: Bounds { max_held, ..self.bounds }, ..self }
    }

    /// Validates the limits and builds the pacer.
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
    /// Creates a call that counts under `key`.
    pub fn new(key: &'k str) -> Self {
        Self { key, cost: 1, is_estimate: false, urgency: 3, idempotent: false }
    }

    /// Sets the units that the call takes, 1 by default.
    pub fn cost(self, cost: u32) -> Self {
        Self { cost, ..self }
    }

    /// Sets the units that the call reserves until [`Turn::settle`] or [`Tried::Used`] gives the true cost. Unlike with
    /// [`cost`](Self::cost), a later call is not refused early for lack of units that may still be refunded.
    pub fn estimate(self, cost: u32) -> Self {
        Self { cost, is_estimate: true, ..self }
    }

    /// Sets the call's urgency, from 0, which goes first, to 7. The default is 3.
    pub fn urgency(self, urgency: u8) -> Self {
        Self { urgency, ..self }
    }

    /// Declares that making the call twice is harmless, so that the call is also retried after [`Tried::Unknown`].
    pub fn idempotent(self) -> Self {
        Self { idempotent: true, ..self }
    }
}

impl<'k> From<&'k str> for Call<'k> {
    fn from(key: &'k str) -> Self {
        Self::new(key)
    }
}

/// The outcome of an attempt, with the value to return if no further attempt is made.
#[derive(Clone, Copy, Debug)]
pub enum Tried<T> {
    /// The attempt succeeded, or failed permanently.
    Done(T),
    /// The attempt is final, as with `Done`, and cost this many units instead of the units that were reserved.
    Used(T, u32),
    /// The upstream throttled the attempt, and may have said how long to wait. The call is retried.
    Throttled(T, Option<Duration>),
    /// The attempt certainly did not reach the upstream. Its units are refunded, and the call is retried.
    NotSent(T),
    /// The attempt may have had its effect. Only an [idempotent](Call::idempotent) call is retried.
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

/// The adapter through which the retry driver calls a program's closure.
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

/// A permit for one call. The call is in flight until the turn is dropped, settled, cancelled or marked as throttled.
#[must_use]
pub struct Turn {
    turn: pacing::Turn,
    /// The judgement that the pacer learns from when the turn ends, or `None` if the call was not made.
    judgement: Option<Judgement>,
}

impl Turn {
    /// Reports that the call went through and cost `actual` units. A cost above the reservation is a debt.
    pub fn settle(mut self, actual: u32) {
        self.turn.amend(0, actual);
    }

    /// Refunds the turn's units, because the call was not made.
    pub fn cancel(mut self) {
        self.judgement = None;
        self.turn.cancel();
    }

    /// Reports that the upstream throttled the call, with the wait that the upstream asked for, if any. The key pauses,
    /// and then runs at a lower rate until enough turns have ended without a throttle.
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

/// The error for a call that was not made: the call could not get a turn within `max_wait`, too many calls were
/// waiting, or a shared store denied the call.
#[derive(Clone, Debug, thiserror::Error)]
#[error("no turn for this call; try again in {retry_after:?}")]
#[non_exhaustive]
pub struct NoTurn {
    /// How long to wait before trying the call again.
    pub retry_after: Duration,
}

impl From<TurnRefusal> for NoTurn {
    fn from(refusal: TurnRefusal) -> Self {
        Self { retry_after: refusal.retry_after.into() }
    }
}
