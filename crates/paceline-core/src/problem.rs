//! Defines the errors that paceline itself returns, with their HTTP status and body.
//!
//! Every such error is rendered here, so that all follow the configured style: RFC 9457 problem details, or a
//! provider's own format.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::OnceLock;

use bytes::Bytes;
use http::{HeaderValue, StatusCode};
use serde::{Deserialize, Serialize};

use crate::time::Span;

/// The shape of error bodies.
#[derive(Clone, Debug, Default)]
pub enum ErrorStyle {
    /// RFC 9457 problem details.
    #[default]
    Problem,
    /// A provider's own shape.
    Template(Box<ErrorTemplate>),
}

/// A provider's JSON errors, as a file in `presets/errors` describes them.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ErrorTemplate {
    /// The body, with the placeholders `{status}`, `{code}`, `{message}` and `{request_id}`.
    body: String,
    /// The provider's code for each kind of problem.
    codes: HashMap<ProblemKind, String>,
    /// The code of a 429, by the last key of the quota that refuses.
    codes_by_key: HashMap<String, String>,
}

impl ErrorStyle {
    /// Returns the value of `Content-Type`.
    pub fn content_type(&self) -> HeaderValue {
        match self {
            Self::Problem => const { HeaderValue::from_static("application/problem+json") },
            Self::Template(_) => const { HeaderValue::from_static("application/json") },
        }
    }
}

/// The category of an error, which determines its status and its code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "each is named after its status or code")]
pub enum ProblemKind {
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
    TooManyRequests,
    BadGateway,
    Unavailable,
    GatewayTimeout,
}

impl ProblemKind {
    fn status(self) -> StatusCode {
        match self {
            Self::BadRequest | Self::KeyMissing | Self::KeyInvalid => StatusCode::BAD_REQUEST,
            Self::Unauthorized => StatusCode::UNAUTHORIZED,
            Self::Forbidden => StatusCode::FORBIDDEN,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::RequestTimeout => StatusCode::REQUEST_TIMEOUT,
            Self::Conflict => StatusCode::CONFLICT,
            Self::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            Self::UnsupportedEncoding => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Self::Unprocessable => StatusCode::UNPROCESSABLE_ENTITY,
            Self::TooManyRequests => StatusCode::TOO_MANY_REQUESTS,
            Self::BadGateway => StatusCode::BAD_GATEWAY,
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Self::GatewayTimeout => StatusCode::GATEWAY_TIMEOUT,
        }
    }
}

/// An error's body, split at the position of the request id.
#[derive(Clone, Debug, PartialEq, Eq)]
struct SplitBody {
    before_id: String,
    after_id: String,
}

/// The message of one limit's 429. The body is cached on first use, because a limiter must stay cheap under a flood of
/// refusals. A limit belongs to one policy, so the body is only ever needed in one style.
#[derive(Debug, PartialEq, Eq)]
pub struct RefusalMessage {
    message: String,
    body: OnceLock<SplitBody>,
}

impl RefusalMessage {
    pub(crate) fn new(message: String) -> Self {
        Self { message, body: OnceLock::new() }
    }
}

/// An error that paceline itself answers with. The message never quotes a credential or a key's value.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Problem<'p> {
    /// What went wrong.
    pub kind: ProblemKind,
    /// A human-readable description of the cause.
    pub message: Cow<'p, str>,
    /// The quota that is used up.
    pub quota: Option<&'p str>,
    /// For a 429, the name of the key whose value is over the limit.
    pub level: Option<&'p str>,
    /// The value for `Retry-After`.
    pub retry_after: Option<Span>,
    refusal_message: Option<&'p RefusalMessage>,
}

impl<'p> Problem<'p> {
    /// Creates a problem of `kind`.
    pub fn new(kind: ProblemKind, message: impl Into<Cow<'p, str>>) -> Self {
        Self { kind, message: message.into(), quota: None, level: None, retry_after: None, refusal_message: None }
    }

