//! Makes one attempt at one message: gets a turn from the pacer, commits `sending`, sends, and commits the result.
//!
//! The two commits are a write-ahead record of the attempt. Nothing is written to the upstream until `sending` is
//! durable, and the message stays `sending` until the result is durable. A crash between the commits therefore leaves
//! the message `unknown`, and never sends it twice. Before the first commit, the lane may withdraw the delivery by
//! dropping the receiver of its [`LaneSignal`].

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http::Method;
use paceline_core::claim::LimitSet;
use paceline_core::classify::Classified;
use paceline_core::judge::Retries;
use paceline_core::policy::{ACCOUNT, Policy, Side};
use paceline_core::schedule::{Class, RetryPolicy};
use paceline_core::time::Span;
use paceline_engine::pacing::{RetryState, Turn};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::sleep;

use super::exchange::unsent;
use super::lane::LaneState;
use super::outage::WindowSlot;
use super::{Drain, STORE_RETRY_DELAY, Transport, Verification};
use crate::message::{Ready, Seq, State};

/// The longest wait in the pacer's line. A longer wait there would hold up the rest of the lane.
const MAX_WAIT: Span = Span::secs(2);
/// A message that must wait longer than this for a per-recipient quota is deferred in the store.
const SHORT_WAIT: Span = Span::millis(20);
/// A lane that must wait this long for its quotas is shown as held.
const LONG_WAIT: Span = Span::secs(60);
/// The urgency that puts a message behind all others.
const LOWEST_URGENCY: u8 = 7;

/// What a delivery tells its lane.
pub(super) enum LaneSignal {
    /// The lane may go on to its next message.
    Next,
    /// The whole lane has to wait about this long.
    Blocked(Duration),
}

/// A message that is cleared to be sent: it has a turn from the pacer, and a slot in the congestion window.
pub(super) struct ClearedMessage<'d> {
    pub lane: &'d LaneState,
    pub message: &'d Ready,
    pub is_probe: bool,
    pub turn: Turn,
    pub slot: WindowSlot<'d>,
}

/// Why a message gets no turn now, and about how long it must wait.
enum QuotaWait {
    /// A per-recipient quota has no room. The lane's other messages may still be sent.
    Recipient(Span),
    /// A quota that all of the lane's messages share has no room.
    Lane(Span),
}

impl<C: Transport> Drain<C> {
    /// Waits for a turn and a slot in the congestion window, and then makes one attempt at `message`.
    ///
    /// The lane waits on `lane_signal` before it launches its next message. Dropping the sender has the same effect as
    /// [`LaneSignal::Next`].
    pub(super) async fn deliver(
        self: Rc<Self>,
        lane: Rc<LaneState>,
        message: Ready,
        is_probe: bool,
        mut pending_permit: Option<OwnedSemaphorePermit>,
        mut lane_signal: oneshot::Sender<LaneSignal>,
    ) {
        let lane_status = &self.transport.queue().lane_status;
        if !is_probe && self.health.has_refused(message.seq) {
            // The message's last refusal may have come from an ingress, which `auth.verify` shows better than other
            // traffic does. There may be no other traffic, and a gateway on the way may accept that traffic without
            // asking the API.
            Box::pin(self.verify_for(&lane, &message)).await;
        }
        let policy = self.transport.policy();
        let routing = &message.routing;
        if routing.has_lost_its_route(&lane.names.route, &policy) {
            // The lane parks the message when it next reads its front.
            lane.invalidate_prefetch();
            return;
        }
        let method: Method = routing.method.parse().unwrap_or_default();
        let request = policy.reclassify(&method, &routing.path, &lane.names.account, &routing.keys, &routing.costs);
        let unknown = request.route.is_idempotent(&method) && message.attempts + 1 < policy.upstream.max_attempts;
        let retries = Retries { throttled: request.route.retry_throttled, unknown };
        // An owner's callers must not be able to put their queued messages before other callers' direct ones.
        let class = if policy.side == Side::Owner { Class::QueuedBehindDirect } else { Class::Queued };
        let retry_policy = RetryPolicy {
            class,
            urgency: message.urgency,
            retries,
            max_attempts: u32::MAX,
            max_wait: MAX_WAIT,
            bytes: None,
        };
        let mut retry_state = self.transport.engine().pace(&request, method.clone(), retry_policy);
        retry_state.attempts.made = message.attempts;

        // A wait for a per-recipient quota is spent in the store, where the message holds up no other.
        let turns = &self.transport.engine().turns;
        let claim = &retry_state.claim;
        let recipient_parts = claim.parts.iter().filter(|part| is_per_recipient(part.limit_set, &request));
        let recipient_wait =
            recipient_parts.map(|part| turns.with(|scheduler, now| scheduler.wait_for(part, now))).max();
        let turn = match recipient_wait.filter(|&wait| wait > SHORT_WAIT) {
            Some(wait) => Err(QuotaWait::Recipient(wait)),
            None => tokio::select! {
                biased;
                () = lane_signal.closed() => return,
                turn = retry_state.turn() => turn.map_err(|refusal| {
                    if refusal.quota.is_some_and(|quota| is_per_recipient(&quota, &request)) {
                        QuotaWait::Recipient(refusal.retry_after)
                    } else {
                        QuotaWait::Lane(refusal.retry_after)
                    }
                }),
                // This branch runs only if the turn is not granted at once. It releases the permit, so that other lanes
                // need not wait for this lane's quotas.
                never = async { drop(pending_permit.take()); std::future::pending().await } => never,
            },
        };
        let long_wait = match turn {
            Err(QuotaWait::Lane(wait)) if wait >= LONG_WAIT => Some(wait),
            _ => None,
        };
        let was_throttled = lane.is_throttled.replace(long_wait.is_some());
        if was_throttled || long_wait.is_some() {
            lane_status.set_throttled(lane.id, long_wait);
        }
        let turn = match turn {
            Ok(turn) => turn,
            Err(QuotaWait::Recipient(wait)) => {
                self.defer(message.seq, wait).await;
                _ = lane_signal.send(LaneSignal::Next);
                return;
            }
            Err(QuotaWait::Lane(wait)) => {
                // The lane asks again a second early, and spends the rest of the wait in the pacer's line.
                let wait = (wait - Span::SECOND).clamp(Span::millis(100), Span::secs(30));
                _ = lane_signal.send(LaneSignal::Blocked(wait.into()));
                return;
            }
        };
        let slot = tokio::select! {
            biased;
            () = lane_signal.closed() => return,
            slot = self.health.slot(is_probe) => slot,
        };
        drop(pending_permit);
        let cleared = ClearedMessage { lane: &lane, message: &message, is_probe, turn, slot };
        // The future is boxed, so that ten thousand deliveries that wait for a turn do not each reserve its memory.
        Box::pin(self.attempt(cleared, &policy, &mut retry_state, lane_signal)).await;
    }

