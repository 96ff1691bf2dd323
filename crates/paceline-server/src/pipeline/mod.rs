//! The way of every request: classify, enforce, pace, forward, learn.

mod forwarding;
mod leftover;
mod pacing;
mod websocket;

use std::convert::Infallible;
use std::rc::Rc;
use std::sync::Arc;

use http::request::Parts;
use http::{Request, Response, StatusCode};
use http_body::Body as _;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use paceline::Policy;
use paceline::engine::{Enforcer, RequestId};
use paceline_core::classify::{Account, Classified};
use paceline_core::judge::{OUTCOME_HEADER, Outcome};
use paceline_core::policy::Side;
use paceline_core::problem::{Kind, Problem};

use crate::listener::{Link, Watched};
use crate::upstream::{Body, Failure};

/// Paths below this are paceline's own, and never forwarded.
const OWN_PATHS: &str = "/_paceline/";

pub(crate) async fn handle(request: Request<Incoming>, link: Rc<Link>) -> Result<Response<Body>, Infallible> {
    let _busy = link.busy();
    let policy = link.worker.policy();
    let (head, body) = request.into_parts();
    let body = if body.is_end_stream() { Body::default() } else { Body::streaming(Watched::new(body, Some(&link))) };
    let is_trusted = policy.server.trusts(link.peer);
    let given_id = is_trusted.then(|| RequestId::given(head.headers.get(&policy.responses.request_id)?)).flatten();
    let id = given_id.unwrap_or_else(RequestId::random);

    let mut exchange = Exchange { link: &link, policy: &policy, head, body, id, is_trusted, upgrade: None };
    let mut response = exchange.answer().await;
    leftover::discard(exchange.body, &exchange.head, &mut response);
    if let Some(client) = exchange.upgrade.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS) {
        websocket::join(client, &mut response, link.clone());
    }
    // A caller must see the provider's own id.
    if policy.side == Side::Owner || !response.headers().contains_key(&policy.responses.request_id) {
        response.headers_mut().insert(&policy.responses.request_id, exchange.id.into());
    }
    Ok(response)
}

/// One request, and what is needed to answer it.
struct Exchange<'x> {
    link: &'x Rc<Link>,
    policy: &'x Arc<Policy>,
    head: Parts,
    body: Body,
    id: RequestId,
    /// Whether the peer is one of `trusted_proxies`.
    is_trusted: bool,
    /// The client's side of a WebSocket.
    upgrade: Option<OnUpgrade>,
}

impl<'x> Exchange<'x> {
    async fn answer(&mut self) -> Response<Body> {
        let (request, account) = match self.classify().await {
            Ok(classified) => classified,
            Err(problem) if self.policy.side == Side::Caller => {
                return with_outcome(self.refuse(&problem), Outcome::NotSent);
            }
            Err(problem) => return self.refuse(&problem),
        };
        let enforcer = &self.link.worker.node.enforcer;
        let enforced = enforcer.enforce(&request);
        let mut response = match enforced.decision.problem() {
            Some(problem) => self.refuse(&problem),
            None => self.forward(&request).await,
        };
        // A route that needs no credential may well accept a bad one.
        match response.status() {
            status if status.is_success() && request.route.auth => enforcer.vouch(&account, &enforced.claim),
            StatusCode::UNAUTHORIZED => enforcer.revoke(&account.name),
            _ => {}
        }
        enforcer.write_headers(self.policy, &enforced, response.headers_mut());
        response.map(|body| body.holding(enforced.permit))
    }

    async fn classify(&mut self) -> Result<(Classified<'x>, Account), Problem<'static>> {
        if self.head.uri.path().starts_with(OWN_PATHS) {
            return Err(Problem::new(Kind::NotFound, "paceline has nothing at this path."));
        }
        self.receive()?;
        if websocket::is_requested(&self.head) {
            self.upgrade = self.head.extensions.remove();
        }
        let (policy, head) = (self.policy, &self.head);
        let route = policy.route(&head.method, head.uri.path(), &head.headers)?;
        let account = self.link.identify(policy, route, &head.headers)?;
        let classify = Enforcer::classify(policy, route, head, &mut self.body, &account, Some(self.link.peer));
        let request =
            leftover::within(policy.server.client_timeout, classify).await.ok_or_else(leftover::incomplete_body)??;
        Ok((request, account))
    }

    async fn forward(&mut self, request: &Classified<'_>) -> Response<Body> {
        if !request.route.pace.is_empty() || self.policy.side == Side::Caller {
            // Boxed, so that unpaced requests do not carry the room for it.
            let (response, outcome) = Box::pin(self.forward_paced(request)).await;
            return with_outcome(response, outcome);
        }
        let answer = self.link.worker.pool.send(self.outgoing(), &self.policy.upstream, Some(self.link), || {}).await;
        self.pass_on(answer, request)
    }

    fn pass_on(&self, answer: Result<Response<Body>, Failure>, request: &Classified) -> Response<Body> {
        match answer {
            Ok(response) if response.status() != StatusCode::SWITCHING_PROTOCOLS => forwarding::returning(response),
            Ok(response) if self.upgrade.is_some() => response,
            Ok(_) => self.refuse(&Problem::new(Kind::BadGateway, "The upstream switched protocols unasked.")),
            Err(failure) => {
                tracing::warn!(route = request.route.pattern, id = self.id.as_str(), "upstream: {}", failure.cause);
                let outcome = if failure.maybe_sent { Outcome::Unknown } else { Outcome::NotSent };
                with_outcome(self.refuse(&gateway_problem(&failure)), outcome)
            }
        }
    }

    fn refuse(&self, problem: &Problem) -> Response<Body> {
        problem.response(self.policy.responses.errors, self.id.as_str()).map(Body::from)
    }
}

fn with_outcome(mut response: Response<Body>, outcome: Outcome) -> Response<Body> {
    if let Some(value) = outcome.header() {
        response.headers_mut().insert(&OUTCOME_HEADER, value);
    }
    response
}

fn gateway_problem(failure: &Failure) -> Problem<'static> {
    match (failure.maybe_sent, failure.timed_out) {
        (false, _) => Problem::new(Kind::BadGateway, "The upstream could not be reached. The request was not sent."),
        (true, false) => {
            Problem::new(Kind::BadGateway, "The upstream gave no answer. It may have acted on the request.")
        }
        (true, true) => Problem::new(Kind::GatewayTimeout, "The upstream did not answer in time. It may still act."),
    }
}
