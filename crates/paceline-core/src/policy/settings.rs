//! Defines the policy's tables of plain settings, such as `[server]` and `[upstream]`. The module `read::settings`
//! parses them, and holds most of the defaults.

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
/// The placeholder for the account in the counter keys of a quota that a caller counts `across_accounts`.
pub const ALL_ACCOUNTS: &str = "(all)";

/// `[server]`.
#[derive(Clone, Debug)]
pub struct Server {
    /// The largest body that is read into memory.
    pub max_body: usize,
    /// The most bytes that all buffered bodies take together.
    pub max_buffered: usize,
    /// The most keys that are counted at once.
    pub max_keys: usize,
    /// The most client connections.
    pub max_connections: usize,
    /// How long a client may keep a connection without making progress.
    pub client_timeout: Span,
    /// How long a shutdown waits for requests in flight.
    pub shutdown_timeout: Span,
    /// The peers whose forwarding headers are trusted.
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
    /// The URL that requests are forwarded to.
    pub url: Option<Uri>,
    /// The provider's own URL, which is the fallback for `url` on the caller's side only.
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
    /// The most paced requests in flight to the upstream.
    pub max_in_flight: u32,
    /// The most requests waiting for a turn.
    pub max_held: usize,
    /// The most bytes that the waiting requests hold.
    pub max_held_bytes: usize,
    /// The longest that a request waits for a turn, if the policy overrides the default.
    pub max_wait: Option<Span>,
    /// The most attempts for one request.
    pub max_attempts: u32,
    /// The longest that an answer can pause a scope.
    pub max_pause: Span,
    /// The answers that halt an account's queue.
    pub halt_on: Option<AnswerMatch>,
    /// The fields of the upstream's error bodies that are logged.
    pub error_fields: ErrorFields,
    /// Whether the upstream honours `Idempotency-Key` itself, in which case a live request's key is only forwarded.
    pub honours_idempotency: bool,
}

impl Upstream {
    /// A description of the URLs that [`Upstream::parse_url`] accepts, for error messages.
    pub const URL_SYNTAX: &str =
        "an http:// or https:// URL with no user name or query, such as \"http://127.0.0.1:3000\"";

    /// Reads an upstream's address.
    pub fn parse_url(text: &str) -> Option<Uri> {
        let url: Uri = text.trim().parse().ok()?;
        let authority = url.authority()?;
        // This test rejects a user name, and a port that is not a number.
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
    /// Whether the credential is optional, and is looked for in all the common headers. This is set for a caller
    /// without a policy.
    pub(crate) detects_header: bool,
    /// A request without side effects that tests whether a credential is valid.
    pub verify: Option<(Method, Uri)>,
    /// The URL of the service that maps a credential to its account.
    pub lookup: Option<Uri>,
    /// Account names by the SHA-256 of their keys.
    pub accounts: HashMap<[u8; 32], CompactString>,
}

impl Auth {
    /// Returns whether an account may have this name.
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
    /// The `WWW-Authenticate` value that RFC 9110 requires on every 401. The value is derived from `[auth] header`.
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
    /// Builds the complete response for one of paceline's own errors.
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
    /// The most bytes that one account's waiting messages may take.
    pub max_waiting_bytes: u64,
}

/// `[counters]`, which applies when the counters are in a shared store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CounterSettings {
    /// The namespace in the store. Nodes that have the same name share their counters.
    pub name: Option<String>,
    /// How long to wait for the store.
    pub timeout: Span,
    /// Whether to fail closed with 503 while the store is unreachable, instead of deciding from local counters.
    pub deny_on_failure: bool,
    /// A PEM file of the authorities to trust, in place of the system's.
    pub ca_file: Option<String>,
}

impl Default for CounterSettings {
    fn default() -> Self {
        Self { name: None, timeout: Span::millis(250), deny_on_failure: false, ca_file: None }
    }
}

/// `[upstream] error_fields`, which lists JSON pointers into the upstream's error bodies. In each list, the first
/// pointer that has a value is used.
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
