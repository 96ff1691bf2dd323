//! One attempt in its turn, with what the judge needs to see of it.

use std::rc::Rc;

use bytes::Bytes;
use http::{Request, Response};
use paceline::Turn;
use paceline::engine::MAX_ERROR_BODY;
use paceline_core::judge::Attempt;
use paceline_core::policy::Upstream;

use super::{Body, Failure, Pool};
use crate::listener::Link;

pub(crate) struct Sent {
    pub answer: Result<Response<Body>, Failure>,
    error_body: Bytes,
}

impl Sent {
    pub async fn in_turn(
        pool: &Rc<Pool>,
        request: Request<Body>,
        turn: &mut Turn,
        settings: &Upstream,
        link: &Rc<Link>,
    ) -> Self {
        let depart = || {
            turn.depart();
            true
        };
        let mut answer = pool.send(request, settings, Some(link), depart).await;
        let error_body = match &mut answer {
            Ok(response) if response.status().as_u16() >= 400 => beginning(response, settings).await,
            _ => Bytes::new(),
        };
        Self { answer, error_body }
    }

    pub fn attempt(&self) -> Attempt<'_> {
        match &self.answer {
            Ok(response) => {
                Attempt::Answered { status: response.status(), headers: response.headers(), body: &self.error_body }
            }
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
