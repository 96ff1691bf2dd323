//! Sending a request to the upstream, and knowing how far it got.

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

/// A body in either direction.
pub(crate) type Body = paceline_engine::Body<TrackedBody>;

/// Why there is no answer.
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

    fn in_flight(error: &hyper::Error) -> Self {
        // RFC 9113, section 8.7: a refused stream, or one past the last that a GOAWAY names, was not processed.
        let unprocessed = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>()).is_some_and(|error| {
            let reason = if error.is_go_away() { h2::Reason::NO_ERROR } else { h2::Reason::REFUSED_STREAM };
            error.is_remote() && error.reason() == Some(reason)
        });
        Self { maybe_sent: !unprocessed, ..Self::not_sent(error) }
    }

    fn cancelled() -> Self {
        Self { maybe_sent: false, timed_out: false, cause: "it was held back before it was written".into() }
    }

    fn timed_out(maybe_sent: bool) -> Self {
        let cause = if maybe_sent { "no answer in time" } else { "no connection in time" };
        Self { maybe_sent, timed_out: true, cause: cause.into() }
    }
}

/// Runs hyper's tasks on the thread that asks.
#[derive(Clone, Copy)]
pub(crate) struct LocalExecutor;

impl<F: Future + 'static> hyper::rt::Executor<F> for LocalExecutor {
    fn execute(&self, task: F) {
        tokio::task::spawn_local(task);
    }
}
