//! This module makes the policy's `auth.verify` call, a harmless request that probes the upstream.
//!
//! The response shows whether a credential is good and whether the upstream is up, without putting a message at risk.

use std::rc::Rc;

use http::{HeaderMap, StatusCode};
use paceline_core::answer::AnswerHead;
use paceline_core::judge::{Attempt, Outcome};
use paceline_core::schedule::RetryPolicy;
use paceline_core::time::Span;
use paceline_engine::BodyObserver;
use paceline_engine::pacing::retry_policy;
use paceline_queue::drain::Verification;

use crate::node::Node;
use crate::upstream::Pool;

/// The longest wait for a turn. If the quota is spent for longer, the result is [`Verification::Throttled`].
const MAX_WAIT: Span = Span::secs(2);

impl Node {
    /// Makes the call once, paced like any other request. Returns `None` if the policy has no such call.
    pub async fn verify(&self, pool: &Rc<Pool>, account: &str, headers: &HeaderMap) -> Option<Verification> {
        let policy = self.policy.load_full();
        let request = policy.auth.verification(headers)?;
        let method = request.method().clone();
        let classified = policy.reclassify(&method, request.uri().path(), account, &[], &[]);
        let retry_policy = RetryPolicy {
            max_attempts: 1,
            max_wait: MAX_WAIT,
            ..retry_policy(&classified, &method, request.headers(), Some(0))
        };
        let mut retry_state = self.engine.pace(&classified, method, retry_policy);
        let mut turn = match retry_state.turn().await {
            Ok(turn) => turn,
            Err(refusal) => return Some(Verification::Throttled(refusal.retry_after)),
        };

        let sent_at = self.engine.now().mono;
        let depart = || {
            turn.depart();
            true
        };
        let response = match pool.fetch(request, &policy.upstream, depart).await {
            Ok(response) => response,
            Err(failure) => {
                if !failure.maybe_sent {
                    turn.cancel();
                }
                return Some(Verification::Failed);
            }
        };
        let head = AnswerHead::of(&response);
        let status = head.status;
        let (_, judgement) = retry_state.settle(&mut turn, Attempt::Answered { head, body: response.body() });
        let mut meter = retry_state.meter(&mut turn, head);
        meter.on_data(response.body());
        meter.on_end();
        if judgement.throttle.is_some() {
            return Some(Verification::Throttled(judgement.report.retry_after.unwrap_or(Span::SECOND)));
        }
        Some(match judgement.outcome {
            Outcome::Succeeded if status.is_success() => {
                self.queue.lane_status.note_acceptance(sent_at);
                Verification::Accepted
            }
            Outcome::Refused if status == StatusCode::UNAUTHORIZED => Verification::Unauthorized,
            Outcome::Refused if !judgement.may_be_from_an_ingress() => Verification::Refused(status),
            _ => Verification::Failed,
        })
    }
}
