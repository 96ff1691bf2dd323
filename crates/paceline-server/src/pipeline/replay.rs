//! This module stores the response to a paced request that has an `Idempotency-Key`, and replays it to a repeat.
//!
//! The response is recorded as it streams to the client, and is sealed before it is stored. While a key is in the
//! store, a repeat is never forwarded: it gets the first response, or an error that says why there is none.

use std::sync::Arc;

use bytes::Bytes;
use compact_str::CompactString;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use http_body::{Body as _, Frame};
use http_body_util::BodyExt;
use paceline_core::classify::Account;
use paceline_core::judge::{OUTCOME_HEADER, Outcome};
use paceline_core::problem::{Problem, ProblemKind};
use paceline_core::time::Span;
use paceline_engine::pacing::MAX_ERROR_BODY;
use paceline_queue::Secret;
use paceline_queue::store::{IdempotencyState, StoreError};
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use super::Exchange;
use super::idempotency::{RequestKey, key_reused};
use super::lazy_timeout::lazy_timeout;
use super::queueing::unavailable;
use super::responses::with_outcome;
use crate::listener::TrackedBody;
use crate::node::Node;
use crate::upstream::Body;

/// Marks a stored response whose body is missing. Without the mark, the body would be replayed as an empty one.
const BODY_LOST: &str = "paceline-body-lost";

impl Exchange<'_> {
    /// Answers a repeat of a queued message whose route the policy no longer queues.
    ///
    /// If the repeat were forwarded, the message would arrive twice.
    pub(super) async fn replay_stored_message(
        &mut self,
        account: &Account,
    ) -> Result<Option<Response<Body>>, Problem<'static>> {
        self.buffer().await?;
        let Ok(Some(request_key)) = self.request_key(account, self.body.as_bytes()) else { return Ok(None) };
        Ok(self.replay_if_repeated(account, &request_key).await)
    }

    /// Returns the response for a key that has been used before, or `None` if the key is new.
    pub(super) async fn replay_if_repeated(
        &self,
        account: &Account,
        request_key: &RequestKey,
    ) -> Option<Response<Body>> {
        let look_up = async {
            match self.begin_idempotent(request_key.current).await? {
                Some(state) => Ok(Some((state, account.name.as_str()))),
                None => self.find_earlier_request(request_key).await,
            }
        };
        self.replay(look_up.await)
    }

    /// Records the key as in progress. If another request has recorded the key first, returns the response to a repeat.
    pub(super) async fn record_key(&self, account: &Account, request_key: &RequestKey) -> Option<Response<Body>> {
        let state = self.connection_state.worker.node.queue.store.begin_idempotent(request_key.current, true).await;
        self.replay(state.map(|state| Some((state?, account.name.as_str()))))
    }

    /// Turns the result of a key's look-up into the response to a repeat. Returns `None` if the key is new.
    fn replay(&self, state: Result<Option<(IdempotencyState, &str)>, StoreError>) -> Option<Response<Body>> {
        let refuse = |problem: Problem, outcome| with_outcome(self.error_response(&problem), outcome);
        let first = match state.transpose()? {
            Err(error) => return Some(refuse(unavailable(error), Outcome::NotSent)),
            Ok((IdempotencyState::KeyReused, _)) => return Some(refuse(key_reused(), Outcome::NotSent)),
            Ok((IdempotencyState::Queued(seq), _)) => Some(self.queued_response(seq, None)),
            Ok((IdempotencyState::InProgress, _)) => {
                let message = "The first request with this Idempotency-Key is still on its way.";
                return Some(refuse(
                    Problem::new(ProblemKind::Conflict, message).retry_after(Span::SECOND),
                    Outcome::Unknown,
                ));
            }
            Ok((IdempotencyState::Unknown, _)) => None,
            Ok((IdempotencyState::Answered(sealed), account)) => {
                unseal(&self.connection_state.worker.node.queue.secret, account, &sealed)
            }
        };
        let mut response = first.unwrap_or_else(|| {
            let message = "paceline stopped while the first request with this Idempotency-Key was on its way.";
            refuse(Problem::new(ProblemKind::BadGateway, message), Outcome::Unknown)
        });
        if response.headers().contains_key(BODY_LOST) {
            let message = format!(
                "The first request with this Idempotency-Key was answered {}, with a body that was cut short or is \
                 too large to keep. It is not sent again.",
                response.status().as_u16()
            );
            response = refuse(Problem::new(ProblemKind::BadGateway, message), Outcome::Unknown);
        }
        Some(mark_replayed(response))
    }

    /// Frees a key that is in progress, because the key's request had no effect.
    pub(super) async fn free_key(&self, request_key: &RequestKey) {
        finish_idempotent(&self.connection_state.worker.node, request_key.current.key, None).await;
    }

    /// Stores the response for a key that is in progress.
    ///
    /// A small body is read and stored at once. Any other body is recorded by a task that relays it to the client.
    pub(super) async fn store_response(
        &self,
        account: &Account,
        request_key: &RequestKey,
        response: &mut Response<Body>,
    ) {
        let recorder = ResponseRecorder {
            node: self.connection_state.worker.node.clone(),
            account: account.name.clone(),
            key: request_key.current.key,
            status: response.status(),
            headers: response.headers().clone(),
        };
        let limit = self.policy.server.max_body.max(MAX_ERROR_BODY);
        let timeout = self.policy.upstream.timeout;
        let body = response.body_mut();
        if body.size_hint().exact().is_some_and(|length| length <= MAX_ERROR_BODY as u64) {
            lazy_timeout(timeout, body.peek(MAX_ERROR_BODY)).await;
            return recorder.finish(body.as_bytes().map(|bytes| &bytes[..])).await;
        }
        let (frames, relayed) = mpsc::channel(1);
        let source = std::mem::replace(body, Body::streaming(TrackedBody::relayed(relayed)));
        spawn_local(recorder.relay(source, frames, limit, timeout));
    }
}

