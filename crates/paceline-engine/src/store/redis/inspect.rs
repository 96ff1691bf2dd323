//! Showing and resetting one account's or sender's counters, wherever they were counted.

use std::time::Duration;

use compact_str::CompactString;
use paceline_core::claim::{Claim, QuotaId};
use tokio::sync::oneshot;

use super::connection::with_timeout;
use super::enforcing::OwnedClaim;
use super::inbox::Job;
use super::names::{self, Scope};
use super::{Store, Unreachable};
use crate::store::Counters;

/// A scan goes through all of the store's keys.
const ADMIN_TIMEOUT: Duration = Duration::from_secs(60);

impl Store {
    async fn keys_with(
        &self,
        value: &str,
        wanted: impl Fn(QuotaId, &str) -> bool,
    ) -> Result<Vec<(String, Scope)>, Unreachable> {
        let (connection, pattern) = (self.state().connection.lock().clone(), self.state().names.pattern(value));
        self.is_reachable().then_some(()).ok_or(Unreachable)?;
        let keys = with_timeout(ADMIN_TIMEOUT, connection.scan(&pattern)).await.map_err(|_| Unreachable)?;
        // What is in flight stays so.
        let scope =
            |key: String| names::parse(&key).filter(|(_, holds_leases)| !holds_leases).map(|(scope, _)| (key, scope));
        Ok(keys.into_iter().filter_map(scope).filter(|(_, scope)| wanted(scope.quota, &scope.key)).collect())
    }

    /// The enforced counters that have `value` among their keys' values, and that `wanted` picks.
    pub async fn find(
        &self,
        value: &str,
        wanted: impl Fn(QuotaId, &str) -> bool,
    ) -> Result<Vec<(QuotaId, CompactString)>, Unreachable> {
        let enforced = self.keys_with(value, wanted).await?.into_iter().filter(|(_, scope)| !scope.is_paced);
        let mut found: Vec<_> = enforced.map(|(_, scope)| (scope.quota, scope.key)).collect();
        found.sort_unstable();
        found.dedup();
        Ok(found)
    }

    /// Brings `counters` up to date with the store's for a claim, and charges nothing.
    pub fn look(&self, counters: &Counters, claim: &Claim) -> impl Future<Output = ()> + use<> {
        let (reply, done) = oneshot::channel();
        self.state().inbox.submit(Job::Refresh(OwnedClaim::of(counters, claim), reply));
        async { _ = done.await }
    }

    /// Deletes the usage and the pauses that `wanted` picks, and has the other nodes forget `value` of `key`.
    pub async fn reset(
        &self,
        key: &str,
        value: &str,
        wanted: impl Fn(QuotaId, &str) -> bool,
    ) -> Result<(), Unreachable> {
        let connection = self.state().connection.lock().clone();
        for some in self.keys_with(value, wanted).await?.chunks(500) {
            let delete = redis::cmd("DEL").arg(Vec::from_iter(some.iter().map(|(key, _)| key))).clone();
            with_timeout(ADMIN_TIMEOUT, connection.query::<()>(&delete)).await.map_err(|_| Unreachable)?;
        }
        self.state().refusal_cache.clear();
        self.announce_reset(key, value);
        self.publish().await
    }
}
