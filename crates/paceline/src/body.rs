//! A body whose beginning may have been read already.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use http_body_util::BodyExt;
use smallvec::SmallVec;

/// A request or response body on its way through paceline: the bytes in hand, then the rest as it streams.
pub struct Body<B: http_body::Body> {
    read: Bytes,
    rest: Option<B>,
    extra: Option<Box<Extra<B::Error>>>,
}

/// What few bodies have.
struct Extra<E> {
    /// A request is in flight until the last byte of its response.
    held: SmallVec<[Box<dyn Send + Sync>; 2]>,
    /// What ended the reading early, so that a body cut short never looks whole.
    fault: Option<E>,
    /// Whether the server has had a turn to write out what came before the fault.
    has_yielded: bool,
}

impl<B: http_body::Body> Body<B> {
    #[doc(hidden)]
    pub fn streaming(body: B) -> Self {
        Self { read: Bytes::new(), rest: Some(body), extra: None }
    }

    /// Keeps a permit or a turn for as long as the body lives.
    #[doc(hidden)]
    #[must_use]
    pub fn holding(mut self, held: Option<impl Send + Sync + 'static>) -> Self {
        if let Some(held) = held {
            self.extra().held.push(Box::new(held));
        }
        self
    }

    fn extra(&mut self) -> &mut Extra<B::Error> {
        self.extra.get_or_insert_with(|| Box::new(Extra { held: SmallVec::new(), fault: None, has_yielded: false }))
    }

    /// The part that is still to be read.
    #[doc(hidden)]
    pub fn rest(&mut self) -> Option<&mut B> {
        self.rest.as_mut()
    }

    /// All its bytes, if they are in hand.
    #[doc(hidden)]
    pub fn whole(&self) -> Option<&Bytes> {
        self.rest.is_none().then_some(&self.read)
    }
}

impl<B: http_body::Body<Data = Bytes> + Unpin> Body<B> {
    /// Reads to the end, unless that is more than `limit` bytes away. Either way the body stays complete, but for the
    /// trailers of one that was read whole.
    #[doc(hidden)]
    pub async fn read_up_to(&mut self, limit: usize) -> Result<(), B::Error> {
        self.read_while(limit, |_| true).await
    }

    /// The same, but it also stops when `may_hold` says no to the bytes that it has so far.
    #[doc(hidden)]
    pub async fn read_while(&mut self, limit: usize, mut may_hold: impl FnMut(usize) -> bool) -> Result<(), B::Error> {
        while let Some(rest) = &mut self.rest {
            if rest.size_hint().lower().saturating_add(self.read.len() as u64) > limit as u64
                || !may_hold(self.read.len())
            {
                break;
            }
            let frame = if rest.is_end_stream() { None } else { rest.frame().await.transpose()? };
            match frame.map(Frame::into_data) {
                Some(Ok(data)) if self.read.is_empty() => self.read = data,
                Some(Ok(data)) => {
                    // Without a copy from the second time on, because by then nobody shares the buffer.
                    let mut joined = Vec::from(std::mem::take(&mut self.read));
                    joined.extend_from_slice(&data);
                    self.read = joined.into();
                }
                Some(Err(_)) | None => self.rest = None,
            }
        }
        Ok(())
    }

    /// The beginning of a body that is still to be passed on as it is, with any fault that it has.
    #[doc(hidden)]
    pub async fn peek(&mut self, limit: usize) -> Bytes {
        if let Err(fault) = self.read_up_to(limit).await {
            self.extra().fault = Some(fault);
        }
        self.read.clone()
    }
}

impl<B: http_body::Body> From<Bytes> for Body<B> {
    fn from(read: Bytes) -> Self {
        Self { read, rest: None, extra: None }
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
        if !self.read.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.read)))));
        }
        if let Some(extra) = self.extra.as_mut().filter(|extra| extra.fault.is_some()) {
            if !std::mem::replace(&mut extra.has_yielded, true) {
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            return Poll::Ready(extra.fault.take().map(Err));
        }
        self.rest.as_mut().map_or(Poll::Ready(None), |rest| Pin::new(rest).poll_frame(cx))
    }

    fn is_end_stream(&self) -> bool {
        let has_fault = self.extra.as_ref().is_some_and(|extra| extra.fault.is_some());
        self.read.is_empty() && !has_fault && self.rest.as_ref().is_none_or(B::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let (rest, read) = (self.rest.as_ref().map_or(SizeHint::with_exact(0), B::size_hint), self.read.len() as u64);
        let mut hint = SizeHint::new();
        hint.set_lower(rest.lower().saturating_add(read));
        if let Some(upper) = rest.upper() {
            hint.set_upper(upper.saturating_add(read));
        }
        hint
    }
}
