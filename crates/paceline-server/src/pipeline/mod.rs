//! The pipeline takes each request on the main listener from its arrival to its response.
//!
//! This module is the gateway's adapter for the engine. The engine admits a request and reserves its cost. The pipeline
//! then queues, paces or forwards the request, and settles the reservation by the response. A request that is neither
//! sent, stored nor answered from the queue is refunded.

mod buffering;
mod credential_check;
mod discard_body;
mod forwarding;
mod idempotency;
mod lazy_timeout;
mod local_api;
mod pacing;
mod queueing;
mod refusal;
mod replay;
mod responses;
mod view;
mod websocket;

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use paceline_core::policy::{Policy, Route, Side};
use paceline_core::problem::{Problem, ProblemKind};
use paceline_core::request::segments_under;
use paceline_core::time::{Mono, Span};
use paceline_engine::meter::negotiate_encoding;
use paceline_engine::{Denial, Evaluation, RequestId, Reservation};
pub(crate) use refusal::RefusalCache;
use tokio::task::{JoinError, spawn_local};
use tokio_util::sync::CancellationToken;

use self::responses::{gateway_problem, with_outcome};
use crate::listener::{ConnectionState, TrackedBody};
use crate::metrics::{RequestOutcome, RequestRecord};
use crate::upstream::{Body, SendError};

/// The future that hyper polls for a response. It fails only if a detached exchange panics or is aborted.
type ResponseFuture = Pin<Box<dyn Future<Output = Result<Response<Body>, JoinError>>>>;

/// Starts to handle a request.
///
/// The future is boxed, because hyper moves it several times, and reserves space for it in every idle connection.
pub(crate) fn handle(request: Request<Incoming>, connection_state: Rc<ConnectionState>) -> ResponseFuture {
    let has_key = request.headers().keys().any(|name| name == idempotency::KEY_HEADER);
    if !has_key || connection_state.worker.policy().upstream.honours_idempotency {
        return Box::pin(exchange(request, connection_state, None));
    }
    // A client may give up and repeat a request that has an `Idempotency-Key`, so the response must be stored even if
    // the client has gone. hyper drops its future on a disconnect, so the exchange runs in a detached task.
    let client_gone = CancellationToken::new();
    let cancel_guard = client_gone.clone().drop_guard();
    let task = spawn_local(Box::pin(exchange(request, connection_state, Some(client_gone))));
    Box::pin(async move {
        let _cancel_guard = cancel_guard;
        task.await?
    })
}

/// Answers one request, and records it in the metrics and the access log.
async fn exchange(
    request: Request<Incoming>,
    connection_state: Rc<ConnectionState>,
    client_gone: Option<CancellationToken>,
) -> Result<Response<Body>, JoinError> {
    let _busy = connection_state.busy();
    let policy = connection_state.worker.policy();
    let (head, body) = request.into_parts();
    let body = if body.is_end_stream() {
        Body::default()
    } else {
        Body::streaming(TrackedBody::new(body, head.version, Some(&connection_state)))
    };
    let is_trusted = policy.server.trusts(connection_state.peer);
    let given_id =
        if is_trusted { head.headers.get(&policy.responses.request_id).and_then(RequestId::given) } else { None };
    let id = given_id.unwrap_or_else(RequestId::random);

    let node = &connection_state.worker.node;
    let started_at = node.engine.now().mono;
    let trace_id = if node.mode.access_log { head.headers.get("traceparent").and_then(RequestId::given) } else { None };
    let mut exchange = Exchange {
        connection_state: &connection_state,
        policy: &policy,
        refusal_cache: &policy.refusal_cache,
        route: policy.unmatched(),
        started_at,
        head,
        body,
        buffer_share: buffering::BufferShare::of(&node.buffered_bytes),
        id,
        is_trusted,
        upgrade: None,
        client_gone,
        upstream_status: None,
        record: RequestRecord::default(),
    };
    let mut response = exchange.respond().await.unwrap_or_else(|problem| exchange.reject(&problem));
    let took = node.engine.now().mono - started_at;
    connection_state.worker.recorder.record(&policy, exchange.route, &exchange.record, took);
    if node.mode.access_log {
        exchange.log(response.status(), took, trace_id.as_ref());
    }
    discard_body::discard(exchange.body, &exchange.head, &mut response);
    if let Some(client) = exchange.upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        websocket::spawn_tunnel(client, &mut response, connection_state.clone());
    }
    // On the caller's side, the provider's own request id takes precedence over paceline's.
    if policy.side == Side::Owner || !response.headers().contains_key(&policy.responses.request_id) {
        response.headers_mut().insert(&policy.responses.request_id, exchange.id.into());
    }
    Ok(response)
}

