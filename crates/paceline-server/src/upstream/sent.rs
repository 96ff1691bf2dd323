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
        link: Option<&Rc<Link>>,
    ) -> Self {
        let mut answer = pool.send(request, settings, link, || turn.depart()).await;
        let error_body = match &mut answer {
            Ok(response) if response.status().as_u16() >= 400 => {
                let beginning = response.body_mut().peek(MAX_ERROR_BODY);
                tokio::time::timeout(settings.timeout.into(), beginning).await.unwrap_or_default()
            }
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
