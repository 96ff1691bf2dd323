//! The admin API's calls on one account or sender: its usage, its pauses and its plan.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::routing::{get, put};
use axum::{Json, Router};
use bytes::Bytes;
use compact_str::CompactString;
use http::StatusCode;
use paceline_core::claim::{Claim, KEY_SEPARATOR, LimitSet, Owner, Part, QuotaId};
use paceline_core::limit::Usage;
use paceline_core::plans::Source;
use paceline_core::policy::ACCOUNT;
use paceline_core::policy::Policy;
use paceline_core::request::DIGEST_PREFIX;
use paceline_core::time::Span;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{AdminError, Answer, parse};
use crate::node::Node;
use crate::subject::Subject;

/// An account may have a counter for each of a million recipients.
const MAX_LISTED: usize = 200;

type Named = Path<(String, String)>;

pub(super) fn routes() -> Router<Arc<Node>> {
    Router::new().route("/api/usage/{key}/{value}", get(show).delete(reset)).route(
        "/api/plans/{key}/{value}",
        put(give_plan).delete(async |node: State<_>, named| set_plan(&node, named, None).await),
    )
}

/// The key, and its value as counters have it.
fn subject(node: &Node, Path((name, value)): Named) -> Result<Subject, AdminError> {
    let policy = node.policy.load_full();
    let names = || policy.keys.iter().map(|key| key.name.as_str()).collect::<Vec<_>>().join(", ");
    let key = policy.key(&name).ok_or_else(|| {
        AdminError::new(StatusCode::NOT_FOUND, format!("There is no key {name:?}. The keys are {}.", names()))
    })?;
    let value = policy.keys[key].canonical(&value);
    if key == ACCOUNT {
        check_account(&policy, &value)?;
    }
    Ok(Subject::new(policy, key, value))
}

