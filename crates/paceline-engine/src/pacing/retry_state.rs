//! The retry driver: wait for a turn, make an attempt, judge it, and perhaps wait for another turn.

use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderValue, Method, Response};
use paceline_core::answer::AnswerHead;
use paceline_core::claim::Claim;
use paceline_core::classify::Classified;
use paceline_core::headers::RequestPreferences;
use paceline_core::judge::{Attempt, Judge, Judgement, Outcome, Retries};
use paceline_core::plans::Source;
use paceline_core::policy::Side;
use paceline_core::schedule::{Attempts, Class, RetryPolicy, Step, TurnRefusal};

use super::{Turn, Turns};
use crate::meter::{self, Meter};
use crate::{Body, BodyObserver, Engine};

/// How much of an error's body is read to find its code.
pub const MAX_ERROR_BODY: usize = 64 << 10;

/// The terms that the policy and the request's own headers set. `body` is its size, or `None` if it is streamed.
pub fn retry_policy(request: &Classified, method: &Method, headers: &HeaderMap, body: Option<usize>) -> RetryPolicy {
    let (policy, route, preferences) = (request.policy, request.route, RequestPreferences::read(headers));
    // A gateway's client has retries of its own, and two layers of them multiply.
    let is_caller = policy.side == Side::Caller;
    let head: usize = headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    RetryPolicy {
        class: Class::Direct,
        urgency: route.urgency(preferences),
        retries: Retries {
            throttled: is_caller && route.retry_throttled,
            unknown: is_caller && route.is_idempotent(method),
        },
        max_attempts: if body.is_some() { policy.upstream.max_attempts } else { 1 },
        max_wait: preferences.wait.map_or(policy.max_wait(), |wait| wait.min(policy.max_wait())),
        bytes: Some(head + body.unwrap_or(policy.server.max_body)),
    }
}

/// The way by which a transport makes the attempts of one request.
pub trait Sender {
    /// What an attempt gives: a response, an error, or a program's own value.
    type Reply;

    /// Makes one attempt. It calls [`Turn::depart`] just before it writes, and reads the beginning of the answer's body if
    /// `judge` [needs that](Judge::needs_body).
    fn send(&mut self, turn: &mut Turn, judge: Judge) -> impl Future<Output = Self::Reply>;

    /// How far the attempt got. `None` if the sender had a reason to make none, and then its reply is final.
    fn attempt(reply: &Self::Reply) -> Option<Attempt<'_>>;

    /// Waits for `turn`, unless the request is abandoned first. A sender that is simply dropped then needs no more.
    fn unless_abandoned<T>(&mut self, turn: impl Future<Output = T>) -> impl Future<Output = Option<T>> {
        async { Some(turn.await) }
    }

    /// Is told how an attempt was judged, before any further one.
    fn on_judged(&mut self, _judgement: &Judgement) -> impl Future<Output = ()> {
        async {}
    }
}

/// Why a request got no attempt at all.
pub enum NoReply {
    /// The scheduler gave it no turn.
    Refused(TurnRefusal),
    /// Its sender abandoned it while it waited.
    Abandoned,
}

/// The state of one request between its attempts.
pub struct RetryState<'c> {
    turns: &'c Turns,
    /// Its claim, under the plans in force at its last turn.
    pub claim: Claim<'c>,
    /// Its attempts so far.
    pub attempts: Attempts,
    /// The request and its engine, unless a program has given the limits itself.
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
    /// For a claim that never changes.
    pub fn new(turns: &'c Turns, claim: Claim<'c>, method: Option<Method>, retry_policy: RetryPolicy) -> Self {
        Self { turns, claim, attempts: Attempts::new(retry_policy, turns.next_arrival()), under_policy: None, method }
    }

    /// The request, if it is paced under a policy.
    pub fn request(&self) -> Option<&'c Classified<'c>> {
        self.under_policy.map(|(request, _)| request)
    }

    /// The judge of its attempts.
    pub fn judge(&self) -> Judge<'_, 'c> {
        Judge { claim: &self.claim, policy: self.request().map(|request| request.policy) }
    }

    /// Asks for an answer whose body can be read. One that could be a throttle is judged by its first bytes, and so is
    /// asked for uncompressed.
    pub fn negotiate_encoding(&self, headers: &mut HeaderMap) {
        let mut rules = self.claim.parts.iter().filter_map(|part| part.limit_set.throttled_by.as_ref());
        if rules.any(|rule| rule.reads_bodies()) && headers.contains_key(ACCEPT_ENCODING) {
            headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        meter::negotiate_encoding(&self.claim, headers);
    }

    /// Makes attempts until one is final, or the terms allow no more. Returns the last reply, with its turn if that is
    /// still in flight. The turn is to be given to [`RetryState::hold`].
    pub async fn run<S: Sender>(&mut self, sender: &mut S) -> Result<(S::Reply, Option<Turn>), NoReply> {
        let mut last = None;
        loop {
            let mut turn = match (sender.unless_abandoned(self.turn()).await, last.take()) {
                (Some(Ok(turn)), _) => turn,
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
                self.meter(&mut turn, head).on_data(body);
            }
            sender.on_judged(&judgement).await;
            if is_final {
                return Ok((reply, Some(turn)));
            }
            last = Some(reply);
        }
    }

    /// Keeps `turn` in flight until the last byte of its answer, and settles it by that answer.
    pub fn hold<B: http_body::Body>(&self, turn: Turn, answer: &mut Response<Body<B>>) {
        let meter = Meter::new(turn, &self.claim, AnswerHead::of(answer), |_, _| {});
        answer.body_mut().observe(meter);
    }

    /// The meter that settles `turn` by an answer, for whoever reads that answer's body itself.
    pub fn meter<'t>(&self, turn: &'t mut Turn, head: AnswerHead) -> Meter<&'t mut Turn> {
        Meter::new(turn, &self.claim, head, |_, _| {})
    }

    /// The first step of [`RetryState::run`]: waits for the next turn, and before it for any backoff. The drain takes the
    /// steps itself, because it spends the time between attempts in its store.
    pub async fn turn(&mut self) -> Result<Turn, TurnRefusal> {
        if self.attempts.made > 0 {
            self.refresh_claim();
        }
        let turn = self.turns.take(&self.claim, |now| self.attempts.ask(now)).await?;
        self.attempts.granted(self.turns.now().mono);
        Ok(turn)
    }

    /// The second step: judges an attempt, learns from it, and says what follows.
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

    fn refresh_claim(&mut self) {
        if let Some((request, engine)) = self.under_policy {
            self.claim = engine.paced_claim(request);
        }
    }

    fn follow_advertised_plan(&mut self, judgement: &Judgement) {
        let Some((request, Engine { plans, .. })) =
            self.under_policy.filter(|(request, _)| !request.policy.plans.is_empty())
        else {
            return;
        };
        let implied = judgement.report.limits.iter().find_map(|limit| request.plan_advertised(&self.claim, limit));
        let Some((key, plan, value)) = implied.and_then(|(key, plan)| Some((key, plan, request.value(key)?))) else {
            return;
        };
        let key = &request.policy.keys[key].name;
        if plans.read().get(Source::Upstream, key, value) != plan {
            plans.write().set(Source::Upstream, key, value, plan);
            tracing::info!(key, plan = plan.unwrap_or("none"), "the upstream advertises the limits of another plan");
        }
        self.refresh_claim();
        self.turns.with(|scheduler, now| scheduler.relimit(&self.claim, now));
    }

    /// Names the route's pattern, never the path: a path may hold a key or a phone number.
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
