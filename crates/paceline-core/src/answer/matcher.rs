//! Evaluates a policy's match, by which `count`, `throttled_by` and `halt_on` recognise an answer.

use std::fmt;
use std::ops::RangeInclusive;

use http::HeaderName;

use super::{AnswerHead, BodyScanner};
use crate::time::Span;

/// A list of conditions, of which one must hold.
#[derive(Clone, Debug)]
pub struct AnswerMatch(pub(crate) Vec<Condition>);

/// One table of a match. Every field that is given must hold.
#[derive(Clone, Debug)]
pub(crate) struct Condition {
    pub statuses: Vec<RangeInclusive<u16>>,
    pub header: Option<HeaderName>,
    /// JSON pointers into the body, of which one must have a value.
    pub pointers: Vec<String>,
    /// The header or one of the pointers must have one of these values, if there are any.
    pub values: Vec<String>,
    pub contains: Option<String>,
    /// For `throttled_by`, the least wait after such an answer.
    pub pause: Span,
}

impl Condition {
    /// The statuses of a `count` that names none.
    pub const ANY_STATUS: RangeInclusive<u16> = 100..=999;
    /// The statuses of a `throttled_by` or a `halt_on` that names none.
    pub const ERRORS: RangeInclusive<u16> = 400..=999;

    fn allows(&self, head: AnswerHead) -> bool {
        self.statuses.iter().any(|statuses| statuses.contains(&head.status.as_u16()))
            && self.header.as_ref().is_none_or(|name| head.headers.contains_key(name))
    }

    fn holds(&self, head: AnswerHead, body: &BodyScanner) -> bool {
        let mut in_body = self.pointers.iter().filter_map(|pointer| body.value(pointer)).peekable();
        if !self.allows(head) || !self.pointers.is_empty() && in_body.peek().is_none() {
            return false;
        }
        if self.values.is_empty() && self.contains.is_none() {
            return true;
        }
        let lines = self.header.iter().flat_map(|name| head.headers.get_all(name));
        let mut texts = lines.filter_map(|line| str::from_utf8(line.as_bytes()).ok()).chain(in_body);
        texts.any(|text| {
            (self.values.is_empty() || self.values.iter().any(|value| value == text))
                && self.contains.as_ref().is_none_or(|part| text.contains(part))
        })
    }
}

impl AnswerMatch {
    /// Returns whether an answer with this head could match.
    pub fn allows(&self, head: AnswerHead) -> bool {
        self.0.iter().any(|condition| condition.allows(head))
    }

    /// Returns the fields of the body that decide whether an answer with this head matches.
    pub fn pointers(&self, head: AnswerHead) -> impl Iterator<Item = &str> {
        let possible = self.0.iter().filter(move |condition| condition.allows(head));
        possible.flat_map(|condition| &condition.pointers).map(String::as_str)
    }

    /// Returns whether some answers cannot be matched without their body.
    pub fn reads_bodies(&self) -> bool {
        self.0.iter().any(|condition| !condition.pointers.is_empty())
    }

    /// Returns whether some answers cannot be matched without their headers.
    pub fn reads_headers(&self) -> bool {
        self.0.iter().any(|condition| condition.header.is_some())
    }

    /// Returns whether the answer matches. `body` must have looked for the [`pointers`](Self::pointers).
    pub fn holds(&self, head: AnswerHead, body: &BodyScanner) -> bool {
        self.0.iter().any(|condition| condition.holds(head, body))
    }

    /// Tests an answer that begins with `body`. Returns the `pause` of the first condition that holds.
    pub fn find(&self, head: AnswerHead, body: &[u8]) -> Option<Span> {
        if !self.allows(head) {
            return None;
        }
        let mut scanner = BodyScanner::new(self.pointers(head), head.is_event_stream());
        scanner.feed(body);
        self.0.iter().find(|condition| condition.holds(head, &scanner)).map(|condition| condition.pause)
    }
}

/// Formats the match in plain words, such as `the status 401 or 403`.
impl fmt::Display for AnswerMatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(describe).collect::<Vec<_>>().join(", or "))
    }
}

fn describe(condition: &Condition) -> String {
    let status = |statuses: &RangeInclusive<u16>| {
        let first = statuses.start();
        if first == statuses.end() { first.to_string() } else { format!("{}xx", first / 100) }
    };
    let mut fields = Vec::new();
    if condition.statuses != [Condition::ANY_STATUS] {
        fields.push(format!("the status {}", condition.statuses.iter().map(status).collect::<Vec<_>>().join(" or ")));
    }
    if let Some(name) = &condition.header {
        fields.push(format!("the header {name}"));
    }
    if !condition.pointers.is_empty() {
        fields.push(format!("the field {}", condition.pointers.join(" or ")));
    }
    let mut text = fields.join(" and ");
    if !condition.values.is_empty() {
        text += &format!(" with the value {}", condition.values.join(" or "));
    }
    if let Some(part) = &condition.contains {
        text += &format!(" with {part:?} in it");
    }
    text
}
