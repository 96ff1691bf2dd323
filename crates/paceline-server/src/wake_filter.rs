//! Sparing an HTTP/1 connection the wake-up that follows a body's last piece.
//!
//! Whoever takes a piece of a body wakes its connection to read the next. After the last there is no next, and yet
//! that was every second time that a connection ran.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use bytes::Bytes;
use http_body::{Body, Frame};
use hyper::body::Incoming;

#[derive(Default)]
enum FilterState {
    #[default]
    Pass,
    Intercept(Option<Arc<FilteredWaker>>),
}

thread_local! {
    static FILTER_STATE: Cell<FilterState> = Cell::default();
}

/// Stands in front of a connection's waker.
struct FilteredWaker(Waker);

impl Wake for FilteredWaker {
    fn wake(self: Arc<Self>) {
        let state = FILTER_STATE.try_with(Cell::take).unwrap_or_default();
        if matches!(state, FilterState::Intercept(None)) {
            return FILTER_STATE.set(FilterState::Intercept(Some(self)));
        }
        _ = FILTER_STATE.try_with(|slot| slot.set(state));
        self.0.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.wake_by_ref();
    }
}

/// Runs a connection, which must be a task of its own, so that [`poll_frame`] can spare it.
pub(crate) async fn filtered<F: Future>(connection: impl FnOnce() -> F) -> F::Output {
    let waker = Waker::from(Arc::new(FilteredWaker(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await)));
    let mut connection = pin!(connection());
    poll_fn(|_| connection.as_mut().poll(&mut Context::from_waker(&waker))).await
}

/// The next piece of an HTTP/1 body. HTTP/2 needs its wake-up even after the last, to give back the window.
pub(crate) fn poll_frame(body: &mut Incoming, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
    FILTER_STATE.set(FilterState::Intercept(None));
    let frame = Pin::new(&mut *body).poll_frame(cx);
    if let FilterState::Intercept(Some(waker)) = FILTER_STATE.take()
        && !body.is_end_stream()
    {
        waker.0.wake_by_ref();
    }
    frame
}
