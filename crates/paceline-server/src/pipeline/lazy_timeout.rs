//! A lazy timeout starts its timer only when the work first has to wait.
//!
//! A small body usually arrives with its head, so reading that body needs no timer at all.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use paceline_core::time::Span;

/// Returns the output of `work`, or `None` if `timeout` passes first.
pub(super) async fn lazy_timeout<T>(timeout: Span, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    let mut timer = None;
    poll_fn(|cx| {
        if let Poll::Ready(output) = work.as_mut().poll(cx) {
            return Poll::Ready(Some(output));
        }
        let timer = timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(timeout.into())));
        timer.as_mut().poll(cx).map(|()| None)
    })
    .await
}
