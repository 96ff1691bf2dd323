//! This module is a reqwest middleware that paces and retries requests in process, as `paceline pace` does as a proxy.
//!
//! The middleware adapts reqwest to the engine's retry driver, so every attempt that the middleware makes waits for a
//! turn.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use bytes::Bytes;
use http::Extensions;
use http::request::Parts;
use paceline_core::answer::AnswerHead;
use paceline_core::headers::RequestPreferences;
use paceline_core::judge::{Attempt, Judge, OUTCOME_HEADER, Outcome};
use paceline_core::policy::{self, Responses, is_idempotent};
use paceline_core::problem::{Problem, ProblemKind};
use paceline_core::time::Span;
use paceline_engine::pacing::{MAX_ERROR_BODY, NoReply, RetryState, Sender, Turn, retry_policy};
use paceline_engine::{Body, Denial, Engine, RequestId, RequestView};
use reqwest::{Request, Response, ResponseBuilderExt, Url};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Error, Middleware, Next, Result};

use crate::{Call, Pacer, Policy};

/// Paces a client's requests, obeys the upstream's headers, and retries what is safe to retry. Clones share one quota.
///
/// A request is in flight until its response has been read or dropped.
///
/// A request that gets no turn in time receives a 429 that the middleware generates. Every error response has
/// the header `Paceline-Outcome`. After an error, the request's extensions hold the request's [`Outcome`].
///
/// ```
/// let policy = paceline::parse_policy(r#"preset = "ycloud""#)?;
/// let client = paceline::reqwest::Pace::from_policy(policy).client(reqwest::Client::builder())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Pace {
    mode: Arc<PaceMode>,
    /// Whether the client is known to follow no redirects. Only then does a failure to connect prove that nothing was
    /// sent.
    follows_no_redirect: bool,
}

type KeyFn = Box<dyn Fn(&Request) -> String + Send + Sync>;

/// The source of a request's limits: a pacer with a key function, or a policy with its engine.
enum PaceMode {
    Keyed(Pacer, KeyFn),
    Policy(Box<policy::Policy>, Box<Engine>),
}

impl Pace {
    /// Paces each request under the key that the function `key` returns.
    pub fn new(pacer: Pacer, key: impl Fn(&Request) -> String + Send + Sync + 'static) -> Self {
        Self { mode: PaceMode::Keyed(pacer, Box::new(key)).into(), follows_no_redirect: false }
    }

    /// Paces by the provider's policy, read from the caller's side: a route's `enforce` and `pace` quotas are all
    /// paced.
    pub fn from_policy(policy: Policy) -> Self {
        let policy = policy.0.for_caller();
        let engine = Engine::new(&policy, Default::default());
        Self { mode: PaceMode::Policy(policy.into(), engine.into()).into(), follows_no_redirect: false }
    }

    /// Shares the middleware's rates, pauses and plans with other nodes.
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn shared(self, store: crate::redis::Store) -> Self {
        match &*self.mode {
            PaceMode::Keyed(pacer, _) => pacer.share(store),
            PaceMode::Policy(_, engine) => engine.share(store.0),
        }
        self
    }

    /// Builds a client with this middleware, and turns off reqwest's own retries and redirects, which would bypass
    /// pacing. On a client that is built in another way, a POST that fails to connect is not retried, because the POST
    /// may have been delivered and then redirected.
    pub fn client(self, builder: reqwest::ClientBuilder) -> reqwest::Result<ClientWithMiddleware> {
        let client = builder.retry(reqwest::retry::never()).redirect(reqwest::redirect::Policy::none()).build()?;
        Ok(ClientBuilder::new(client).with(Self { follows_no_redirect: true, ..self }).build())
    }

    async fn send(
        &self,
        mut retry_state: RetryState<'_>,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
        style: &Responses,
    ) -> Result<Response> {
        retry_state.negotiate_encoding(request.headers_mut());
        let url = request.url().clone();
        let mut sender =
            NextMiddleware { next, request: Some(request), extensions, follows_no_redirect: self.follows_no_redirect };
        let result = retry_state.run(&mut sender).await;
        extensions.insert(retry_state.attempts.outcome);
        let (ReceivedResponse { mut response, url, .. }, turn) = match result {
            Ok((received, turn)) => (received?, turn),
            Err(NoReply::Refused(refusal)) => return Ok(not_sent_response(&refusal.problem(), style, url)),
            Err(NoReply::Abandoned) => unreachable!("a request is abandoned only by dropping it"),
        };
        if let Some(turn) = turn {
            retry_state.hold(turn, &mut response);
        }
        if let Some(outcome) = retry_state.attempts.outcome.header() {
            response.headers_mut().insert(&OUTCOME_HEADER, outcome);
        }
        Ok(with_url(url, response.map(reqwest::Body::wrap)))
    }
}

/// The adapter through which the retry driver calls the rest of the client's middleware chain.
struct NextMiddleware<'n, 'e> {
    next: Next<'n>,
    /// The request, or `None` once a request that cannot be cloned has been sent.
    request: Option<Request>,
    extensions: &'e mut Extensions,
    follows_no_redirect: bool,
}

/// A response, with as much of its body as the judge needs.
struct ReceivedResponse {
    response: http::Response<Body<reqwest::Body>>,
    url: Url,
    body_prefix: Bytes,
}

/// An attempt that got no response.
struct FailedAttempt {
    error: Error,
    maybe_sent: bool,
}

impl From<FailedAttempt> for Error {
    fn from(failed: FailedAttempt) -> Self {
        failed.error
    }
}

impl Sender for NextMiddleware<'_, '_> {
    type Reply = std::result::Result<ReceivedResponse, FailedAttempt>;

