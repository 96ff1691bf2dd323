//! Finds and resets the counters of one account or sender, for the admin API.
//!
//! Any node may have counted them, so this node's replica is not enough, and the keys are found with `SCAN`. Scans and
//! deletions bypass the batch worker, so that they do not hold claims up.

use std::time::Duration;

use compact_str::CompactString;
use paceline_core::claim::{Claim, QuotaId};
use tokio::sync::oneshot;

use super::connection::with_timeout;
use super::inbox::Job;
use super::names::{self, ParsedKey, Scope};
use super::owned_claim::OwnedClaim;
use super::{RedisStore, Unreachable};
use crate::store::Counters;

/// The timeout for a scan or a deletion. It is long, because a scan visits every key in Redis.
const ADMIN_TIMEOUT: Duration = Duration::from_secs(60);

impl RedisStore {
    /// Returns the name and scope of each key that contains `value` and that `wanted` selects, apart from leases.
    async fn keys_with(
        &self,
        value: &str,
        wanted: impl Fn(QuotaId, &str) -> bool,
    ) -> Result<Vec<(String, Scope)>, Unreachable> {
        let connection = self.state().connection.lock().clone();
        let pattern = self.state().names.pattern(value);
        if !self.is_reachable() {
            return Err(Unreachable);
        }
        let keys = with_timeout(ADMIN_TIMEOUT, connection.scan(&pattern)).await.map_err(|_| Unreachable)?;
        let mut found = Vec::new();
        for key in keys {
            // Leases are left out, because a reset does not end the requests that are in flight.
            if let Some(ParsedKey { scope, holds_leases: false }) = names::parse(&key)
                && wanted(scope.quota, &scope.key)
            {
                found.push((key, scope));
            }
        }
        Ok(found)
    }

    /// Returns the enforced counters that have `value` among their keys' values, and that `wanted` selects.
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

    /// Brings `counters` up to date with Redis for a claim's keys, and charges nothing.
    pub fn refresh(&self, counters: &Counters, claim: &Claim) -> impl Future<Output = ()> + use<> {
        let (reply, done) = oneshot::channel();
        self.state().inbox.submit(Job::Refresh(OwnedClaim::of(counters, claim), reply));
        async { _ = done.await }
    }

    /// Deletes the usage and the pauses that `wanted` selects, and tells the other nodes to reset `value` of `key` too.
    pub async fn reset(
        &self,
        key: &str,
        value: &str,
        wanted: impl Fn(QuotaId, &str) -> bool,
    ) -> Result<(), Unreachable> {
        let connection = self.state().connection.lock().clone();
        for chunk in self.keys_with(value, wanted).await?.chunks(500) {
            let delete = redis::cmd("DEL").arg(Vec::from_iter(chunk.iter().map(|(key, _)| key))).clone();
            with_timeout(ADMIN_TIMEOUT, connection.query::<()>(&delete)).await.map_err(|_| Unreachable)?;
        }
        self.state().refusal_cache.clear();
        self.announce_reset(key, value);
        self.publish().await
    }
}
