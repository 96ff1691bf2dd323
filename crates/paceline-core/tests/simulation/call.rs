//! A simulated request, which holds both what a test asks for and what the simulation records.

use paceline_core::judge::{Outcome, Retries};
use paceline_core::schedule::{Class, RetryPolicy, TurnRefusal};
use paceline_core::time::Span;

/// A request, and what became of it. Times are microseconds from [`START`](crate::world::START).
#[derive(Clone, Debug)]
pub struct Call {
    pub at: u64,
    pub uri: String,
    pub account: &'static str,
    pub retry_policy: RetryPolicy,
    pub hangs_up_after: Option<u64>,
    /// When each attempt was sent.
    pub sent: Vec<u64>,
    /// How many attempts the upstream answered with a 200.
    pub accepted: usize,
    pub ended_at: Option<u64>,
    /// The final outcome, once the call has ended.
    pub outcome: Option<Outcome>,
    pub refusal: Option<TurnRefusal>,
}

impl Call {
    /// Creates a POST that starts at `at`. It is retried after a throttle, but not after an unknown outcome.
    pub fn at(at: u64, uri: &str) -> Self {
        let retry_policy = RetryPolicy {
            class: Class::Direct,
            urgency: 3,
            retries: Retries { throttled: true, unknown: false },
            max_attempts: 5,
            max_wait: Span::secs(30),
            bytes: Some(100),
        };
        Self {
            at,
            uri: uri.into(),
            account: "acme",
            retry_policy,
            hangs_up_after: None,
            sent: Vec::new(),
            accepted: 0,
            ended_at: None,
            outcome: None,
            refusal: None,
        }
    }

    /// Sets the most time that the call waits for its turns.
    pub fn waiting(mut self, seconds: u64) -> Self {
        self.retry_policy.max_wait = Span::secs(seconds);
        self
    }

    pub fn succeeded(&self) -> bool {
        self.outcome == Some(Outcome::Succeeded)
    }
}
