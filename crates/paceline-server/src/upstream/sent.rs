//! This module sends a request and reads the start of the response's body.
//!
//! Some providers report a throttle only in the body, so the judge may need more than the head. The bytes are only
//! peeked at, so a response that is forwarded still has its whole body.

use std::rc::Rc;

use bytes::Bytes;
use http::{Request, Response};
use paceline_core::answer::AnswerHead;
use paceline_core::judge::{Attempt, Judge};
use paceline_core::policy::Upstream;
use paceline_engine::pacing::MAX_ERROR_BODY;

use super::{Body, Pool, SendError};
use crate::listener::ConnectionState;

/// The result of one attempt of a paced request.
pub(crate) struct SentAttempt {
    pub result: Result<Response<Body>, SendError>,
    /// The start of the response's body, or nothing if the judge does not need the body.
    body_prefix: Bytes,
}

impl SentAttempt {
    /// Sends a request once. `depart` is called just before the request is written.
    pub async fn send(
        pool: &Rc<Pool>,
        request: Request<Body>,
        settings: &Upstream,
        connection_state: &Rc<ConnectionState>,
        judge: Judge<'_, '_>,
        mut depart: impl FnMut(),
    ) -> Self {
        let may_write = || {
            depart();
            true
        };
        let mut result = pool.send(request, settings, Some(connection_state), may_write).await;
        let body_prefix = match &mut result {
            Ok(response) if judge.needs_body(AnswerHead::of(response)) => read_body_prefix(response, settings).await,
            _ => Bytes::new(),
        };
        Self { result, body_prefix }
    }

    /// Returns the attempt in the form that the judge reads.
    pub fn attempt(&self) -> Attempt<'_> {
        match &self.result {
            Ok(response) => Attempt::Answered { head: AnswerHead::of(response), body: &self.body_prefix },
            Err(failure) if failure.maybe_sent => Attempt::MaybeSent,
            Err(_) => Attempt::NotSent,
        }
    }
}

impl Pool {
    /// Sends a request that paceline makes itself, and returns the response with at most `MAX_ERROR_BODY` bytes of
    /// body.
    pub async fn fetch(
        self: &Rc<Self>,
        request: Request<Bytes>,
        settings: &Upstream,
        may_write: impl FnMut() -> bool,
    ) -> Result<Response<Bytes>, SendError> {
        let mut response = self.send(request.map(Body::from), settings, None, may_write).await?;
        let body = read_body_prefix(&mut response, settings).await;
        // The bytes are copied, because a slice would keep the connection's whole buffer alive.
        Ok(response.map(|_| Bytes::copy_from_slice(&body[..body.len().min(MAX_ERROR_BODY)])))
    }
}

/// Peeks at the start of a response's body. The result is empty if the body does not arrive in time.
async fn read_body_prefix(response: &mut Response<Body>, settings: &Upstream) -> Bytes {
    tokio::time::timeout(settings.timeout.into(), response.body_mut().peek(MAX_ERROR_BODY)).await.unwrap_or_default()
}
