//! One request's way through the pacer: a turn, an attempt, its judgement, and perhaps another turn.

use compact_str::CompactString;
use http::header::ACCEPT_ENCODING;
use http::{HeaderMap, HeaderValue, Method};
use paceline_core::claim::Claim;
use paceline_core::classify::Classified;
use paceline_core::headers::Wishes;
use paceline_core::judge::{Attempt, Judgement, Outcome, Retries};
use paceline_core::plans::{Plans, Source};
use paceline_core::policy::Side;
use paceline_core::schedule::{Attempts, Class, Refusal, Step, Terms};
use parking_lot::RwLock;

use super::{Turn, Turns};
use crate::enforcer::claim;
use crate::request_id::RequestId;

/// How much of an error's body is read to find its code.
pub const MAX_ERROR_BODY: usize = 64 << 10;

/// The terms that the policy and the request's own headers set. `body` is its size, or `None` if it is streamed.
pub fn terms(request: &Classified, method: &Method, headers: &HeaderMap, body: Option<usize>) -> Terms {
    let (policy, route, wishes) = (request.policy, request.route, Wishes::read(headers));
    // A gateway's client has retries of its own, and two layers of them multiply.
    let is_caller = policy.side == Side::Caller;
    let head: usize = headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    Terms {
        class: Class::Direct,
        urgency: wishes.urgency_on(route),
        retries: Retries {
            throttled: is_caller && route.retry_throttled,
            unknown: is_caller && route.is_idempotent(method),
        },
        max_attempts: if body.is_some() { policy.upstream.max_attempts } else { 1 },
        max_wait: wishes.wait.map_or(policy.max_wait(), |wait| wait.min(policy.max_wait())),
        bytes: Some(head + body.unwrap_or(policy.server.max_body)),
    }
}

/// Asks for an uncompressed answer where a code in its body could be a throttle.
pub fn wants_plain_errors(claim: &Claim, headers: &mut HeaderMap) {
    if claim.parts.iter().any(|part| part.allowance.throttled_by.is_some()) && headers.contains_key(ACCEPT_ENCODING) {
        headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    }
}

/// The state of one request between its attempts.
pub struct Course<'c> {
    turns: &'c Turns,
    /// Its claim, under the plans in force at its last turn.
    pub claim: Claim<'c>,
    /// Its attempts so far.
    pub attempts: Attempts,
    /// The request, and the plans that its claim is made under.
    pub under_policy: Option<(&'c Classified<'c>, &'c RwLock<Plans>)>,
    method: Option<Method>,
}

impl<'c> Course<'c> {
    /// For a claim that never changes.
    pub fn new(turns: &'c Turns, claim: Claim<'c>, method: Option<Method>, terms: Terms) -> Self {
        Self { turns, claim, attempts: Attempts::new(terms, turns.next_arrival()), under_policy: None, method }
    }

    /// For a request's claim on its route's `pace` quotas.
    pub fn under_policy(
        turns: &'c Turns,
        request: &'c Classified<'c>,
        plans: &'c RwLock<Plans>,
        method: Method,
        terms: Terms,
    ) -> Self {
        let claim = claim(request, &request.route.pace, plans);
        Self { under_policy: Some((request, plans)), ..Self::new(turns, claim, Some(method), terms) }
    }

    /// Waits for the next turn, and before it for any backoff.
    pub async fn turn(&mut self) -> Result<Turn, Refusal> {
        if self.attempts.made > 0 {
            self.reclaim();
        }
        let turn = self.turns.take(&self.claim, |now| self.attempts.ask(now)).await?;
        self.attempts.granted(self.turns.now().mono);
        Ok(turn)
    }

    /// Judges an attempt, learns from it, and says what follows.
    pub fn settle(&mut self, turn: &mut Turn, attempt: Attempt) -> (Step, Judgement) {
        let judgement = Judgement::of(attempt, &self.claim, self.turns.now().wall);
        let headers = if let Attempt::Answered { headers, .. } = attempt { Some(headers) } else { None };
        (self.settle_judged(turn, &judgement, headers), judgement)
    }

    pub(super) fn settle_judged(
        &mut self,
        turn: &mut Turn,
        judgement: &Judgement,
        headers: Option<&HeaderMap>,
    ) -> Step {
        self.follow_advertised_plan(judgement);
        turn.learn(judgement);
        let step = self.attempts.settle(judgement, fastrand::u64(..), self.turns.now().mono);
        if judgement.throttle.is_some() || step != Step::Done {
            self.log(judgement, step, headers);
        }
        step
    }

    fn reclaim(&mut self) {
        if let Some((request, plans)) = self.under_policy {
            self.claim = claim(request, &request.route.pace, plans);
        }
    }

    fn follow_advertised_plan(&mut self, judgement: &Judgement) {
        let Some((request, plans)) = self.under_policy.filter(|(request, _)| !request.policy.plans.is_empty()) else {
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
        self.reclaim();
        self.turns.with(|scheduler, now| scheduler.relimit(&self.claim, now));
    }

    /// Names the route's pattern, never the path: a path may hold a key or a phone number.
    #[cold]
    fn log(&self, judgement: &Judgement, step: Step, headers: Option<&HeaderMap>) {
        let id_header = self.under_policy.map(|(request, _)| request.policy.responses.request_id.as_str());
        let from_header = || {
            Some(CompactString::from(RequestId::given(headers?.get(id_header.unwrap_or("x-request-id"))?)?.as_str()))
        };
        let what = match judgement.outcome {
            _ if judgement.throttle.is_some() => "throttled",
            Outcome::NotSent => "not sent",
            _ => "outcome unknown",
        };
        let next = if let Step::Retry(wait) = step { format!("retrying in {wait}") } else { "not retrying now".into() };
        tracing::warn!(
            route = self.under_policy.map(|(request, _)| request.route.pattern.as_str()),
            method = self.method.as_ref().map(Method::as_str),
            status = judgement.status.map(|status| status.as_u16()),
            code = judgement.code().as_deref(),
            requestId = judgement.request_id().or_else(from_header).as_deref(),
            attempt = self.attempts.made,
            "{what}; {next}"
        );
    }
}
