//! Classifies the result of an attempt: what became of the request, what the scheduler should learn from the response,
//! and whether a retry is safe.
//!
//! Every paced caller uses this one classifier, so all of them retry by the same rules. The classifier separates a
//! request that certainly had no effect from a request whose outcome is unknown. Repeating the second kind could apply
//! it twice, so it is retried only if the caller allows that.

use std::sync::LazyLock;

use compact_str::{CompactString, ToCompactString};
use http::{HeaderName, HeaderValue, StatusCode};
use serde_json::Value;

use crate::answer::{AnswerHead, AnswerMatch};
use crate::claim::Claim;
use crate::headers::Report;
use crate::policy::{ErrorFields, Policy};
use crate::time::{Span, Wall};

/// The response header that says what became of a request that did not succeed.
pub static OUTCOME_HEADER: HeaderName = HeaderName::from_static("paceline-outcome");

/// How far one attempt got.
#[derive(Clone, Copy, Debug)]
pub enum Attempt<'a> {
    /// The request was certainly not sent, because the connection or the handshake failed.
    NotSent,
    /// The request may have been sent: it timed out, or the connection was lost after writing had begun.
    MaybeSent,
    /// The upstream answered.
    Answered {
        /// The status and the headers.
        head: AnswerHead<'a>,
        /// The beginning of the body, if the judge [needs it](Judge::needs_body).
        body: &'a [u8],
    },
    /// A program made the call itself, and reports that the call succeeded or failed permanently.
    Done,
    /// A program made the call itself, and reports that the call was throttled, perhaps with a time to wait.
    Throttled(Option<Span>),
}

/// What became of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The upstream accepted the request.
    Succeeded,
    /// The request never reached the upstream.
    NotSent,
    /// The upstream rejected the request.
    Refused,
    /// The upstream may or may not have acted on the request.
    Unknown,
}

impl Outcome {
    /// Returns the value of the `Paceline-Outcome` header. A success has no such header.
    pub fn header(self) -> Option<HeaderValue> {
        match self {
            Self::Succeeded => None,
            Self::NotSent => Some(HeaderValue::from_static("not-sent")),
            Self::Refused => Some(HeaderValue::from_static("refused")),
            Self::Unknown => Some(HeaderValue::from_static("unknown")),
        }
    }
}

/// Which outcomes allow another attempt. A request that was certainly not sent needs no permission.
#[derive(Clone, Copy, Debug)]
pub struct Retries {
    /// Whether to retry after a throttle.
    pub throttled: bool,
    /// Whether to retry after an unknown outcome.
    pub unknown: bool,
}

/// A response by which the upstream says that a limit is used up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Throttle {
    /// The index of the claim's part whose `throttled_by` matched, or `None` if the response matched no quota's rule.
    pub part: Option<usize>,
    /// The minimum wait that the matching rule sets.
    pub pause: Span,
}

/// The classification of one attempt.
#[derive(Clone, Debug)]
pub struct Judgement {
    /// What became of the request.
    pub outcome: Outcome,
    /// The response's status, if the upstream answered.
    pub status: Option<StatusCode>,
    /// The throttle, if the attempt was throttled.
    pub throttle: Option<Throttle>,
    /// What the response's headers say about limits.
    pub report: Report,
    /// Whether the response matches the policy's `halt_on`.
    pub halts: bool,
    /// The error code in the response's body, as `code` or `code/subcode`.
    pub code: Option<CompactString>,
    /// The upstream's id for a request that failed.
    pub request_id: Option<CompactString>,
    /// Whether an error's body looks like JSON from the API itself, and not from a gateway in front of the API.
    has_api_body: bool,
}

/// Judges the attempts of one request.
#[derive(Clone, Copy)]
pub struct Judge<'j, 'p> {
    /// The claim under which the attempts are made.
    pub claim: &'j Claim<'p>,
    /// The policy, or `None` if a program has set the limits in code.
    pub policy: Option<&'j Policy>,
}

impl Judge<'_, '_> {
    fn halt_on(&self) -> Option<&AnswerMatch> {
        self.policy?.upstream.halt_on.as_ref()
    }

    /// Returns whether the beginning of a response's body must be read before the response is judged.
    ///
    /// An error's body is always read. A successful response is delayed for its body only if a `throttled_by` or
    /// `halt_on` rule could match that body, and never if the response is an event stream.
    pub fn needs_body(&self, head: AnswerHead) -> bool {
        if head.status.as_u16() >= 400 {
            return true;
        }
        let throttle_rules = self.claim.parts.iter().filter_map(|part| part.limit_set.throttled_by.as_ref());
        let mut rules = throttle_rules.chain(self.halt_on());
        rules.any(|rule| rule.pointers(head).count() > 0) && !head.is_event_stream()
    }

    /// Judges one attempt.
    pub fn judge(&self, attempt: Attempt, now: Wall) -> Judgement {
        match attempt {
            Attempt::NotSent => Judgement::bare(Outcome::NotSent),
            Attempt::MaybeSent => Judgement::bare(Outcome::Unknown),
            Attempt::Done => Judgement::done(),
            Attempt::Throttled(retry_after) => Judgement::throttled(retry_after),
            Attempt::Answered { head, body } => self.judge_answer(head, body, now),
        }
    }

