//! What an attempt means: what became of the request, what the pacer should learn, and whether to try again.

use compact_str::{CompactString, ToCompactString};
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use serde_json::Value;

use crate::claim::Claim;
use crate::headers::Report;
use crate::time::{Span, Wall};

/// Says what became of a request that did not succeed.
pub static OUTCOME_HEADER: HeaderName = HeaderName::from_static("paceline-outcome");

/// How far one attempt got.
#[derive(Clone, Copy, Debug)]
pub enum Attempt<'a> {
    /// Certainly not sent: no connection, or a failed handshake.
    NotSent,
    /// A time-out, or a connection lost once writing had begun.
    MaybeSent,
    /// The upstream answered.
    Answered {
        /// The status.
        status: StatusCode,
        /// The headers.
        headers: &'a HeaderMap,
        /// The body of an error, if it is at hand. A success's is not looked at.
        body: &'a [u8],
    },
}

/// What became of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The upstream took it.
    Succeeded,
    /// It never reached the upstream.
    NotSent,
    /// The upstream turned it down.
    Refused,
    /// The upstream may or may not have acted on it.
    Unknown,
}

impl Outcome {
    /// The value of `Paceline-Outcome`. A success has none.
    pub fn header(self) -> Option<HeaderValue> {
        match self {
            Self::Succeeded => None,
            Self::NotSent => Some(HeaderValue::from_static("not-sent")),
            Self::Refused => Some(HeaderValue::from_static("refused")),
            Self::Unknown => Some(HeaderValue::from_static("unknown")),
        }
    }
}

/// Whether sending a request with `method` twice is harmless, unless its route says otherwise.
pub fn is_idempotent(method: &Method) -> bool {
    [Method::GET, Method::HEAD, Method::PUT, Method::DELETE].contains(method)
}

/// Which outcomes allow another attempt. One that was certainly not sent always does.
#[derive(Clone, Copy, Debug)]
pub struct Retries {
    /// After a throttle.
    pub throttled: bool,
    /// After an unknown outcome.
    pub unknown: bool,
}

/// The upstream's word that a limit is used up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Throttle {
    /// The part of the claim whose `throttled_by` matched.
    pub part: Option<usize>,
    /// That quota's least wait.
    pub pause: Span,
}

/// What one attempt means.
#[derive(Clone, Debug)]
pub struct Judgement {
    /// What became of the request.
    pub outcome: Outcome,
    /// The status, if it was answered.
    pub status: Option<StatusCode>,
    /// Whether it was throttled.
    pub throttle: Option<Throttle>,
    /// What the headers say about limits.
    pub report: Report,
    /// The error body, if it is JSON.
    pub error: Option<Value>,
}

impl Judgement {
    /// An outcome, with nothing more to learn.
    pub fn bare(outcome: Outcome) -> Self {
        Self { outcome, status: None, throttle: None, report: Report::default(), error: None }
    }

    /// Judges an attempt that was made under `claim`.
    pub fn of(attempt: Attempt, claim: &Claim, now: Wall) -> Self {
        let (status, headers, body) = match attempt {
            Attempt::NotSent => return Self::bare(Outcome::NotSent),
            Attempt::MaybeSent => return Self::bare(Outcome::Unknown),
            Attempt::Answered { status, headers, body } => (status, headers, body),
        };
        let answered =
            Self { status: Some(status), report: Report::read(headers, now), ..Self::bare(Outcome::Succeeded) };
        if status.as_u16() < 400 {
            return answered;
        }

        let error: Option<Value> = serde_json::from_slice(body).ok();
        let by_code = claim.parts.iter().enumerate().find_map(|(index, part)| {
            let (codes, pause) = part.allowance.throttled_by.as_ref()?;
            codes.matches(error.as_ref()?).then_some(Throttle { part: Some(index), pause: *pause })
        });
        let throttle = by_code.or((status == StatusCode::TOO_MANY_REQUESTS).then_some(Throttle::default()));
        // Another paceline further on knows better than its status can tell.
        let outcome = match headers.get(&OUTCOME_HEADER).map(HeaderValue::as_bytes) {
            Some(b"not-sent") => Outcome::NotSent,
            Some(b"unknown") => Outcome::Unknown,
            _ if throttle.is_none() && !status.is_client_error() => Outcome::Unknown,
            _ => Outcome::Refused,
        };
        Self { outcome, throttle, error, ..answered }
    }

    /// Whether another attempt is both safe and worth making.
    pub fn allows_retry(&self, retries: Retries) -> bool {
        match self.outcome {
            Outcome::Succeeded => false,
            Outcome::NotSent => self.throttle.is_some() || !self.status.is_some_and(|status| status.is_client_error()),
            Outcome::Refused => self.throttle.is_some() && retries.throttled,
            Outcome::Unknown => retries.unknown,
        }
    }

    /// Whether it is a refusal that an ingress may have given in the API's place, as one does during a deploy.
    pub fn may_be_from_an_ingress(&self) -> bool {
        // Gateways that answer in JSON, such as Kong and Amazon's, give only a message and perhaps a request id.
        let is_from_the_api = |body: &Value| match body {
            Value::Object(fields) => fields.keys().any(|name| !["message", "request_id"].contains(&name.as_str())),
            other => other.is_array(),
        };
        self.outcome == Outcome::Refused
            && self.throttle.is_none()
            && self.status.is_some_and(|status| matches!(status.as_u16(), 403 | 404 | 408))
            && !self.error.as_ref().is_some_and(is_from_the_api)
    }

    /// The wait before the next attempt, after `attempts` of them: full jitter, and never less than the upstream asks.
    pub fn backoff(&self, attempts: u32, random: u64) -> Span {
        let (least, most) =
            (Span::millis(50), Span::millis(500 << attempts.saturating_sub(1).min(6)).min(Span::secs(30)));
        let jittered = least + Span(random % (most - least).0);
        jittered.max(self.report.retry_after.unwrap_or_default()).max(self.throttle.unwrap_or_default().pause)
    }

    /// The error's code, with Meta's own where YCloud passes it on.
    pub fn code(&self) -> Option<CompactString> {
        let code = self.word(&["/error/code", "/code"])?;
        Some(self.word(&["/error/whatsappApiError/code"]).map_or(code.clone(), |inner| code + "/" + &inner))
    }

    /// The upstream's id for the request, from the error body.
    pub fn request_id(&self) -> Option<CompactString> {
        self.word(&["/error/requestId", "/requestId", "/error/fbtrace_id"])
    }

    /// The first of some fields that is one short word: anything else might be personal, or break a log line.
    fn word(&self, pointers: &[&str]) -> Option<CompactString> {
        let text = match pointers.iter().find_map(|pointer| self.error.as_ref()?.pointer(pointer))? {
            Value::String(text) => text.to_compact_string(),
            other => other.as_u64()?.to_compact_string(),
        };
        (text.len() <= 64 && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)))
            .then_some(text)
    }
}
