//! This module wraps an HTTP body so that paceline can buffer a prefix of the body and still forward all of it.
//!
//! Classifying a request and judging a response may both need the first bytes. The wrapper replays those bytes and then
//! streams the rest, so the receiver sees the same bytes and the same read error. Observers attached to a body live
//! until its last byte, which is how a request stays in flight for that long.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use smallvec::SmallVec;

/// A request or response body that passes through paceline: a buffered prefix, followed by the rest as a stream.
pub struct Body<B: http_body::Body> {
    /// The bytes that have been read from `rest` and not yet forwarded.
    buffered: Bytes,
    /// The unread remainder, or `None` if the whole body is buffered.
    rest: Option<B>,
    extras: Option<Box<BodyExtras<B::Error>>>,
}

/// An observer of a body's bytes. The body owns its observers, and drops them after the last byte.
pub trait BodyObserver: Send + Sync {
    /// Receives bytes that are about to be forwarded.
    fn on_data(&mut self, _data: &[u8]) {}
    /// Signals that the body is complete. The observer must ignore any later call. A truncated body drops its observers
    /// without calling this method.
    fn on_end(&mut self) {}
}

/// The state that few bodies need, boxed to keep the others small.
struct BodyExtras<E> {
    observers: SmallVec<[Box<dyn BodyObserver>; 2]>,
    /// The error that ended a [`Body::peek`]. It is replayed after the buffered bytes, so that a truncated body never
    /// looks complete.
    read_error: Option<E>,
    /// Whether the body has yielded once, which lets the server flush the bytes that came before the error.
    has_yielded: bool,
}

impl<B: http_body::Body> Body<B> {
    /// Wraps a body of which nothing has been read.
    pub fn streaming(body: B) -> Self {
        Self { buffered: Bytes::new(), rest: Some(body), extras: None }
    }

    /// Shows the whole body to `observer`, and keeps the observer alive until the last byte has been forwarded.
    pub fn observe(&mut self, mut observer: impl BodyObserver + 'static) {
        if self.rest.as_ref().is_none_or(B::is_end_stream) && !self.has_read_error() {
            // The observer is told now, because the body may never be polled, as in a response to `HEAD`.
            observer.on_data(&self.buffered);
            observer.on_end();
        }
        self.extras().observers.push(Box::new(observer));
    }

    fn has_read_error(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.read_error.is_some())
    }

    fn extras(&mut self) -> &mut BodyExtras<B::Error> {
        self.extras.get_or_insert_with(|| {
            Box::new(BodyExtras { observers: SmallVec::new(), read_error: None, has_yielded: false })
        })
    }

    /// The part that is still to be read.
    pub fn rest(&mut self) -> Option<&mut B> {
        self.rest.as_mut()
    }

    /// The body's bytes, if the whole body is buffered.
    pub fn as_bytes(&self) -> Option<&Bytes> {
        self.rest.is_none().then_some(&self.buffered)
    }
}

impl<B: http_body::Body<Data = Bytes> + Unpin> Body<B> {
    /// Buffers the body to its end, but stops once the body is known to exceed `limit` bytes. No data is lost either
    /// way, but a body that is buffered whole loses its trailers.
    pub async fn read_up_to(&mut self, limit: usize) -> Result<(), B::Error> {
        self.read_while(limit, |_| true).await
    }

    /// Buffers the body as [`read_up_to`](Self::read_up_to) does, but also stops when `may_hold` returns false for the
    /// number of bytes buffered so far.
    pub async fn read_while(&mut self, limit: usize, mut may_hold: impl FnMut(usize) -> bool) -> Result<(), B::Error> {
        while let Some(rest) = &mut self.rest {
            let min_length = rest.size_hint().lower().saturating_add(self.buffered.len() as u64);
            if min_length > limit as u64 || !may_hold(self.buffered.len()) {
                break;
            }
            let frame = if rest.is_end_stream() { None } else { rest.frame().await.transpose()? };
            match frame.map(Frame::into_data) {
                Some(Ok(data)) if self.buffered.is_empty() => self.buffered = data,
                Some(Ok(data)) => {
                    // Only the first conversion copies the buffer. After that conversion the buffer is unshared, and is
                    // reused.
                    let mut joined = Vec::from(std::mem::take(&mut self.buffered));
                    joined.extend_from_slice(&data);
                    self.buffered = joined.into();
                }
                Some(Err(_)) | None => self.rest = None,
            }
        }
        Ok(())
    }

    /// Buffers and returns the body's prefix. The body can still be forwarded unchanged, including any read error.
    pub async fn peek(&mut self, limit: usize) -> Bytes {
        if let Err(read_error) = self.read_up_to(limit).await {
            self.extras().read_error = Some(read_error);
        }
        self.buffered.clone()
    }
}

impl<B: http_body::Body> From<Bytes> for Body<B> {
    fn from(buffered: Bytes) -> Self {
        Self { buffered, rest: None, extras: None }
    }
}

impl<B: http_body::Body> Default for Body<B> {
    fn default() -> Self {
        Bytes::new().into()
    }
}

impl<B: http_body::Body<Data = Bytes> + Unpin> Body<B> {
    /// Yields the buffered bytes, and then either the saved read error or the frames of the remainder.
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if !self.buffered.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.buffered)))));
        }
        if let Some(extras) = self.extras.as_mut().filter(|extras| extras.read_error.is_some()) {
            if !extras.has_yielded {
                extras.has_yielded = true;
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            return Poll::Ready(extras.read_error.take().map(Err));
        }
        self.rest.as_mut().map_or(Poll::Ready(None), |rest| Pin::new(rest).poll_frame(cx))
    }
}

impl<B: http_body::Body<Data = Bytes> + Unpin> http_body::Body for Body<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        let frame = ready!(self.poll_next(cx));
        if self.extras.is_none() {
            return Poll::Ready(frame);
        }
        // A server does not poll again once `is_end_stream` is true, so the observers learn of the end with the last
        // frame.
        let is_complete = match &frame {
            None => true,
            Some(Ok(frame)) => frame.is_trailers() || self.is_end_stream(),
            Some(Err(_)) => false,
        };
        let observers = &mut self.extras().observers;
        for observer in observers.iter_mut() {
            if let Some(data) = frame.as_ref().and_then(|frame| frame.as_ref().ok()?.data_ref()) {
                observer.on_data(data);
            }
            if is_complete {
                observer.on_end();
            }
        }
        if is_complete || matches!(frame, Some(Err(_))) {
            observers.clear();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.buffered.is_empty() && !self.has_read_error() && self.rest.as_ref().is_none_or(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(SizeHint::with_exact(0), B::size_hint);
        let buffered = self.buffered.len() as u64;
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(buffered));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(buffered));
        }
        hint
    }
}
