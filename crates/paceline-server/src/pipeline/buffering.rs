//! Reading a body into memory, within a time and within a bound on all such bodies together.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use paceline_core::problem::{Problem, ProblemKind};
use paceline_core::time::Span;

use super::Exchange;
use super::discard_body::within;

/// A body of this size is always let in, so that large ones cannot crowd out ordinary requests.
const SMALL: usize = 16 << 10;

/// One request's share of `[server] max_buffered`.
pub(super) struct Share<'n> {
    total: &'n AtomicUsize,
    own: usize,
}

impl<'n> Share<'n> {
    pub fn of(total: &'n AtomicUsize) -> Self {
        Self { total, own: 0 }
    }

    fn grow_to(&mut self, bytes: usize, bound: usize) -> bool {
        if bytes <= SMALL.max(self.own) {
            return true;
        }
        let more = bytes - std::mem::replace(&mut self.own, bytes);
        self.total.fetch_add(more, Relaxed) + more <= bound
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        if self.own > 0 {
            self.total.fetch_sub(self.own, Relaxed);
        }
    }
}

impl Exchange<'_> {
    /// Reads the body, unless it is over `max_body`.
    pub(super) async fn buffer(&mut self) -> Result<(), Problem<'static>> {
        let (settings, mut fits) = (&self.policy.server, true);
        let read = self.body.read_while(settings.max_body, |bytes| {
            fits = self.share.grow_to(bytes, settings.max_buffered);
            fits
        });
        match within(settings.client_timeout, read).await {
            None => Err(Problem::new(ProblemKind::RequestTimeout, "The body did not arrive in time.")),
            Some(Err(_)) => Err(Problem::cut_short()),
            Some(Ok(())) if fits => Ok(()),
            Some(Ok(())) => Err(Problem::new(ProblemKind::Unavailable, "Too many large bodies are in memory.")
                .retry_after(Span::SECOND)),
        }
    }

    /// A body that must be understood, not just passed on.
    pub(super) async fn whole_body(&mut self) -> Result<Bytes, Problem<'static>> {
        self.buffer().await?;
        self.policy.readable_body(&self.head, self.body.whole()).cloned()
    }
}
