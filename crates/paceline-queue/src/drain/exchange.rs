//! Sends one stored message to the upstream, and turns the answer into a settlement.
//!
//! This is the part of a delivery between its two commits. It runs only while the message is `sending`, sends the
//! request at most once, and writes nothing to the store.

use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderName, Request, Response};
use http_body_util::BodyExt;
use paceline_core::answer::AnswerHead;
use paceline_core::judge::{Attempt, Judgement, Outcome};
use paceline_core::policy::{ANONYMOUS, Policy};
use paceline_core::schedule::Step;
use paceline_core::time::{Span, Wall};
use paceline_engine::BodyObserver;
use paceline_engine::pacing::{MAX_ERROR_BODY, RetryState, Turn};
use tokio::time::{Instant, timeout};

use super::attribution::EndedAttempt;
use super::credentials::credential_id;
use super::delivery::ClearedMessage;
use super::lane::LaneState;
use super::redact::redact;
use super::{Drain, ProviderIds, Transport};
use crate::message::{Payload, Ready, Receipt, Settlement, State, StoredThrottle};
use crate::store::StartedAttempt;

static MESSAGE_ID: HeaderName = HeaderName::from_static("paceline-message-id");

/// The upstream's answer with the beginning of its body, or else the outcome and a description of its cause.
type SendResult = Result<Response<Bytes>, (Outcome, String)>;

impl<C: Transport> Drain<C> {
    /// Sends a message that is `sending`. Returns the settlement to store, and the id of the sender's business if the
    /// reply has one.
    pub(super) async fn send(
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
        // An account that is identified by its key has no other credential.
        let has_several_credentials = policy.auth.has_named_accounts() || lane.names.account == ANONYMOUS;
        let credential_id = has_several_credentials
            .then(|| credential_id(policy, request.uri().query().map(str::as_bytes), request.headers()));
        let spare = credential_id.and_then(|credential_id| self.substitute(&lane.account, credential_id, message.seq));
        if let Some((name, spare)) = header.zip(spare.clone()) {
            request.headers_mut().insert(name, spare);
        }

        // `LaneStatus` uses the engine's clock, and the breakers use Tokio's.
        let sent_at_mono = self.transport.engine().now().mono;
        let sent_at = Instant::now();
        let may_write = || {
            turn.depart();
            // After `send_by`, another node may have taken the lane over.
            let is_in_time = send_by.is_none_or(|deadline| std::time::Instant::now() < deadline);
            is_in_time && (is_probe || !self.health.outage.is_open())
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
                self.transport.engine().apply_plan_header(request, &lane.names.account, response.headers_mut());
            }
            if response.status().is_success() {
                self.transport.queue().lane_status.note_acceptance(sent_at_mono);
            }
        }
        let attempt = match &answer {
            Ok(response) => Attempt::Answered { head: AnswerHead::of(response), body: response.body() },
            Err((Outcome::NotSent, _)) => Attempt::NotSent,
            Err(_) => Attempt::MaybeSent,
        };
        let (step, judgement) = retry_state.settle(turn, attempt);
        self.transport.attempted(policy, retry_state, sent_at.elapsed());

        let cause = || describe_failure(&judgement, &answer);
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
            Some((_, body)) if state == State::Sent => self.transport.ids_from_send_reply(body),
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

    /// Rebuilds the request from a stored message. Returns `None` if the stored headers or routing are damaged.
    fn rebuild_request(
        &self,
        lane: &LaneState,
        Ready { seq, routing, .. }: &Ready,
        payload: Payload,
    ) -> Option<Request<Bytes>> {
        let queue = self.transport.queue();
        let (query, mut headers) = queue.secret.open_headers(&lane.names.account, &payload.sealed)?;
        headers.insert(&MESSAGE_ID, queue.secret.id(*seq).try_into().ok()?);
        let path = routing.path.as_bytes();
        let uri = match query {
            Some(query) => [path, b"?", &query].concat(),
            None => path.to_vec(),
        };
        let mut request = Request::builder().method(routing.method.as_str()).uri(uri).body(payload.body).ok()?;
        *request.headers_mut() = headers;
        Some(request)
    }
}

/// Reads the beginning of an answer's body, which is the part that is judged and stored. The rest is read only if the
/// turn's final cost depends on the body.
async fn read_answer<B: http_body::Body<Data = Bytes> + Unpin>(
    mut response: Response<paceline_engine::Body<B>>,
    retry_state: &RetryState<'_>,
    turn: &mut Turn,
    idle_timeout: Span,
) -> Response<Bytes> {
    let mut meter = retry_state.meter(turn, AnswerHead::of(&response));
    let body = response.body_mut();
    let beginning = timeout(idle_timeout.into(), body.peek(MAX_ERROR_BODY)).await.unwrap_or_default();
    // The bytes are copied, because a slice would keep the connection's whole buffer alive.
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

/// Returns the settlement of an attempt in which nothing was written.
pub(super) fn unsent(state: State, note: Option<&str>) -> Settlement {
    let receipt = Receipt { note: note.map(Into::into), ..Receipt::default() };
    Settlement { state, not_before: Wall(0), receipt, throttles: Vec::new() }
}

/// Returns the state of a message that is not to be tried again.
fn final_state(judgement: &Judgement) -> State {
    match judgement.outcome {
        Outcome::Succeeded if judgement.status.is_some_and(|status| status.is_success()) => State::Sent,
        // A redirect does not say whether the upstream has acted on the message.
        Outcome::Unknown | Outcome::Succeeded => State::Unknown,
        Outcome::Refused | Outcome::NotSent => State::Failed,
    }
}

/// Returns the pauses that an answer has caused, and that are long enough to be worth keeping across a restart.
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

/// Describes a failed attempt by the API's error code, or else by the status or the transport's error.
fn describe_failure(judgement: &Judgement, answer: &SendResult) -> String {
    match answer {
        Ok(response) => {
            judgement.code.as_deref().map_or_else(|| format!("HTTP {}", response.status().as_u16()), Into::into)
        }
        Err((_, cause)) => cause.clone(),
    }
}
