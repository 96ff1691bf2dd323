//! Tower layers that enforce limits in axum, hyper and tonic.
//!
//! They decide when a request is called, not in `poll_ready`, which sees no key. A refusal is an ordinary 429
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
    /// The instance that `poll_ready` has readied.
    fn take_ready(&mut self) -> S {
        let fresh = self.inner.clone();
        std::mem::replace(&mut self.inner, fresh)
    }
}

/// Uses the request id of a layer further out, if there is one.
fn error_response<B: http_body::Body>(problem: &Problem, style: &Responses, head: &Parts) -> Response<Body<B>> {
    let id = head.headers.get(&style.request_id).and_then(RequestId::given).unwrap_or_else(RequestId::random);
    let mut response = style.error(problem, id.as_bytes()).map(Body::from);
    response.headers_mut().insert(&style.request_id, id.into());
    response
}