    fn judge_answer(&self, head: AnswerHead, body: &[u8], now: Wall) -> Judgement {
        let AnswerHead { status, headers } = head;
        let matched_throttle = self.claim.parts.iter().enumerate().find_map(|(index, part)| {
            let pause = part.limit_set.throttled_by.as_ref()?.find(head, body)?;
            Some(Throttle { part: Some(index), pause })
        });
        let plain_throttle = (status == StatusCode::TOO_MANY_REQUESTS).then_some(Throttle::default());
        let answered = Judgement {
            status: Some(status),
            throttle: matched_throttle.or(plain_throttle),
            report: Report::read(headers, now),
            halts: self.halt_on().is_some_and(|rule| rule.find(head, body).is_some()),
            ..Judgement::bare(Outcome::Succeeded)
        };
        if status.as_u16() < 400 && answered.throttle.is_none() && !answered.halts {
            return answered;
        }

        // If the upstream is another paceline, its outcome header is more precise than the status.
        let outcome = match headers.get(&OUTCOME_HEADER).map(HeaderValue::as_bytes) {
            Some(b"not-sent") => Outcome::NotSent,
            Some(b"unknown") => Outcome::Unknown,
            _ if answered.throttle.is_none() && status.as_u16() >= 500 => Outcome::Unknown,
            _ => Outcome::Refused,
        };
        static DEFAULT_FIELDS: LazyLock<ErrorFields> = LazyLock::new(ErrorFields::default);
        let fields = self.policy.map_or(&*DEFAULT_FIELDS, |policy| &policy.upstream.error_fields);
        let error: Value = serde_json::from_slice(body).unwrap_or_default();
        let code = token_at(&error, &fields.code).map(|code| match token_at(&error, &fields.subcode) {
            Some(subcode) => code + "/" + &subcode,
            None => code,
        });
        let id_header = self.policy.map_or("x-request-id", |policy| policy.responses.request_id.as_str());
        let request_id =
            token_at(&error, &fields.request_id).or_else(|| safe_token(headers.get(id_header)?.to_str().ok()?));
        Judgement { outcome, code, request_id, has_api_body: is_api_body(&error), ..answered }
    }
}

/// Returns whether an error's body looks like the API's own. Gateways that answer in JSON, such as Kong and Amazon API
/// Gateway, give only a message and perhaps a request id.
fn is_api_body(body: &Value) -> bool {
    match body {
        Value::Object(fields) => fields.keys().any(|name| !["message", "request_id"].contains(&name.as_str())),
        other => other.is_array(),
    }
}

/// Returns the value at the first of `pointers` that exists in `body`, if that value is an unsigned integer or a
/// [safe token](safe_token).
fn token_at(body: &Value, pointers: &[String]) -> Option<CompactString> {
    match pointers.iter().find_map(|pointer| body.pointer(pointer))? {
        Value::String(text) => safe_token(text),
        other => other.as_u64().map(|number| number.to_compact_string()),
    }
}

/// Returns `text` if it is one short, plain token. Any other text might hold personal data or break a log line.
fn safe_token(text: &str) -> Option<CompactString> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:=".contains(&byte));
    (is_plain && text.len() <= 128).then(|| text.into())
}

impl Judgement {
    /// Creates a judgement that has an outcome and nothing for the scheduler to learn.
    fn bare(outcome: Outcome) -> Self {
        Self {
            outcome,
            status: None,
            throttle: None,
            report: Report::default(),
            halts: false,
            code: None,
            request_id: None,
            has_api_body: false,
        }
    }

    /// Creates the judgement of a program's own call that succeeded or failed permanently.
    pub fn done() -> Self {
        Self::bare(Outcome::Succeeded)
    }

    /// Creates the judgement of a program's own call that was throttled.
    pub fn throttled(retry_after: Option<Span>) -> Self {
        let report = Report { retry_after, ..Report::default() };
        Self { throttle: Some(Throttle::default()), report, ..Self::bare(Outcome::Refused) }
    }

    /// Returns whether another attempt is both safe and worth making.
    pub fn allows_retry(&self, retries: Retries) -> bool {
        match self.outcome {
            Outcome::Succeeded => false,
            // A client error from another paceline would only be repeated, unless the error is a throttle.
            Outcome::NotSent => self.throttle.is_some() || !self.status.is_some_and(|status| status.is_client_error()),
            Outcome::Refused => self.throttle.is_some() && retries.throttled,
            Outcome::Unknown => retries.unknown,
        }
    }

    /// Returns whether this is a refusal that may have come from an ingress and not from the API, as happens during a
    /// deploy.
    pub fn may_be_from_an_ingress(&self) -> bool {
        self.outcome == Outcome::Refused
            && self.throttle.is_none()
            && self.status.is_some_and(|status| matches!(status.as_u16(), 403 | 404 | 408))
            && !self.has_api_body
    }

    /// Returns the wait before the next attempt, when `attempts` have been made. The wait is exponential backoff with
    /// full jitter, and is never less than `Retry-After` or the throttle's pause.
    pub fn backoff(&self, attempts: u32, random: u64) -> Span {
        let doublings = attempts.saturating_sub(1).min(6);
        let shortest = Span::millis(50);
        let longest = Span::millis(500 << doublings).min(Span::secs(30));
        let jittered = shortest + Span(random % (longest - shortest).0);
        jittered.max(self.report.retry_after.unwrap_or_default()).max(self.throttle.unwrap_or_default().pause)
    }
}
