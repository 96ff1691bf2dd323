//! This module does admission control: it finds a request's route, identifies the account, reads the keys and costs,
//! and reserves the quotas.
//!
//! Every front end admits requests through [`Engine::admit`], so a policy means the same on every transport. Admission
//! is all or nothing: a denied request has been charged nothing.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::header::Entry;
use http::request::Parts;
use http::{HeaderMap, HeaderName, Request, Response};
use paceline_core::claim::Claim;
use paceline_core::classify::{Account, Classified, RequestParts};
use paceline_core::plans::{PlanSource, Plans};
use paceline_core::policy::{ACCOUNT, Policy, Route};
use paceline_core::problem::Problem;
use paceline_core::time::{Now, Span};
use parking_lot::RwLock;

use crate::identity::{CredentialCache, LookupCache, ProvenAccounts};
use crate::pacing::Turns;
#[cfg(feature = "redis")]
use crate::store::redis::RedisStore;
use crate::store::{Counters, TakeResult};
use crate::{Clock, Evaluation, Reservation};

static PLAN_HEADER: HeaderName = HeaderName::from_static("paceline-plan");

/// A transport's view of one request, with the I/O that the engine needs to admit the request.
pub trait RequestView {
    /// The method, the path and the headers, as the upstream will see them.
    fn head(&self) -> &Parts;

    /// The IP address of the connection's peer.
    fn peer(&self) -> Option<IpAddr>;

    /// Reads the body, unless the body is larger than `[server] max_body`. The engine calls this method only if the
    /// route needs the body.
    fn read_body(&mut self) -> impl Future<Output = Result<(), Problem<'static>>>;

    /// The body, if the whole body is buffered.
    fn body(&self) -> Option<&[u8]>;

    /// Sends `call` to the service in `auth.lookup`. The error describes the cause of a failure, for the log.
    fn call_lookup(
        &mut self,
        call: Request<Bytes>,
        timeout: Span,
    ) -> impl Future<Output = Result<Response<Bytes>, String>>;

    /// Lends the engine a cache of the last credential. A transport that keeps one cache per connection avoids hashing
    /// the credential of every request.
    fn with_credential_cache<R>(&self, act: impl FnOnce(&mut CredentialCache) -> R) -> R {
        act(&mut CredentialCache::default())
    }

    /// Whether a later layer may add the credential. If so, a request without a known credential is treated as
    /// anonymous instead of being rejected.
    fn may_gain_a_credential(&self) -> bool {
        false
    }
}

/// The reason that a request was not admitted. The request has been charged nothing.
#[allow(clippy::large_enum_variant, reason = "a box would be allocated for every 429")]
pub enum Denial<'p> {
    /// The request is malformed or unauthorised, or could not be checked.
    Rejected {
        /// The request's route, or the policy's route for unmatched requests if routing failed.
        route: &'p Route,
        /// The error to send to the caller.
        problem: Problem<'static>,
    },
    /// A quota refuses the request. [`Evaluation::problem`] gives the error to send to the caller.
    OverQuota(Evaluation<'p>),
}

/// The state that survives a reload of the policy: usage, waiters, plans and what is known of credentials.
pub struct Engine {
    /// The usage of the enforced quotas. With a shared store, these counters are the node's local copy.
    pub counters: Counters,
    /// The scheduler of the paced quotas.
    pub turns: Turns,
    /// The plans that were assigned at run time.
    pub plans: Arc<RwLock<Plans>>,
    /// The store that several nodes share, if there is one.
    #[cfg(feature = "redis")]
    pub store: std::sync::OnceLock<RedisStore>,
    pub(crate) proven: ProvenAccounts,
    pub(crate) lookup_cache: LookupCache,
}

impl Engine {
    /// Creates an engine with no usage, within the bounds that `policy` sets.
    pub fn new(policy: &Policy, clock: Clock) -> Self {
        Self {
            counters: Counters::for_policy(policy, clock.clone()),
            turns: Turns::for_policy(policy, clock),
            plans: Arc::default(),
            #[cfg(feature = "redis")]
            store: Default::default(),
            proven: ProvenAccounts::default(),
            lookup_cache: LookupCache::default(),
        }
    }

    /// Applies the bounds of a new policy. Usage and waiters are kept.
    pub fn set_policy(&self, policy: &Policy) {
        self.counters.set_policy(policy);
        self.turns.with(|scheduler, now| scheduler.set_policy(policy, now));
    }

    /// Keeps enforced usage, paced usage and plans in `store` from now on.
    #[cfg(feature = "redis")]
    pub fn share(&self, store: RedisStore) {
        self.turns.share(store.clone());
        self.store.get_or_init(|| store).share_plans(&self.plans);
    }

    /// The current time on the engine's clock.
    pub fn now(&self) -> Now {
        self.counters.clock().now()
    }