    /// Calls `auth.verify` with a refused message's credential. If that call fails too, the message is not to blame,
    /// and its refusal is forgotten.
    async fn verify_for(&self, lane: &LaneState, message: &Ready) {
        if let Some(headers) = self.stored_headers(lane, message).await
            && self.transport.verify(&lane.names.account, &headers).await == Some(Verification::Failed)
        {
            self.health.forget_refusal(message.seq);
        }
    }

    /// Commits `sending`, sends the message, and commits the result.
    async fn attempt(
        self: &Rc<Self>,
        mut cleared: ClearedMessage<'_>,
        policy: &Arc<Policy>,
        retry_state: &mut RetryState<'_>,
        lane_signal: oneshot::Sender<LaneSignal>,
    ) {
        let ClearedMessage { lane, message, .. } = cleared;
        let queue = self.transport.queue();
        lane.begin_attempt();
        // The biased select polls `begin` before it signals the lane. The store therefore has this request before the
        // lane's next read of its front, and that read does not return this message again.
        let mut begin = queue.store.begin(message.seq);
        let begun = tokio::select! {
            biased;
            begun = &mut begin => begun,
            _ = async { lane_signal.send(LaneSignal::Next) } => begin.await,
        };
        let Ok(Some(begun)) = begun else {
            drop(cleared);
            if begun.is_err() {
                sleep(STORE_RETRY_DELAY).await;
                lane.notify(Some(LOWEST_URGENCY));
            }
            lane.note_stale_message();
            lane.end_attempt();
            return;
        };

        let (settlement, business) = if begun.lane == lane.id {
            self.send(&mut cleared, begun, policy, retry_state).await
        } else {
            // A rekey has moved the message to another lane, which will send it.
            lane.note_stale_message();
            (unsent(State::Waiting, None), None)
        };
        drop(cleared);
        if let Some(business) = business {
            queue.note_business(&lane.names.account, &lane.names.sender, business).await;
        }
        // Until this commit succeeds the message stays `sending`, which a restart turns into `unknown`, never a repeat.
        while queue.store.settle(message.seq, settlement.clone()).await.is_err() {
            sleep(STORE_RETRY_DELAY).await;
        }
        lane.end_attempt();
    }

    /// Keeps a message out of its lane's front for `wait`.
    async fn defer(&self, seq: Seq, wait: Span) {
        if self.transport.queue().store.defer(seq, self.transport.engine().now().wall + wait).await.is_err() {
            sleep(STORE_RETRY_DELAY).await;
        }
    }
}

/// Whether the quota of `limit_set` is counted by a key, such as the recipient, that differs among a lane's messages.
fn is_per_recipient(limit_set: &LimitSet, request: &Classified) -> bool {
    let lane_keys = request.policy.rate_quota(request.route).map_or(&[][..], |quota| &quota.per);
    let mut quotas = request.route.pace.iter().map(|&quota| &request.policy.quotas[quota]);
    let quota = quotas.find(|quota| limit_set.id == quota.base.id);
    quota.is_some_and(|quota| quota.per.iter().any(|key| *key != ACCOUNT && !lane_keys.contains(key)))
}
