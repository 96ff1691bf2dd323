//! This module checks a credential with the upstream before a message is queued for that credential.
//!
//! The upstream sees a queued message only later, so without the check anyone could fill the disk by inventing keys.
//! Concurrent checks of one account share a single call (single flight).

use http::StatusCode;
use paceline_core::classify::Account;
use paceline_core::policy::{Route, Side};
use paceline_core::problem::{Problem, ProblemKind};
use paceline_core::time::Span;
use paceline_queue::drain::Verification;

use super::Exchange;

impl Exchange<'_> {
    /// Succeeds if messages may be stored for `account`. Makes the `auth.verify` call if the credential is unproven.
    pub(super) async fn verify_credential(&mut self, route: &Route, account: &Account) -> Result<(), Problem<'static>> {
        let worker = &self.connection_state.worker;
        let auth = &self.policy.auth;
        let engine = &worker.node.engine;
        if account.is_anonymous() || !route.auth || auth.has_named_accounts() || engine.is_proven(&account.name) {
            return Ok(());
        }
        let verify = async {
            let verification = worker.node.verify(&worker.pool, &account.name, &self.head.headers).await;
            if verification == Some(Verification::Accepted) {
                engine.mark_proven(&account.name);
            }
            verification
        };
        let unchecked = |wait| {
            Problem::new(ProblemKind::Unavailable, "The credential cannot be checked just now.").retry_after(wait)
        };
        let verification = Box::pin(worker.node.verifications.share(&account.name, verify)).await;
        // A refused credential is charged like any other response of the upstream, or guessing keys would be free.
        self.upstream_status = match verification {
            Some(Verification::Unauthorized) => Some(StatusCode::UNAUTHORIZED),
            Some(Verification::Refused(StatusCode::FORBIDDEN)) => Some(StatusCode::FORBIDDEN),
            _ => None,
        };
        match verification {
            Some(Verification::Accepted) => Ok(()),
            // On the caller's side, the keys and the disk have the same owner, so the disk needs no protection.
            Some(Verification::Throttled(_)) if self.policy.side == Side::Caller => Ok(()),
            Some(Verification::Throttled(wait)) => Err(unchecked(wait.min(self.policy.upstream.max_pause))),
            Some(Verification::Unauthorized) => {
                Err(Problem::new(ProblemKind::Unauthorized, "The upstream does not accept this credential."))
            }
            Some(Verification::Refused(StatusCode::FORBIDDEN)) => {
                Err(Problem::new(ProblemKind::Forbidden, "The upstream forbids this credential."))
            }
            Some(Verification::Refused(_) | Verification::Failed) => Err(unchecked(Span::SECOND)),
            None => {
                let message = "Nothing is stored for a credential until the upstream has accepted it. Make one other call with it first.";
                Err(Problem::new(ProblemKind::Forbidden, message))
            }
        }
    }
}
