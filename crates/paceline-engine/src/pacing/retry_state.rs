//! This module is the retry driver. The driver waits for a turn, makes an attempt, judges the result, and repeats while
//! the retry policy allows.
//!
//! Transports differ only in their [`Sender`], so they all retry by the same rules. A retry waits for a turn as a first
//! attempt does, so retries never exceed the paced limits.

use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderValue, Method, Response};
use paceline_core::answer::AnswerHead;
use paceline_core::claim::Claim;
use paceline_core::classify::Classified;
use paceline_core::headers::RequestPreferences;
use paceline_core::judge::{Attempt, Judge, Judgement, Outcome, Retries};
use paceline_core::plans::PlanSource;
use paceline_core::policy::Side;
use paceline_core::schedule::{Attempts, Class, RetryPolicy, Step, TurnRefusal};

use super::{Turn, Turns};
use crate::meter::{self, Meter};
use crate::{Body, BodyObserver, Engine};

/// The most bytes of an error's body that are read to find the error code.
pub const MAX_ERROR_BODY: usize = 64 << 10;

/// Builds a request's retry policy from the policy file and the request's own headers. `body` is the body's size, or
/// `None` if the body is streamed and so can be sent only once.
pub fn retry_policy(request: &Classified, method: &Method, headers: &HeaderMap, body: Option<usize>) -> RetryPolicy {
    let policy = request.policy;
    let route = request.route;
    let preferences = RequestPreferences::read(headers);
    // Only the caller's side retries throttles and unknown outcomes. A gateway's client has its own retries, and two
    // layers of retries multiply.
    let is_caller = policy.side == Side::Caller;
    let header_bytes: usize = headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    RetryPolicy {
        class: Class::Direct,
        urgency: route.urgency(preferences),
        retries: Retries {
            throttled: is_caller && route.retry_throttled,
            unknown: is_caller && route.is_idempotent(method),
        },
        max_attempts: if body.is_some() { policy.upstream.max_attempts } else { 1 },
        max_wait: preferences.wait.map_or(policy.max_wait(), |wait| wait.min(policy.max_wait())),
        bytes: Some(header_bytes + body.unwrap_or(policy.server.max_body)),
    }
}

/// The interface through which the retry driver makes the attempts of one request on a transport.
pub trait Sender {
    /// The result of an attempt: a response, an error, or a program's own value.
    type Reply;

    /// Makes one attempt. An implementation calls [`Turn::depart`] just before writing, and buffers the prefix of the
    /// response's body if `judge` [needs the body](Judge::needs_body).
    fn send(&mut self, turn: &mut Turn, judge: Judge) -> impl Future<Output = Self::Reply>;

    /// Describes how far the attempt got. `None` means that the sender chose to make no attempt, and that `reply` is
    /// final.
    fn attempt(reply: &Self::Reply) -> Option<Attempt<'_>>;

    /// Waits for `turn`, or returns `None` if the request is abandoned first. The default suits a sender whose requests
    /// are abandoned only by dropping their futures.
    fn unless_abandoned<T>(&mut self, turn: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
        async { Some(turn.await) }
    }

    /// Receives the judgement of each attempt, before any further attempt.
    fn on_judged(&mut self, _judgement: &Judgement) -> impl Future<Output = ()> {
        async {}
    }
}

/// Why a request got no attempt at all.
pub enum NoReply {
    /// The scheduler refused the request a turn.
    Refused(TurnRefusal),
    /// The sender abandoned the request during the wait for a turn.
    Abandoned,
}

/// The state of one request between its attempts.
pub struct RetryState<'c> {
    turns: &'c Turns,
    /// The request's claim, under the plans that were in force at its last turn.
    pub claim: Claim<'c>,
    /// The request's attempts so far.
    pub attempts: Attempts,
    /// The classified request and its engine, or `None` if a program supplied the limits without a policy.
    under_policy: Option<(&'c Classified<'c>, &'c Engine)>,
    method: Option<Method>,
}

impl Engine {
    /// Begins to pace a request by its route's `pace` quotas.
    pub fn pace<'c>(
        &'c self,
        request: &'c Classified<'c>,
        method: Method,
        retry_policy: RetryPolicy,
    ) -> RetryState<'c> {
        let claim = self.paced_claim(request);
        RetryState {
            under_policy: Some((request, self)),
            ..RetryState::new(&self.turns, claim, Some(method), retry_policy)
        }
    }

    fn paced_claim<'c>(&self, request: &Classified<'c>) -> Claim<'c> {
        self.claim(request, &request.route.pace).capped()
    }
}

impl<'c> RetryState<'c> {
    /// Begins to pace a claim that no change of plan affects. `method` is used only in the log.
    pub fn new(turns: &'c Turns, claim: Claim<'c>, method: Option<Method>, retry_policy: RetryPolicy) -> Self {
        Self { turns, claim, attempts: Attempts::new(retry_policy, turns.next_arrival()), under_policy: None, method }
    }

    /// The classified request, if the request is paced under a policy.
    pub fn request(&self) -> Option<&'c Classified<'c>> {
        self.under_policy.map(|(request, _)| request)
    }

    /// The judge of the request's attempts.
    pub fn judge(&self) -> Judge<'_, 'c> {
        Judge { claim: &self.claim, policy: self.request().map(|request| request.policy) }
    }