    async fn send(&mut self, turn: &mut Turn, judge: Judge<'_, '_>) -> Self::Reply {
        let request = self.request.as_ref().and_then(Request::try_clone).or_else(|| self.request.take());
        turn.depart();
        let sent = self.next.clone().run(request.expect("a stream has one attempt"), self.extensions).await;
        let response = sent.map_err(|error| {
            let is_unsent = error.is_connect() && self.follows_no_redirect;
            FailedAttempt { error, maybe_sent: !is_unsent }
        })?;
        let url = response.url().clone();
        let mut response = http::Response::from(response).map(Body::streaming);
        let needs_body = judge.needs_body(AnswerHead::of(&response));
        let body_prefix = if needs_body { response.body_mut().peek(MAX_ERROR_BODY).await } else { Bytes::new() };
        Ok(ReceivedResponse { response, url, body_prefix })
    }

    fn attempt(reply: &Self::Reply) -> Option<Attempt<'_>> {
        Some(match reply {
            Ok(received) => Attempt::Answered { head: AnswerHead::of(&received.response), body: &received.body_prefix },
            Err(failed) if failed.maybe_sent => Attempt::MaybeSent,
            Err(_) => Attempt::NotSent,
        })
    }
}

#[async_trait::async_trait]
impl Middleware for Pace {
    async fn handle(&self, request: Request, extensions: &mut Extensions, next: Next<'_>) -> Result<Response> {
        let method = request.method().clone();
        // A missing body counts as empty, and `None` means that the body is a stream.
        let body = request.body().map_or(Some(&[][..]), reqwest::Body::as_bytes);
        match &*self.mode {
            PaceMode::Keyed(pacer, key) => {
                let preferences = RequestPreferences::read(request.headers());
                let retry_state = pacer.retry_state(Call::new(&key(&request)), Some(method.clone()), |retry_policy| {
                    if let Some(urgency) = preferences.urgency {
                        retry_policy.urgency = urgency;
                    }
                    if let Some(wait) = preferences.wait {
                        retry_policy.max_wait = wait.min(retry_policy.max_wait);
                    }
                    match body {
                        Some(body) => retry_policy.bytes = Some(body.len()),
                        // A stream can be sent only once.
                        None => retry_policy.max_attempts = 1,
                    }
                    retry_policy.retries.unknown = is_idempotent(&method);
                });
                self.send(retry_state, request, extensions, next, &Responses::default()).await
            }
            PaceMode::Policy(policy, engine) => {
                let refuse =
                    |problem: &Problem| Ok(not_sent_response(problem, &policy.responses, request.url().clone()));
                let Some(mut view) = OutgoingRequest::of(&request, body) else {
                    return refuse(&Problem::new(ProblemKind::BadRequest, "The URL is not valid."));
                };
                let reservation = match engine.admit(policy, &mut view).await {
                    Ok(reservation) => reservation,
                    Err(Denial::Rejected { problem, .. }) => return refuse(&problem),
                    Err(Denial::OverQuota(_)) => unreachable!("a caller enforces no quota"),
                };
                let classified = &reservation.evaluation.request;
                let retry_policy = retry_policy(classified, &method, request.headers(), body.map(<[u8]>::len));
                self.send(engine.pace(classified, method, retry_policy), request, extensions, next, &policy.responses)
                    .await
            }
        }
    }
}

/// The engine's view of a client's request.
struct OutgoingRequest<'r> {
    head: Parts,
    /// The body, or `None` if the body is a stream.
    body: Option<&'r [u8]>,
}

impl<'r> OutgoingRequest<'r> {
    fn of(request: &Request, body: Option<&'r [u8]>) -> Option<Self> {
        let (mut head, ()) = http::Request::new(()).into_parts();
        head.method = request.method().clone();
        head.uri = request.url().as_str().parse().ok()?;
        head.headers = request.headers().clone();
        Some(Self { head, body })
    }
}

impl RequestView for OutgoingRequest<'_> {
    fn head(&self) -> &Parts {
        &self.head
    }

    fn peer(&self) -> Option<IpAddr> {
        Some(Ipv4Addr::LOCALHOST.into())
    }

    async fn read_body(&mut self) -> std::result::Result<(), Problem<'static>> {
        Ok(())
    }

    fn body(&self) -> Option<&[u8]> {
        self.body
    }

    async fn call_lookup(
        &mut self,
        _: http::Request<Bytes>,
        _: Span,
    ) -> std::result::Result<http::Response<Bytes>, String> {
        Err("a caller cannot ask the provider's own service".into())
    }

    /// A client's default headers are added after all middleware has run, so this middleware may not see the
    /// credential.
    fn may_gain_a_credential(&self) -> bool {
        true
    }
}

/// Generates the response for a request that the middleware did not send.
fn not_sent_response(problem: &Problem, style: &Responses, url: Url) -> Response {
    let mut response = style.error(problem, RequestId::random().as_bytes());
    if let Some(outcome) = Outcome::NotSent.header() {
        response.headers_mut().insert(&OUTCOME_HEADER, outcome);
    }
    with_url(url, response)
}

/// Converts `response` to reqwest's type, with `url` as its URL. reqwest keeps the URL in a private extension that only
/// a response builder can create, so the extension is moved over from a temporary builder.
fn with_url(url: Url, mut response: http::Response<impl Into<reqwest::Body>>) -> Response {
    let mut builder = http::Response::builder().url(url);
    if let Some(extensions) = builder.extensions_mut() {
        response.extensions_mut().extend(std::mem::take(extensions));
    }
    response.into()
}
