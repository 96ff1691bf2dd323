//! One attempt at one message: get the turn, commit `sending`, write, and commit what came of it.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method, Request, Response};
use http_body_util::BodyExt;
use paceline_core::answer::AnswerHead;
use paceline_core::claim::LimitSet;
use paceline_core::classify::Classified;
use paceline_core::judge::{Attempt, Judgement, Outcome, Retries};
use paceline_core::policy::{ACCOUNT, ANONYMOUS, Policy, Side};
use paceline_core::schedule::{Class, RetryPolicy, Step};
use paceline_core::time::{Span, Wall};
use paceline_engine::BodyObserver;
use paceline_engine::pacing::{MAX_ERROR_BODY, RetryState, Turn};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::attribution::EndedAttempt;
use super::credentials::credential_id;
use super::lane::LaneState;
use super::outage::WindowSlot;
use super::{Drain, ProviderIds, STORE_RETRY_DELAY, Transport, Verification};
use crate::message::{Payload, Ready, Receipt, Seq, Settlement, State, StoredThrottle};
use crate::store::StartedAttempt;

static MESSAGE_ID: HeaderName = HeaderName::from_static("paceline-message-id");

/// A longer wait is not spent in the pacer's line, where it would hold up the rest of the lane.
const MAX_WAIT: Span = Span::secs(2);
const SHORT_WAIT: Span = Span::millis(20);
/// A lane that must wait this long for its quotas is shown as held.
const LONG_WAIT: Span = Span::secs(60);

/// What a delivery tells its lane.
pub(super) enum LaneSignal {
    /// The lane may go on to its next message.
    Next,
    /// The whole lane has to wait about this long.
    Blocked(Duration),
}

/// A message that has its turn, and its place among those at the upstream.
struct ClearedMessage<'d> {
    lane: &'d LaneState,
    message: &'d Ready,
    is_probe: bool,
    turn: Turn,
    slot: WindowSlot<'d>,
}

type SendResult = Result<Response<Bytes>, (Outcome, String)>;

