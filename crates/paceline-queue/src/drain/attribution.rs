//! Whose fault a failed attempt is: the upstream's, the account's, the credential's or the message's own. Only for the
//! last does a refused message fail. The others open a breaker, and the message keeps waiting.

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

/// Attempts in a row without an answer that stop a lane.
const FAILURE_THRESHOLD: u32 = 3;

/// An attempt that has ended.
pub(super) struct EndedAttempt<'s> {
    pub lane: &'s LaneState,
    pub message: &'s Ready,
    pub is_probe: bool,
    pub slot: &'s WindowSlot<'s>,
    pub sent_at: Instant,
    /// `None` if all of the account's messages have the same credential.
    pub credential_id: Option<CredentialId>,
    pub own_credential: Option<HeaderValue>,
    /// The credential that it went with, in place of its own.
    pub spare: Option<HeaderValue>,
}

impl<C: Transport> Drain<C> {
    /// Opens and closes the breakers. If the message was refused through no fault of its own, returns how long it waits.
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
        // A breaker spaces its probes out. Any other message backs off, in case it is the only one that is refused.
        let wait = || if is_probe { Span::ZERO } else { backoff() };
        let is_unauthorized = judgement.status == Some(StatusCode::UNAUTHORIZED);
        if let Some((spare, status)) = attempt.spare.clone().zip(judgement.status).filter(|_| !halts)
            && account.judge_spare(spare, status)
        {
            attempt.lane.invalidate_prefetch();
            return Some(wait());
        }
        // Anonymous messages have nothing in common but their credential.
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

    fn note_failure(&self, attempt: &EndedAttempt, may_have_arrived: bool, cause: &dyn Fn() -> String) {
        let (lane_status, lane) = (&self.transport.queue().lane_status, attempt.lane);
        if self.health.note_failure(attempt.slot, lane.id, may_have_arrived) {
            tracing::warn!(reason = cause(), "the upstream is failing; the drain has stopped, and will probe");
            lane_status.set_outage(Some(cause()));
            self.invalidate_lanes(|_| true);
        }
        lane.losses.update(|losses| losses + u64::from(may_have_arrived));
        lane.account.is_failing.set(true);
        lane.consecutive_failures.update(|consecutive_failures| consecutive_failures + 1);
        if lane.consecutive_failures.get() >= FAILURE_THRESHOLD && lane.breaker.trip() {
            let (account, sender) = (&lane.names.account, mask_phone(&lane.names.sender));
            tracing::warn!(?account, ?sender, reason = cause(), "a sender's drain has stopped, and will probe");
            lane_status.set_stopped(lane.id, Some(cause()));
        }
    }

    fn note_answer(&self, attempt: &EndedAttempt) {
        let (lane_status, lane) = (&self.transport.queue().lane_status, attempt.lane);
        if self.health.note_answer(attempt.slot, attempt.sent_at) {
            tracing::info!("the upstream answers again, and the drain goes on");
            lane_status.set_outage(None);
        }
        lane.account.is_failing.set(false);
        lane.consecutive_failures.set(0);
        lane.earn_credit();
        if lane.breaker.close(attempt.sent_at) {
            tracing::info!(account = ?lane.names.account, sender = ?mask_phone(&lane.names.sender), "a sender's drain goes on");
            lane_status.set_stopped(lane.id, None);
        }
    }

    fn halt(&self, lane: &LaneState, is_unauthorized: bool, cause: &dyn Fn() -> String) {
        let account = &lane.names.account;
        if is_unauthorized {
            // It was good when its message was accepted, perhaps by a node that must now hear of this.
            self.transport.engine().prove(account);
            self.transport.engine().revoke(account);
        }
        if lane.account.halt.trip() {
            tracing::warn!(?account, reason = cause(), "the account's queue is halted; its messages keep waiting");
            self.transport.queue().lane_status.set_halted(account, Some(cause()));
        }
    }

    /// The upstream has nothing against the account, or against the credential that the message went with.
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
                engine.prove(&account.name);
            }
            _ => {}
        }
    }
}
