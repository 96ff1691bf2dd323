//! The one place where paceline's own refusals and failures become responses.

use std::borrow::Cow;
use std::sync::OnceLock;

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use serde::Serialize;

use crate::decision::Standing;
use crate::policy::Responses;
use crate::time::Span;

/// The shape of error bodies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ErrorStyle {
    /// RFC 9457 problem details.
    #[default]
    Problem,
    /// YCloud's `{"error": {…}}`.
    YCloud,
}

impl ErrorStyle {
    /// What follows the request's id.
    fn closing(self) -> &'static [u8] {
        if self == Self::YCloud { b"\"}}" } else { b"\"}" }
    }
}

/// What went wrong, in the terms that decide the status and the code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "each is named after its status or code")]
pub enum Kind {
    BadRequest,
    KeyMissing,
    KeyInvalid,
    Unauthorized,
    Forbidden,
    NotFound,
    RequestTimeout,
    Conflict,
    TooLarge,
    UnsupportedEncoding,
    Unprocessable,
    AccountLimited,
    SenderLimited,
    TooManyRequests,
    BadGateway,
    Unavailable,
    GatewayTimeout,
}

impl Kind {
    /// The status, and YCloud's code.
    fn wire(self) -> (StatusCode, &'static str) {
        match self {
            Self::BadRequest => (StatusCode::BAD_REQUEST, "BAD_REQUEST"),
            Self::KeyMissing => (StatusCode::BAD_REQUEST, "PARAM_MISSING"),
            Self::KeyInvalid => (StatusCode::BAD_REQUEST, "PARAM_INVALID"),
            Self::Unauthorized => (StatusCode::UNAUTHORIZED, "UNAUTHORIZED"),
            Self::Forbidden => (StatusCode::FORBIDDEN, "FORBIDDEN"),
            Self::NotFound => (StatusCode::NOT_FOUND, "NOT_FOUND"),
            Self::RequestTimeout => (StatusCode::REQUEST_TIMEOUT, "BAD_REQUEST"),
            Self::Conflict => (StatusCode::CONFLICT, "ALREADY_EXISTS"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "CONTENT_TOO_LARGE"),
            Self::UnsupportedEncoding => (StatusCode::UNSUPPORTED_MEDIA_TYPE, "BAD_REQUEST"),
            Self::Unprocessable => (StatusCode::UNPROCESSABLE_ENTITY, "PARAM_INVALID"),
            Self::AccountLimited => (StatusCode::TOO_MANY_REQUESTS, "ACCOUNT_RATE_LIMITED"),
            Self::SenderLimited => (StatusCode::TOO_MANY_REQUESTS, "SENDER_RATE_LIMITED"),
            Self::TooManyRequests => (StatusCode::TOO_MANY_REQUESTS, "TOO_MANY_REQUESTS"),
            Self::BadGateway => (StatusCode::BAD_GATEWAY, "SERVICE_UNAVAILABLE"),
            Self::Unavailable => (StatusCode::SERVICE_UNAVAILABLE, "SERVICE_UNAVAILABLE"),
            Self::GatewayTimeout => (StatusCode::GATEWAY_TIMEOUT, "SERVICE_UNAVAILABLE"),
        }
    }

    /// The kind of 429 for a quota whose last key is `level`.
    pub fn limited_at(level: &str) -> Self {
        match level {
            "account" => Self::AccountLimited,
            "sender" => Self::SenderLimited,
            _ => Self::TooManyRequests,
        }
    }
}

/// The message of a refusal, and its body in each style once that has been needed: a flood of refusals is the load
/// that a limiter must bear best.
#[derive(Debug, PartialEq, Eq)]
pub struct Wording {
    message: String,
    bodies: [OnceLock<Vec<u8>>; 2],
}

impl Wording {
    pub(crate) fn new(message: String) -> Self {
        Self { message, bodies: Default::default() }
    }
}

/// Why paceline answers a request itself. The message never quotes a credential or a key's value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Problem<'p> {
    /// What went wrong.
    pub kind: Kind,
    /// The cause, for a person.
    pub message: Cow<'p, str>,
    /// The quota that is used up.
    pub quota: Option<&'p str>,
    /// When to come back.
    pub retry_after: Option<Span>,
    pub(crate) wording: Option<&'p Wording>,
}

