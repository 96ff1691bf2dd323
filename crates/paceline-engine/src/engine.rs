//! Admitting a request: find its route, identify its account, read its keys and costs, and reserve its quotas.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::header::Entry;
use http::request::Parts;
use http::{HeaderMap, HeaderName, Request, Response};
use paceline_core::claim::Claim;
use paceline_core::classify::{Account, Classified, Facts};
use paceline_core::plans::{Plans, Source};
use paceline_core::policy::{ACCOUNT, Policy, Route};
use paceline_core::problem::Problem;
use paceline_core::time::{Now, Span};
use parking_lot::RwLock;

use crate::identity::{KnownCaller, LookupCache, ProvenAccounts};
use crate::pacing::Turns;
#[cfg(feature = "redis")]
use crate::store::redis::Store;
use crate::store::{Counters, Taken};
use crate::{Clock, Evaluation, Reservation};

static PLAN_HEADER: HeaderName = HeaderName::from_static("paceline-plan");

/// What the engine needs of a request, and of the transport that it came by.
pub trait RequestView {
    /// The method, the path and the headers, as the upstream will see them.
    fn head(&self) -> &Parts;

    /// The other end of the connection.
    fn peer(&self) -> Option<IpAddr>;

    /// Reads the body, unless it is over `[server] max_body`. This is called only if the route needs the body.
    fn read_body(&mut self) -> impl Future<Output = Result<(), Problem<'static>>>;

    /// The body, if all of it is in hand.
    fn body(&self) -> Option<&[u8]>;

    /// Makes a call to the service in `auth.lookup`. The error is its cause, for the log.
    fn call_lookup(
        &mut self,
        call: Request<Bytes>,
        timeout: Span,
    ) -> impl Future<Output = Result<Response<Bytes>, String>>;

    /// Lends the engine a cache of the last credential. One for each connection saves a digest for each request.
    fn with_known_caller<R>(&self, act: impl FnOnce(&mut KnownCaller) -> R) -> R {
        act(&mut KnownCaller::default())
    }

    /// Whether the credential may be added further on, so that a request without a known one is anonymous and not refused.
    fn may_gain_a_credential(&self) -> bool {
        false
    }
}

/// Why a request may not go. It has been charged nothing.
#[allow(clippy::large_enum_variant, reason = "a box would be allocated for every 429")]
pub enum Denial<'p> {
    /// The request is malformed or unauthorised, or could not be checked.
    Rejected {
        /// Its route, as far as that is known.
        route: &'p Route,
        /// The answer for its caller.
        problem: Problem<'static>,
    },
    /// A quota refuses it. [`Evaluation::problem`] has the answer for its caller.
    OverQuota(Evaluation<'p>),
}

/// All the state that outlives any one policy.
pub struct Engine {
    /// The usage of the enforced quotas. With a shared store, this is the node's copy of it.
    pub counters: Counters,
    /// The scheduler of the paced quotas.
    pub turns: Turns,
    /// The plans given out while running.
    pub plans: Arc<RwLock<Plans>>,
    /// The store that several nodes share, if there is one.
    #[cfg(feature = "redis")]
    pub store: std::sync::OnceLock<Store>,
    pub(crate) proven: ProvenAccounts,
    pub(crate) lookup_cache: LookupCache,
}

impl Engine {
    /// An engine with nothing counted, within the bounds of `policy`.
    pub fn new(policy: &Policy, clock: Clock) -> Self {
        Self {
            counters: Counters::under(policy, clock.clone()),
            turns: Turns::under(policy, clock),
            plans: Arc::default(),
            #[cfg(feature = "redis")]
            store: Default::default(),
            proven: ProvenAccounts::default(),
            lookup_cache: LookupCache::default(),
        }
    }

    /// Takes the bounds of another policy. Usage and waiters stay.
    pub fn set_policy(&self, policy: &Policy) {
        self.counters.set_policy(policy);
        self.turns.with(|scheduler, now| scheduler.set_policy(policy, now));
    }

    /// Counts, paces and keeps the plans in `store` from now on.
    #[cfg(feature = "redis")]
    pub fn share(&self, store: Store) {
        self.turns.share(store.clone());
        self.store.get_or_init(|| store).share_plans(&self.plans);
    }