    /// Creates a 429 whose body is cached in `refusal_message`.
    pub(crate) fn from_refusal_message(refusal_message: &'p RefusalMessage) -> Self {
        Self {
            refusal_message: Some(refusal_message),
            ..Self::new(ProblemKind::TooManyRequests, &refusal_message.message)
        }
    }

    /// Creates the 503 that is sent while the shared store is unreachable, if the policy fails closed.
    pub fn store_unavailable() -> Self {
        Self::new(ProblemKind::Unavailable, "The limits cannot be checked just now.").retry_after(Span::SECOND)
    }

    /// Creates the 400 for a body that could not be read to its end.
    pub fn incomplete_body() -> Self {
        Self::new(ProblemKind::BadRequest, "The body ended before it was complete.")
    }

    /// Adds `Retry-After`.
    #[must_use]
    pub fn retry_after(self, wait: Span) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    /// Names the quota that is used up.
    #[must_use]
    pub fn of_quota(self, quota: &'p str) -> Self {
        Self { quota: Some(quota), ..self }
    }

    /// Names the key whose value is over the limit.
    #[must_use]
    pub fn at_level(self, key: &'p str) -> Self {
        Self { level: Some(key), ..self }
    }

    /// Returns the HTTP status.
    pub fn status(&self) -> StatusCode {
        self.kind.status()
    }

    /// Renders the response's body. `request_id` must contain no character that JSON escapes.
    pub fn body(&self, style: &ErrorStyle, request_id: &[u8]) -> Bytes {
        let body = match self.refusal_message {
            Some(refusal_message) => refusal_message.body.get_or_init(|| self.render(style)),
            None => &self.render(style),
        };
        [body.before_id.as_bytes(), request_id, body.after_id.as_bytes()].concat().into()
    }

    fn render(&self, style: &ErrorStyle) -> SplitBody {
        match style {
            ErrorStyle::Problem => self.render_details(),
            ErrorStyle::Template(template) => self.render_template(template),
        }
    }

    fn render_details(&self) -> SplitBody {
        let details = ProblemDetails {
            r#type: if self.quota.is_some() { QUOTA_EXCEEDED } else { "about:blank" },
            title: self.status().canonical_reason().unwrap_or_default(),
            status: self.status().as_u16(),
            detail: &self.message,
            violated_policies: self.quota.map(|quota| [quota]),
            request_id: "",
        };
        let mut before_id = serde_json::to_string(&details).expect("strings and numbers always serialise");
        // The id is the last field, so only its closing quote and the brace follow it.
        let after_id = before_id.split_off(before_id.len() - 2);
        SplitBody { before_id, after_id }
    }

    fn render_template(&self, template: &ErrorTemplate) -> SplitBody {
        let by_key = self.level.and_then(|key| template.codes_by_key.get(key));
        let code = by_key.or(template.codes.get(&self.kind)).map_or("", String::as_str);
        let quoted = serde_json::Value::from(&*self.message).to_string();
        let message = &quoted[1..quoted.len() - 1];
        // The message is substituted last, so that its text is never mistaken for a placeholder.
        let fill = |text: &str| {
            text.replace("{status}", self.status().as_str()).replace("{code}", code).replace("{message}", message)
        };
        let (before_id, after_id) = template.body.split_once("{request_id}").expect("every template has the mark");
        SplitBody { before_id: fill(before_id), after_id: fill(after_id) }
    }
}

const QUOTA_EXCEEDED: &str = "https://iana.org/assignments/http-problem-types#quota-exceeded";

/// The body of an RFC 9457 error. `request_id` must remain the last field.
#[derive(Serialize)]
struct ProblemDetails<'a> {
    r#type: &'a str,
    title: &'a str,
    status: u16,
    detail: &'a str,
    #[serde(rename = "violated-policies", skip_serializing_if = "Option::is_none")]
    violated_policies: Option<[&'a str; 1]>,
    #[serde(rename = "requestId")]
    request_id: &'a str,
}