impl<'p> Problem<'p> {
    /// A problem of `kind`.
    pub fn new(kind: Kind, message: impl Into<Cow<'p, str>>) -> Self {
        Self { kind, message: message.into(), quota: None, retry_after: None, wording: None }
    }

    /// The 429 for a limit that is used up.
    pub fn refusal(standing: &Standing<'p>) -> Self {
        let Standing { allowance, index, .. } = *standing;
        let wording = &allowance.refusals[index as usize];
        let problem = Self::new(Kind::limited_at(&allowance.level), &wording.message);
        Self { quota: Some(&allowance.name), wording: Some(wording), ..problem }
    }

    /// The 503 while the shared counters cannot be reached, and the policy denies.
    pub fn counters_away() -> Self {
        Self::new(Kind::Unavailable, "The limits cannot be checked just now.").retry_after(Span::SECOND)
    }

    /// The 400 for a body that could not be read to its end.
    pub fn cut_short() -> Self {
        Self::new(Kind::BadRequest, "The body ended before it was complete.")
    }

    /// Adds `Retry-After`.
    #[must_use]
    pub fn retry_after(self, wait: Span) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    /// The HTTP status.
    pub fn status(&self) -> StatusCode {
        self.kind.wire().0
    }

    /// The body up to the value of its last field, which is the request's id.
    fn opening(&self, style: ErrorStyle) -> Vec<u8> {
        let ((status, code), message, request_id) = (self.kind.wire(), &*self.message, "");
        let body = match style {
            ErrorStyle::YCloud => serde_json::to_vec(&YCloudBody {
                error: YCloudError { status: status.as_u16(), code, message, request_id },
            }),
            ErrorStyle::Problem => serde_json::to_vec(&Details {
                r#type: if self.quota.is_some() { QUOTA_EXCEEDED } else { "about:blank" },
                title: status.canonical_reason().unwrap_or_default(),
                status: status.as_u16(),
                detail: message,
                violated_policies: self.quota.map(|quota| [quota]),
                request_id,
            }),
        };
        let mut body = body.expect("strings and numbers always serialise");
        body.truncate(body.len() - style.closing().len());
        body
    }

    /// The response's body. A request id has no character that JSON escapes.
    pub fn body(&self, style: ErrorStyle, request_id: &[u8]) -> Bytes {
        let opening: Cow<[u8]> = match self.wording {
            Some(wording) => wording.bodies[style as usize].get_or_init(|| self.opening(style)).into(),
            None => self.opening(style).into(),
        };
        [&opening, request_id, style.closing()].concat().into()
    }

    /// The whole response.
    pub fn response(&self, style: &Responses, request_id: &[u8]) -> Response<Bytes> {
        let content_type = match style.errors {
            ErrorStyle::YCloud => const { HeaderValue::from_static("application/json") },
            ErrorStyle::Problem => const { HeaderValue::from_static("application/problem+json") },
        };

        let mut headers = HeaderMap::with_capacity(8);
        headers.insert(CONTENT_TYPE, content_type);
        if let Some(wait) = self.retry_after {
            headers.insert(RETRY_AFTER, wait.ceil_secs().max(1).into());
        }
        if self.kind == Kind::Unauthorized {
            headers.insert(WWW_AUTHENTICATE, style.challenge.clone());
        }
        let mut response = Response::new(self.body(style.errors, request_id));
        (*response.status_mut(), *response.headers_mut()) = (self.status(), headers);
        response
    }
}

const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";

#[derive(Serialize)]
struct Details<'a> {
    r#type: &'a str,
    title: &'a str,
    status: u16,
    detail: &'a str,
    #[serde(rename = "violated-policies", skip_serializing_if = "Option::is_none")]
    violated_policies: Option<[&'a str; 1]>,
    #[serde(rename = "requestId")]
    request_id: &'a str,
}

#[derive(Serialize)]
struct YCloudBody<'a> {
    error: YCloudError<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct YCloudError<'a> {
    status: u16,
    code: &'a str,
    message: &'a str,
    request_id: &'a str,
}
