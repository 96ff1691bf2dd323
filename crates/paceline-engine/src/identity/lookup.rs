//! This module implements `auth.lookup`, which asks the API owner's service for the account behind a credential.
//!
//! A call for every request would be slow and would overload the service. Results are therefore cached with a TTL,
//! rejections included (negative caching), and concurrent misses for one credential share one call. While the service
//! fails, an expired result is served (stale-if-error).

use ahash::HashMap;
use compact_str::CompactString;
use http::{Request, StatusCode};
use paceline_core::classify::Account;
use paceline_core::plans::PlanSource;
use paceline_core::policy::{Auth, Policy, Route};
use paceline_core::problem::{Problem, ProblemKind};
use paceline_core::request::Fields;
use paceline_core::time::{Mono, Span};
use parking_lot::RwLock;
use tokio::sync::Semaphore;

use super::SingleFlight;
use crate::{Engine, RequestView};

/// How long an account stays fresh in the cache.
const ACCOUNT_TTL: Span = Span::secs(60);
/// How long a rejection stays fresh, and how long a stale result is reused after a failed call.
const SHORT_TTL: Span = Span::secs(5);
/// The timeout of one call. The time spent waiting for a call slot is deducted from the timeout.
const TIMEOUT: Span = Span::secs(3);
/// The most concurrent calls. The bound protects the service from a flood of made-up credentials.
const MAX_CALLS: usize = 128;
/// The size of a cache's newer generation at which its older generation is evicted.
const GENERATION_SIZE: usize = 100_000;

/// The service's result for a credential: the account, or `None` if the service rejected the credential.
type LookupResult = Option<Account>;

#[derive(Clone)]
struct CacheEntry {
    result: LookupResult,
    fresh_until: Mono,
}

/// A bounded cache by the credential's digest: the newer generation, then the older generation.
type Generations = [HashMap<CompactString, CacheEntry>; 2];

/// The cached results of `auth.lookup`, and the calls in flight.
pub(crate) struct LookupCache {
    /// A cache of accounts, then a cache of rejections. The two are separate so that rejections evict no account.
    caches: RwLock<[Generations; 2]>,
    /// The calls in flight. A call yields `None` if the service failed and no stale result exists.
    single_flight: SingleFlight<Option<LookupResult>>,
    call_slots: Semaphore,
}

impl Default for LookupCache {
    fn default() -> Self {
        Self {
            caches: RwLock::default(),
            single_flight: SingleFlight::default(),
            call_slots: Semaphore::new(MAX_CALLS),
        }
    }
}

impl LookupCache {
    /// Returns the entry for `digest`, whether fresh or stale.
    fn get(&self, digest: &str) -> Option<CacheEntry> {
        self.caches.read().iter().flatten().find_map(|generation| generation.get(digest)).cloned()
    }

    fn insert(&self, digest: &str, result: &LookupResult, fresh_until: Mono) {
        let mut caches = self.caches.write();
        for generation in caches.iter_mut().flatten() {
            generation.remove(digest);
        }
        let [accounts, rejections] = &mut *caches;
        let [newer, older] = if result.is_some() { accounts } else { rejections };
        if newer.len() >= GENERATION_SIZE {
            *older = std::mem::take(newer);
        }
        newer.insert(digest.into(), CacheEntry { result: result.clone(), fresh_until });
    }
}

impl Engine {
    /// Finds the account of the request's credential, whose digest is `digest`, in the cache or from the service.
    pub(super) async fn look_up(
        &self,
        policy: &Policy,
        route: &Route,
        digest: &str,
        request: &mut impl RequestView,
    ) -> Result<Account, Problem<'static>> {
        let result = match self.lookup_cache.get(digest) {
            Some(entry) if self.now().mono < entry.fresh_until => Some(entry.result),
            stale => {
                let refresh = self.refresh(policy, digest, stale.map(|entry| entry.result), request);
                self.lookup_cache.single_flight.share(digest, refresh).await
            }
        };
        match result {
            Some(Some(account)) => Ok(account),
            _ if !route.auth => Ok(Account::anonymous()),
            Some(None) => Err(Problem::new(ProblemKind::Unauthorized, "The credential is not known.")),
            None => Err(Problem::new(ProblemKind::Unavailable, "The credential cannot be checked just now.")
                .retry_after(SHORT_TTL)),
        }
    }

    /// Queries the service and caches the result. If the call fails, the `stale` result is cached again, and without a
    /// stale result this method returns `None`.
    async fn refresh(
        &self,
        policy: &Policy,
        digest: &str,
        stale: Option<LookupResult>,
        request: &mut impl RequestView,
    ) -> Option<LookupResult> {
        let (result, ttl) = match self.query_service(policy, request).await {
            Ok(Some(account)) => (Some(account), ACCOUNT_TTL),
            Ok(None) => (None, SHORT_TTL),
            Err(cause) => {
                tracing::warn!(cause, "auth.lookup failed");
                (stale?, SHORT_TTL)
            }
        };
        self.lookup_cache.insert(digest, &result, self.now().mono + ttl);
        Some(result)
    }

    /// Sends the request's credential to the service, and records the plan that the service names. The error describes
    /// the cause of a failure, for the log.
    async fn query_service(&self, policy: &Policy, request: &mut impl RequestView) -> Result<LookupResult, String> {
        let (Some(url), Some(header)) = (&policy.auth.lookup, &policy.auth.header) else {
            return Err("it is not set up".into());
        };
        let call = Request::get(url).header(header, &request.head().headers[header]).body(Default::default());
        let call = call.map_err(|error| error.to_string())?;
        let deadline = self.now().mono + TIMEOUT;
        let _slot = self.lookup_cache.call_slots.acquire().await;
        let timeout = deadline - self.now().mono;
        if timeout == Span::ZERO {
            return Err("too many calls are under way".into());
        }
        let response = request.call_lookup(call, timeout).await?;
        match response.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => return Ok(None),
            status if !status.is_success() => return Err(format!("it answered {status}")),
            _ => {}
        }
        let fields = Fields::of(response.body()).ok_or("its answer is no JSON object")?;
        let name = fields
            .text("account")
            .filter(|name| Auth::is_account_name(name))
            .ok_or("its answer has no usable `account`")?;
        let plan = fields.text("plan");
        if plan.as_ref().is_some_and(|plan| !policy.plans.contains(plan)) {
            tracing::warn!(?plan, "auth.lookup names a plan that the policy lacks; the base limits apply");
        }
        self.plans.write().set(PlanSource::Upstream, "account", &name, plan.as_deref());
        Ok(Some(Account::new(name, true)))
    }
}