/// Refuses a name that no account can have under the policy.
pub(super) fn check_account(policy: &Policy, value: &str) -> Result<(), AdminError> {
    let is_digest = value
        .strip_prefix(DIGEST_PREFIX)
        .is_some_and(|digits| digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let is_account = match policy.auth.accounts.is_empty() {
        true => policy.auth.lookup.is_some() || is_digest,
        false => policy.auth.accounts.values().any(|name| name == value),
    };
    if !is_account && value != paceline_core::policy::ANONYMOUS {
        // Not repeated, because it may well be a credential.
        let form = "An account is called by its name or, where it has none, key_ and the first 32 hex digits of its key's SHA-256.";
        return Err(AdminError::new(StatusCode::NOT_FOUND, format!("There is no such account. {form}")));
    }
    Ok(())
}

/// A counter's key, as the names and values of its quota's keys.
pub(super) fn keys_of(policy: &Policy, id: QuotaId, joined: &str) -> Map<String, Value> {
    let per = policy.quotas.iter().find(|quota| quota.base.id == id).into_iter().flat_map(|quota| &quota.per);
    per.zip(joined.split(KEY_SEPARATOR)).map(|(&key, value)| (policy.keys[key].name.clone(), value.into())).collect()
}

pub(super) fn pause(policy: &Policy, (limit_set, key, left): &(Arc<LimitSet>, CompactString, Span)) -> Value {
    json!({ "quota": limit_set.name, "keys": keys_of(policy, limit_set.id, key), "seconds": left.ceil_secs() })
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("it does not panic")
}

async fn show(State(node): State<Arc<Node>>, named: Named) -> Answer {
    let subject = subject(&node, named)?;
    if let Some(store) = node.engine.store.get() {
        let found = store.find(&subject.value, |id, joined| subject.has(id, joined)).await?;
        let look = |(id, key): (QuotaId, CompactString)| {
            let limit_set = subject.limit_set(id, &key, &node.engine.plans.read())?;
            let claim = Claim::single(Owner::named(&subject.value, true), Part::new(limit_set, key, 1));
            Some(store.look(&node.engine.counters, &claim))
        };
        for look in found.into_iter().take(MAX_LISTED).filter_map(look).collect::<Vec<_>>() {
            look.await;
        }
    }
    Ok(Json(blocking(move || usage(&node, &subject)).await))
}

fn usage(node: &Node, subject: &Subject) -> Value {
    let (policy, now) = (&subject.policy, node.engine.now());
    let found = node.engine.counters.find(|id, joined| subject.has(id, joined), MAX_LISTED);
    let pauses = node.engine.turns.paused(|_, _| false);
    let pauses = pauses.iter().filter(|(limit_set, joined, _)| subject.has(limit_set.id, joined)).take(MAX_LISTED);
    let plans = node.engine.plans.read();
    let counter = |(id, joined, mut usage): (QuotaId, CompactString, Usage)| {
        let limit_set = subject.limit_set(id, &joined, &plans)?;
        usage.advance(&limit_set.limits, now);
        let limits = limit_set.limits.iter().zip(usage.counters()).map(|(limit, counter)| {
            let (remaining, reset) = (counter.remaining(limit), counter.reset(limit, now.mono).ceil_secs());
            json!({ "limit": limit.to_string(), "size": limit.burst(), "remaining": remaining, "reset": reset })
        });
        let (keys, limits) = (keys_of(policy, id, &joined), limits.collect::<Value>());
        Some(json!({ "quota": limit_set.name, "keys": keys, "shadow": limit_set.shadow, "limits": limits }))
    };
    let plan = policy.plan(subject.key, &subject.value, &plans);
    json!({
        "key": subject.key_name(),
        "value": subject.value,
        "plan": plan.map(|(name, source)| json!({ "name": name, "source": source.map_or(json!("policy"), |s| json!(s)) })),
        "counters": found.into_iter().filter_map(counter).collect::<Value>(),
        "pauses": pauses.map(|paused| pause(policy, paused)).collect::<Value>(),
    })
}

async fn reset(State(node): State<Arc<Node>>, named: Named) -> Answer {
    let subject = subject(&node, named)?;
    for source in [Source::Operator, Source::Upstream] {
        node.engine.plans.write().set(source, subject.key_name(), &subject.value, None);
    }
    if let Some(store) = node.engine.store.get() {
        for value in subject.values() {
            store.reset(subject.key_name(), value, |id, joined| subject.has(id, joined)).await?;
        }
    }
    let forgetting = node.clone();
    let forget = move || {
        forgetting.forget(&subject);
        (usage(&forgetting, &subject), subject)
    };
    let (usage, subject) = blocking(forget).await;
    node.release_messages(&subject).await?;
    // A pause that is lifted must stay so, also through a crash just after the answer.
    node.saves.save_now().await?;
    Ok(Json(usage))
}

async fn give_plan(node: State<Arc<Node>>, named: Named, body: Bytes) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Given {
        plan: String,
    }
    set_plan(&node, named, Some(parse::<Given>(&body)?.plan)).await
}

async fn set_plan(node: &Arc<Node>, named: Named, plan: Option<String>) -> Answer {
    let Subject { policy, key, value, .. } = subject(node, named)?;
    let name = &policy.keys[key].name;
    let fault = match &plan {
        Some(plan) if !policy.plans.contains(plan) => {
            Some(format!("There is no plan {plan:?}. The plans are: {}.", policy.plans.join(", ")))
        }
        Some(plan) if !policy.plan_applies_to(plan, key) => {
            Some(format!("No quota of the plan {plan} is counted by {name}."))
        }
        _ if !node.engine.plans.write().set(Source::Operator, name, &value, plan.as_deref()) => {
            Some("Too many plans are given out.".into())
        }
        _ => None,
    };
    if let Some(fault) = fault {
        return Err(AdminError::new(StatusCode::UNPROCESSABLE_ENTITY, fault));
    }
    node.saves.save_now().await?;
    if let Some(store) = node.engine.store.get() {
        let unshared = "The change is in force here, and reaches the other nodes when the shared counters are back.";
        store.publish().await.map_err(|_| AdminError::new(StatusCode::SERVICE_UNAVAILABLE, unshared))?;
    }
    Ok(Json(json!({ "key": name, "value": value, "plan": plan })))
}
