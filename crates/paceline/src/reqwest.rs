//! A reqwest middleware that paces and retries, as `paceline pace` does.

use std::net::Ipv4Addr;
use std::sync::Arc;

use bytes::Bytes;
use http::Extensions;
use paceline_core::classify::{Account, Classified, Facts};
use paceline_core::headers::Wishes;
use paceline_core::judge::{Attempt, OUTCOME_HEADER, Outcome, is_idempotent};
use paceline_core::plans::Plans;
use paceline_core::policy::{Policy, Responses};
use paceline_core::problem::{Kind, Problem};
use paceline_core::schedule::Step;
use parking_lot::RwLock;
use reqwest::{Request, Response, ResponseBuilderExt, Url};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Error, Middleware, Next, Result};

use crate::pacing::{Course, MAX_ERROR_BODY, Turns, terms, wants_plain_errors};
use crate::request_id::RequestId;
use crate::{Body, Call, Pacer};

/// Paces a client's requests, obeys the upstream's headers, and retries what is safe to retry. Clones share one quota.
///
/// A request that cannot go in time gets a 429 of the middleware's own making. Every response that is no success has
/// the header `Paceline-Outcome`, and after an error the request's extensions hold its [`Outcome`].
///
/// ```
/// let policy = paceline::parse_policy(r#"preset = "ycloud""#)?;
/// let client = paceline::reqwest::Pace::from_policy(policy).client(reqwest::Client::builder())?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Pace {
    rules: Arc<Rules>,
    /// Whether a failure to connect can only be the first connection's.
    follows_no_redirect: bool,
}

type KeyOf = Box<dyn Fn(&Request) -> String + Send + Sync>;

enum Rules {
    Keyed(Pacer, KeyOf),
    Policy(Box<Policy>, Turns, Arc<RwLock<Plans>>),
}

impl Pace {
    /// Paces each request under the key that `key` gives it.
    pub fn new(pacer: Pacer, key: impl Fn(&Request) -> String + Send + Sync + 'static) -> Self {
        Self { rules: Rules::Keyed(pacer, Box::new(key)).into(), follows_no_redirect: false }
    }

    /// Reads the provider's policy as a caller: a route's `enforce` and `pace` quotas are all paced.
    pub fn from_policy(policy: Policy) -> Self {
        let turns = Turns::under(&policy);
        Self {
            rules: Rules::Policy(policy.for_caller().into(), turns, Arc::default()).into(),
            follows_no_redirect: false,
        }
    }

    /// Shares its rates, pauses and plans with other nodes.
    #[cfg(feature = "redis")]
    #[must_use]
    pub fn shared(self, store: crate::redis::Store) -> Self {
        match &*self.rules {
            Rules::Keyed(pacer, _) => pacer.share(store),
            Rules::Policy(_, turns, plans) => {
                store.share_plans(plans);
                turns.share(store);
            }
        }
        self
    }

    /// Builds a client with this middleware, and without reqwest's own retries and redirects, which would send
    /// unpaced. On a client built otherwise, a POST that fails to connect is not retried: it may have been redirected.
    pub fn client(self, builder: reqwest::ClientBuilder) -> reqwest::Result<ClientWithMiddleware> {
        let client = builder.retry(reqwest::retry::never()).redirect(reqwest::redirect::Policy::none()).build()?;
        Ok(ClientBuilder::new(client).with(Self { follows_no_redirect: true, ..self }).build())
    }

    async fn send(
        &self,
        mut course: Course<'_>,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
        style: &Responses,
    ) -> Result<Response> {
        wants_plain_errors(&course.claim, request.headers_mut());
        let (url, mut request, mut last) = (request.url().clone(), Some(request), None);
        let mut answer = loop {
            let mut turn = match course.turn().await {
                Ok(turn) => turn,
                Err(refusal) => break last.unwrap_or_else(|| Ok(made_up(&refusal.problem(), style, url))),
            };
            let copy = request.as_ref().and_then(Request::try_clone).or_else(|| request.take());
            turn.depart();
            let (answer, error_body) = match next.clone().run(copy.expect("a stream has one attempt"), extensions).await
            {
                Ok(response) if response.status().as_u16() >= 400 => peek(response).await,
                answer => (answer, Bytes::new()),
            };
            let attempt = match &answer {
                Ok(response) => {
                    Attempt::Answered { status: response.status(), headers: response.headers(), body: &error_body }
                }
                Err(Error::Reqwest(error)) if error.is_connect() && self.follows_no_redirect => Attempt::NotSent,
                Err(_) => Attempt::MaybeSent,
            };
            match course.settle(&mut turn, attempt).0 {
                Step::Retry(_) => last = Some(answer),
                Step::Done | Step::GiveUp(_) => break answer,
            }
        };
        extensions.insert(course.attempts.outcome);
        if let (Ok(response), Some(outcome)) = (&mut answer, course.attempts.outcome.header()) {
            response.headers_mut().insert(&OUTCOME_HEADER, outcome);
        }
        answer
    }
}

