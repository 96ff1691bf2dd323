//! `auth.lookup`: asking the owner's service whose credential this is.

use std::time::Duration;

use ahash::HashMap;
use compact_str::CompactString;
use http::{Request, StatusCode};
use paceline_core::classify::Account;
use paceline_core::plans::Source;
use paceline_core::policy::Route;
use paceline_core::problem::{Kind, Problem};
use paceline_core::time::{Mono, Span};
use paceline_queue::ycloud::Fields;
use parking_lot::RwLock;
use tokio::sync::Semaphore;

use super::{Exchange, Flights};

const GOOD_FOR: Span = Span::secs(60);
/// For a refusal, and for an old answer while the service is away.
const BRIEFLY: Span = Span::secs(5);
const PATIENCE: Duration = Duration::from_secs(3);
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
    flights: Flights<Option<Answer>>,
    calls: Semaphore,
}

impl Default for Lookups {
    fn default() -> Self {
        Self { tables: RwLock::default(), flights: Flights::default(), calls: Semaphore::new(MAX_CALLS) }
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

impl Exchange<'_> {
    /// Who sent the request.
    pub(super) async fn identify(&self, route: &Route) -> Result<Account, Problem<'static>> {
        let by_digest = self.link.identify(self.policy, route, &self.head.headers)?;
        if self.policy.auth.lookup.is_none() || by_digest.is_anonymous() {
            return Ok(by_digest);
        }
        let (node, digest) = (&self.link.worker.node, &by_digest.name);
        let answer = match node.lookups.last(digest) {
            Some((answer, fresh_until)) if node.turns.now().mono < fresh_until => Some(answer),
            last => {
                Box::pin(node.lookups.flights.share(digest, self.refresh(digest, last.map(|(answer, _)| answer)))).await
            }
        };
        match answer {
            Some(Some(account)) => Ok(account),
            _ if !route.auth => Ok(Account::anonymous()),
            Some(None) => Err(Problem::new(Kind::Unauthorized, "The credential is not known.")),
            None => {
                Err(Problem::new(Kind::Unavailable, "The credential cannot be checked just now.").retry_after(BRIEFLY))
            }
        }
    }

    async fn refresh(&self, digest: &str, last: Option<Answer>) -> Option<Answer> {
        let node = &self.link.worker.node;
        let asked =
            tokio::time::timeout(PATIENCE, self.ask()).await.unwrap_or_else(|_| Err("no answer in time".into()));
        let fresh = asked.inspect_err(|cause| tracing::warn!(cause, "auth.lookup failed")).ok();
        let good_for = if matches!(fresh, Some(Some(_))) { GOOD_FOR } else { BRIEFLY };
        fresh.or(last).inspect(|answer| node.lookups.keep(digest, answer, node.turns.now().mono + good_for))
    }

    async fn ask(&self) -> Result<Answer, String> {
        let (worker, auth) = (&self.link.worker, &self.policy.auth);
        let (Some(pool), Some(url), Some(header)) = (&worker.lookup_pool, &auth.lookup, &auth.header) else {
            return Err("it is not set up".into());
        };
        let request = Request::get(url.path()).header(header, &self.head.headers[header]).body(Default::default());
        let _call = worker.node.lookups.calls.acquire().await;
        let response = pool
            .fetch(request.map_err(|error| error.to_string())?, &self.policy.upstream, || true)
            .await
            .map_err(|failure| failure.cause)?;
        match response.status() {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => return Ok(None),
            status if !status.is_success() => return Err(format!("it answered {status}")),
            _ => {}
        }
        let fields = Fields::of(response.body()).ok_or("its answer is no JSON object")?;
        let name = fields
            .text("account")
            .filter(|name| Account::can_be_called(name))
            .ok_or("its answer has no usable `account`")?;
        let plan = fields.text("plan");
        if plan.as_ref().is_some_and(|plan| !self.policy.plans.contains(plan)) {
            tracing::warn!(?plan, "auth.lookup names a plan that the policy lacks; the base limits apply");
        }
        worker.node.enforcer.plans.write().set(Source::Upstream, "account", &name, plan.as_deref());
        Ok(Some(Account::new(name, true)))
    }
}
