//! The admin API's calls on one account or sender: its usage, its pauses and its plan.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::routing::{get, put};
use axum::{Json, Router};
use bytes::Bytes;
use compact_str::CompactString;
use http::StatusCode;
use paceline::Policy;
use paceline_core::claim::{Allowance, KEY_SEPARATOR, QuotaId};
use paceline_core::classify::DIGEST_PREFIX;
use paceline_core::plans::Source;
use paceline_core::policy::{ACCOUNT, KeyIndex, Quota};
use paceline_core::time::Span;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{Answer, Refusal, parse};
use crate::node::Node;

/// An account may have a counter for each of a million recipients.
const MAX_LISTED: usize = 200;

type Named = Path<(String, String)>;

pub(super) fn routes() -> Router<Arc<Node>> {
    Router::new()
        .route(
            "/api/usage/{key}/{value}",
            get(|node, named| usage(node, named, false)).delete(|node, named| usage(node, named, true)),
        )
        .route(
            "/api/plans/{key}/{value}",
            put(give_plan).delete(async |node: State<_>, named| set_plan(&node, named, None).await),
        )
}

/// The key, and its value as counters have it.
fn subject(policy: &Policy, Path((name, value)): Named) -> Result<(KeyIndex, CompactString), Refusal> {
    let names = || policy.keys.iter().map(|key| key.name.as_str()).collect::<Vec<_>>().join(", ");
    let key = policy.key(&name).ok_or_else(|| {
        Refusal::new(StatusCode::NOT_FOUND, format!("There is no key {name:?}. The keys are {}.", names()))
    })?;
    let value = policy.keys[key].canonical(&value);
    let is_digest = value
        .strip_prefix(DIGEST_PREFIX)
        .is_some_and(|digits| digits.len() == 32 && digits.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let is_account = match policy.auth.accounts.is_empty() {
        true => policy.auth.lookup.is_some() || is_digest,
        false => policy.auth.accounts.values().any(|name| name == value),
    };
    if key == ACCOUNT && !is_account && value != paceline_core::classify::ANONYMOUS {
        // Not repeated, because it may well be a credential.
        let form = "An account is called by its name or, where it has none, key_ and the first 32 hex digits of its key's SHA-256.";
        return Err(Refusal::new(StatusCode::NOT_FOUND, format!("There is no such account. {form}")));
    }
    Ok((key, value))
}

/// A counter's key, as the names and values of its quota's keys.
pub(super) fn keys_of(policy: &Policy, id: QuotaId, joined: &str) -> Map<String, Value> {
    let per = policy.quotas.iter().find(|quota| quota.base.id == id).into_iter().flat_map(|quota| &quota.per);
    per.zip(joined.split(KEY_SEPARATOR)).map(|(&key, value)| (policy.keys[key].name.clone(), value.into())).collect()
}

pub(super) fn pause(policy: &Policy, (allowance, key, left): &(Arc<Allowance>, CompactString, Span)) -> Value {
    json!({ "quota": allowance.name, "keys": keys_of(policy, allowance.id, key), "seconds": left.ceil_secs() })
}

async fn usage(State(node): State<Arc<Node>>, named: Named, reset: bool) -> Answer {
    let policy = node.policy.load_full();
    let (key, value) = subject(&policy, named)?;
    let look = move || {
        let mut places: Vec<(&Quota, usize)> = policy
            .quotas
            .iter()
            .filter_map(|quota| Some((quota, quota.per.iter().position(|&own| own == key)?)))
            .collect();
        places.sort_unstable_by_key(|(quota, _)| quota.base.id);
        let quota_of = |id: QuotaId, joined: &str| {
            let (quota, place) = places[places.binary_search_by_key(&id, |(quota, _)| quota.base.id).ok()?];
            (joined.contains(value.as_str()) && joined.split(KEY_SEPARATOR).nth(place) == Some(&value)).then_some(quota)
        };
        let is_meant = |id, joined: &str| quota_of(id, joined).is_some();
        if reset {
            node.enforcer.counters.reset(is_meant);
            node.turns.paused(is_meant);
            for source in [Source::Operator, Source::Upstream] {
                node.enforcer.plans.write().set(source, &policy.keys[key].name, &value, None);
            }
            node.save_plans()?;
        }

        let (found, now, plans) =
            (node.enforcer.counters.find(is_meant, MAX_LISTED), node.turns.now(), node.enforcer.plans.read());
        let counter = |(id, joined, mut usage): (QuotaId, CompactString, paceline_core::limit::Usage)| {
            let quota = quota_of(id, &joined)?;
            let allowance = policy.allowance(
                quota,
                |key| joined.split(KEY_SEPARATOR).nth(quota.per.iter().position(|&own| own == key)?),
                &plans,
            );
            usage.advance(&allowance.limits, now);
            let limits = allowance.limits.iter().zip(usage.counters()).map(|(limit, counter)| {
                json!({ "limit": limit.to_string(), "size": limit.burst(), "remaining": counter.remaining(limit), "reset": counter.reset(limit, now.mono).ceil_secs() })
            });
            Some(
                json!({ "quota": allowance.name, "keys": keys_of(&policy, id, &joined), "shadow": allowance.shadow, "limits": limits.collect::<Value>() }),
            )
        };
        let counters: Value = found.into_iter().filter_map(counter).collect();
        let plan = policy.plan(key, &value, &plans).map(
            |(name, source)| json!({ "name": name, "source": source.map_or(json!("policy"), |source| json!(source)) }),
        );
        drop(plans);
        let pauses = node.turns.paused(|_, _| false);
        let pauses: Value = pauses
            .iter()
            .filter(|(allowance, joined, _)| is_meant(allowance.id, joined))
            .take(MAX_LISTED)
            .map(|paused| pause(&policy, paused))
            .collect();
        Ok(Json(
            json!({ "key": policy.keys[key].name, "value": value, "plan": plan, "counters": counters, "pauses": pauses }),
        ))
    };
    tokio::task::spawn_blocking(look).await.expect("it does not panic")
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
    let policy = node.policy.load_full();
    let (key, value) = subject(&policy, named)?;
    let name = &policy.keys[key].name;
    let fault = match &plan {
        Some(plan) if !policy.plans.contains(plan) => {
            Some(format!("There is no plan {plan:?}. The plans are: {}.", policy.plans.join(", ")))
        }
        Some(plan) if !policy.plan_applies_to(plan, key) => {
            Some(format!("No quota of the plan {plan} is counted by {name}."))
        }
        _ if !node.enforcer.plans.write().set(Source::Operator, name, &value, plan.as_deref()) => {
            Some("Too many plans are given out.".into())
        }
        _ => None,
    };
    if let Some(fault) = fault {
        return Err(Refusal::new(StatusCode::UNPROCESSABLE_ENTITY, fault));
    }
    let node = node.clone();
    tokio::task::spawn_blocking(move || node.save_plans()).await.expect("it does not panic")?;
    Ok(Json(json!({ "key": name, "value": value, "plan": plan })))
}
