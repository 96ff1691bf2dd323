//! One attempt in its turn, with what the judge needs to see of it.

use std::rc::Rc;

use bytes::Bytes;
use http::{Request, Response};
use paceline_core::answer::AnswerHead;
use paceline_core::judge::{Attempt, Judge};
use paceline_core::policy::Upstream;
use paceline_engine::pacing::MAX_ERROR_BODY;

use super::{Body, Pool, SendError};
use crate::listener::ConnectionState;

pub(crate) struct SentAttempt {
    pub result: Result<Response<Body>, SendError>,
    body_prefix: Bytes,
}

impl SentAttempt {
    /// Sends a request once. `depart` is called just before it is written.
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

    pub fn attempt(&self) -> Attempt<'_> {
        match &self.result {
            Ok(response) => Attempt::Answered { head: AnswerHead::of(response), body: &self.body_prefix },
            Err(failure) if failure.maybe_sent => Attempt::MaybeSent,
            Err(_) => Attempt::NotSent,
        }
    }
}

impl Pool {
    /// Sends a request of paceline's own, and reads the beginning of the answer.
    pub async fn fetch(
        self: &Rc<Self>,
        request: Request<Bytes>,
        settings: &Upstream,
        may_write: impl FnMut() -> bool,
    ) -> Result<Response<Bytes>, SendError> {
        let mut response = self.send(request.map(Body::from), settings, None, may_write).await?;
        let body = read_body_prefix(&mut response, settings).await;
        // A copy, because the bytes themselves would keep the connection's buffer alive.
        Ok(response.map(|_| Bytes::copy_from_slice(&body[..body.len().min(MAX_ERROR_BODY)])))
    }
}

async fn read_body_prefix(response: &mut Response<Body>, settings: &Upstream) -> Bytes {
    tokio::time::timeout(settings.timeout.into(), response.body_mut().peek(MAX_ERROR_BODY)).await.unwrap_or_default()
}
