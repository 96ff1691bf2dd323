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

const GOOD_FOR: Span = Span::secs(60);
/// For a refusal, and for an old answer while the service is away.
const BRIEFLY: Span = Span::secs(5);
const TIMEOUT: Span = Span::secs(3);
/// So that a flood of junk keys is not passed on to the service whole.
const MAX_CALLS: usize = 128;
/// When a table's newer generation reaches this, its older one is forgotten.
const GENERATION: usize = 100_000;

/// `None` is a refusal.
type Answer = Option<Account>;
type Generations = [HashMap<CompactString, (Answer, Mono)>; 2];

pub(crate) struct Lookups {
    /// Answers by the credential's digest, and until when each is fresh. Refusals are apart, and push no account out.
    tables: RwLock<[Generations; 2]>,
    flights: SingleFlight<Option<Answer>>,
    calls: Semaphore,
}

impl Default for Lookups {
    fn default() -> Self {
        Self { tables: RwLock::default(), flights: SingleFlight::default(), calls: Semaphore::new(MAX_CALLS) }
    }
}

impl Lookups {
    fn last(&self, digest: &str) -> Option<(Answer, Mono)> {
        self.tables.read().iter().flatten().find_map(|table| table.get(digest)).cloned()
    }

    fn keep(&self, digest: &str, answer: &Answer, until: Mono) {
        let mut tables = self.tables.write();
        tables.iter_mut().flatten().for_each(|table| _ = table.remove(digest));
        let [newer, older] = &mut tables[usize::from(answer.is_none())];
        if newer.len() >= GENERATION {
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
        let answer = match self.lookups.last(digest) {
            Some((answer, fresh_until)) if self.now().mono < fresh_until => Some(answer),
            stale => {
                let refresh = self.refresh(policy, digest, stale.map(|(answer, _)| answer), request);
                self.lookups.flights.share(digest, refresh).await
            }
        };
        match answer {
            Some(Some(account)) => Ok(account),
            _ if !route.auth => Ok(Account::anonymous()),
            Some(None) => Err(Problem::new(ProblemKind::Unauthorized, "The credential is not known.")),
            None => Err(Problem::new(ProblemKind::Unavailable, "The credential cannot be checked just now.")
                .retry_after(BRIEFLY)),
        }
    }

    /// Asks the service. While that is away, the `stale` answer stands.
    async fn refresh(
        &self,
        policy: &Policy,
        digest: &str,
        stale: Option<Answer>,
        request: &mut impl RequestView,
    ) -> Option<Answer> {
        let (answer, good_for) = match self.ask(policy, request).await {
            Ok(Some(account)) => (Some(account), GOOD_FOR),
            Ok(None) => (None, BRIEFLY),
            Err(cause) => {
                tracing::warn!(cause, "auth.lookup failed");
                (stale?, BRIEFLY)
            }
        };
        self.lookups.keep(digest, &answer, self.now().mono + good_for);
        Some(answer)
    }

    async fn ask(&self, policy: &Policy, request: &mut impl RequestView) -> Result<Answer, String> {
        let (Some(url), Some(header)) = (&policy.auth.lookup, &policy.auth.header) else {
            return Err("it is not set up".into());
        };
        let call = Request::get(url).header(header, &request.head().headers[header]).body(Default::default());
        let call = call.map_err(|error| error.to_string())?;
        let deadline = self.now().mono + TIMEOUT;
        let _slot = self.lookups.calls.acquire().await;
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
