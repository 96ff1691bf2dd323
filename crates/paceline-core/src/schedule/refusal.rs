//! Why the scheduler refuses a turn, and the error that the request's caller receives.
//!
//! The attempt that asked for the turn is never sent, and nothing stays charged for it.

use std::sync::Arc;

use crate::claim::LimitSet;
use crate::problem::{Problem, ProblemKind};
use crate::time::Span;

/// Why a request gets no turn.
#[derive(Clone, Debug)]
pub struct TurnRefusal {
    cause: RefusalCause,
    /// The quota that had no room before the request's deadline, if a quota caused the refusal.
    pub quota: Option<Arc<LimitSet>>,
    /// How long the caller should wait before asking again.
    pub retry_after: Span,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RefusalCause {
    /// The request could not get a turn by its deadline.
    TooLate,
    /// The scheduler has reached its bound on waiters, on their bytes or on scopes.
    Full,
    /// The shared store could not be reached.
    StoreUnavailable,
}

impl TurnRefusal {
    pub(super) const FULL: Self = Self { cause: RefusalCause::Full, quota: None, retry_after: Span::SECOND };
    /// The refusal given when the shared store cannot be reached and the policy says to fail closed.
    pub const STORE_UNAVAILABLE: Self =
        Self { cause: RefusalCause::StoreUnavailable, quota: None, retry_after: Span::SECOND };

    /// Creates the refusal for a missed deadline. `quota` is `None` if the global scope was the blocker.
    pub(super) fn too_late(quota: Option<Arc<LimitSet>>, retry_after: Span) -> Self {
        Self { cause: RefusalCause::TooLate, quota, retry_after }
    }

    /// Returns the error to send to the request's caller.
    pub fn problem(&self) -> Problem<'_> {
        let problem = match (&self.quota, self.cause) {
            (Some(quota), _) => {
                let message =
                    format!("The {} quota has no room for this request in time. It was not sent.", quota.name);
                Problem::new(ProblemKind::TooManyRequests, message).of_quota(&quota.name).at_level(&quota.level)
            }
            (None, RefusalCause::StoreUnavailable) => Problem::store_unavailable(),
            (None, RefusalCause::Full) => {
                Problem::new(ProblemKind::TooManyRequests, "Too many requests are waiting. This one was not sent.")
            }
            (None, RefusalCause::TooLate) => {
                Problem::new(ProblemKind::TooManyRequests, "Too many requests are in flight. This one was not sent.")
            }
        };
        problem.retry_after(self.retry_after)
    }
}