pub(super) fn mark_replayed(mut response: Response<Body>) -> Response<Body> {
    response.headers_mut().insert("paceline-replayed", HeaderValue::from_static("true"));
    response
}

/// Holds the head of a response until its body is known, and then stores both under the idempotency key.
struct ResponseRecorder {
    node: Arc<Node>,
    account: CompactString,
    key: [u8; 32],
    status: StatusCode,
    headers: HeaderMap,
}

impl ResponseRecorder {
    /// Relays each frame to the caller, and records up to `limit` bytes of the body.
    ///
    /// If the caller disconnects, reading goes on for up to `timeout`. The last frame is held back until the response
    /// is stored, so that a repeat which follows at once is not told that the key is still in progress.
    async fn relay(
        self,
        mut source: Body,
        caller: mpsc::Sender<hyper::Result<Frame<Bytes>>>,
        limit: usize,
        timeout: Span,
    ) {
        let mut recorded = Vec::new();
        let (last, is_complete) = loop {
            let abandoned = async {
                caller.closed().await;
                tokio::time::sleep(timeout.into()).await;
            };
            let frame = tokio::select! {
                frame = source.frame() => frame,
                () = abandoned => break (None, false),
            };
            let Some(Ok(frame)) = frame else {
                let has_ended = frame.is_none();
                break (frame, has_ended);
            };
            recorded.extend_from_slice(frame.data_ref().map_or(&[], |data| data));
            if recorded.len() > limit || frame.is_trailers() || source.is_end_stream() {
                break (Some(Ok(frame)), recorded.len() <= limit);
            }
            _ = caller.send(Ok(frame)).await;
        };
        self.finish(is_complete.then_some(&recorded)).await;
        drop(recorded);

        // This loop sends the frame that was held back, and the rest of a body that was too large to record.
        let mut next = last;
        while let Some(frame) = next {
            let has_failed = frame.is_err();
            if caller.send(frame).await.is_err() || has_failed {
                return;
            }
            next = tokio::select! {
                frame = source.frame() => frame,
                () = caller.closed() => None,
            };
        }
    }

    /// Seals and stores the response. `body` is `None` if it was too large or cut short; then only the status is kept.
    async fn finish(mut self, body: Option<&[u8]>) {
        if body.is_none() {
            self.headers.clear();
            self.headers.insert(BODY_LOST, HeaderValue::from_static("true"));
        }
        let bytes = [&self.status.as_u16().to_be_bytes()[..], body.unwrap_or_default()].concat();
        let sealed = self.node.queue.secret.seal_headers(&self.account, Some(&bytes), &self.headers);
        finish_idempotent(&self.node, self.key, Some(sealed)).await;
    }
}

/// Stores a key's sealed response, or frees the key if there is none. A failed write is retried in the background.
async fn finish_idempotent(node: &Arc<Node>, key: [u8; 32], sealed: Option<Vec<u8>>) {
    if node.queue.store.finish_idempotent(key, sealed.clone()).await.is_err() {
        // The caller need not wait for the store to recover. Until then, repeats are told that the key is in progress.
        let node = node.clone();
        spawn_local(async move {
            while node.queue.store.finish_idempotent(key, sealed.clone()).await.is_err() {
                tokio::time::sleep(Span::SECOND.into()).await;
            }
        });
    }
}

/// Opens a stored response. The sealed bytes are the status, as two big-endian bytes, followed by the body.
fn unseal(secret: &Secret, account: &str, sealed: &[u8]) -> Option<Response<Body>> {
    let (bytes, headers) = secret.open_headers(account, sealed)?;
    let (status, body) = bytes.as_ref()?.split_first_chunk()?;
    let mut response = Response::new(Body::from(Bytes::copy_from_slice(body)));
    *response.status_mut() = StatusCode::from_u16(u16::from_be_bytes(*status)).ok()?;
    *response.headers_mut() = headers;
    Some(response)
}

/// Whether a stored response is a refusal other than a throttle, which shows that the request had no effect.
pub(super) fn is_final_refusal(secret: &Secret, account: &str, sealed: &[u8]) -> bool {
    unseal(secret, account, sealed).is_some_and(|answer| {
        answer.status() != StatusCode::TOO_MANY_REQUESTS
            && answer.headers().get(&OUTCOME_HEADER) == Outcome::Refused.header().as_ref()
    })
}
