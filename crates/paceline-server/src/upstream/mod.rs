//! This module is the HTTP client for the upstream.
//!
//! Whether a request may be retried or refunded depends on how far the request got. So every [`SendError`] says whether
//! the upstream may have acted, and the client never resends a request that may have been written.

mod coarse_timeout;
mod pool;
mod sent;
mod target;

use std::error::Error;

use paceline_core::judge::Outcome;
pub(crate) use pool::Pool;
pub(crate) use sent::SentAttempt;
pub(crate) use target::{Target, join_cookies};

use crate::listener::TrackedBody;

/// The body of a request or of a response.
pub(crate) type Body = paceline_engine::Body<TrackedBody>;

/// The reason why an attempt got no response.
#[derive(Debug)]
pub(crate) struct SendError {
    /// False only when it is certain that the upstream did not act on the request.
    pub maybe_sent: bool,
    pub timed_out: bool,
    pub cause: String,
}

impl SendError {
    pub fn outcome(&self) -> Outcome {
        if self.maybe_sent { Outcome::Unknown } else { Outcome::NotSent }
    }

    fn not_sent(cause: &(dyn Error + 'static)) -> Self {
        let chain: Vec<String> = std::iter::successors(Some(cause), |&e| e.source()).map(ToString::to_string).collect();
        Self { maybe_sent: false, timed_out: false, cause: chain.join(": ") }
    }

    /// Classifies an error that came after hyper had taken the request for writing.
    fn in_flight(error: &hyper::Error) -> Self {
        // The upstream has not processed a refused stream, nor a stream above the last id in a graceful GOAWAY
        // (RFC 9113, section 8.7).
        let unprocessed = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>()).is_some_and(|error| {
            let reason = if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
            error.is_remote() && error.reason() == Some(reason)
        });
        Self { maybe_sent: !unprocessed, ..Self::not_sent(error) }
    }

    /// Returns the error for a request that its `may_write` callback stopped.
    fn cancelled() -> Self {
        Self { maybe_sent: false, timed_out: false, cause: "it was held back before it was written".into() }
    }

    fn timed_out(maybe_sent: bool) -> Self {
        let cause = if maybe_sent { "no answer in time" } else { "no connection in time" };
        Self { maybe_sent, timed_out: true, cause: cause.into() }
    }
}

/// An executor that spawns hyper's background tasks on the current thread.
#[derive(Clone, Copy)]
pub(crate) struct LocalExecutor;

impl<F: Future + 'static> hyper::rt::Executor<F> for LocalExecutor {
    fn execute(&self, task: F) {
        tokio::task::spawn_local(task);
    }
}
