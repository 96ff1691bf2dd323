//! Decides whose fault a failed attempt is: the upstream's, the account's, the credential's or the message's own.
//!
//! Without this attribution, an outage or a revoked key would fail a whole backlog, one message at a time. A refused
//! message fails only if the fault is its own. Any other fault counts towards a circuit breaker, and the refused
//! message keeps waiting.

use std::rc::Rc;

use http::{HeaderValue, StatusCode};
use paceline_core::judge::{Judgement, Outcome};
use paceline_core::policy::ANONYMOUS;
use paceline_core::request::mask_phone;
use paceline_core::time::Span;
use tokio::time::Instant;

use super::credentials::CredentialId;
use super::lane::LaneState;
use super::outage::WindowSlot;
use super::{Drain, Transport};
use crate::message::Ready;

/// How many consecutive attempts without an answer open a lane's breaker.
const FAILURE_THRESHOLD: u32 = 3;

/// What was sent in an attempt that has ended.
pub(super) struct EndedAttempt<'s> {
    pub lane: &'s LaneState,
    pub message: &'s Ready,
    pub is_probe: bool,
    pub slot: &'s WindowSlot<'s>,
    pub sent_at: Instant,
    /// The id of the message's own credential, or `None` if all of the account's messages have the same credential.
    pub credential_id: Option<CredentialId>,
    /// The credential that was stored with the message.
    pub own_credential: Option<HeaderValue>,
    /// The credential that was sent in place of the message's own.
    pub spare: Option<HeaderValue>,
}

impl<C: Transport> Drain<C> {
    /// Opens and closes breakers according to an attempt's result. If the message was refused through no fault of its
    /// own, returns how long the message must wait before its next attempt.
    pub(super) fn attribute_fault(
        self: &Rc<Self>,
        attempt: EndedAttempt,
        judgement: &Judgement,
        cause: &dyn Fn() -> String,
    ) -> Option<Span> {
        let lane_status = &self.transport.queue().lane_status;
        let backoff = || judgement.backoff(attempt.message.attempts + 1, fastrand::u64(..));
        let halts = judgement.halts;

        let is_redirect = judgement.status.is_some_and(|status| status.is_redirection());
        let may_have_arrived = is_redirect || judgement.outcome == Outcome::Unknown;
        let is_unanswered = (may_have_arrived || judgement.outcome == Outcome::NotSent) && judgement.throttle.is_none();
        let is_from_an_ingress = judgement.may_be_from_an_ingress()
            && !halts
            && !self.health.is_own_refusal(attempt.message.seq, lane_status, self.transport.engine().now().mono);
        if is_unanswered || is_from_an_ingress {
            self.note_failure(&attempt, may_have_arrived, cause);
            return is_from_an_ingress.then(backoff);
        }
        self.note_answer(&attempt);
        if judgement.outcome == Outcome::Succeeded && attempt.message.attempts > 0 {
            self.health.note_message_accepted(attempt.message.seq, self.transport.engine().now().mono);
        }

        let account = &attempt.lane.account;
        let is_probe = attempt.is_probe || account.is_probe(attempt.message.seq);
        // A breaker already spaces its probes out. Any other message backs off, in case only that message is refused.
        let wait = || if is_probe { Span::ZERO } else { backoff() };
        let is_unauthorized = judgement.status == Some(StatusCode::UNAUTHORIZED);
        if !halts
            && let Some(spare) = &attempt.spare
            && let Some(status) = judgement.status
            && account.judge_spare(spare.clone(), status)
        {
            attempt.lane.invalidate_prefetch();
            return Some(wait());
        }
        // Anonymous messages share no real account, so a halt concerns only the messages with the same credential.
        let concerns_the_credential = is_unauthorized || halts && account.name == ANONYMOUS;
        match attempt.credential_id {
            Some(credential_id) if concerns_the_credential => {
                let wait = wait();
                self.note_credential_refused(account, credential_id, attempt.own_credential.clone(), cause());
                Some(wait)
            }
            _ if is_unauthorized || halts => {
                self.halt(attempt.lane, is_unauthorized, cause);
                Some(wait())
            }
            _ => {
                if judgement.throttle.is_none() {
                    self.note_account_accepted(&attempt, judgement);
                }
                None
            }
        }
    }

