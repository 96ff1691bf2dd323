//! What an attempt means: what became of the request, what the pacer should learn, and whether to try again.

use std::sync::LazyLock;

use compact_str::{CompactString, ToCompactString};
use http::{HeaderName, HeaderValue, StatusCode};
use serde_json::Value;

use crate::answer::{AnswerHead, AnswerMatch};
use crate::claim::Claim;
use crate::headers::Report;
use crate::policy::{ErrorFields, Policy};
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
        /// The status and the headers.
        head: AnswerHead<'a>,
        /// The beginning of the body, if the judge [needs it](Judge::needs_body).
        body: &'a [u8],
    },
    /// A program's own call, which it says has succeeded or failed for good.
    Done,
    /// A program's own call, which it says was throttled, perhaps with a time to wait.
    Throttled(Option<Span>),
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
    /// Whether the answer matches the policy's `halt_on`.
    pub halts: bool,
    /// The code in an error's body.
    pub code: Option<CompactString>,
    /// The upstream's id for a request that failed.
    pub request_id: Option<CompactString>,
    /// Whether an error's body is JSON of a kind that the API itself would send, and no gateway in front of it.
    has_api_body: bool,
}

/// Judges the attempts of one request.
#[derive(Clone, Copy)]
pub struct Judge<'j, 'p> {
    /// The claim that they are made under.
    pub claim: &'j Claim<'p>,
    /// The policy, unless a program has given the limits itself.
    pub policy: Option<&'j Policy>,
}

impl Judge<'_, '_> {
    fn halt_on(&self) -> Option<&AnswerMatch> {
        self.policy?.upstream.halt_on.as_ref()
    }

    /// Whether the beginning of an answer's body must be read before it is judged. A success is held back for that only
    /// if a match names its status, and an event stream never is.
    pub fn needs_body(&self, head: AnswerHead) -> bool {
        let of_quotas = self.claim.parts.iter().filter_map(|part| part.limit_set.throttled_by.as_ref());
        let mut matches = of_quotas.chain(self.halt_on());
        head.status.as_u16() >= 400 || matches.any(|rule| rule.pointers(head).count() > 0) && !head.is_event_stream()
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
        let by_match = self.claim.parts.iter().enumerate().find_map(|(index, part)| {
            let pause = part.limit_set.throttled_by.as_ref()?.find(head, body)?;
            Some(Throttle { part: Some(index), pause })
        });
        let answered = Judgement {
            status: Some(status),
            throttle: by_match.or((status == StatusCode::TOO_MANY_REQUESTS).then_some(Throttle::default())),
            report: Report::read(headers, now),
            halts: self.halt_on().is_some_and(|rule| rule.find(head, body).is_some()),
            ..Judgement::bare(Outcome::Succeeded)
        };
        if status.as_u16() < 400 && answered.throttle.is_none() && !answered.halts {
            return answered;
        }

        // Another paceline further on knows better than its status can tell.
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

/// Gateways that answer in JSON, such as Kong and Amazon's, give only a message and perhaps a request id.
fn is_api_body(body: &Value) -> bool {
    match body {
        Value::Object(fields) => fields.keys().any(|name| !["message", "request_id"].contains(&name.as_str())),
        other => other.is_array(),
    }
}

/// The first of some fields that is present, if it is a number or one short word.
fn token_at(body: &Value, pointers: &[String]) -> Option<CompactString> {
    match pointers.iter().find_map(|pointer| body.pointer(pointer))? {
        Value::String(text) => safe_token(text),
        other => other.as_u64().map(|number| number.to_compact_string()),
    }
}

/// Anything but one short word might be personal, or break a log line.
fn safe_token(text: &str) -> Option<CompactString> {
    let is_plain = text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:=".contains(&byte));
    (is_plain && text.len() <= 128).then(|| text.into())
}

impl Judgement {
    /// An outcome, with nothing more to learn.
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

    /// That of a program's own call that has succeeded, or failed for good.
    pub fn done() -> Self {
        Self::bare(Outcome::Succeeded)
    }

    /// That of a program's own call that was throttled.
    pub fn throttled(retry_after: Option<Span>) -> Self {
        let report = Report { retry_after, ..Report::default() };
        Self { throttle: Some(Throttle::default()), report, ..Self::bare(Outcome::Refused) }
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
        self.outcome == Outcome::Refused
            && self.throttle.is_none()
            && self.status.is_some_and(|status| matches!(status.as_u16(), 403 | 404 | 408))
            && !self.has_api_body
    }

    /// The wait before the next attempt, after `attempts` of them: full jitter, and never less than the upstream asks.
    pub fn backoff(&self, attempts: u32, random: u64) -> Span {
        let (least, most) =
            (Span::millis(50), Span::millis(500 << attempts.saturating_sub(1).min(6)).min(Span::secs(30)));
        let jittered = least + Span(random % (most - least).0);
        jittered.max(self.report.retry_after.unwrap_or_default()).max(self.throttle.unwrap_or_default().pause)
    }
}
