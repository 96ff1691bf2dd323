//! A coarse timeout lets a request wait for its response without a timer of its own.
//!
//! Nearly every response comes within a second. So a request first waits only for a tick that the whole pool shares,
//! and starts a precise timer only if it is still unanswered at that tick.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Poll, Waker};
use std::time::Duration;

use paceline_core::time::Span;
use slab::Slab;

/// How often [`CoarseTimeout::tick`] is called.
pub(super) const TICK: Duration = Duration::from_secs(1);

/// The wakers of the requests that have begun to wait since the last tick.
#[derive(Default)]
pub(super) struct CoarseTimeout {
    /// A tick empties each slot, which tells the slot's request that the tick has come.
    wakers: RefCell<Slab<Option<Waker>>>,
}

/// One request's slot, which is freed when the request stops waiting.
struct Registration<'t> {
    timeout: &'t CoarseTimeout,
    index: usize,
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.timeout.wakers.borrow_mut().remove(self.index);
    }
}

impl CoarseTimeout {
    /// Wakes every waiting request.
    pub fn tick(&self) {
        for (_, slot) in self.wakers.borrow_mut().iter_mut() {
            if let Some(waker) = slot.take() {
                waker.wake();
            }
        }
    }

    /// Returns the output of `work`, or `None` if the next tick comes first.
    pub async fn until_next_tick<T>(&self, mut work: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        let mut registration = None;
        poll_fn(|cx| {
            if let Poll::Ready(output) = work.as_mut().poll(cx) {
                return Poll::Ready(Some(output));
            }
            let registration = registration.get_or_insert_with(|| {
                let index = self.wakers.borrow_mut().insert(Some(cx.waker().clone()));
                Registration { timeout: self, index }
            });
            let has_ticked = self.wakers.borrow()[registration.index].is_none();
            if has_ticked { Poll::Ready(None) } else { Poll::Pending }
        })
        .await
    }
}

/// Returns the output of `work`, or `None` once `timeout` has passed, of which `spent` has passed already.
///
/// `upload` counts the frames of a streaming request body. With an upload, the timeout runs from the latest frame
/// instead.
pub(super) async fn precise_timeout<T>(
    work: impl Future<Output = T>,
    timeout: Span,
    spent: Span,
    upload: Option<&Cell<u64>>,
) -> Option<T> {
    // An upload is checked eight times in each timeout, so the wait after its last frame is at most an eighth too long.
    let steps = if upload.is_some() { 8 } else { 1 };
    let step = if upload.is_some() { Span(timeout.0 / steps) } else { timeout - spent };
    let mut work = pin!(work);
    let mut frames_seen = 0;
    let mut idle_steps = 0;
    while idle_steps < steps {
        if let Ok(output) = tokio::time::timeout(step.into(), &mut work).await {
            return Some(output);
        }
        let frames = upload.map_or(0, Cell::get);
        idle_steps = if frames == frames_seen { idle_steps + 1 } else { 0 };
        frames_seen = frames;
    }
    None
}
