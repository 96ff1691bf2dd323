//! The first two steps of a request's way under a policy, shared by the gateway and the tower layer: classify it,
//! then enforce its route's quotas.

use std::net::IpAddr;
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, Entry};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue};
use paceline_core::claim::Claim;
use paceline_core::classify::{Account, Classified, Facts};
use paceline_core::decision::{Decision, Standing};
use paceline_core::headers;
use paceline_core::plans::{Plans, Source};
use paceline_core::policy::{ACCOUNT, Policy, Route};
use paceline_core::problem::{Kind, Problem};
use parking_lot::RwLock;
use smallvec::SmallVec;

use crate::Body;
use crate::counters::{Counters, Permit};
use crate::proven::Proven;

static PLAN_HEADER: HeaderName = HeaderName::from_static("paceline-plan");

/// The state that outlives any one policy.
pub struct Enforcer {
    /// The usage.
    pub counters: Counters,
    /// The plans given out while running.
    pub plans: Arc<RwLock<Plans>>,
    /// With a store, `counters` are this node's copy of it.
    #[cfg(feature = "redis")]
    pub store: std::sync::OnceLock<crate::redis::Store>,
    proven: Proven,
}

/// The last credential on a connection and its account, which saves a digest for each request.
#[derive(Default)]
pub struct KnownCaller(Option<(Box<[u8]>, Account)>);

/// A request's claim, and what became of it.
pub struct Enforced<'p> {
    /// The claim on the route's `enforce` quotas.
    pub claim: Claim<'p>,
    /// The counters' answer.
    pub decision: Decision<'p>,
    /// Its units in flight.
    pub permit: Option<Permit>,
}

impl Enforced<'_> {
    /// Whether its key had been used before.
    pub fn is_repeat(&self) -> bool {
        let is_used =
            |standing: Standing| standing.remaining.saturating_add(self.claim.cost) < standing.limit().burst();
        self.decision.refused || self.decision.standing.is_some_and(is_used)
    }
}

impl Enforcer {
    /// An enforcer on `counters`.
    pub fn new(counters: Counters) -> Self {
        Self {
            counters,
            plans: Arc::default(),
            #[cfg(feature = "redis")]
            store: Default::default(),
            proven: Proven::default(),
        }
    }

    /// Counts in `store` from now on, and keeps the plans there.
    #[cfg(feature = "redis")]
    pub fn share(&self, store: crate::redis::Store) {
        self.store.get_or_init(|| store).share_plans(&self.plans);
    }

    /// Who sent a request. `known` must not outlive the policy.
    pub fn identify(
        &self,
        policy: &Policy,
        route: &Route,
        headers: &HeaderMap,
        known: &mut KnownCaller,
    ) -> Result<Account, Problem<'static>> {
        policy.auth.identify(route, headers, |credential: &HeaderValue| {
            let account = match &mut known.0 {
                Some((last, account)) if same_secret(last, credential.as_bytes()) => account,
                slot => &mut slot.insert((credential.as_bytes().into(), policy.auth.account(credential)?)).1,
            };
            account.owner.proven = account.owner.proven || self.proven.contains(&account.name);
            Some(account.clone())
        })
    }

    /// Reads the route's keys. If one is in the body, that must have been read up to `max_body`.
    pub fn classify<'p>(
        policy: &'p Policy,
        route: &'p Route,
        head: &Parts,
        body: &Body<impl http_body::Body>,
        account: &Account,
        peer: Option<IpAddr>,
    ) -> Result<Classified<'p>, Problem<'static>> {
        route.or_without_shadow_keys(|route| {
            let body = if route.reads_body() { &Self::body_to_read(policy, head, body)?[..] } else { &[][..] };
            policy.classify(route, Facts { head, body, account, peer })
        })
    }

    /// The bytes of a body that must be understood, not just passed on.
    pub fn body_to_read<'b>(
        policy: &Policy,
        head: &Parts,
        body: &'b Body<impl http_body::Body>,
    ) -> Result<&'b Bytes, Problem<'static>> {
        if head.headers.get_all(CONTENT_ENCODING).iter().any(|name| !name.as_bytes().eq_ignore_ascii_case(b"identity"))
        {
            return Err(Problem::new(Kind::UnsupportedEncoding, "This route cannot take a compressed body."));
        }
        let limit = policy.server.max_body;
        let too_large = || Problem::new(Kind::TooLarge, format!("This route takes a body of at most {limit} bytes."));
        body.whole().ok_or_else(too_large)
    }

    /// Takes the request's claim on its route's `enforce` quotas.
    pub async fn enforce<'p>(&self, request: &Classified<'p>) -> Result<Enforced<'p>, Problem<'static>> {
        let claim = claim(request, &request.route.enforce, &self.plans);
        #[cfg(feature = "redis")]
        if let Some(store) = self.store.get() {
            let taken = Box::pin(store.take(&self.counters, &claim)).await;
            return taken
                .map(|(decision, permit)| Enforced { claim, decision, permit })
                .map_err(|_| Problem::counters_away());
        }
        let (decision, permit) = self.counters.take(&claim);
        Ok(Enforced { claim, decision, permit })
    }

    /// Notes that the upstream accepted the credential of the account that made `claim`.
    pub fn vouch(&self, account: &Account, claim: &Claim) {
        if !account.owner.proven {
            self.proven.insert(&account.name);
            self.counters.vouch(claim);
            #[cfg(feature = "redis")]
            self.store.get().inspect(|store| store.vouch(&self.counters, claim));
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

    /// Adds the rate-limit headers to a response's.
    pub fn write_headers(&self, policy: &Policy, enforced: &Enforced, headers: &mut HeaderMap) {
        let quotas: SmallVec<[_; 4]> = enforced.claim.parts.iter().map(|part| &**part.allowance).collect();
        let now = || self.counters.clock().now().wall;
        headers::write(headers, policy.responses.headers, &quotas, &enforced.decision, now);
    }
}

/// The claim on some of a route's quotas. Every thread would write to the plans' lock, so it is taken only if it matters.
pub(crate) fn claim<'p>(request: &Classified<'p>, quotas: &[usize], plans: &RwLock<Plans>) -> Claim<'p> {
    static NONE: LazyLock<Plans> = LazyLock::new(Plans::default);
    match quotas.iter().any(|&quota| !request.policy.quotas[quota].plans.is_empty()) {
        true => request.claim(quotas, &plans.read()),
        false => request.claim(quotas, &NONE),
    }
}

/// In constant time, because a load balancer sends many customers' keys down one connection.
fn same_secret(a: &[u8], b: &[u8]) -> bool {
    constant_time_eq::constant_time_eq(a, b)
}
