//! The admin API's calls that show and reset the counters and pauses of one subject: an account, a sender, or any other
//! value of one of the policy's keys.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use compact_str::CompactString;
use http::StatusCode;
use paceline_core::claim::{Claim, KEY_SEPARATOR, Owner, Part, QuotaId};
use paceline_core::limit::Usage;
use paceline_core::plans::PlanSource;
use paceline_core::policy::{ACCOUNT, ANONYMOUS, Policy};
use paceline_core::request::DIGEST_PREFIX;
use paceline_core::schedule::PausedScope;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::Routes;
use super::error::{AdminError, JsonResult};
use crate::node::Node;
use crate::subject::Subject;

/// The most counters and pauses in a report. An account may have a counter for each of a million recipients.
const MAX_LISTED: usize = 200;

/// The path parameters that name a subject.
#[derive(Deserialize, IntoParams)]
pub(super) struct SubjectPath {
    /// `account`, `client_ip`, or a key of the policy.
    key: String,
    /// An account's name, a phone number, or another value of the key.
    value: String,
}

/// The counters, plan and pauses of one value of a key.
#[derive(Serialize, ToSchema)]
struct UsageReport {
    /// The key's name.
    key: String,
    /// The key's value, in the form that counters use.
    value: String,
    plan: Option<PlanInForce>,
    /// Up to 200 of the counters that have this value in their key.
    counters: Vec<CounterReport>,
    /// Up to 200 of the pauses that have this value in their key.
    pauses: Vec<PauseReport>,
}

/// The plan in force, and where it came from.
#[derive(Serialize, ToSchema)]
struct PlanInForce {
    name: String,
    source: PlanOrigin,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum PlanOrigin {
    Operator,
    Policy,
    Upstream,
}

/// The usage of one quota by one set of key values.
#[derive(Serialize, ToSchema)]
struct CounterReport {
    quota: String,
    /// The value of each key that the quota is counted by.
    keys: BTreeMap<String, String>,
    /// Whether the quota only counts, and never refuses.
    shadow: bool,
    limits: Vec<LimitReport>,
}

/// The usage of one limit.
#[derive(Serialize, ToSchema)]
struct LimitReport {
    /// The limit, in words.
    limit: String,
    /// The most units that can be taken at once.
    size: u32,
    /// The units that are left.
    remaining: u32,
    /// The seconds until the limit resets.
    reset: u64,
}

/// A pause that the upstream has asked for.
#[derive(Serialize, ToSchema)]
pub(super) struct PauseReport {
    quota: String,
    /// The value of each key that the quota is counted by.
    keys: BTreeMap<String, String>,
    /// The seconds that are left of the pause.
    seconds: u64,
}

impl PauseReport {
    pub fn new(policy: &Policy, PausedScope { limit_set, key, time_left }: &PausedScope) -> Self {
        let keys = key_values(policy, limit_set.id, key);
        Self { quota: limit_set.name.to_string(), keys, seconds: time_left.ceil_secs() }
    }
}

impl SubjectPath {
    /// Finds the key in the policy, and rewrites the value in the form that counters use.
    pub fn resolve(&self, node: &Node) -> Result<Subject, AdminError> {
        let policy = node.policy.load_full();
        let Some(key) = policy.key(&self.key) else {
            let names = policy.keys.iter().map(|key| key.name.as_str()).collect::<Vec<_>>().join(", ");
            let detail = format!("There is no key {:?}. The keys are {names}.", self.key);
            return Err(AdminError::new(StatusCode::NOT_FOUND, detail));
        };
        let value = policy.keys[key].canonical(&self.value);
        if key == ACCOUNT {
            check_account(&policy, &value)?;
        }
        Ok(Subject::new(policy, key, value))
    }
}

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(show_usage, reset_usage))
}

/// Refuses a name that no account can have under the policy.
pub(super) fn check_account(policy: &Policy, name: &str) -> Result<(), AdminError> {
    let is_digest = name
        .strip_prefix(DIGEST_PREFIX)
        .is_some_and(|digits| digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let is_account = if policy.auth.accounts.is_empty() {
        policy.auth.lookup.is_some() || is_digest
    } else {
        policy.auth.accounts.values().any(|account| account == name)
    };
    if !is_account && name != ANONYMOUS {
        // The error does not repeat the name, because the operator may have typed a credential in its place.
        let form = "An account is called by its name or, where it has none, key_ and the first 32 hex digits of its key's SHA-256.";
        return Err(AdminError::new(StatusCode::NOT_FOUND, format!("There is no such account. {form}")));
    }
    Ok(())
}

/// Splits a counter's joined key into the values of its quota's keys, by name.
pub(super) fn key_values(policy: &Policy, id: QuotaId, joined: &str) -> BTreeMap<String, String> {
    let per = policy.quotas.iter().find(|quota| quota.base.id == id).into_iter().flat_map(|quota| &quota.per);
    per.zip(joined.split(KEY_SEPARATOR)).map(|(&key, value)| (policy.keys[key].name.clone(), value.into())).collect()
}

/// Runs a scan of the counters off the listener's thread, so that the probes are answered meanwhile.
async fn scan_in_background<T: Send + 'static>(scan: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(scan).await.expect("a scan does not panic")
}

