//! Reads an upstream's answer, to recognise it by a policy's match and to find what the request really cost.

mod matcher;
mod scanner;
mod settle;

use http::header::CONTENT_TYPE;
use http::{HeaderMap, StatusCode};
pub use matcher::AnswerMatch;
pub(crate) use matcher::Condition;
pub use scanner::BodyScanner;
pub use settle::SettleRule;
pub(crate) use settle::TrueCost;

/// The part of an answer that comes before its body.
#[derive(Clone, Copy, Debug)]
pub struct AnswerHead<'a> {
    /// The status.
    pub status: StatusCode,
    /// The headers.
    pub headers: &'a HeaderMap,
}

impl<'a> AnswerHead<'a> {
    /// Returns the head of `response`.
    pub fn of<B>(response: &'a http::Response<B>) -> Self {
        Self { status: response.status(), headers: response.headers() }
    }

    /// Returns whether the body is a stream of server-sent events.
    pub fn is_event_stream(&self) -> bool {
        let content_type = self.headers.get(CONTENT_TYPE).map_or(&[][..], |value| value.as_bytes());
        let media_type = content_type.split(|&byte| byte == b';').next().unwrap_or_default();
        media_type.trim_ascii().eq_ignore_ascii_case(b"text/event-stream")
    }
}