impl<C: Transport> Drain<C> {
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
            // This tells better than other traffic whether the refusal is the message's own. There may be no such traffic,
            // and a gateway on the way may accept it without asking the API.
            Box::pin(self.verify_for(&lane, &message)).await;
        }
        let (policy, routing) = (self.transport.policy(), &message.routing);
        if routing.has_lost_its_route(&lane.names.route, &policy) {
            return lane.invalidate_prefetch();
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

        // A wait that concerns one recipient is spent in the store, where it holds up nobody else.
        let (turns, claim) = (&self.transport.engine().turns, &retry_state.claim);
        let recipient_parts = claim.parts.iter().filter(|part| is_per_recipient(part.limit_set, &request));
        let recipient_wait =
            recipient_parts.map(|part| turns.with(|scheduler, now| scheduler.wait_for(part, now))).max();
        let turn = match recipient_wait.filter(|&wait| wait > SHORT_WAIT) {
            Some(wait) => Err((wait, true)),
            None => tokio::select! {
                biased;
                () = lane_signal.closed() => return,
                turn = retry_state.turn() => turn.map_err(|refusal| {
                    (refusal.retry_after, refusal.quota.is_some_and(|quota| is_per_recipient(&quota, &request)))
                }),
                // It has to wait for its quotas, which is no reason for other lanes to.
                never = async { drop(pending_permit.take()); std::future::pending().await } => never,
            },
        };
        let long_wait = turn.as_ref().err().filter(|&&(wait, is_own)| !is_own && wait >= LONG_WAIT);
        if lane.is_throttled.replace(long_wait.is_some()) || long_wait.is_some() {
            lane_status.set_throttled(lane.id, long_wait.map(|&(wait, _)| wait));
        }
        let turn = match turn {
            Ok(turn) => turn,
            Err((wait, true)) => {
                self.defer(message.seq, wait).await;
                _ = lane_signal.send(LaneSignal::Next);
                return;
            }
            Err((wait, false)) => {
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
        // Boxed, so that ten thousand lanes waiting for a turn do not each carry the room for it.
        Box::pin(self.attempt(cleared, &policy, &mut retry_state, lane_signal)).await;
    }

    async fn verify_for(&self, lane: &LaneState, message: &Ready) {
        if let Some(headers) = self.stored_headers(lane, message).await
            && self.transport.verify(&lane.names.account, &headers).await == Some(Verification::Failed)
        {
            self.health.forget_refusal(message.seq);
        }
    }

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
        // Asked for before the lane goes on, so that its next look at the store finds this one taken.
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
                lane.notify(Some(7));
            }
            lane.note_stale_message();
            return lane.end_attempt();
        };

        let (settlement, business) = if begun.lane == lane.id {
            self.send(&mut cleared, begun, policy, retry_state).await
        } else {
            lane.note_stale_message();
            (unsent(State::Waiting, None), None)
        };
        drop(cleared);
        if let Some(business) = business {
            queue.note_business(&lane.names.account, &lane.names.sender, business).await;
        }
        // Until this is written the message stays `sending`, which a restart would make `unknown`: never a repeat.
        while queue.store.settle(message.seq, settlement.clone()).await.is_err() {
            sleep(STORE_RETRY_DELAY).await;
        }
        lane.end_attempt();
    }

    /// Sends a message that is `sending`. Returns what to store, and the sender's business if the reply names it.
    async fn send(
        self: &Rc<Self>,
        cleared: &mut ClearedMessage<'_>,
        StartedAttempt { payload, send_by, .. }: StartedAttempt,
        policy: &Arc<Policy>,
        retry_state: &mut RetryState<'_>,
    ) -> (Settlement, Option<String>) {
        let ClearedMessage { lane, message, is_probe, ref mut turn, ref slot } = *cleared;
        let Some(mut request) = self.rebuild_request(lane, message, payload) else {
            lane.earn_credit();
            return (unsent(State::Failed, Some("its stored headers are damaged")), None);
        };
        let header = policy.auth.header_in(request.headers());
        let own_credential = header.and_then(|name| request.headers().get(name)).cloned();
        // An account that is known by its key has no other.
        let has_several_credentials = policy.auth.names_accounts() || lane.names.account == ANONYMOUS;
        let credential_id = has_several_credentials
            .then(|| credential_id(policy, request.uri().query().map(str::as_bytes), request.headers()));
        let spare = credential_id.and_then(|credential_id| self.substitute(&lane.account, credential_id, message.seq));
        if let Some((name, spare)) = header.zip(spare.clone()) {
            request.headers_mut().insert(name, spare);
        }

        let left_at = self.transport.engine().now().mono;
        let sent_at = Instant::now();
        let may_write = || {
            turn.depart();
            send_by.is_none_or(|by| std::time::Instant::now() < by) && (is_probe || !self.health.outage.is_open())
        };
        let mut answer = match self.transport.send(request, may_write).await {
            Ok(response) => Ok(read_answer(response, retry_state, turn, policy.upstream.timeout).await),
            Err(failure) => Err(failure),
        };
        if let Ok(response) = &mut answer {
            for credential in own_credential.iter().chain(&spare) {
                redact(response.body_mut(), credential);
            }
            if let Some(request) = retry_state.request() {
                self.transport.engine().take_plan(request, &lane.names.account, response.headers_mut());
            }
            if response.status().is_success() {
                self.transport.queue().lane_status.note_acceptance(left_at);
            }
        }
        let attempt = match &answer {
            Ok(response) => Attempt::Answered { head: AnswerHead::of(response), body: response.body() },
            Err((Outcome::NotSent, _)) => Attempt::NotSent,
            Err(_) => Attempt::MaybeSent,
        };
        let (step, judgement) = retry_state.settle(turn, attempt);
        self.transport.attempted(policy, retry_state, sent_at.elapsed());

        let cause = || cause(&judgement, &answer);
        let ended = EndedAttempt { lane, message, is_probe, slot, sent_at, credential_id, own_credential, spare };
        let blameless_wait = self.attribute_fault(ended, &judgement, &cause);
        let (state, wait) = match (step, blameless_wait) {
            (Step::Retry(wait) | Step::GiveUp(wait), _) | (Step::Done, Some(wait)) => (State::Waiting, wait),
            (Step::Done, None) => (final_state(&judgement), Span::ZERO),
        };
        let now = self.transport.engine().now().wall;
        let note = (state != State::Sent).then(cause);
        let reply = answer.ok().map(|response| (response.status().as_u16(), response.into_body()));
        let ProviderIds { message: provider_id, business } = match &reply {
            Some((_, body)) if state == State::Sent => self.transport.ids_in(body),
            _ => ProviderIds::default(),
        };
        let settlement = Settlement {
            state,
            not_before: now + wait.min(policy.upstream.max_pause),
            receipt: Receipt { provider_id, note, reply },
            throttles: pauses_to_keep(&judgement, retry_state, turn, now),
        };
        (settlement, business)
    }

    async fn defer(&self, seq: Seq, wait: Span) {
        if self.transport.queue().store.defer(seq, self.transport.engine().now().wall + wait).await.is_err() {
            sleep(STORE_RETRY_DELAY).await;
        }
    }

    fn rebuild_request(
        &self,
        lane: &LaneState,
        Ready { seq, routing, .. }: &Ready,
        payload: Payload,
    ) -> Option<Request<Bytes>> {
        let queue = self.transport.queue();
        let (query, mut headers) = queue.secret.open_headers(&lane.names.account, &payload.sealed)?;
        headers.insert(&MESSAGE_ID, queue.secret.id(*seq).try_into().ok()?);
        let uri = query
            .map_or_else(|| routing.path.as_bytes().into(), |query| [routing.path.as_bytes(), b"?", &query].concat());
        let mut request = Request::builder().method(routing.method.as_str()).uri(uri).body(payload.body).ok()?;
        *request.headers_mut() = headers;
        Some(request)
    }
}

