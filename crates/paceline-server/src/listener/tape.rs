//! The bytes that a request's head came in.
//!
//! Given both `Transfer-Encoding` and `Content-Length`, hyper silently drops the second. A proxy in front may have
//! believed that one, so such a request is refused, and only its own bytes can tell.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http::Method;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::connection::MAX_HEAD;

/// What was read while no request was being worked on.
#[derive(Default)]
pub(super) struct Tape {
    bytes: Vec<u8>,
    pub is_paused: bool,
    /// Whether a request has begun, or a body has moved, since it was last added to.
    pub is_used: bool,
}

impl Tape {
    fn record(&mut self, bytes: &[u8]) {
        if self.is_paused || bytes.is_empty() {
            return;
        }
        if std::mem::take(&mut self.is_used) || self.bytes.len() > 2 * MAX_HEAD {
            self.bytes.clear();
            self.bytes.shrink_to(bytes.len().max(4 << 10));
        }
        self.bytes.extend_from_slice(bytes);
    }

    /// Whether a chunked request is here, and is certain to have had no `Content-Length`.
    pub fn shows_no_length(&self, method: &Method) -> bool {
        let start = format!("{method} ");
        let starts = (0..self.bytes.len()).filter(|&at| self.bytes[at..].starts_with(start.as_bytes()));
        let has_length = |at: usize| {
            let mut headers = [httparse::EMPTY_HEADER; 100];
            let mut head = httparse::Request::new(&mut headers);
            head.parse(&self.bytes[at..]).ok().filter(httparse::Status::is_complete)?;
            let has = |name| head.headers.iter().any(|header| header.name.eq_ignore_ascii_case(name));
            has("transfer-encoding").then(|| has("content-length"))
        };
        let mut candidates = starts.take(MAX_CANDIDATES).filter_map(has_length);
        candidates.next() == Some(false) && !candidates.any(|has_length| has_length)
    }
}

/// Each costs a parse. Past them, hyper still frames the request afresh and closes the connection.
const MAX_CANDIDATES: usize = 256;

/// A stream that is being recorded.
pub(super) struct Taped<S>(pub S, pub Arc<Mutex<Tape>>);

impl<S: AsyncRead + Unpin> AsyncRead for Taped<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        ready!(Pin::new(&mut self.0).poll_read(cx, buffer))?;
        self.1.lock().record(&buffer.filled()[before..]);
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Taped<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
