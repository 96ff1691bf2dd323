//! The body of a request that was answered without it.
//!
//! Closing a socket with unread bytes resets it, and the client may then never see the answer. Reading them also
//! keeps the connection open for the next request, which is what a refused client is about to send.

use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use http::header::{CONNECTION, EXPECT};
use http::request::Parts;
use http::{HeaderValue, Response, Version};
use http_body::Body as _;
use http_body_util::BodyExt;
use paceline_core::time::Span;

use crate::upstream::Body;

const MAX_WAIT: Span = Span::secs(5);

pub(super) fn discard(mut body: Body, head: &Parts, response: &mut Response<Body>) {
    if body.rest().is_none_or(|rest| rest.is_end_stream()) {
        return;
    }
    if head.headers.contains_key(EXPECT) {
        // This client may send its body or its next request, and the two cannot be told apart.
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

/// A time-out that costs nothing when `work` is ready at once, as reading a small body is.
pub(super) async fn lazy_timeout<T>(timeout: Span, work: impl Future<Output = T>) -> Option<T> {
    let (mut work, mut timer) = (pin!(work), None);
    poll_fn(|cx| match work.as_mut().poll(cx) {
        Poll::Ready(done) => Poll::Ready(Some(done)),
        Poll::Pending => {
            timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(timeout.into()))).as_mut().poll(cx).map(|()| None)
        }
    })
    .await
}
