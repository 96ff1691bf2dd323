//! A body whose beginning may have been read already.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use smallvec::SmallVec;

/// A request or response body on its way through paceline: the bytes in hand, then the rest as it streams.
pub struct Body<B: http_body::Body> {
    buffered: Bytes,
    rest: Option<B>,
    extras: Option<Box<BodyExtras<B::Error>>>,
}

/// Sees a body's bytes as they pass, and lives until the last has. A request is in flight for that long.
pub trait BodyObserver: Send + Sync {
    /// These bytes are about to be passed on.
    fn on_data(&mut self, _data: &[u8]) {}
    /// The body is complete, and any later call is to be ignored. A body that is cut short only drops its observers.
    fn on_end(&mut self) {}
}

/// What few bodies have.
struct BodyExtras<E> {
    observers: SmallVec<[Box<dyn BodyObserver>; 2]>,
    /// What ended the reading early, so that a body cut short never looks whole.
    read_error: Option<E>,
    /// Whether the server has had a turn to write out what came before the fault.
    has_yielded: bool,
}

impl<B: http_body::Body> Body<B> {
    /// A body of which nothing has been read.
    pub fn streaming(body: B) -> Self {
        Self { buffered: Bytes::new(), rest: Some(body), extras: None }
    }

    /// Shows the whole body to `observer`, and keeps that until the last byte has been passed on.
    pub fn observe(&mut self, mut observer: impl BodyObserver + 'static) {
        if self.rest.as_ref().is_none_or(B::is_end_stream) && !self.has_read_error() {
            // It may never be polled, as the body of a response to `HEAD` is not.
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

    /// All its bytes, if they are in hand.
    pub fn whole(&self) -> Option<&Bytes> {
        self.rest.is_none().then_some(&self.buffered)
    }
}

impl<B: http_body::Body<Data = Bytes> + Unpin> Body<B> {
    /// Reads to the end, unless that is more than `limit` bytes away. Either way the body stays complete, but for the
    /// trailers of one that was read whole.
    pub async fn read_up_to(&mut self, limit: usize) -> Result<(), B::Error> {
        self.read_while(limit, |_| true).await
    }

    /// The same, but it also stops when `may_hold` says no to the bytes that it has so far.
    pub async fn read_while(&mut self, limit: usize, mut may_hold: impl FnMut(usize) -> bool) -> Result<(), B::Error> {
        while let Some(rest) = &mut self.rest {
            if rest.size_hint().lower().saturating_add(self.buffered.len() as u64) > limit as u64
                || !may_hold(self.buffered.len())
            {
                break;
            }
            let frame = if rest.is_end_stream() { None } else { rest.frame().await.transpose()? };
            match frame.map(Frame::into_data) {
                Some(Ok(data)) if self.buffered.is_empty() => self.buffered = data,
                Some(Ok(data)) => {
                    // Without a copy from the second time on, because by then nobody shares the buffer.
                    let mut joined = Vec::from(std::mem::take(&mut self.buffered));
                    joined.extend_from_slice(&data);
                    self.buffered = joined.into();
                }
                Some(Err(_)) | None => self.rest = None,
            }
        }
        Ok(())
    }

    /// The beginning of a body that is still to be passed on as it is, with any fault that it has.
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
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        if !self.buffered.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.buffered)))));
        }
        if let Some(extras) = self.extras.as_mut().filter(|extras| extras.read_error.is_some()) {
            if !std::mem::replace(&mut extras.has_yielded, true) {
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
        // A server does not poll again once the stream has ended, so the end is noted with the last frame.
        let is_complete = frame
            .as_ref()
            .is_none_or(|frame| frame.as_ref().is_ok_and(|frame| frame.is_trailers() || self.is_end_stream()));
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
        let (rest, buffered) =
            (self.rest.as_ref().map_or(SizeHint::with_exact(0), B::size_hint), self.buffered.len() as u64);
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(buffered));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(buffered));
        }
        hint
    }
}
