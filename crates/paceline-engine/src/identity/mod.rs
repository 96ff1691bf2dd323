//! This module identifies the account that sent a request.
//!
//! A credential maps to an account through the policy's `[accounts]`, through the API owner's service in `auth.lookup`,
//! or else by the credential's digest.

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

/// A one-entry cache of a connection's last credential and its account. The cache must not outlive the policy under
/// which it was filled.
#[derive(Default)]
pub struct CredentialCache(Option<(Box<[u8]>, Account)>);

impl Engine {
    /// Identifies the account that sent a request on `route`.
    pub async fn identify(
        &self,
        policy: &Policy,
        route: &Route,
        request: &mut impl RequestView,
    ) -> Result<Account, Problem<'static>> {
        let find = |credential: &HeaderValue| {
            request.with_credential_cache(|known| self.account_of(policy, credential, known))
        };
        let account = policy.auth.identify(route, &request.head().headers, find);
        if request.may_gain_a_credential() {
            return Ok(account.unwrap_or_else(|_| Account::anonymous()));
        }
        let account = account?;
        if policy.auth.lookup.is_none() || account.is_anonymous() {
            return Ok(account);
        }
        // The future is boxed, so that it does not enlarge the future of a request under a policy without
        // `auth.lookup`.
        Box::pin(self.look_up(policy, route, &account.name, request)).await
    }

    /// Finds the account of `credential`, in `known` if the connection's last request had the same credential.
    fn account_of(&self, policy: &Policy, credential: &HeaderValue, known: &mut CredentialCache) -> Option<Account> {
        let account = match &mut known.0 {
            // The comparison takes constant time, because a load balancer sends many customers' keys down one
            // connection.
            Some((last, account)) if constant_time_eq(last, credential.as_bytes()) => account,
            slot => {
                let (_, account) = slot.insert((credential.as_bytes().into(), policy.auth.account(credential)?));
                account
            }
        };
        account.owner.proven = account.owner.proven || self.proven.contains(&account.name);
        Some(account.clone())
    }
}
