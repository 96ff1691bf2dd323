//! Probes the upstream while a circuit breaker is open, to find out whether the breaker can close.
//!
//! Only a real message can prove that sends work again, and a message that gets no answer becomes `unknown`. So a probe
//! begins with harmless calls (`auth.verify`, and `HEAD` when the budget is low), and risks a message only if their
//! results and the probe budget allow it.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode};
use tokio::time::Instant;

use super::breaker::{Breaker, LONGEST_GAP};
use super::lane::{LaneState, LaunchOutcome, MAX_PREFETCH};
use super::probe_budget::{BUDGET, ProbeRank, ProbeSource};
use super::{Drain, Transport, Verification};
use crate::message::Ready;

/// The cap on the gap between probes while the outage has made no message `unknown`, or the budget rations probes.
const LONGEST_HARMLESS_GAP: Duration = Duration::from_secs(5);

impl<C: Transport> Drain<C> {
    /// Returns the widest open breaker that holds a lane: the upstream's, then the account's, then the lane's own.
    pub(super) fn open_breaker<'b>(&'b self, lane: &'b LaneState) -> Option<&'b Breaker> {
        let upstream = if lane.breaker.is_open() { &self.health.outage_for_failing_lanes } else { &self.health.outage };
        [upstream, &lane.account.halt, &lane.breaker].into_iter().find(|breaker| breaker.is_open())
    }

    /// Waits until this lane may probe `breaker`, makes the harmless calls, and sends one message if they allow it.
    /// Returns false if the lane has no messages left.
    pub(super) async fn probe(self: &Rc<Self>, lane: &Rc<LaneState>, breaker: &Breaker) -> bool {
        // The front is read first, because a lane with nothing to send must not keep other lanes from probing.
        let Some(ready) = self.load(lane, 1).await else { return false };
        if ready.is_empty() {
            return true;
        }
        let turn = breaker.acquire_prober(rank(lane) as usize);
        let Some(prober) = self.stopping.run_until_cancelled(turn).await else { return true };
        if !breaker.is_open() || self.transport.queue().lane_status.is_paused(&lane.names) {
            return true;
        }
        let Some(message) = self.choose_probe(lane).await else { return true };
        let is_halt = std::ptr::eq(breaker, &lane.account.halt);
        let permit = self.stopping.run_until_cancelled(self.permit_probe(lane, &message, is_halt)).await;
        if let Some(source) = permit.flatten() {
            let losses = lane.losses.get();
            let launched = self.launch(lane, message, true).await;
            lane.all_attempts_ended().await;
            if lane.losses.get() == losses {
                self.health.budget.borrow_mut().refund(source);
            }
            if let LaunchOutcome::Blocked(wait) = launched {
                // Another lane's quotas may have room, so this lane gives up its right to probe while it waits.
                drop(prober);
                lane.notified_or_deadline(Some(Instant::now() + wait)).await;
                return true;
            }
            if self.health.budget.borrow().is_exhausted() {
                self.report_exhausted_budget(lane);
            }
        }
        let is_harmless = !is_halt && self.health.budget.borrow().has_lost_nothing();
        // Once the budget spaces the probes out, the breaker's gap only sets how often the budget is asked.
        let is_rationed = self.health.budget.borrow().is_scarce();
        breaker.back_off(if is_harmless || is_rationed { LONGEST_HARMLESS_GAP } else { LONGEST_GAP });
        true
    }

    /// Chooses the message with the fewest attempts at the lane's front. If the first message has been tried, the
    /// search starts from the back, because that message and its neighbours may themselves be the cause of the
    /// failures.
    async fn choose_probe(&self, lane: &LaneState) -> Option<Ready> {
        let front = self.front(lane, MAX_PREFETCH).await.ok()?;
        let mut ready = self.park_unsendable(lane, front.ready).await;
        if ready.first()?.attempts > 0 {
            ready.reverse();
        }
        ready.into_iter().min_by_key(|message| message.attempts)
    }

    /// Makes the harmless calls, and takes a probe from the budget. Returns `None` if no message may be risked now.
    async fn permit_probe(&self, lane: &LaneState, message: &Ready, is_halt: bool) -> Option<ProbeSource> {
        let mut head_fails = false;
        if let Some(headers) = self.stored_headers(lane, message).await {
            match self.transport.verify(&lane.names.account, &headers).await {
                Some(Verification::Failed) => return None,
                Some(Verification::Unauthorized) if is_halt => return None,
                _ => {}
            }
            let is_scarce = self.health.budget.borrow().is_scarce();
            // A lane that has not been failing has the better claim to the few probes that are left.
            if is_scarce && lane.breaker.is_open() && self.health.outage.has_a_prober() {
                return None;
            }
            head_fails = is_scarce && !self.answers_a_head(message, headers).await;
        }
        self.health.budget.borrow_mut().take(rank(lane), head_fails, Instant::now())
    }

    /// Logs that the probe budget is spent, and shows that as the reason for the holds.
    fn report_exhausted_budget(&self, lane: &LaneState) {
        let reason = format!(
            "sends keep failing, and an outage may make only {BUDGET} messages unknown; `paceline queue resume` tries again"
        );
        tracing::error!("the drain has stopped probing: {reason}");
        let lane_status = &self.transport.queue().lane_status;
        if self.health.outage.is_open() {
            lane_status.set_outage(Some(reason.clone()));
        }
        if lane.breaker.is_open() {
            lane_status.set_stopped(lane.id, Some(reason));
        }
    }

    /// Whether the message's path answers a `HEAD`, which is safe on any path. A server that is up answers, if only to
    /// say that the path takes no such method.
    async fn answers_a_head(&self, message: &Ready, mut headers: HeaderMap) -> bool {
        headers.remove(http::header::CONTENT_LENGTH);
        let Ok(mut request) = Request::head(&message.routing.path).body(Bytes::new()) else { return false };
        *request.headers_mut() = headers;
        let status = self.transport.send(request, || true).await.map(|response| response.status());
        status.is_ok_and(|status| !status.is_server_error() || status == StatusCode::NOT_IMPLEMENTED)
    }

    /// Reads a message's headers from the store, and unseals them.
    pub(super) async fn stored_headers(&self, lane: &LaneState, message: &Ready) -> Option<HeaderMap> {
        let queue = self.transport.queue();
        let (_, sealed) = queue.store.sealed_headers(vec![message.seq]).await.ok()?.pop()?;
        queue.secret.open_headers(&lane.names.account, &sealed).map(|(_, headers)| headers)
    }
}

/// Ranks a lane as a candidate for probing.
fn rank(lane: &LaneState) -> ProbeRank {
    if lane.consecutive_failures.get() > 0 {
        ProbeRank::FailingSender
    } else if lane.account.is_failing.get() {
        ProbeRank::HealthySender
    } else {
        ProbeRank::HealthyAccount
    }
}
