//! Reading a body into memory, within a time and within a bound on all such bodies together.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use paceline_core::problem::{Problem, ProblemKind};
use paceline_core::time::Span;

use super::Exchange;
use super::discard_body::lazy_timeout;

/// A body of this size is always let in, so that large ones cannot crowd out ordinary requests.
const MAX_EXEMPT_BODY: usize = 16 << 10;

/// One request's share of `[server] max_buffered`.
pub(super) struct BufferShare<'n> {
    total: &'n AtomicUsize,
    reserved: usize,
}

impl<'n> BufferShare<'n> {
    pub fn of(total: &'n AtomicUsize) -> Self {
        Self { total, reserved: 0 }
    }

    fn grow_to(&mut self, bytes: usize, bound: usize) -> bool {
        if bytes <= MAX_EXEMPT_BODY.max(self.reserved) {
            return true;
        }
        let more = bytes - std::mem::replace(&mut self.reserved, bytes);
        self.total.fetch_add(more, Relaxed) + more <= bound
    }
}

impl Drop for BufferShare<'_> {
    fn drop(&mut self) {
        if self.reserved > 0 {
            self.total.fetch_sub(self.reserved, Relaxed);
        }
    }
}

impl Exchange<'_> {
    /// Reads the body, unless it is over `max_body`.
    pub(super) async fn buffer(&mut self) -> Result<(), Problem<'static>> {
        let (settings, mut fits) = (&self.policy.server, true);
        let read = self.body.read_while(settings.max_body, |bytes| {
            fits = self.buffer_share.grow_to(bytes, settings.max_buffered);
            fits
        });
        match lazy_timeout(settings.client_timeout, read).await {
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
