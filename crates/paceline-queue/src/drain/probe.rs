//! Finding out whether an open breaker can close.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Request, StatusCode};
use tokio::time::Instant;

use super::breaker::{Breaker, LONGEST_GAP};
use super::lane::{LaneState, Launched, MAX_WINDOW};
use super::{Courier, Drain, Verification};
use crate::message::Ready;

/// The longest gap between probes while none of them can make a message unknown.
const LONGEST_HARMLESS_GAP: Duration = Duration::from_secs(5);

impl<C: Courier> Drain<C> {
    /// The breaker that holds a lane, from the widest.
    pub(super) fn open_breaker<'b>(&'b self, lane: &'b LaneState) -> Option<&'b Breaker> {
        let upstream = if lane.outage.is_open() { &self.health.outage_for_failing_lanes } else { &self.health.outage };
        [upstream, &lane.account.halt, &lane.outage].into_iter().find(|breaker| breaker.is_open())
    }

    /// One round of an open breaker: wait, make a harmless call, then send one message. False when the lane is empty.
    pub(super) async fn probe(self: &Rc<Self>, lane: &Rc<LaneState>, breaker: &Breaker) -> bool {
        // First, because a lane with nothing ready must not keep the other lanes from probing.
        let Some(ready) = self.load(lane, 1).await else { return false };
        if ready.is_empty() {
            return true;
        }
        // The fault may be some senders' or one account's, so the lane least like those that failed is the best probe.
        let rank = if lane.strikes.get() > 0 { 2 } else { usize::from(lane.account.is_failing.get()) };
        let turn = breaker.turn_to_probe(rank);
        let Some(prober) = self.stopping.run_until_cancelled(turn).await else { return true };
        if !breaker.is_open() || self.courier.queue().board.is_paused(&lane.names) {
            return true;
        }
        let Some(message) = self.choose_probe(lane).await else { return true };
        let is_halt = std::ptr::eq(breaker, &lane.account.halt);
        if self.stopping.run_until_cancelled(self.is_worth_trying(lane, &message, is_halt)).await == Some(true) {
            if let Launched::Blocked(_, wait) = self.launch(lane, message, true).await {
                // Another lane's quotas may have room.
                drop(prober);
                lane.stirred_or(Some(Instant::now() + wait)).await;
                return true;
            }
            lane.all_landed().await;
        }
        let is_harmless = !is_halt && self.health.has_risked_nothing();
        breaker.back_off(if is_harmless { LONGEST_HARMLESS_GAP } else { LONGEST_GAP });
        true
    }

    /// The lane's first message, unless that has been tried: it and its neighbours may be the ones that are at fault.
    async fn choose_probe(&self, lane: &LaneState) -> Option<Ready> {
        let front = self.front(lane, MAX_WINDOW).await.ok()?;
        let mut ready = self.screen(lane, front.ready).await;
        if ready.first()?.attempts > 0 {
            ready.reverse();
        }
        ready.into_iter().min_by_key(|message| message.attempts)
    }

    /// Whether the calls that cost nothing give no reason to hold a message back.
    async fn is_worth_trying(&self, lane: &LaneState, message: &Ready, is_halt: bool) -> bool {
        let Some(headers) = self.headers(lane, message).await else { return true };
        match self.courier.verify(&lane.names.account, &headers).await {
            Some(Verification::Failed) => return false,
            Some(Verification::Unauthorized) if is_halt => return false,
            _ => {}
        }
        if !self.health.has_risked_enough() {
            return true;
        }
        // Few messages may be risked now, and a lane that has not been failing has the better claim to one.
        let yields = lane.outage.is_open() && self.health.outage.has_a_prober();
        !yields && self.answers_a_head(message, headers).await && !self.health.has_risked_lately()
    }

    /// `HEAD` is safe on any path. A server that is up answers it, if only to say that the path takes no such method.
    async fn answers_a_head(&self, message: &Ready, mut headers: HeaderMap) -> bool {
        headers.remove(http::header::CONTENT_LENGTH);
        let Ok(mut request) = Request::head(&message.routing.path).body(Bytes::new()) else { return false };
        *request.headers_mut() = headers;
        let status = self.courier.send(request, || true).await.map(|response| response.status());
        status.is_ok_and(|status| !status.is_server_error() || status == StatusCode::NOT_IMPLEMENTED)
    }

    pub(super) async fn headers(&self, lane: &LaneState, message: &Ready) -> Option<HeaderMap> {
        let queue = self.courier.queue();
        let (_, sealed) = queue.store.sealed(vec![message.seq]).await.ok()?.pop()?;
        queue.secret.open_headers(&lane.names.account, &sealed).map(|(_, headers)| headers)
    }
}
