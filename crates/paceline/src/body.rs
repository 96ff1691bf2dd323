//! This module defines the body type of the tower layers. The type wraps the engine's body, so that the engine's API
//! stays out of this crate's public API.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Frame, SizeHint};

/// A request or response body that passes through paceline. It yields the same bytes as the wrapped body, although some
/// of the bytes may already be buffered. A response's body keeps its request in flight until the last byte.
pub struct Body<B: http_body::Body>(pub(crate) paceline_engine::Body<B>);

impl<B: http_body::Body> From<Bytes> for Body<B> {
    fn from(bytes: Bytes) -> Self {
        Self(bytes.into())
    }
}

impl<B: http_body::Body> Default for Body<B> {
    fn default() -> Self {
        Bytes::new().into()
    }
}

impl<B: http_body::Body<Data = Bytes> + Unpin> http_body::Body for Body<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        Pin::new(&mut self.0).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.0.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.0.size_hint()
    }
}