    /// Reserves a request's cost from its route's `enforce` quotas, all or nothing.
    #[allow(clippy::result_large_err, reason = "a reservation is larger still")]
    pub async fn admit<'p>(
        &'p self,
        policy: &'p Policy,
        request: &mut impl RequestView,
    ) -> Result<Reservation<'p>, Denial<'p>> {
        let head = request.head();
        let route = policy.route(&head.method, head.uri.path(), &head.headers);
        let route = route.map_err(|problem| Denial::Rejected { route: policy.unmatched(), problem })?;
        let rejected = |problem| Denial::Rejected { route, problem };

        let account = self.identify(policy, route, request).await.map_err(rejected)?;
        if route.needs_body(&request.head().headers) {
            request.read_body().await.map_err(rejected)?;
        }
        let request_parts =
            RequestParts { head: request.head(), body: request.body(), account: &account, peer: request.peer() };
        let classified = policy.classify(route, request_parts).map_err(rejected)?;

        let claim = self.claim(&classified, &classified.route.enforce);
        let TakeResult { decision, permit, receipt } = self.take(&claim).await.map_err(rejected)?;
        let evaluation = Evaluation { request: classified, account, claim, decision };
        if decision.refused {
            return Err(Denial::OverQuota(evaluation));
        }
        Ok(Reservation::new(self, evaluation, permit, receipt))
    }

    /// Charges `claim` in the shared store if there is one, and otherwise in memory.
    async fn take<'p>(&self, claim: &Claim<'p>) -> Result<TakeResult<'p>, Problem<'static>> {
        #[cfg(feature = "redis")]
        if let Some(store) = self.store.get() {
            // The future is boxed, so that it does not enlarge the future of a request that is decided in memory.
            return Box::pin(store.take(&self.counters, claim)).await.map_err(|_| Problem::store_unavailable());
        }
        Ok(self.counters.take(claim))
    }

    /// Builds a request's claim on some of its route's quotas, under the plans in force.
    pub(crate) fn claim<'p>(&self, request: &Classified<'p>, quotas: &[usize]) -> Claim<'p> {
        static NO_PLANS: LazyLock<Plans> = LazyLock::new(Plans::default);
        // Even a read lock writes to a cache line that all threads share, so the lock is taken only if a plan could
        // apply.
        if quotas.iter().any(|&quota| !request.policy.quotas[quota].plans.is_empty()) {
            request.claim(quotas, &self.plans.read())
        } else {
            request.claim(quotas, &NO_PLANS)
        }
    }

    /// Records that the upstream accepted the credential of `account`, and protects the counters of `claim` from
    /// eviction.
    pub fn protect_counters(&self, account: &Account, claim: &Claim) {
        if account.owner.proven {
            return;
        }
        self.proven.insert(&account.name);
        self.counters.protect_counters(claim);
        #[cfg(feature = "redis")]
        if let Some(store) = self.store.get() {
            store.protect_counters(&self.counters, claim);
        }
    }

    /// Records that the upstream accepted an account's credential.
    pub fn mark_proven(&self, account: &str) {
        self.proven.insert(account);
    }

    /// Whether the upstream has accepted an account's credential, and has not rejected the credential since.
    pub fn is_proven(&self, account: &str) -> bool {
        self.proven.contains(account)
    }

    /// Records that the upstream answered an account's credential with 401, and tells the other nodes.
    pub fn revoke(&self, account: &str) {
        // Only the revocation of a proven credential is announced, because made-up credentials would flood the store.
        if self.revoke_locally(account) {
            #[cfg(feature = "redis")]
            if let Some(store) = self.store.get() {
                store.announce_revoked(account);
            }
        }
    }

    /// Revokes an account's credential on this node only, as when another node has received the 401. Returns whether
    /// the credential had been proven.
    pub fn revoke_locally(&self, account: &str) -> bool {
        self.proven.remove(account)
    }

    /// Applies a response's `Paceline-Plan: sender=high_throughput` header, and removes the header. An empty value, as
    /// in `sender=`, removes the assignment.
    pub fn apply_plan_header(&self, request: &Classified, account: &str, headers: &mut HeaderMap) {
        if !headers.keys().any(|name| name == PLAN_HEADER) {
            return;
        }
        let Entry::Occupied(entry) = headers.entry(&PLAN_HEADER) else { return };
        let (_, lines) = entry.remove_entry_mult();
        for line in lines {
            let pairs = line.to_str().unwrap_or_default().split(',');
            for (key_name, plan) in pairs.filter_map(|pair| pair.split_once('=')) {
                let plan = Some(plan.trim().trim_matches('"')).filter(|plan| !plan.is_empty());
                self.assign_plan(request, account, key_name.trim(), plan);
            }
        }
    }

    /// Assigns `plan` to the request's value of the key `key_name`. A plan that the policy lacks is logged and ignored.
    fn assign_plan(&self, request: &Classified, account: &str, key_name: &str, plan: Option<&str>) {
        let policy = request.policy;
        if plan.is_some_and(|plan| !policy.plans.iter().any(|known| known == plan)) {
            tracing::warn!(?plan, "Paceline-Plan names a plan that the policy lacks");
            return;
        }
        let Some(key) = policy.key(key_name) else { return };
        let value = if key == ACCOUNT { Some(account) } else { request.value(key) };
        let Some(value) = value else { return };
        let has_changed = self.plans.read().get(PlanSource::Upstream, key_name, value) != plan;
        if has_changed {
            self.plans.write().set(PlanSource::Upstream, key_name, value, plan);
        }
    }
}