#[async_trait::async_trait]
impl Middleware for Pace {
    async fn handle(&self, request: Request, extensions: &mut Extensions, next: Next<'_>) -> Result<Response> {
        let (method, body) = (request.method().clone(), request.body().map_or(Some(&[][..]), reqwest::Body::as_bytes));
        match &*self.rules {
            Rules::Keyed(pacer, key) => {
                let wishes = Wishes::read(request.headers());
                let course = pacer.course(Call::new(&key(&request)), Some(method.clone()), |terms| {
                    terms.urgency = wishes.urgency.unwrap_or(terms.urgency);
                    terms.max_wait = wishes.wait.map_or(terms.max_wait, |wait| wait.min(terms.max_wait));
                    terms.max_attempts = if body.is_some() { terms.max_attempts } else { 1 };
                    terms.retries.unknown = is_idempotent(&method);
                    terms.bytes = body.map(<[u8]>::len).or(terms.bytes);
                });
                self.send(course, request, extensions, next, &Responses::default()).await
            }
            Rules::Policy(policy, turns, plans) => match classify(policy, &request, body) {
                Ok(classified) => {
                    let terms = terms(&classified, &method, request.headers(), body.map(<[u8]>::len));
                    let course = Course::under_policy(turns, &classified, plans, method, terms);
                    self.send(course, request, extensions, next, &policy.responses).await
                }
                Err(problem) => Ok(made_up(&problem, &policy.responses, request.url().clone())),
            },
        }
    }
}

fn classify<'p>(
    policy: &'p Policy,
    request: &Request,
    body: Option<&[u8]>,
) -> std::result::Result<Classified<'p>, Problem<'static>> {
    let (mut head, ()) = http::Request::new(()).into_parts();
    head.uri = request.url().as_str().parse().map_err(|_| Problem::new(Kind::BadRequest, "The URL is not valid."))?;
    head.headers = request.headers().clone();
    let route = policy.route(request.method(), head.uri.path(), &head.headers)?;
    // A client's default headers are added below any middleware, so a credential may be there unseen.
    let account = policy.auth.credential(route, &head.headers).ok().flatten().and_then(|key| policy.auth.account(key));
    let account = &account.unwrap_or_else(Account::anonymous);
    let streamed = || Problem::new(Kind::BadRequest, "This route has a key in its body, which cannot be a stream.");
    route.or_without_shadow_keys(|route| {
        let body = body.or((!route.reads_body()).then_some(&[])).ok_or_else(streamed)?;
        policy.classify(route, Facts { head: &head, body, account, peer: Some(Ipv4Addr::LOCALHOST.into()) })
    })
}

/// The beginning of an error's body, and the response as it was.
async fn peek(response: Response) -> (Result<Response>, Bytes) {
    let url = response.url().clone();
    let (head, mut body) = http::Response::from(response).map(Body::streaming).into_parts();
    let beginning = body.peek(MAX_ERROR_BODY).await;
    (Ok(at(url, http::Response::from_parts(head, reqwest::Body::wrap(body)))), beginning)
}

fn made_up(problem: &Problem, style: &Responses, url: Url) -> Response {
    let mut response = problem.response(style, RequestId::random().as_bytes());
    response.headers_mut().extend(Outcome::NotSent.header().map(|value| (OUTCOME_HEADER.clone(), value)));
    at(url, response)
}

fn at(url: Url, mut response: http::Response<impl Into<reqwest::Body>>) -> Response {
    let mut carrier = http::Response::builder().url(url);
    response.extensions_mut().extend(carrier.extensions_mut().map(std::mem::take).unwrap_or_default());
    response.into()
}