/// One request, and the state that is needed to answer it.
///
/// The futures of the rarer steps are boxed, so that they do not enlarge the future of an ordinary request.
struct Exchange<'x> {
    connection_state: &'x Rc<ConnectionState>,
    policy: &'x Arc<Policy>,
    refusal_cache: &'x RefusalCache,
    /// The request's route, or the policy's fallback route until the request has been classified.
    route: &'x Route,
    started_at: Mono,
    head: Parts,
    body: Body,
    buffer_share: buffering::BufferShare<'x>,
    id: RequestId,
    /// Whether the peer is one of `trusted_proxies`.
    is_trusted: bool,
    /// The client's side of a WebSocket.
    upgrade: Option<OnUpgrade>,
    /// Cancelled when the client disconnects. Only a detached exchange has this token; any other is simply dropped.
    client_gone: Option<CancellationToken>,
    /// The status of the upstream's response, if there was a response.
    upstream_status: Option<StatusCode>,
    record: RequestRecord,
}

impl<'x> Exchange<'x> {
    /// Admits the request, dispatches it, and settles its reservation.
    async fn respond(&mut self) -> Result<Response<Body>, Problem<'static>> {
        if let Some(path) = segments_under(local_api::ROOT, self.head.uri.path()) {
            return Box::pin(self.serve_local_api(&path)).await;
        }
        let worker = &self.connection_state.worker;
        let mode = worker.node.mode;
        self.check_framing()?;
        if mode.decide {
            self.apply_forward_auth_headers()?;
        }
        self.normalize_request()?;
        self.upgrade = self.head.extensions.remove().filter(|_| websocket::is_requested(&self.head));

        let mut reservation = match worker.node.engine.admit(self.policy, self).await {
            Ok(reservation) => reservation,
            Err(denial) if mode.shadow => return Box::pin(self.forward_in_shadow_mode(denial)).await,
            Err(Denial::Rejected { route, problem }) => {
                self.route = route;
                return Err(problem);
            }
            Err(Denial::OverQuota(refused)) => {
                self.record_evaluation(&refused);
                self.vouch_in_decide_mode(&refused);
                return Ok(self.refuse_over_quota(&refused));
            }
        };
        self.record_evaluation(&reservation.evaluation);
        negotiate_encoding(&reservation.evaluation.claim, &mut self.head.headers);
        // Dispatching moves the headers out, so the credential is copied before the upstream has judged it.
        let credential = self.spare_credential();
        let mut response = self.dispatch(&reservation).await.unwrap_or_else(|problem| self.reject(&problem));

