//! The policy's tables of plain settings.

use ahash::HashMap;
use bytes::Bytes;
use compact_str::CompactString;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Response, Uri};
use ipnet::IpNet;

use crate::answer::AnswerMatch;
use crate::headers::Dialect;
use crate::problem::{ErrorStyle, Problem, ProblemKind};
use crate::request::MAX_VALUE;
use crate::time::Span;

/// The account of all requests that need no credential and have none.
pub const ANONYMOUS: &str = "anonymous";
/// Stands for the account in the counters of a quota that a caller counts `across_accounts`.
pub const ALL_ACCOUNTS: &str = "(all)";

/// `[server]`.
#[derive(Clone, Debug)]
pub struct Server {
    /// The largest body that is read into memory.
    pub max_body: usize,
    /// The most bytes that all such bodies take together.
    pub max_buffered: usize,
    /// The most keys that are counted at once.
    pub max_keys: usize,
    /// The most client connections.
    pub max_connections: usize,
    /// How long a client may keep a connection without making progress.
    pub client_timeout: Span,
    /// How long a shutdown waits for requests in flight.
    pub shutdown_timeout: Span,
    /// The peers whose forwarding headers are believed.
    pub trusted_proxies: Vec<IpNet>,
}

/// `[tls]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tls {
    /// The PEM file of the certificate chain.
    pub cert: String,
    /// The PEM file of the private key.
    pub key: String,
}

/// `[upstream]`.
#[derive(Clone, Debug)]
pub struct Upstream {
    /// Where requests go.
    pub url: Option<Uri>,
    /// The provider's own address, which only callers fall back to.
    pub provider_url: Option<Uri>,
    /// A PEM file of further certificate authorities.
    pub ca_file: Option<String>,
    /// Whether an `http://` upstream speaks HTTP/2.
    pub http2: bool,
    /// How long to wait for an answer.
    pub timeout: Span,
    /// How long to wait for a connection.
    pub connect_timeout: Span,
    /// How long an unused connection is kept.
    pub idle_timeout: Span,
    /// The most paced requests at the upstream.
    pub max_in_flight: u32,
    /// The most requests waiting for a turn.
    pub max_held: usize,
    /// The most bytes that they hold.
    pub max_held_bytes: usize,
    /// How long a request waits for a turn, if the policy says.
    pub max_wait: Option<Span>,
    /// The most attempts for one request.
    pub max_attempts: u32,
    /// The longest that an answer can pause a scope.
    pub max_pause: Span,
    /// The answers that halt an account's queue.
    pub halt_on: Option<AnswerMatch>,
    /// Where its error bodies have what is worth logging.
    pub error_fields: ErrorFields,
    /// Whether the upstream honours `Idempotency-Key` itself, so that a live request's is only passed on.
    pub honours_idempotency: bool,
}

impl Upstream {
    /// What [`Upstream::parse_url`] accepts, for error messages.
    pub const URL_FORM: &str =
        "an http:// or https:// URL with no user name or query, such as \"http://127.0.0.1:3000\"";

    /// Reads an upstream's address.
    pub fn parse_url(text: &str) -> Option<Uri> {
        let url: Uri = text.trim().parse().ok()?;
        let authority = url.authority()?;
        // This leaves out a user name, and a port that is no number.
        let is_plain =
            authority.port().is_some() && !authority.as_str().contains('@') || *authority == authority.host();
        let is_http = matches!(url.scheme_str(), Some("http" | "https"));
        (is_http && is_plain && !authority.host().is_empty() && url.query().is_none()).then_some(url)
    }
}

/// `[auth]` and `[accounts]`.
#[derive(Clone, Debug, Default)]
pub struct Auth {
    /// The header that carries the credential.
    pub header: Option<HeaderName>,
    /// Whether any of the usual headers may carry it instead, or none: for a caller without a policy.
    pub(crate) detects_header: bool,
    /// A harmless call that proves a credential.
    pub verify: Option<(Method, Uri)>,
    /// The service that says whose a credential is.
    pub lookup: Option<Uri>,
    /// Account names by the SHA-256 of their keys.
    pub accounts: HashMap<[u8; 32], CompactString>,
}

impl Auth {
    /// Whether an account may have this name.
    pub fn is_account_name(name: &str) -> bool {
        (1..=MAX_VALUE).contains(&name.len())
            && !name.contains(char::is_control)
            && ![ANONYMOUS, ALL_ACCOUNTS].contains(&name)
    }
}

/// `[responses]`.
#[derive(Clone, Debug)]
pub struct Responses {
    /// The rate-limit headers.
    pub headers: Dialect,
    /// The error bodies.
    pub errors: ErrorStyle,
    /// The header that carries the request id.
    pub request_id: HeaderName,
    /// The `WWW-Authenticate` that RFC 9110 asks of every 401. It follows from `[auth] header`.
    pub(crate) challenge: HeaderValue,
}

impl Default for Responses {
    fn default() -> Self {
        let request_id = HeaderName::from_static("x-request-id");
        let challenge = HeaderValue::from_static("APIKey");
        Self { headers: Dialect::default(), errors: ErrorStyle::default(), request_id, challenge }
    }
}

impl Responses {
    /// The whole response for one of paceline's own errors.
    pub fn error(&self, problem: &Problem, request_id: &[u8]) -> Response<Bytes> {
        let mut headers = HeaderMap::with_capacity(8);
        headers.insert(CONTENT_TYPE, self.errors.content_type());
        if let Some(wait) = problem.retry_after {
            headers.insert(RETRY_AFTER, wait.ceil_secs().max(1).into());
        }
        if problem.kind == ProblemKind::Unauthorized {
            headers.insert(WWW_AUTHENTICATE, self.challenge.clone());
        }
        let mut response = Response::new(problem.body(&self.errors, request_id));
        *response.status_mut() = problem.status();
        *response.headers_mut() = headers;
        response
    }
}

/// `[queue]`.
#[derive(Clone, Copy, Debug)]
pub struct QueueSettings {
    /// How long a message may wait.
    pub ttl: Span,
    /// How long a finished message is kept.
    pub retention: Span,
    /// The most messages that one account may have waiting.
    pub max_waiting: u64,
    /// The most bytes that they may take.
    pub max_waiting_bytes: u64,
}

/// `[counters]`, which applies when they are in a shared store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CounterSettings {
    /// Nodes that have the same name share their counters.
    pub name: Option<String>,
    /// How long to wait for the store.
    pub timeout: Span,
    /// Whether requests get 503 while it is away, in place of a decision by this node alone.
    pub deny_on_failure: bool,
    /// A PEM file of the authorities to trust, in place of the system's.
    pub ca_file: Option<String>,
}

impl Default for CounterSettings {
    fn default() -> Self {
        Self { name: None, timeout: Span::millis(250), deny_on_failure: false, ca_file: None }
    }
}

/// `[upstream] error_fields`: JSON pointers into the upstream's error bodies. In each list the first that is present counts.
#[derive(Clone, Debug)]
pub struct ErrorFields {
    pub(crate) code: Vec<String>,
    /// A further code, such as one that the upstream passes on from a service behind it.
    pub(crate) subcode: Vec<String>,
    pub(crate) request_id: Vec<String>,
}

impl Default for ErrorFields {
    fn default() -> Self {
        Self {
            code: vec!["/error/code".into(), "/code".into()],
            subcode: Vec::new(),
            request_id: vec!["/error/requestId".into(), "/requestId".into()],
        }
    }
}
