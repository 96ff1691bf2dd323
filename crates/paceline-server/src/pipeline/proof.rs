//! Nothing is stored for a credential that is not known to be good.

use std::sync::{Arc, Weak};

use ahash::HashMap;
use compact_str::CompactString;
use http::StatusCode;
use paceline_core::classify::Account;
use paceline_core::policy::Route;
use paceline_core::problem::{Kind, Problem};
use paceline_core::time::Span;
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
        let Some(request) = auth.verification(&self.head.headers) else {
            let message = "Nothing is stored for a credential until the upstream has accepted it. Make one other call with it first.";
            return Err(Problem::new(Kind::Forbidden, message));
        };
        let verify = async {
            let status = worker.pool.fetch(request, &self.policy.upstream, || true).await.ok()?.status();
            status.is_success().then(|| enforcer.prove(&account.name));
            Some(status)
        };
        match Box::pin(worker.node.verifications.share(&account.name, verify)).await {
            Some(status) if status.is_success() => Ok(()),
            Some(StatusCode::UNAUTHORIZED) => {
                Err(Problem::new(Kind::Unauthorized, "The upstream does not accept this credential."))
            }
            Some(StatusCode::FORBIDDEN) => Err(Problem::new(Kind::Forbidden, "The upstream forbids this credential.")),
            _ => {
                Err(Problem::new(Kind::Unavailable, "The credential cannot be checked just now.")
                    .retry_after(Span::SECOND))
            }
        }
    }
}
