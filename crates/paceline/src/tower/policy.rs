//! The layer for a whole policy.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use paceline_core::policy::Policy;
use paceline_core::problem::Problem;
use tower::{Layer, Service};

use super::{Answer, Enforce, refuse};
use crate::counters::Counters;
use crate::enforcer::{Enforcer, KnownCaller};
use crate::{Body, Clock};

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
        let enforcer = Enforcer::new(Counters::under(&policy, clock));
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

impl<S> Layer<S> for PolicyLayer {
    type Service = Enforce<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        Enforce { inner, layer: self.clone() }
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
                if route.reads_body() {
                    body.read_up_to(policy.server.max_body).await.map_err(|_| Problem::cut_short())?;
                }
                let request = Enforcer::classify(policy, route, &head, &body, &account, peer(&head))?;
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
