//! `auth.lookup`: asking the owner's service whose credential this is.

use ahash::HashMap;
use compact_str::CompactString;
use http::{Request, StatusCode};
use paceline_core::classify::Account;
use paceline_core::plans::Source;
use paceline_core::policy::{Auth, Policy, Route};
use paceline_core::problem::{Problem, ProblemKind};
use paceline_core::request::Fields;
use paceline_core::time::{Mono, Span};
use parking_lot::RwLock;
use tokio::sync::Semaphore;

use super::SingleFlight;
use crate::{Engine, RequestView};

const ACCOUNT_TTL: Span = Span::secs(60);
/// For a refusal, and for an old answer while the service is away.
const SHORT_TTL: Span = Span::secs(5);
const TIMEOUT: Span = Span::secs(3);
/// So that a flood of junk keys is not passed on to the service whole.
const MAX_CALLS: usize = 128;
/// When a table's newer generation reaches this, its older one is forgotten.
const GENERATION_SIZE: usize = 100_000;

/// `None` is a refusal.
type LookupResult = Option<Account>;
type Generations = [HashMap<CompactString, (LookupResult, Mono)>; 2];

pub(crate) struct LookupCache {
    /// Answers by the credential's digest, and until when each is fresh. Refusals are apart, and push no account out.
    caches: RwLock<[Generations; 2]>,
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
    fn get(&self, digest: &str) -> Option<(LookupResult, Mono)> {
        self.caches.read().iter().flatten().find_map(|generation| generation.get(digest)).cloned()
    }

    fn insert(&self, digest: &str, answer: &LookupResult, until: Mono) {
        let mut caches = self.caches.write();
        caches.iter_mut().flatten().for_each(|generation| _ = generation.remove(digest));
        let [newer, older] = &mut caches[usize::from(answer.is_none())];
        if newer.len() >= GENERATION_SIZE {
            *older = std::mem::take(newer);
        }
        newer.insert(digest.into(), (answer.clone(), until));
    }
}

impl Engine {
    /// The account of the request's credential, whose digest is `digest`.
    pub(super) async fn look_up(
        &self,
        policy: &Policy,
        route: &Route,
        digest: &str,
        request: &mut impl RequestView,
    ) -> Result<Account, Problem<'static>> {
        let answer = match self.lookup_cache.get(digest) {
            Some((answer, fresh_until)) if self.now().mono < fresh_until => Some(answer),
            stale => {
                let refresh = self.refresh(policy, digest, stale.map(|(answer, _)| answer), request);
                self.lookup_cache.single_flight.share(digest, refresh).await
            }
        };
        match answer {
            Some(Some(account)) => Ok(account),
            _ if !route.auth => Ok(Account::anonymous()),
            Some(None) => Err(Problem::new(ProblemKind::Unauthorized, "The credential is not known.")),
            None => Err(Problem::new(ProblemKind::Unavailable, "The credential cannot be checked just now.")
                .retry_after(SHORT_TTL)),
        }
    }

    /// Asks the service. While that is away, the `stale` answer stands.
    async fn refresh(
        &self,
        policy: &Policy,
        digest: &str,
        stale: Option<LookupResult>,
        request: &mut impl RequestView,
    ) -> Option<LookupResult> {
        let (answer, ttl) = match self.query_service(policy, request).await {
            Ok(Some(account)) => (Some(account), ACCOUNT_TTL),
            Ok(None) => (None, SHORT_TTL),
            Err(cause) => {
                tracing::warn!(cause, "auth.lookup failed");
                (stale?, SHORT_TTL)
            }
        };
        self.lookup_cache.insert(digest, &answer, self.now().mono + ttl);
        Some(answer)
    }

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
        self.plans.write().set(Source::Upstream, "account", &name, plan.as_deref());
        Ok(Some(Account::new(name, true)))
    }
}
