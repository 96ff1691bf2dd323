//! Who sent a request: by the policy's `[accounts]`, by the owner's service in `auth.lookup`, or by the key's digest.

mod lookup;
mod proven;
mod single_flight;

use constant_time_eq::constant_time_eq;
use http::HeaderValue;
pub(crate) use lookup::LookupCache;
use paceline_core::classify::Account;
use paceline_core::policy::{Policy, Route};
use paceline_core::problem::Problem;
pub(crate) use proven::ProvenAccounts;
pub use single_flight::SingleFlight;

use crate::{Engine, RequestView};

/// The last credential on a connection, and its account. It must not outlive the policy that it was filled under.
#[derive(Default)]
pub struct KnownCaller(Option<(Box<[u8]>, Account)>);

impl Engine {
    /// The account that sent a request on `route`.
    pub async fn identify(
        &self,
        policy: &Policy,
        route: &Route,
        request: &mut impl RequestView,
    ) -> Result<Account, Problem<'static>> {
        let find =
            |credential: &HeaderValue| request.with_known_caller(|known| self.account_of(policy, credential, known));
        let account = policy.auth.identify(route, &request.head().headers, find);
        if request.may_gain_a_credential() {
            return Ok(account.unwrap_or_else(|_| Account::anonymous()));
        }
        let account = account?;
        if policy.auth.lookup.is_none() || account.is_anonymous() {
            return Ok(account);
        }
        // Boxed, so that a request under another policy does not carry the room for it.
        Box::pin(self.look_up(policy, route, &account.name, request)).await
    }

    fn account_of(&self, policy: &Policy, credential: &HeaderValue, known: &mut KnownCaller) -> Option<Account> {
        let account = match &mut known.0 {
            // In constant time, because a load balancer sends many customers' keys down one connection.
            Some((last, account)) if constant_time_eq(last, credential.as_bytes()) => account,
            slot => &mut slot.insert((credential.as_bytes().into(), policy.auth.account(credential)?)).1,
        };
        account.owner.proven = account.owner.proven || self.proven.contains(&account.name);
        Some(account.clone())
    }
}