    /// Counts an attempt that the API did not answer towards the upstream's breaker and the lane's breaker.
    fn note_failure(&self, attempt: &EndedAttempt, may_have_arrived: bool, cause: &dyn Fn() -> String) {
        let lane_status = &self.transport.queue().lane_status;
        let lane = attempt.lane;
        if self.health.note_failure(attempt.slot, lane.id, may_have_arrived) {
            tracing::warn!(reason = cause(), "the upstream is failing; the drain has stopped, and will probe");
            lane_status.set_outage(Some(cause()));
            self.invalidate_lanes(|_| true);
        }
        lane.losses.update(|losses| losses + u64::from(may_have_arrived));
        lane.account.is_failing.set(true);
        lane.consecutive_failures.update(|count| count + 1);
        if lane.consecutive_failures.get() >= FAILURE_THRESHOLD && lane.breaker.trip() {
            let account = &lane.names.account;
            let sender = mask_phone(&lane.names.sender);
            tracing::warn!(?account, ?sender, reason = cause(), "a sender's drain has stopped, and will probe");
            lane_status.set_stopped(lane.id, Some(cause()));
        }
    }

    /// Records that the API itself has answered, which may close the upstream's breaker and the lane's breaker.
    fn note_answer(&self, attempt: &EndedAttempt) {
        let lane_status = &self.transport.queue().lane_status;
        let lane = attempt.lane;
        if self.health.note_answer(attempt.slot, attempt.sent_at) {
            tracing::info!("the upstream answers again, and the drain goes on");
            lane_status.set_outage(None);
        }
        lane.account.is_failing.set(false);
        lane.consecutive_failures.set(0);
        lane.earn_credit();
        if lane.breaker.close(attempt.sent_at) {
            tracing::info!(
                account = ?lane.names.account,
                sender = ?mask_phone(&lane.names.sender),
                "a sender's drain goes on"
            );
            lane_status.set_stopped(lane.id, None);
        }
    }

    /// Opens the breaker of the lane's account. After a 401, also revokes the account's credential.
    fn halt(&self, lane: &LaneState, is_unauthorized: bool, cause: &dyn Fn() -> String) {
        let account = &lane.names.account;
        if is_unauthorized {
            // `revoke` tells the other nodes only about a credential that this node has as proven. The credential was
            // good when the message was accepted, but perhaps on another node, so it is marked as proven first.
            self.transport.engine().mark_proven(account);
            self.transport.engine().revoke(account);
        }
        if lane.account.halt.trip() {
            tracing::warn!(?account, reason = cause(), "the account's queue is halted; its messages keep waiting");
            self.transport.queue().lane_status.set_halted(account, Some(cause()));
        }
    }

    /// Records that the upstream accepts the account, and the credential that the message was sent with.
    fn note_account_accepted(&self, attempt: &EndedAttempt, judgement: &Judgement) {
        let account = &attempt.lane.account;
        if account.halt.close(attempt.sent_at) {
            tracing::info!(account = ?account.name, "the account's queue goes on");
            self.transport.queue().lane_status.set_halted(&account.name, None);
        }
        let engine = self.transport.engine();
        match attempt.credential_id {
            Some(credential_id) if attempt.spare.is_none() => {
                self.note_credential_accepted(account, credential_id, attempt.sent_at)
            }
            None if judgement.outcome == Outcome::Succeeded && !engine.is_proven(&account.name) => {
                engine.mark_proven(&account.name);
            }
            _ => {}
        }
    }
}