/// Shows counters, plan and pauses, and charges nothing.
#[utoipa::path(get, path = "/api/usage/{key}/{value}", params(SubjectPath), responses(
    (status = OK, description = "The usage.", body = UsageReport),
))]
async fn show_usage(State(node): State<Arc<Node>>, Path(path): Path<SubjectPath>) -> JsonResult<UsageReport> {
    let subject = path.resolve(&node)?;
    // The report is made from this node's copy of the counters, so the copy is first refreshed from the shared store.
    if let Some(store) = node.engine.store.get() {
        let found = store.find(&subject.value, |id, joined| subject.has(id, joined)).await?;
        let start_refresh = |(id, key): (QuotaId, CompactString)| {
            let limit_set = subject.limit_set(id, &key, &node.engine.plans.read())?;
            let claim = Claim::single(Owner::named(&subject.value, true), Part::new(limit_set, key, 1));
            Some(store.refresh(&node.engine.counters, &claim))
        };
        let refreshes: Vec<_> = found.into_iter().take(MAX_LISTED).filter_map(start_refresh).collect();
        for refresh in refreshes {
            refresh.await;
        }
    }
    Ok(Json(scan_in_background(move || report(&node, &subject)).await))
}

/// Resets counters and pauses, and takes back any plan that was given while the gateway ran.
#[utoipa::path(delete, path = "/api/usage/{key}/{value}", params(SubjectPath), responses(
    (status = OK, description = "The usage after the reset.", body = UsageReport),
))]
async fn reset_usage(State(node): State<Arc<Node>>, Path(path): Path<SubjectPath>) -> JsonResult<UsageReport> {
    let subject = path.resolve(&node)?;
    for source in [PlanSource::Operator, PlanSource::Upstream] {
        node.engine.plans.write().set(source, subject.key_name(), &subject.value, None);
    }
    if let Some(store) = node.engine.store.get() {
        for value in subject.values() {
            store.reset(subject.key_name(), value, |id, joined| subject.has(id, joined)).await?;
        }
    }
    let reset_locally = {
        let node = node.clone();
        move || {
            node.reset_subject(&subject);
            (report(&node, &subject), subject)
        }
    };
    let (report, subject) = scan_in_background(reset_locally).await;
    node.release_messages(&subject).await?;
    // The change is saved before the answer, so that a crash cannot bring back a pause that was lifted.
    node.saves.save_now().await?;
    Ok(Json(report))
}

/// Scans this node's counters and pauses for those of `subject`.
fn report(node: &Node, subject: &Subject) -> UsageReport {
    let policy = &subject.policy;
    let now = node.engine.now();
    let counters = node.engine.counters.find(|id, joined| subject.has(id, joined), MAX_LISTED);
    let pauses = node.engine.turns.paused();
    let pauses = pauses.iter().filter(|paused| subject.has(paused.limit_set.id, &paused.key)).take(MAX_LISTED);
    let plans = node.engine.plans.read();
    let report_counter = |(id, joined, mut usage): (QuotaId, CompactString, Usage)| {
        let limit_set = subject.limit_set(id, &joined, &plans)?;
        usage.advance(&limit_set.limits, now);
        let limits = limit_set.limits.iter().zip(usage.counters()).map(|(limit, counter)| LimitReport {
            limit: limit.to_string(),
            size: limit.burst(),
            remaining: counter.remaining(limit),
            reset: counter.reset(limit, now.mono).ceil_secs(),
        });
        Some(CounterReport {
            quota: limit_set.name.to_string(),
            keys: key_values(policy, id, &joined),
            shadow: limit_set.shadow,
            limits: limits.collect(),
        })
    };
    let plan = policy.plan(subject.key, &subject.value, &plans).map(|(name, source)| PlanInForce {
        name: name.to_string(),
        source: match source {
            Some(PlanSource::Operator) => PlanOrigin::Operator,
            Some(PlanSource::Upstream) => PlanOrigin::Upstream,
            None => PlanOrigin::Policy,
        },
    });
    UsageReport {
        key: subject.key_name().into(),
        value: subject.value.to_string(),
        plan,
        counters: counters.into_iter().filter_map(report_counter).collect(),
        pauses: pauses.map(|paused| PauseReport::new(policy, paused)).collect(),
    }
}