/// Reads the beginning of an answer, which is what is judged and stored. The rest is read only if it settles the turn.
async fn read_answer<B: http_body::Body<Data = Bytes> + Unpin>(
    mut response: Response<paceline_engine::Body<B>>,
    retry_state: &RetryState<'_>,
    turn: &mut Turn,
    idle_timeout: Span,
) -> Response<Bytes> {
    let mut meter = retry_state.meter(turn, AnswerHead::of(&response));
    let body = response.body_mut();
    let beginning = timeout(idle_timeout.into(), body.peek(MAX_ERROR_BODY)).await.unwrap_or_default();
    // A copy, because the bytes themselves would keep the connection's buffer alive.
    let beginning = Bytes::copy_from_slice(&beginning[..beginning.len().min(MAX_ERROR_BODY)]);
    while meter.needs_body() {
        match timeout(idle_timeout.into(), body.frame()).await {
            Ok(Some(Ok(frame))) => meter.on_data(frame.data_ref().map_or(&[], |data| data)),
            Ok(None) => meter.on_end(),
            Ok(Some(Err(_))) | Err(_) => break,
        }
    }
    response.map(|_| beginning)
}

/// The end of an attempt in which nothing was written.
fn unsent(state: State, note: Option<&str>) -> Settlement {
    let receipt = Receipt { note: note.map(Into::into), ..Receipt::default() };
    Settlement { state, not_before: Wall(0), receipt, throttles: Vec::new() }
}

/// The state of a message that is not to be tried again.
fn final_state(judgement: &Judgement) -> State {
    match judgement.outcome {
        Outcome::Succeeded if judgement.status.is_some_and(|status| status.is_success()) => State::Sent,
        // A redirect may follow a send as well as replace it.
        Outcome::Unknown | Outcome::Succeeded => State::Unknown,
        Outcome::Refused | Outcome::NotSent => State::Failed,
    }
}

/// The pauses that an answer has caused, and that are long enough for a restart to matter.
fn pauses_to_keep(judgement: &Judgement, retry_state: &RetryState, turn: &mut Turn, now: Wall) -> Vec<StoredThrottle> {
    if judgement.throttle.is_none() && judgement.report == Default::default() {
        return Vec::new();
    }
    let pauses = retry_state.claim.parts.iter().zip(turn.pauses()).filter(|(_, pause)| *pause > Span::SECOND);
    let stored = pauses.map(|(part, pause)| StoredThrottle {
        quota: part.limit_set.id,
        key: part.key.clone(),
        until: now + pause,
    });
    stored.collect()
}

/// Whether the quota has a key that the lane's messages do not all share.
fn is_per_recipient(limit_set: &LimitSet, request: &Classified) -> bool {
    let shared = request.policy.rate_quota(request.route).map_or(&[][..], |quota| &quota.per);
    let mut quotas = request.route.pace.iter().map(|&quota| &request.policy.quotas[quota]);
    let refusing = quotas.find(|quota| limit_set.id == quota.base.id);
    refusing.is_some_and(|quota| quota.per.iter().any(|key| *key != ACCOUNT && !shared.contains(key)))
}

/// Some upstreams repeat a key that they refuse, and replies are stored unsealed.
fn redact(body: &mut Bytes, credential: &HeaderValue) {
    let key = credential.to_str().ok().and_then(|text| text.rsplit(' ').next()).filter(|key| key.len() >= 8);
    if let Some((key, text)) = key.zip(str::from_utf8(body).ok()).filter(|(key, text)| text.contains(key)) {
        *body = text.replace(key, "[credential]").into();
    }
}

fn cause(judgement: &Judgement, answer: &SendResult) -> String {
    match answer {
        Ok(response) => {
            judgement.code.as_deref().map_or_else(|| format!("HTTP {}", response.status().as_u16()), Into::into)
        }
        Err((_, cause)) => cause.clone(),
    }
}