    /// The time.
    pub fn now(&self) -> Now {
        self.counters.clock().now()
    }

    /// Reserves what a request costs of its route's `enforce` quotas, all or nothing.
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
        let facts = Facts { head: request.head(), body: request.body(), account: &account, peer: request.peer() };
        let classified = policy.classify(route, facts).map_err(rejected)?;

        let claim = self.claim(&classified, &classified.route.enforce);
        let Taken { decision, permit, receipt } = self.take(&claim).await.map_err(rejected)?;
        let evaluation = Evaluation { request: classified, account, claim, decision };
        if decision.refused {
            return Err(Denial::OverQuota(evaluation));
        }
        Ok(Reservation::new(self, evaluation, permit, receipt))
    }

    async fn take<'p>(&self, claim: &Claim<'p>) -> Result<Taken<'p>, Problem<'static>> {
        #[cfg(feature = "redis")]
        if let Some(store) = self.store.get() {
            // Boxed, so that a request that is decided in memory does not carry the room for it.
            return Box::pin(store.take(&self.counters, claim)).await.map_err(|_| Problem::counters_away());
        }
        Ok(self.counters.take(claim))
    }

    /// A request's claim on some of its route's quotas, under the plans in force.
    pub(crate) fn claim<'p>(&self, request: &Classified<'p>, quotas: &[usize]) -> Claim<'p> {
        static NO_PLANS: LazyLock<Plans> = LazyLock::new(Plans::default);
        // Every thread would write to the plans' lock, so it is taken only if a plan could apply.
        if quotas.iter().any(|&quota| !request.policy.quotas[quota].plans.is_empty()) {
            request.claim(quotas, &self.plans.read())
        } else {
            request.claim(quotas, &NO_PLANS)
        }
    }

    /// Notes that the upstream accepted the credential of the account that made `claim`.
    pub fn vouch(&self, account: &Account, claim: &Claim) {
        if account.owner.proven {
            return;
        }
        self.proven.insert(&account.name);
        self.counters.vouch(claim);
        #[cfg(feature = "redis")]
        if let Some(store) = self.store.get() {
            store.vouch(&self.counters, claim);
        }
    }

    /// Notes that the upstream accepted an account's credential.
    pub fn prove(&self, account: &str) {
        self.proven.insert(account);
    }

    /// Whether the upstream has accepted an account's credential, and not refused it since.
    pub fn is_proven(&self, account: &str) -> bool {
        self.proven.contains(account)
    }

    /// Notes that the upstream answered an account's credential with 401.
    pub fn revoke(&self, account: &str) {
        // Only then, because junk keys would flood the store.
        if self.revoke_here(account) {
            #[cfg(feature = "redis")]
            self.store.get().inspect(|store| store.announce_revoked(account));
        }
    }

    /// The same, when another node has had the 401. Returns whether the credential was known to be good.
    pub fn revoke_here(&self, account: &str) -> bool {
        self.proven.remove(account)
    }

    /// Follows an answer's `Paceline-Plan: sender=high_throughput`, and removes it. `sender=` takes the plan back.
    pub fn take_plan(&self, request: &Classified, account: &str, headers: &mut HeaderMap) {
        if !headers.keys().any(|name| name == PLAN_HEADER) {
            return;
        }
        let Entry::Occupied(lines) = headers.entry(&PLAN_HEADER) else { return };
        for line in lines.remove_entry_mult().1 {
            for (name, plan) in line.to_str().unwrap_or_default().split(',').filter_map(|pair| pair.split_once('=')) {
                let (name, plan, policy) =
                    (name.trim(), Some(plan.trim().trim_matches('"')).filter(|plan| !plan.is_empty()), request.policy);
                let value =
                    policy.key(name).and_then(|key| if key == ACCOUNT { Some(account) } else { request.value(key) });
                let is_news = |value: &&str| self.plans.read().get(Source::Upstream, name, value) != plan;
                match value.filter(is_news) {
                    _ if plan.is_some_and(|plan| !policy.plans.iter().any(|known| known == plan)) => {
                        tracing::warn!(?plan, "Paceline-Plan names a plan that the policy lacks");
                    }
                    Some(value) => {
                        self.plans.write().set(Source::Upstream, name, value, plan);
                    }
                    None => {}
                }
            }
        }
    }
}
