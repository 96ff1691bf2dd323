//! Tower layers that enforce limits in axum, hyper and tonic.
//!
//! They decide when a request is called, not in `poll_ready`, which sees no key. A refusal is an ordinary 429
//! response, so the service's error type is unchanged.

use std::future::Future;
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use paceline_core::policy::{Policy, Responses};
use paceline_core::problem::{Kind, Problem};
use tower::{Layer, Service};

use crate::counters::Counters;
use crate::enforcer::{Enforcer, KnownCaller};
use crate::request_id::RequestId;
use crate::{Body, Clock, Limiter, Verdict};

type Answer<B, E> = Pin<Box<dyn Future<Output = Result<Response<Body<B>>, E>> + Send>>;

/// Enforces a [`Limiter`], with a closure for the key. A request without a key gets 400.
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
pub struct LimitLayer<F> {
    limiter: AnyLimiter,
    key: F,
}

impl<F: Fn(&Parts) -> Option<K>, K: AsRef<str>> LimitLayer<F> {
    /// Counts each request under the key that `key` gives it.
    pub fn new(limiter: Limiter, key: F) -> Self {
        Self { limiter: AnyLimiter::Local(limiter), key }
    }

    /// The same, for a limiter that several nodes share.
    #[cfg(feature = "redis")]
    pub fn shared(limiter: crate::SharedLimiter, key: F) -> Self {
        Self { limiter: AnyLimiter::Shared(limiter), key }
    }
}

#[derive(Clone)]
enum AnyLimiter {
    Local(Limiter),
    #[cfg(feature = "redis")]
    Shared(crate::SharedLimiter),
}

impl AnyLimiter {
    async fn check(&self, key: Option<impl AsRef<str>>) -> Result<Verdict<'_>, Problem<'static>> {
        let key =
            key.ok_or_else(|| Problem::new(Kind::KeyMissing, "The request lacks the key that it is counted by."))?;
        match self {
            Self::Local(limiter) => Ok(limiter.check(key.as_ref())),
            #[cfg(feature = "redis")]
            Self::Shared(limiter) => Box::pin(limiter.check(key.as_ref())).await.map_err(|_| Problem::counters_away()),
        }
    }
}

/// Enforces a whole policy, as the gateway does: its routes, keys, accounts and plans. `pace` and `queue` are left
/// to the gateway.
///
/// ```
/// use axum::{Router, extract::ConnectInfo};
/// use paceline::tower::PolicyLayer;
/// use std::net::SocketAddr;
///
/// let layer = PolicyLayer::new(paceline::parse_policy(r#"preset = "ycloud""#)?)
///     .peer(|request| Some(request.extensions.get::<ConnectInfo<SocketAddr>>()?.ip()));
/// let app: Router = Router::new().layer(layer);
/// # Ok::<(), paceline::PolicyError>(())
/// ```
#[derive(Clone)]
pub struct PolicyLayer {
    shared: Arc<(Policy, Enforcer)>,
    peer: fn(&Parts) -> Option<IpAddr>,
}

impl PolicyLayer {
    /// Enforces `policy`.
    pub fn new(policy: Policy) -> Self {
        Self::with_clock(policy, Clock::default())
    }

    /// Enforces `policy` by another clock.
    pub fn with_clock(policy: Policy, clock: Clock) -> Self {
        let enforcer = Enforcer::new(Counters::new(policy.server.max_keys, clock));
        Self { shared: Arc::new((policy, enforcer)), peer: |head| head.extensions.get().map(SocketAddr::ip) }
    }

    /// Keeps usage and plans in `store`, together with other nodes.
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn shared(self, store: crate::redis::Store) -> Self {
        self.shared.1.share(store);
        self
    }

    /// Where to find the peer's address, for the key `client_ip`. By default it is a [`SocketAddr`] among the
    /// request's extensions.
    #[must_use]
    pub fn peer(self, peer: fn(&Parts) -> Option<IpAddr>) -> Self {
        Self { peer, ..self }
    }
}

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

impl<S, F: Clone> Layer<S> for LimitLayer<F> {
    type Service = Enforce<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        Enforce { inner, layer: self.clone() }
    }
}

impl<S> Layer<S> for PolicyLayer {
    type Service = Enforce<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        Enforce { inner, layer: self.clone() }
    }
}

impl<S, F, K, In, Out> Service<Request<In>> for Enforce<S, LimitLayer<F>>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    F: Fn(&Parts) -> Option<K>,
    K: AsRef<str> + Send + 'static,
    In: Send + 'static,
    Out: http_body::Body,
{
    type Response = Response<Body<Out>>;
    type Error = S::Error;
    type Future = Answer<Out, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (head, body) = request.into_parts();
        let (key, limiter, mut inner) = ((self.layer.key)(&head), self.layer.limiter.clone(), self.take_ready());
        Box::pin(async move {
            let mut verdict = match limiter.check(key).await {
                Ok(verdict) => verdict,
                Err(problem) => return Ok(refuse(&problem, &Responses::default(), &head)),
            };
            let mut response = match verdict.decision.problem() {
                Some(problem) => refuse(&problem, &Responses::default(), &head),
                None => inner.call(Request::from_parts(head, body)).await?.map(Body::streaming),
            };
            verdict.write_headers(response.headers_mut());
            Ok(response.map(|body| body.holding(verdict.permit.take())))
        })
    }
}

impl<S, In, Out> Service<Request<In>> for Enforce<S, PolicyLayer>
where
    S: Service<Request<Body<In>>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    In: http_body::Body<Data = Bytes, Error: Send> + Unpin + Send + 'static,
    Out: http_body::Body,
{
    type Response = Response<Body<Out>>;
    type Error = S::Error;
    type Future = Answer<Out, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let (PolicyLayer { shared, peer }, mut inner) = (self.layer.clone(), self.take_ready());
        Box::pin(async move {
            let (policy, enforcer) = &*shared;
            let (head, mut body) = request.map(Body::streaming).into_parts();
            let classified = async {
                let route = policy.route(&head.method, head.uri.path(), &head.headers)?;
                let account = enforcer.identify(policy, route, &head.headers, &mut KnownCaller::default())?;
                let request = Enforcer::classify(policy, route, &head, &mut body, &account, peer(&head)).await?;
                Ok((enforcer.enforce(&request).await?, request, account))
            };
            let (mut enforced, classified, account) = match classified.await {
                Ok(found) => found,
                Err(problem) => return Ok(refuse(&problem, &policy.responses, &head)),
            };
            let mut response = match enforced.decision.problem() {
                Some(problem) => refuse(&problem, &policy.responses, &head),
                None => inner.call(Request::from_parts(head, body)).await?.map(Body::streaming),
            };
            if response.status().is_success() {
                enforcer.vouch(&account, &enforced.claim);
            }
            enforcer.take_plan(&classified, &account.name, response.headers_mut());
            enforcer.write_headers(policy, &enforced, response.headers_mut());
            Ok(response.map(|body| body.holding(enforced.permit.take())))
        })
    }
}

/// Uses the request id of a layer further out, if there is one.
fn refuse<B: http_body::Body>(problem: &Problem, style: &Responses, head: &Parts) -> Response<Body<B>> {
    let id = head.headers.get(&style.request_id).and_then(RequestId::given).unwrap_or_else(RequestId::random);
    let mut response = problem.response(style.errors, id.as_bytes()).map(Body::from);
    response.headers_mut().insert(&style.request_id, id.into());
    response
}
