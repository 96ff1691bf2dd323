//! This module is the tower layer for a whole policy. The layer only adapts tower to the engine, so it admits and
//! settles requests by the same code as the gateway.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::request::Parts;
use http::{Request, Response};
use paceline_core::policy;
use paceline_core::problem::Problem;
use paceline_core::time::Span;
use paceline_engine::meter::negotiate_encoding;
use paceline_engine::{Denial, Engine, RequestView};
use tower::{Layer, Service};

use super::lookup::LookupClient;
use super::{Enforce, ResponseFuture, error_response};
use crate::{Body, Clock, Policy};

/// Enforces a whole policy, as the gateway does: its routes, keys, accounts, plans and costs. `pace` and `queue`
/// are left to the gateway. An `auth.lookup` at an `https://` URL needs the feature `lookup-tls`.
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
    state: Arc<PolicyLayerState>,
    peer: fn(&Parts) -> Option<IpAddr>,
}

struct PolicyLayerState {
    policy: Box<policy::Policy>,
    engine: Engine,
    lookup_client: LookupClient,
}

impl PolicyLayer {
    /// Enforces `policy`.
    pub fn new(policy: Policy) -> Self {
        Self::with_clock(policy, Clock::default())
    }

    /// Enforces `policy` on `clock` instead of the system's clock.
    pub fn with_clock(policy: Policy, clock: Clock) -> Self {
        let state = PolicyLayerState {
            engine: Engine::new(&policy.0, clock.0),
            policy: policy.0,
            lookup_client: LookupClient::new(),
        };
        Self { state: state.into(), peer: |head| head.extensions.get().map(SocketAddr::ip) }
    }

    /// Keeps usage and plans in `store`, together with other nodes.
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn shared(self, store: crate::redis::Store) -> Self {
        self.state.engine.share(store.0);
        self
    }

    /// Sets the function that finds the peer's address, for the key `client_ip`. By default the address is a
    /// [`SocketAddr`] among the request's extensions.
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
    type Future = ResponseFuture<Out, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        let layer = self.layer.clone();
        let mut service = self.take_ready();
        Box::pin(async move {
            let PolicyLayerState { policy, engine, .. } = &*layer.state;
            let (head, body) = request.map(paceline_engine::Body::streaming).into_parts();
            let mut request = IncomingRequest { layer: &layer, head, body };
            let mut reservation = match engine.admit(policy, &mut request).await {
                Ok(reservation) => reservation,
                Err(Denial::Rejected { problem, .. }) => {
                    return Ok(error_response(&problem, &policy.responses, &request.head));
                }
                Err(Denial::OverQuota(refused)) => {
                    let mut response = error_response(&refused.problem(), &policy.responses, &request.head);
                    refused.write_headers(engine, response.headers_mut());
                    return Ok(response);
                }
            };
            negotiate_encoding(&reservation.evaluation.claim, &mut request.head.headers);
            reservation.depart();
            let response = service.call(Request::from_parts(request.head, Body(request.body))).await?;
            let mut response = response.map(paceline_engine::Body::streaming);
            reservation.settle(&mut response);
            reservation.write_headers(response.headers_mut());
            Ok(response.map(Body))
        })
    }
}

/// The engine's view of a service's request.
struct IncomingRequest<'l, B: http_body::Body> {
    layer: &'l PolicyLayer,
    head: Parts,
    body: paceline_engine::Body<B>,
}

impl<B: http_body::Body<Data = Bytes> + Unpin> RequestView for IncomingRequest<'_, B> {
    fn head(&self) -> &Parts {
        &self.head
    }

    fn peer(&self) -> Option<IpAddr> {
        (self.layer.peer)(&self.head)
    }

    async fn read_body(&mut self) -> Result<(), Problem<'static>> {
        self.body.read_up_to(self.layer.state.policy.server.max_body).await.map_err(|_| Problem::incomplete_body())
    }

    fn body(&self) -> Option<&[u8]> {
        self.body.as_bytes().map(|bytes| &bytes[..])
    }

    async fn call_lookup(&mut self, call: Request<Bytes>, timeout: Span) -> Result<Response<Bytes>, String> {
        self.layer.state.lookup_client.call(call, timeout).await
    }
}