    /// Narrows `Accept-Encoding` so that the response's body can be read. If a quota recognises throttles by their
    /// bodies, the response is requested uncompressed, because the judge sees only the body's first bytes.
    pub fn negotiate_encoding(&self, headers: &mut HeaderMap) {
        let mut rules = self.claim.parts.iter().filter_map(|part| part.limit_set.throttled_by.as_ref());
        if rules.any(|rule| rule.reads_bodies()) && headers.contains_key(ACCEPT_ENCODING) {
            headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        meter::negotiate_encoding(&self.claim, headers);
    }

    /// Makes attempts until an attempt is final or the retry policy allows no more. Returns the last reply, with its
    /// turn if the turn is still in flight. The caller should pass that turn to [`RetryState::hold`].
    pub async fn run<S: Sender>(&mut self, sender: &mut S) -> Result<(S::Reply, Option<Turn>), NoReply> {
        let mut last_reply = None;
        loop {
            let granted = sender.unless_abandoned(self.turn()).await;
            let mut turn = match (granted, last_reply.take()) {
                (Some(Ok(turn)), _) => turn,
                // A retry got no turn, so the previous attempt's reply is final.
                (_, Some(reply)) => return Ok((reply, None)),
                (Some(Err(refusal)), None) => return Err(NoReply::Refused(refusal)),
                (None, None) => return Err(NoReply::Abandoned),
            };
            let reply = sender.send(&mut turn, self.judge()).await;
            let Some(attempt) = S::attempt(&reply) else { return Ok((reply, None)) };
            let (step, judgement) = self.settle(&mut turn, attempt);
            let is_final = !matches!(step, Step::Retry(_));
            if let Attempt::Answered { head, body } = attempt
                && !is_final
            {
                // The response will be discarded, so the turn is settled now, by the prefix that was buffered.
                self.meter(&mut turn, head).on_data(body);
            }
            sender.on_judged(&judgement).await;
            if is_final {
                return Ok((reply, Some(turn)));
            }
            last_reply = Some(reply);
        }
    }

    /// Keeps `turn` in flight until the last byte of the response `answer`, and settles the turn by that response.
    pub fn hold<B: http_body::Body>(&self, turn: Turn, answer: &mut Response<Body<B>>) {
        let meter = Meter::new(turn, &self.claim, AnswerHead::of(answer), |_, _| {});
        answer.body_mut().observe(meter);
    }

    /// Creates the meter that settles `turn` by a response, for a caller that reads the response's body itself.
    pub fn meter<'t>(&self, turn: &'t mut Turn, head: AnswerHead) -> Meter<&'t mut Turn> {
        Meter::new(turn, &self.claim, head, |_, _| {})
    }

    /// Waits out any backoff, and then waits for the next turn. This is the first step of [`RetryState::run`]. The
    /// drain calls the steps directly, because its messages wait in the queue's store between attempts.
    pub async fn turn(&mut self) -> Result<Turn, TurnRefusal> {
        if self.attempts.made > 0 {
            self.refresh_claim();
        }
        let turn = self.turns.take(&self.claim, |now| self.attempts.ask(now)).await?;
        self.attempts.granted(self.turns.now().mono);
        Ok(turn)
    }

    /// Judges an attempt, lets the scheduler learn from the judgement, and decides whether to retry. This is the second
    /// step of [`RetryState::run`].
    pub fn settle(&mut self, turn: &mut Turn, attempt: Attempt) -> (Step, Judgement) {
        let judgement = self.judge().judge(attempt, self.turns.now().wall);
        if matches!(attempt, Attempt::NotSent) {
            turn.cancel();
        }
        self.follow_advertised_plan(&judgement);
        turn.learn(&judgement);
        let step = self.attempts.settle(&judgement, fastrand::u64(..), self.turns.now().mono);
        if judgement.throttle.is_some() || step != Step::Done {
            self.log(&judgement, step);
        }
        (step, judgement)
    }

    /// Rebuilds the claim, because the plans may have changed since the claim was built.
    fn refresh_claim(&mut self) {
        if let Some((request, engine)) = self.under_policy {
            self.claim = engine.paced_claim(request);
        }
    }

    /// Moves the request's key to another plan, if the upstream's headers advertise the limits of that plan.
    fn follow_advertised_plan(&mut self, judgement: &Judgement) {
        let Some((request, Engine { plans, .. })) = self.under_policy else { return };
        if request.policy.plans.is_empty() {
            return;
        }
        let implied = judgement.report.limits.iter().find_map(|limit| request.plan_advertised(&self.claim, limit));
        let Some((key, plan)) = implied else { return };
        let Some(value) = request.value(key) else { return };
        let key = &request.policy.keys[key].name;
        if plans.read().get(PlanSource::Upstream, key, value) != plan {
            plans.write().set(PlanSource::Upstream, key, value, plan);
            tracing::info!(key, plan = plan.unwrap_or("none"), "the upstream advertises the limits of another plan");
        }
        self.refresh_claim();
        self.turns.with(|scheduler, now| scheduler.update_limits(&self.claim, now));
    }

    /// Logs a throttled or failed attempt. The line names the route's pattern and never the path, because a path may
    /// hold a key or a phone number.
    #[cold]
    fn log(&self, judgement: &Judgement, step: Step) {
        let what = match judgement.outcome {
            _ if judgement.throttle.is_some() => "throttled",
            Outcome::NotSent => "not sent",
            _ => "outcome unknown",
        };
        let next = if let Step::Retry(wait) = step { format!("retrying in {wait}") } else { "not retrying now".into() };
        tracing::warn!(
            route = self.request().map(|request| request.route.pattern.as_str()),
            method = self.method.as_ref().map(Method::as_str),
            status = judgement.status.map(|status| status.as_u16()),
            code = judgement.code.as_deref(),
            requestId = judgement.request_id.as_deref(),
            attempt = self.attempts.made,
            "{what}; {next}"
        );
    }
}
