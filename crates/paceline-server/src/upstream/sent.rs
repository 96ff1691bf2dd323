//! One attempt in its turn, with what the judge needs to see of it.

use std::rc::Rc;

use bytes::Bytes;
use http::{Request, Response};
use paceline_core::answer::AnswerHead;
use paceline_core::judge::{Attempt, Judge};
use paceline_core::policy::Upstream;
use paceline_engine::pacing::MAX_ERROR_BODY;

use super::{Body, Failure, Pool};
use crate::listener::ConnectionState;

pub(crate) struct Sent {
    pub answer: Result<Response<Body>, Failure>,
    beginning: Bytes,
}

impl Sent {
    /// Sends a request once. `depart` is called just before it is written.
    pub async fn once(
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
        let mut answer = pool.send(request, settings, Some(connection_state), may_write).await;
        let beginning = match &mut answer {
            Ok(response) if judge.needs_body(AnswerHead::of(response)) => beginning(response, settings).await,
            _ => Bytes::new(),
        };
        Self { answer, beginning }
    }

    pub fn attempt(&self) -> Attempt<'_> {
        match &self.answer {
            Ok(response) => Attempt::Answered { head: AnswerHead::of(response), body: &self.beginning },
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
    ) -> Result<Response<Bytes>, Failure> {
        let mut response = self.send(request.map(Body::from), settings, None, may_write).await?;
        let body = beginning(&mut response, settings).await;
        // A copy, because the bytes themselves would keep the connection's buffer alive.
        Ok(response.map(|_| Bytes::copy_from_slice(&body[..body.len().min(MAX_ERROR_BODY)])))
    }
}

async fn beginning(response: &mut Response<Body>, settings: &Upstream) -> Bytes {
    tokio::time::timeout(settings.timeout.into(), response.body_mut().peek(MAX_ERROR_BODY)).await.unwrap_or_default()
}
