//! This module reads and discards the body of a request that was answered before its body had been read.
//!
//! Closing a socket with unread bytes resets the connection, and the client may then never see the response. Reading
//! the bytes also keeps the connection open for the next request, which a refused client is likely to send.

use std::pin::pin;
use std::task::{Context, Poll, Waker};

use http::header::{CONNECTION, EXPECT};
use http::request::Parts;
use http::{HeaderValue, Response, Version};
use http_body::Body as _;
use http_body_util::BodyExt;
use paceline_core::time::Span;

use super::lazy_timeout::lazy_timeout;
use crate::upstream::Body;

/// How long the rest of a body may take to arrive.
const MAX_WAIT: Span = Span::secs(5);

/// Discards what has arrived of `body` at once, and the rest in a background task.
pub(super) fn discard(mut body: Body, head: &Parts, response: &mut Response<Body>) {
    if body.rest().is_none_or(|rest| rest.is_end_stream()) {
        return;
    }
    if head.headers.contains_key(EXPECT) {
        // A client that expects `100 Continue` may now send either its body or its next request. HTTP/1 cannot tell the
        // two apart, so the connection is closed.
        if head.version != Version::HTTP_2 {
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        return;
    }
    while let Poll::Ready(frame) = pin!(body.frame()).poll(&mut Context::from_waker(Waker::noop())) {
        if !matches!(frame, Some(Ok(_))) || body.is_end_stream() {
            return;
        }
    }
    tokio::task::spawn_local(lazy_timeout(MAX_WAIT, async move { while let Some(Ok(_)) = body.frame().await {} }));
}
