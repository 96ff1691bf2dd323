//! Waiting for an answer, with no timer for the requests that are answered soon, as nearly all are.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::{Poll, Waker};
use std::time::Duration;

use paceline_core::time::Span;
use slab::Slab;

/// How often [`CoarseTimeout::tick`] is called.
pub(super) const TICK: Duration = Duration::from_secs(1);

/// The requests that have waited since the last tick. A place is emptied when its request is woken.
#[derive(Default)]
pub(super) struct CoarseTimeout(RefCell<Slab<Option<Waker>>>);

struct Registration<'p>(&'p CoarseTimeout, usize);

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.0.0.borrow_mut().remove(self.1);
    }
}

impl CoarseTimeout {
    pub fn tick(&self) {
        self.0.borrow_mut().iter_mut().filter_map(|(_, waker)| waker.take()).for_each(Waker::wake);
    }

    /// Waits for `answer` until the next tick.
    pub async fn until_next_tick<T>(&self, mut work: Pin<&mut impl Future<Output = T>>) -> Option<T> {
        let mut registration = None;
        poll_fn(|cx| {
            if let Poll::Ready(work) = work.as_mut().poll(cx) {
                return Poll::Ready(Some(work));
            }
            let Registration(_, index) = registration
                .get_or_insert_with(|| Registration(self, self.0.borrow_mut().insert(Some(cx.waker().clone()))));
            if self.0.borrow()[*index].is_some() { Poll::Pending } else { Poll::Ready(None) }
        })
        .await
    }
}

/// Waits for `answer`, of whose `coarse_timeout` some is `spent`; for longer only while the request's body keeps moving.
pub(super) async fn precise_timeout<T>(
    work: impl Future<Output = T>,
    timeout: Span,
    spent: Span,
    upload: Option<&Cell<u64>>,
) -> Option<T> {
    // An upload is looked at several times in one `coarse_timeout`, so that the wait after its last byte is about right.
    let (steps, step) = if upload.is_some() { (8, Span(timeout.0 / 8)) } else { (1, timeout - spent) };
    let (mut work, mut frames, mut idle_steps) = (pin!(work), 0, 0);
    while idle_steps < steps {
        if let Ok(work) = tokio::time::timeout(step.into(), &mut work).await {
            return Some(work);
        }
        let moved = upload.is_some_and(|upload| std::mem::replace(&mut frames, upload.get()) != frames);
        idle_steps = if moved { 0 } else { idle_steps + 1 };
    }
    None
}
