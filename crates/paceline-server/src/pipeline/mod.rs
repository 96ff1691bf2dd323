//! The gateway's adapter for the engine: each request is admitted, then queued, paced or forwarded, and then settled.

mod buffering;
mod credential_check;
mod discard_body;
mod forwarding;
mod idempotency;
mod own;
mod pacing;
mod queueing;
mod refusal;
mod replay;
mod view;
mod websocket;

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use paceline_core::judge::{OUTCOME_HEADER, Outcome};
use paceline_core::policy::{Policy, Route, Side};
use paceline_core::problem::{Problem, ProblemKind};
use paceline_core::request::below;
use paceline_core::time::{Mono, Span};
use paceline_engine::meter::negotiate_encoding;
use paceline_engine::{Denial, Evaluation, RequestId, Reservation};
pub(crate) use refusal::RefusalCache;
use tokio::task::{JoinError, spawn_local};
use tokio_util::sync::CancellationToken;

use crate::listener::{ConnectionState, TrackedBody};
use crate::metrics::{Fate, Record};
use crate::upstream::{Body, SendError};

type ResponseFuture = Pin<Box<dyn Future<Output = Result<Response<Body>, JoinError>>>>;

/// Boxed, because hyper moves a future several times, and keeps room for it in every idle connection.
pub(crate) fn handle(request: Request<Incoming>, connection_state: Rc<ConnectionState>) -> ResponseFuture {
    let has_key = request.headers().keys().any(|name| name == idempotency::KEY_HEADER);
    if !has_key || connection_state.worker.policy().upstream.honours_idempotency {
        return Box::pin(exchange(request, connection_state, None));
    }
    // Its caller may give up and ask again, so once it is sent its answer must be kept even if nobody is listening.
    let client_gone = CancellationToken::new();
    let (when_dropped, task) = (
        client_gone.clone().drop_guard(),
        spawn_local(Box::pin(exchange(request, connection_state, Some(client_gone)))),
    );
    Box::pin(async move { (task.await?, when_dropped).0 })
}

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
    let given_id = is_trusted.then(|| RequestId::given(head.headers.get(&policy.responses.request_id)?)).flatten();
    let id = given_id.unwrap_or_else(RequestId::random);

    let (node, route) = (&connection_state.worker.node, policy.unmatched());
    let (started_at, trace_id) = (
        node.engine.now().mono,
        node.mode.access_log.then(|| head.headers.get("traceparent").and_then(RequestId::given)).flatten(),
    );
    let (upgrade, upstream_status, record) = Default::default();
    let mut exchange = Exchange {
        connection_state: &connection_state,
        policy: &policy,
        refusal_cache: &policy.refusal_cache,
        route,
        started_at,
        head,
        body,
        buffer_share: buffering::BufferShare::of(&node.buffered),
        id,
        is_trusted,
        upgrade,
        client_gone,
        upstream_status,
        record,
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
    // A caller must see the provider's own id.
    if policy.side == Side::Owner || !response.headers().contains_key(&policy.responses.request_id) {
        response.headers_mut().insert(&policy.responses.request_id, exchange.id.into());
    }
    Ok(response)
}

/// One request, and what is needed to answer it. The rarer steps are boxed, so that the usual request does not carry
/// the room for them.
struct Exchange<'x> {
    connection_state: &'x Rc<ConnectionState>,
    policy: &'x Arc<Policy>,
    refusal_cache: &'x RefusalCache,
    /// Its route, as soon as that is known.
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
    /// For an exchange that is not simply dropped when its caller hangs up.
    client_gone: Option<CancellationToken>,
    /// The status that the upstream answered with, if it did.
    upstream_status: Option<StatusCode>,
    record: Record,
}

impl<'x> Exchange<'x> {
    async fn respond(&mut self) -> Result<Response<Body>, Problem<'static>> {
        if let Some(path) = below(own::ROOT, self.head.uri.path()) {
            return Box::pin(self.serve_local_api(&path)).await;
        }
        let (worker, mode) = (&self.connection_state.worker, self.connection_state.worker.node.mode);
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
        // The request's headers go to the upstream, so its credential is taken now, in case that accepts it.
        let credential = self.spare_credential();
        let mut response = self.dispatch(&reservation).await.unwrap_or_else(|problem| self.reject(&problem));

        let is_accepted = self.upstream_status.is_some_and(|status| status.is_success());
        if is_accepted {
            worker.node.queue.lane_status.note_acceptance(self.started_at);
        }
        let is_credential_good = (is_accepted || self.record.fate == Fate::Queued) && self.route.auth;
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

