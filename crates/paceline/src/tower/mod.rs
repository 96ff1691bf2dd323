//! This module has tower layers that enforce limits inside axum, hyper and tonic services.
//!
//! The layers decide in `call`, because `poll_ready` sees no request and so no key. A refusal is an ordinary 429
//! response, so the service's error type is unchanged.

mod keyed;
mod lookup;
mod policy;

use std::pin::Pin;

use http::Response;
use http::request::Parts;
pub use keyed::{LimitFuture, LimitLayer};
use paceline_core::policy::Responses;
use paceline_core::problem::Problem;
use paceline_engine::RequestId;
pub use policy::PolicyLayer;

use crate::Body;

type ResponseFuture<B, E> = Pin<Box<dyn Future<Output = Result<Response<Body<B>>, E>> + Send>>;

/// A service behind a [`LimitLayer`] or a [`PolicyLayer`].
#[derive(Clone)]
pub struct Enforce<S, L> {
    inner: S,
    layer: L,
}

impl<S: Clone, L> Enforce<S, L> {
    /// Takes the service instance that `poll_ready` has readied, and leaves a clone behind. Only the readied instance
    /// may be called.
    fn take_ready(&mut self) -> S {
        let fresh = self.inner.clone();
        std::mem::replace(&mut self.inner, fresh)
    }
}

/// Builds the error response for `problem`. The response reuses the request id that an outer layer set, if there is
/// such an id.
fn error_response<B: http_body::Body>(problem: &Problem, style: &Responses, head: &Parts) -> Response<Body<B>> {
    let id = head.headers.get(&style.request_id).and_then(RequestId::given).unwrap_or_else(RequestId::random);
    let mut response = style.error(problem, id.as_bytes()).map(Body::from);
    response.headers_mut().insert(&style.request_id, id.into());
    response
}
