//! Nothing is stored for a credential that is not known to be good.

use std::sync::{Arc, Weak};

use ahash::HashMap;
use compact_str::CompactString;
use http::StatusCode;
use paceline_core::classify::Account;
use paceline_core::policy::{Route, Side};
use paceline_core::problem::{Kind, Problem};
use paceline_core::time::Span;
use paceline_queue::drain::Verification;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::Exchange;

/// Calls that are under way, so that all who need the same one share it.
pub(crate) struct Flights<T>(Mutex<HashMap<CompactString, Weak<OnceCell<T>>>>);

impl<T> Default for Flights<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone> Flights<T> {
    pub async fn share(&self, name: &str, call: impl Future<Output = T>) -> T {
        let flight = {
            let mut flights = self.0.lock();
            flights.get(name).and_then(Weak::upgrade).filter(|flight| !flight.initialized()).unwrap_or_else(|| {
                if flights.len() == flights.capacity() {
                    flights.retain(|_, flight| flight.strong_count() > 0);
                }
                let flight = Arc::new(OnceCell::new());
                flights.insert(name.into(), Arc::downgrade(&flight));
                flight
            })
        };
        flight.get_or_init(|| call).await.clone()
    }
}

impl Exchange<'_> {
    pub(super) async fn prove(&self, route: &Route, account: &Account) -> Result<(), Problem<'static>> {
        let (worker, auth) = (&self.link.worker, &self.policy.auth);
        let enforcer = &worker.node.enforcer;
        if account.is_anonymous() || !route.auth || auth.names_accounts() || enforcer.is_proven(&account.name) {
            return Ok(());
        }
        let verify = async {
            let verified = worker.node.verify(&worker.pool, &account.name, &self.head.headers).await;
            if verified == Some(Verification::Accepted) {
                enforcer.prove(&account.name);
            }
            verified
        };
        let unchecked =
            |wait| Problem::new(Kind::Unavailable, "The credential cannot be checked just now.").retry_after(wait);
        match Box::pin(worker.node.verifications.share(&account.name, verify)).await {
            Some(Verification::Accepted) => Ok(()),
            // A caller's keys are its own, so there is nobody to keep from filling its disk.
            Some(Verification::Throttled(_)) if self.policy.side == Side::Caller => Ok(()),
            Some(Verification::Throttled(wait)) => Err(unchecked(wait.min(self.policy.upstream.max_pause))),
            Some(Verification::Unauthorized) => {
                Err(Problem::new(Kind::Unauthorized, "The upstream does not accept this credential."))
            }
            Some(Verification::Refused(StatusCode::FORBIDDEN)) => {
                Err(Problem::new(Kind::Forbidden, "The upstream forbids this credential."))
            }
            Some(Verification::Refused(_) | Verification::Failed) => Err(unchecked(Span::SECOND)),
            None => {
                let message = "Nothing is stored for a credential until the upstream has accepted it. Make one other call with it first.";
                Err(Problem::new(Kind::Forbidden, message))
            }
        }
    }
}