    /// Notes what the policy made of the request, for the log and the metrics.
    fn record_evaluation(&mut self, evaluation: &Evaluation<'x>) {
        let decision = &evaluation.decision;
        self.route = evaluation.request.route;
        self.connection_state.worker.recorder.watch(evaluation, self.started_at);
        self.record.classified(&evaluation.request);
        self.record.would_refuse =
            if decision.refused { self.connection_state.worker.node.mode.shadow } else { decision.shadowed != 0 };
    }

    /// In shadow mode, forwards a request that would have been turned away.
    async fn forward_in_shadow_mode(&mut self, denial: Denial<'x>) -> Result<Response<Body>, Problem<'static>> {
        match denial {
            Denial::Rejected { route, problem } => {
                self.route = route;
                // Half a body would reach the upstream as a whole one.
                if problem == Problem::cut_short() {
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

    /// The credential, if it could stand in for another of its account's in the queue.
    fn spare_credential(&self) -> Option<HeaderValue> {
        let auth = &self.policy.auth;
        let header = auth.header.as_ref().filter(|_| auth.names_accounts() && self.policy.may_queue())?;
        self.head.headers.get(header).cloned()
    }

    /// No upstream will ever vouch for it, and a flood of junk keys must not be a way to have its usage forgotten.
    fn vouch_in_decide_mode(&self, evaluation: &Evaluation) {
        let node = &self.connection_state.worker.node;
        if node.mode.decide && evaluation.is_repeat() {
            node.engine.vouch(&evaluation.account, &evaluation.claim);
        }
    }

    fn is_paced(&self, route: &Route) -> bool {
        !route.pace.is_empty() || self.policy.side == Side::Caller
    }

    /// What happens to a request that its quotas admit. Each way out that does not make the reservation depart costs nothing.
    async fn dispatch(&mut self, reservation: &Reservation<'_>) -> Result<Response<Body>, Problem<'static>> {
        let account = &reservation.evaluation.account;
        self.record.fate = Fate::Admitted;
        if self.connection_state.worker.node.mode.shadow {
            return Ok(self.forward(Some(reservation)).await);
        }
        if self.should_queue(self.route) {
            return Box::pin(self.enqueue(reservation)).await;
        }
        if self.head.method == Method::GET
            && let Some(response) = self.message_status(account).await?
        {
            // For a queued message the gateway is the API, and its answer counts as the upstream's would.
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
        self.record.fate = Fate::Admitted;
        let depart = || {
            if let Some(reservation) = reservation {
                reservation.depart();
            }
            true
        };
        if self.connection_state.worker.node.mode.decide {
            // The proxy that has asked will send it.
            depart();
            return Response::default();
        }
        let result = self
            .connection_state
            .worker
            .pool
            .send(self.take_upstream_request(), &self.policy.upstream, Some(self.connection_state), depart)
            .await;
        if let (Some(reservation), Err(SendError { maybe_sent: false, .. })) = (reservation, &result) {
            reservation.return_unsent();
        }
        self.client_response(result)
    }

    /// With the route's pattern, never the path: a path may hold a key or a phone number.
    #[cold]
    fn log(&self, status: StatusCode, took: Span, trace_id: Option<&RequestId>) {
        let (route, method, millis) = (&self.route.pattern, self.head.method.as_str(), took.0 as f64 / 1e3);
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

    fn error_response(&self, problem: &Problem) -> Response<Body> {
        self.policy.responses.error(problem, self.id.as_bytes()).map(Body::from)
    }

    /// Refuses a request that has gone nowhere, and says so to whoever might otherwise wonder.
    fn reject(&mut self, problem: &Problem) -> Response<Body> {
        self.record.fate =
            if problem.status() == StatusCode::TOO_MANY_REQUESTS { Fate::Refused } else { Fate::Rejected };
        let needs_outcome = self.policy.side == Side::Caller || problem.status().is_server_error();
        if needs_outcome {
            with_outcome(self.error_response(problem), Outcome::NotSent)
        } else {
            self.error_response(problem)
        }
    }
}

fn json_response(status: StatusCode, body: impl Into<Bytes>) -> Response<Body> {
    let mut response = Response::new(Body::from(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

fn with_outcome(mut response: Response<Body>, outcome: Outcome) -> Response<Body> {
    if let Some(value) = outcome.header() {
        response.headers_mut().insert(&OUTCOME_HEADER, value);
    }
    response
}

fn gateway_problem(failure: &SendError) -> Problem<'static> {
    match (failure.maybe_sent, failure.timed_out) {
        (false, _) => {
            Problem::new(ProblemKind::BadGateway, "The upstream could not be reached. The request was not sent.")
        }
        (true, false) => {
            Problem::new(ProblemKind::BadGateway, "The upstream gave no answer. It may have acted on the request.")
        }
        (true, true) => {
            Problem::new(ProblemKind::GatewayTimeout, "The upstream did not answer in time. It may still act.")
        }
    }
}
