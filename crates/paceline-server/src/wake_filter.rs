//! The wake filter suppresses the needless wake-up of an HTTP/1 connection that follows the last frame of a body.
//!
//! When a task takes a frame from a body, hyper wakes the connection's task to read the next frame. After the last
//! frame there is nothing to read, yet that wake-up would account for half of all polls of a connection.
//!
//! The filter intercepts a wake-up only during [`poll_frame`], and delivers that wake-up unless the body has ended.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use bytes::Bytes;
use http_body::{Body, Frame};
use hyper::body::Incoming;

/// What this thread does with the wake-up of a filtered connection.
#[derive(Default)]
enum FilterState {
    /// Wake-ups are delivered at once.
    #[default]
    Pass,
    /// [`poll_frame`] is running. The first wake-up is held here, and any later ones are delivered.
    Intercept(Option<Arc<FilteredWaker>>),
}

thread_local! {
    static FILTER_STATE: Cell<FilterState> = Cell::default();
}

/// Wraps the waker of a connection's task, so that a wake-up can be intercepted.
struct FilteredWaker(Waker);

impl Wake for FilteredWaker {
    fn wake(self: Arc<Self>) {
        // `try_with` is needed, because a waker may be woken while the thread's locals are being destroyed.
        let state = FILTER_STATE.try_with(Cell::take).unwrap_or_default();
        if matches!(state, FilterState::Intercept(None)) {
            FILTER_STATE.set(FilterState::Intercept(Some(self)));
            return;
        }
        _ = FILTER_STATE.try_with(|slot| slot.set(state));
        self.0.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.wake_by_ref();
    }
}

/// Runs a connection with a filtered waker. The waker is captured once, so the connection must be a task of its own.
pub(crate) async fn filtered<F: Future>(connection: impl FnOnce() -> F) -> F::Output {
    let task_waker = poll_fn(|cx| Poll::Ready(cx.waker().clone()));
    let waker = Waker::from(Arc::new(FilteredWaker(task_waker.await)));
    let mut connection = pin!(connection());
    poll_fn(|_| connection.as_mut().poll(&mut Context::from_waker(&waker))).await
}

/// Polls for the next frame of an HTTP/1 body.
///
/// An HTTP/2 body must not be polled here: its connection needs the last wake-up to release the flow-control window.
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
