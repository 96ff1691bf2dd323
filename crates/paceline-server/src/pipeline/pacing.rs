//! Forwarding in turn, with retries.

use http::{Request, Response};
use paceline::engine::{Course, terms, wants_plain_errors};
use paceline_core::classify::{Account, Classified};
use paceline_core::judge::Outcome;
use paceline_core::problem::{Kind, Problem};
use paceline_core::schedule::Step;

use super::{Exchange, with_outcome};
use crate::upstream::{Body, Sent};

impl Exchange<'_> {
    /// Returns the last answer. An error means that nothing was sent.
    pub(super) async fn forward_paced(
        &mut self,
        request: &Classified<'_>,
        account: &Account,
    ) -> Result<Response<Body>, Problem<'static>> {
        let (policy, link) = (self.policy, self.link);
        // Read first, so that it can be sent again, and so that a slow client wastes no turn.
        self.buffer().await?;
        let keyed = if policy.upstream.honours_idempotency { None } else { self.keyed(account, self.body.whole())? };
        if let Some(keyed) = &keyed
            && let Some(first) = self.first_answer(account, keyed).await
        {
            return Ok(first);
        }

        let node = &link.worker.node;
        let terms = terms(request, &self.head.method, &self.head.headers, self.body.whole().map(|bytes| bytes.len()));
        let mut course =
            Course::under_policy(&node.turns, request, &node.enforcer.plans, self.head.method.clone(), terms);
        wants_plain_errors(&course.claim, &mut self.head.headers);
        let (head, mut body) = self.outgoing().into_parts();
        let (mut last, mut recorded) = (None, None);
        let (sent, turn) = loop {
            let turn = match &self.hung_up {
                Some(hung_up) => hung_up.run_until_cancelled(course.turn()).await,
                None => Some(course.turn().await),
            };
            let mut turn = match (turn, last.take()) {
                (Some(Ok(turn)), _) => turn,
                (_, Some(sent)) => break (sent, None),
                (None, None) => return Err(Problem::new(Kind::RequestTimeout, "The caller has hung up.")),
                (Some(Err(refusal)), None) => {
                    self.body = body;
                    return Ok(with_outcome(self.turn_away(&refusal.problem()), Outcome::NotSent));
                }
            };
            // Only now, so that a crash while it waits leaves the key free.
            if let Some(keyed) = keyed.as_ref().filter(|_| recorded.is_none()) {
                if let Some(first) = self.record_key(account, keyed).await {
                    return Ok(first);
                }
                recorded = Some(keyed);
            }

            let body = body.whole().cloned().map_or_else(|| std::mem::take(&mut body), Body::from);
            let sent = Sent::in_turn(
                &link.worker.pool,
                Request::from_parts(head.clone(), body),
                &mut turn,
                &policy.upstream,
                link,
            )
            .await;
            let (step, judgement) = course.settle(&mut turn, sent.attempt());
            let had_no_effect = match course.attempts.outcome {
                Outcome::NotSent => true,
                Outcome::Refused => judgement.throttle.is_none() || request.route.retry_throttled,
                Outcome::Succeeded | Outcome::Unknown => false,
            };
            if let Some(keyed) = recorded.take_if(|_| had_no_effect) {
                self.free_key(keyed).await;
            }
            match step {
                Step::Retry(_) => last = Some(sent),
                Step::Done | Step::GiveUp(_) => break (sent, Some(turn)),
            }
        };

        self.record.paced(&course);
        let mut response = with_outcome(self.pass_on(sent.answer), course.attempts.outcome);
        // Before the answer is kept, so that a repeat does not show it.
        node.enforcer.take_plan(request, &account.name, response.headers_mut());
        if response.status().is_success() {
            self.learn_business(request, account, head.uri.path(), &mut response).await;
        }
        if let Some(keyed) = recorded {
            self.keep_answer(account, keyed, &mut response).await;
        }
        Ok(response.map(|body| body.holding(turn)))
    }
}