        let is_accepted = self.upstream_status.is_some_and(|status| status.is_success());
        if is_accepted {
            worker.node.queue.lane_status.note_acceptance(self.started_at);
        }
        let is_credential_good = (is_accepted || self.record.outcome == RequestOutcome::Queued) && self.route.auth;
        if let Some(credential) = credential.filter(|_| is_credential_good) {
            worker.node.queue.spares.offer(&reservation.evaluation.account.name, &credential);
        }
        if self.upstream_status.is_some() {
            reservation.settle(&mut response);
        } else {
            self.vouch_in_decide_mode(&reservation.evaluation);
            reservation.close(&mut response);
        }
        if !mode.shadow {
            reservation.write_headers(response.headers_mut());
        }
        Ok(response)
    }

    /// Records the request's route and the policy's decision, for the access log and the metrics.
    fn record_evaluation(&mut self, evaluation: &Evaluation<'x>) {
        let decision = &evaluation.decision;
        self.route = evaluation.request.route;
        self.connection_state.worker.recorder.note_decision(evaluation, self.started_at);
        self.record.classified(&evaluation.request);
        self.record.would_refuse =
            if decision.refused { self.connection_state.worker.node.mode.shadow } else { decision.shadowed != 0 };
    }

    /// Forwards a request that would have been denied, were the gateway not in shadow mode.
    async fn forward_in_shadow_mode(&mut self, denial: Denial<'x>) -> Result<Response<Body>, Problem<'static>> {
        match denial {
            Denial::Rejected { route, problem } => {
                self.route = route;
                // The upstream would take a truncated body for a complete one.
                if problem == Problem::incomplete_body() {
                    return Err(problem);
                }
                self.record.would_refuse = true;
                Ok(self.forward(None).await)
            }
            Denial::OverQuota(refused) => {
                self.record_evaluation(&refused);
                let mut response = self.forward(None).await;
                match self.upstream_status {
                    Some(_) => refused.learn_from(&self.connection_state.worker.node.engine, &mut response),
                    None => self.vouch_in_decide_mode(&refused),
                }
                Ok(response)
            }
        }
    }

    /// Returns the request's credential, if the queue could use it as a spare for other messages of the same account.
    fn spare_credential(&self) -> Option<HeaderValue> {
        let auth = &self.policy.auth;
        let header = auth.header.as_ref().filter(|_| auth.has_named_accounts() && self.policy.may_queue())?;
        self.head.headers.get(header).cloned()
    }

    /// Protects a returning caller's counters from eviction in decide mode.
    ///
    /// Normally the upstream's acceptance of a credential earns that protection, but decide mode never sees the
    /// upstream's response. Without the protection, a flood of junk keys could evict a real caller's usage.
    fn vouch_in_decide_mode(&self, evaluation: &Evaluation) {
        let node = &self.connection_state.worker.node;
        if node.mode.decide && evaluation.is_repeat() {
            node.engine.protect_counters(&evaluation.account, &evaluation.claim);
        }
    }

    fn is_paced(&self, route: &Route) -> bool {
        !route.pace.is_empty() || self.policy.side == Side::Caller
    }

    /// Queues, paces or forwards a request that its quotas have admitted.
    ///
    /// The request is charged only on the paths that call [`Reservation::depart`].
    async fn dispatch(&mut self, reservation: &Reservation<'_>) -> Result<Response<Body>, Problem<'static>> {
        let account = &reservation.evaluation.account;
        self.record.outcome = RequestOutcome::Admitted;
        if self.connection_state.worker.node.mode.shadow {
            return Ok(self.forward(Some(reservation)).await);
        }
        if self.should_queue(self.route) {
            return Box::pin(self.enqueue(reservation)).await;
        }
        if self.head.method == Method::GET
            && let Some(response) = self.message_status(account).await?
        {
            // The gateway stands in for the API here, so the look-up is charged as a forwarded one would be.
            reservation.depart();
            return Ok(response);
        }
        if self.is_paced(self.route) {
            return Box::pin(self.forward_paced(reservation)).await;
        }
        if self.client_gone.is_some()
            && self.connection_state.worker.node.queue.lane_status.has_lost_routes.load(Relaxed)
            && let Some(first) = Box::pin(self.replay_stored_message(account)).await?
        {
            return Ok(first);
        }
        Ok(self.forward(Some(reservation)).await)
    }

    /// Forwards the request at once, in one attempt.
    async fn forward(&mut self, reservation: Option<&Reservation<'_>>) -> Response<Body> {
        self.record.outcome = RequestOutcome::Admitted;
        let depart = || {
            if let Some(reservation) = reservation {
                reservation.depart();
            }
            true
        };
        if self.connection_state.worker.node.mode.decide {
            // The proxy that asked for the decision sends the request itself.
            depart();
            return Response::default();
        }
        let pool = &self.connection_state.worker.pool;
        let result =
            pool.send(self.take_upstream_request(), &self.policy.upstream, Some(self.connection_state), depart).await;
        if let (Some(reservation), Err(SendError { maybe_sent: false, .. })) = (reservation, &result) {
            reservation.return_unsent();
        }
        self.client_response(result)
    }

    /// Writes a line of the access log. The line has the route's pattern, and never the path, since a path may hold a
    /// key or a phone number.
    #[cold]
    fn log(&self, status: StatusCode, took: Span, trace_id: Option<&RequestId>) {
        let route = &self.route.pattern;
        let method = self.head.method.as_str();
        let millis = took.0 as f64 / 1e3;
        let traceparent = trace_id.map(RequestId::as_str);
        tracing::info!(
            route,
            method,
            status = status.as_u16(),
            millis,
            requestId = self.id.as_str(),
            traceparent,
            "request"
        );
    }

    /// Turns the result of an attempt into the response for the client, and records the upstream's status.
    fn client_response(&mut self, result: Result<Response<Body>, SendError>) -> Response<Body> {
        self.upstream_status = result.as_ref().ok().map(Response::status);
        match result {
            Ok(response) if response.status() != StatusCode::SWITCHING_PROTOCOLS => {
                forwarding::prepare_response(response)
            }
            Ok(response) if self.upgrade.is_some() => response,
            Ok(_) => {
                self.error_response(&Problem::new(ProblemKind::BadGateway, "The upstream switched protocols unasked."))
            }
            Err(failure) => {
                tracing::warn!(route = self.route.pattern, id = self.id.as_str(), "upstream: {}", failure.cause);
                with_outcome(self.error_response(&gateway_problem(&failure)), failure.outcome())
            }
        }
    }
}
