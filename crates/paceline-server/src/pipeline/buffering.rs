//! This module reads a request's body into memory, for the steps that must parse, store or resend the body.
//!
//! Three settings of `[server]` bound the cost: `max_body` bounds one body, `max_buffered` bounds all large bodies
//! together, and `client_timeout` bounds the wait.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use paceline_core::problem::{Problem, ProblemKind};
use paceline_core::time::Span;

use super::Exchange;
use super::lazy_timeout::lazy_timeout;

/// A body up to this size is exempt from `max_buffered`, so that large bodies cannot crowd out ordinary requests.
const MAX_EXEMPT_BODY: usize = 16 << 10;

/// One request's share of `[server] max_buffered`. Dropping the share releases its bytes.
pub(super) struct BufferShare<'n> {
    /// The bytes that all requests have reserved.
    total: &'n AtomicUsize,
    reserved: usize,
}

impl<'n> BufferShare<'n> {
    pub fn of(total: &'n AtomicUsize) -> Self {
        Self { total, reserved: 0 }
    }

    /// Grows the share to `bytes`, and returns false if that growth takes the total over `bound`.
    fn grow_to(&mut self, bytes: usize, bound: usize) -> bool {
        if bytes <= MAX_EXEMPT_BODY.max(self.reserved) {
            return true;
        }
        let growth = bytes - self.reserved;
        self.reserved = bytes;
        self.total.fetch_add(growth, Relaxed) + growth <= bound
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
    /// Reads the body into memory. A body over `max_body` is no error: the rest of that body is left to stream.
    pub(super) async fn buffer(&mut self) -> Result<(), Problem<'static>> {
        let settings = &self.policy.server;
        let mut fits = true;
        let read = self.body.read_while(settings.max_body, |bytes| {
            fits = self.buffer_share.grow_to(bytes, settings.max_buffered);
            fits
        });
        match lazy_timeout(settings.client_timeout, read).await {
            None => Err(Problem::new(ProblemKind::RequestTimeout, "The body did not arrive in time.")),
            Some(Err(_)) => Err(Problem::incomplete_body()),
            Some(Ok(())) if fits => Ok(()),
            Some(Ok(())) => Err(Problem::new(ProblemKind::Unavailable, "Too many large bodies are in memory.")
                .retry_after(Span::SECOND)),
        }
    }

    /// Returns the whole body for parsing or storing, or the problem that makes the body unreadable.
    pub(super) async fn whole_body(&mut self) -> Result<Bytes, Problem<'static>> {
        self.buffer().await?;
        self.policy.readable_body(&self.head, self.body.as_bytes()).cloned()
    }
}
