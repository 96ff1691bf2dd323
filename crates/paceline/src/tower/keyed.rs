//! This module is the tower layer for a keyed limiter. A refused request never reaches the inner service. With an
//! in-memory limiter the decision is synchronous, so the layer's future needs no box.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use http::request::Parts;
use http::{Request, Response};
use paceline_core::policy::Responses;
use paceline_core::problem::{Problem, ProblemKind};
use tower::{Layer, Service};

use super::{Enforce, error_response};
use crate::verdict::OwnedVerdict;
use crate::{Body, Limiter, Verdict};

/// Enforces a [`Limiter`], with a closure that extracts the key. A request without a key gets 400. With the feature
/// `redis`, the layer also accepts a `SharedLimiter`.
///
/// ```
/// use axum::{Router, routing::get};
/// use paceline::{Limiter, tower::LimitLayer};
///
/// let limiter = Limiter::builder().limit("100/min".parse()?).build()?;
/// let by_tenant = LimitLayer::new(limiter, |request| Some(request.headers.get("x-tenant")?.to_str().ok()?.to_owned()));
/// let app: Router = Router::new().route("/", get("hello")).layer(by_tenant);
/// # Ok::<(), paceline::InvalidLimit>(())
/// ```
#[derive(Clone)]
pub struct LimitLayer<F, L = Limiter> {
    limiter: L,
    key: F,
}

impl<F: Fn(&Parts) -> Option<K>, K: AsRef<str>, L> LimitLayer<F, L> {
    /// Counts each request under the key that the function `key` returns.
    pub fn new(limiter: L, key: F) -> Self {
        Self { limiter, key }
    }
}

impl<S, F: Clone, L: Clone> Layer<S> for LimitLayer<F, L> {
    type Service = Enforce<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        Enforce { inner, layer: self.clone() }
    }
}

fn missing_key_problem() -> Problem<'static> {
    Problem::new(ProblemKind::KeyMissing, "The request lacks the key that it is counted by.")
}

impl<S, F, K, In, Out> Service<Request<In>> for Enforce<S, LimitLayer<F>>
where
    S: Service<Request<In>, Response = Response<Out>>,
    F: Fn(&Parts) -> Option<K>,
    K: AsRef<str>,
    Out: http_body::Body,
{
    type Response = Response<Body<Out>>;
    type Error = S::Error;
    type Future = LimitFuture<S::Future, Out>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (head, body) = request.into_parts();
        let verdict = match (self.layer.key)(&head) {
            Some(key) => Ok(self.layer.limiter.check(key.as_ref())),
            None => Err(missing_key_problem()),
        };
        LimitFuture::new(verdict, head, |head| self.inner.call(Request::from_parts(head, body)))
    }
}

#[cfg(feature = "redis")]
impl<S, F, K, In, Out> Service<Request<In>> for Enforce<S, LimitLayer<F, crate::SharedLimiter>>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    F: Fn(&Parts) -> Option<K>,
    K: AsRef<str> + Send + 'static,
    In: Send + 'static,
    Out: http_body::Body<Error: Send> + Send,
{
    type Response = Response<Body<Out>>;
    type Error = S::Error;
    type Future = super::ResponseFuture<Out, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (head, body) = request.into_parts();
        let key = (self.layer.key)(&head);
        let limiter = self.layer.limiter.clone();
        let mut inner = self.take_ready();
        Box::pin(async move {
            let verdict = match key {
                Some(key) => limiter.check(key.as_ref()).await.map_err(|_| Problem::store_unavailable()),
                None => Err(missing_key_problem()),
            };
            LimitFuture::new(verdict, head, |head| inner.call(Request::from_parts(head, body))).await
        })
    }
}

pin_project_lite::pin_project! {
    /// The response future of a service behind a [`LimitLayer`].
    pub struct LimitFuture<F, B: http_body::Body> {
        // An admitted request has `inner` and `verdict`. A refused request has only `rejection`.
        #[pin]
        inner: Option<F>,
        verdict: Option<OwnedVerdict>,
        rejection: Option<Box<Response<Body<B>>>>,
    }
}

impl<F, B: http_body::Body> LimitFuture<F, B> {
    /// Calls the inner service through `call` if the request was admitted, and otherwise prepares the error response.
    fn new(verdict: Result<Verdict, Problem>, head: Parts, call: impl FnOnce(Parts) -> F) -> Self {
        let verdict = match verdict {
            Ok(verdict) => verdict,
            Err(problem) => return Self::rejected(error_response(&problem, &Responses::default(), &head)),
        };
        if let Some(problem) = verdict.decision.problem() {
            let mut response = error_response(&problem, &Responses::default(), &head);
            verdict.write_headers(response.headers_mut());
            return Self::rejected(response);
        }
        Self { inner: Some(call(head)), verdict: Some(verdict.into()), rejection: None }
    }

    fn rejected(response: Response<Body<B>>) -> Self {
        Self { inner: None, verdict: None, rejection: Some(response.into()) }
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B: http_body::Body, E> Future for LimitFuture<F, B> {
    type Output = Result<Response<Body<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let Some(inner) = this.inner.as_pin_mut() else {
            return Poll::Ready(Ok(*this.rejection.take().expect("it is not polled after its end")));
        };
        let mut response = ready!(inner.poll(cx))?.map(paceline_engine::Body::streaming);
        if let Some(verdict) = this.verdict.take() {
            verdict.view().write_headers(response.headers_mut());
            if let Some(permit) = verdict.permit {
                response.body_mut().observe(permit);
            }
        }
        Poll::Ready(Ok(response.map(Body)))
    }
}
