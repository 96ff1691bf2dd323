//! Forwarding in turn, with retries.

use http::{Request, Response};
use paceline::engine::{Course, terms, wants_plain_errors};
use paceline_core::classify::Classified;
use paceline_core::judge::Outcome;
use paceline_core::schedule::Step;

use super::{Exchange, leftover};
use crate::upstream::{Body, Sent};

impl Exchange<'_> {
    /// Returns the last answer, and what became of the request.
    pub(super) async fn forward_paced(&mut self, request: &Classified<'_>) -> (Response<Body>, Outcome) {
        let (policy, link) = (self.policy, self.link);
        // Read first, so that it can be sent again, and so that a slow client wastes no turn.
        match leftover::within(policy.server.client_timeout, self.body.read_up_to(policy.server.max_body)).await {
            Some(Ok(())) => {}
            _ => return (self.refuse(&leftover::incomplete_body()), Outcome::NotSent),
        }
        let node = &link.worker.node;
        let terms = terms(request, &self.head.method, &self.head.headers, self.body.whole().map(|bytes| bytes.len()));
        let mut course =
            Course::under_policy(&node.turns, request, &node.enforcer.plans, self.head.method.clone(), terms);
        wants_plain_errors(&course.claim, &mut self.head.headers);
        let (head, mut body) = self.outgoing().into_parts();

        let mut last = None;
        let (sent, turn) = loop {
            let mut turn = match (course.turn().await, last.take()) {
                (Ok(turn), _) => turn,
                (Err(_), Some(sent)) => break (sent, None),
                (Err(refusal), None) => {
                    self.body = body;
                    return (self.refuse(&refusal.problem()), Outcome::NotSent);
                }
            };
            let body = body.whole().cloned().map_or_else(|| std::mem::take(&mut body), Body::from);
            let request = Request::from_parts(head.clone(), body);
            let sent = Sent::in_turn(&link.worker.pool, request, &mut turn, &policy.upstream, Some(link)).await;
            match course.settle(&mut turn, sent.attempt()).0 {
                Step::Retry(_) => last = Some(sent),
                Step::Done | Step::GiveUp(_) => break (sent, Some(turn)),
            }
        };
        (self.pass_on(sent.answer, request).map(|body| body.holding(turn)), course.attempts.outcome)
    }
}
