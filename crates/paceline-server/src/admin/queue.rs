//! The admin API's calls on the queue.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use bytes::Bytes;
use http::StatusCode;
use paceline_core::policy::{ACCOUNT, KeyFormat};
use paceline_core::request::phone;
use paceline_queue::message::timestamp;
use paceline_queue::message::{self, Change, Lane, Message, Selection};
use paceline_queue::rekey::ReplacementError;
use paceline_queue::store::{Backlog, Filter};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{AdminError, Answer, backup, parse, usage};
use crate::node::Node;
use crate::rekey::NotRekeyed;

const MAX_PAGE: usize = 1_000;

pub(super) fn routes() -> Router<Arc<Node>> {
    Router::new()
        .route("/api/queue", get(counts))
        .route("/api/queue/senders", get(async |node: State<Arc<Node>>| senders_up_to(&node, MAX_PAGE).await))
        .route("/api/queue/pause", post(|node, body| set_paused(node, body, true)))
        .route("/api/queue/resume", post(|node, body| set_paused(node, body, false)))
        .route("/api/queue/rekey", post(rekey))
        .route("/api/queue/backup", get(backup::download))
        .route("/api/queue/messages", get(list))
        .route("/api/queue/messages/{id}", get(show))
        .route("/api/queue/messages/{id}/retry", post(retry))
        .route(
            "/api/queue/messages/{id}/cancel",
            post(async |node: State<_>, Path(id): Path<String>| change(&node, &id, Change::Cancel).await),
        )
        .route("/api/queue/messages/{id}/resolve", post(resolve))
}

pub(super) async fn counts(node: State<Arc<Node>>) -> Answer {
    let counts = node.queue.store.counts().await?.by_state;
    Ok(Json(
        message::State::ALL
            .iter()
            .zip(counts)
            .map(|(state, count)| (state.name().into(), count.into()))
            .collect::<Map<_, _>>()
            .into(),
    ))
}

pub(super) async fn senders_up_to(node: &Node, limit: usize) -> Answer {
    let mut backlogs = node.queue.store.backlogs().await?;
    let total = backlogs.len();
    backlogs.sort_unstable_by_key(|backlog| std::cmp::Reverse(backlog.messages));
    let sender = |Backlog { lane, messages }: &Backlog| json!({ "account": lane.account, "sender": lane.sender, "route": lane.route, "backlog": messages, "secondsToDrain": time_to_drain(node, lane, *messages).as_secs(), "heldBy": node.queue.lane_status.hold(lane, true) });
    let oldest = node.queue.store.counts().await?.oldest.map(timestamp);
    let senders: Value = backlogs.iter().take(limit).map(sender).collect();
    let settings = node.queue.lane_status.settings.read();
    let (paused, restored) = (settings.pauses(), &settings.restored);
    Ok(Json(json!({ "senders": senders, "total": total, "oldest": oldest, "paused": paused, "restored": restored })))
}

/// At the full rate of the quotas that all of the lane's messages share.
fn time_to_drain(node: &Node, lane: &Lane, messages: u64) -> Duration {
    let (policy, plans) = (node.policy.load(), node.engine.plans.read());
    let Some(route) = policy.routes.iter().find(|route| route.pattern == lane.route) else { return Duration::ZERO };
    let shared = policy.rate_quota(route).map_or(&[][..], |quota| &quota.per);
    let quotas = route
        .pace
        .iter()
        .map(|&quota| &policy.quotas[quota])
        .filter(|quota| quota.per.iter().all(|key| *key == ACCOUNT || shared.contains(key)));
    let limits = quotas.flat_map(|quota| {
        &policy.limit_set(quota, |key| Some(if key == ACCOUNT { &lane.account } else { &lane.sender }), &plans).limits
    });
    limits.map(|limit| limit.time_for(messages * u64::from(route.cost))).max().unwrap_or_default()
}

/// A sender as an operator types it.
fn canonical(node: &Node, selection: Selection) -> Selection {
    let policy = node.policy.load();
    let mut sender_keys =
        policy.routes.iter().filter_map(|route| policy.rate_quota(route)).flat_map(|quota| &quota.per);
    let has_phones = sender_keys.any(|&key| policy.keys[key].format == KeyFormat::Phone);
    let sender = selection.sender.map(|sender| phone(&sender).filter(|_| has_phones).map_or(sender, Into::into));
    Selection { sender, ..selection }
}

async fn set_paused(node: State<Arc<Node>>, body: Bytes, paused: bool) -> Answer {
    let selection = canonical(&node, parse(&body)?);
    node.queue.set_paused(selection.clone(), paused).await?;
    let all = node.queue.lane_status.settings.read().pauses();
    if !paused && all.iter().any(|wider| wider.covers(selection.account.as_deref(), selection.sender.as_deref())) {
        return Err(AdminError::new(StatusCode::CONFLICT, "A wider pause still covers this. Resume that one."));
    }
    Ok(Json(json!({ "paused": all })))
}

async fn rekey(State(node): State<Arc<Node>>, body: Bytes) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Given {
        account: String,
        credential: String,
    }
    // The parser's own message may quote the credential.
    let malformed =
        |_| AdminError::new(StatusCode::BAD_REQUEST, "The body must have the strings `account` and `credential`.");
    let Given { account, credential } = parse(&body).map_err(malformed)?;
    // An account that has left the policy may still have messages.
    if !node.queue.store.backlogs().await?.iter().any(|backlog| backlog.lane.account == account) {
        usage::check_account(&node.policy.load(), &account)?;
    }
    // On a task of its own, so that a client that gives up does not leave the messages half moved.
    let rekeyed = tokio::spawn(async move { node.rekey(&account, &credential).await });
    match rekeyed.await.expect("it does not panic") {
        Ok(rekeyed) => Ok(Json(json!(rekeyed))),
        Err(NotRekeyed::Unfit(ReplacementError::Store(error))) => Err(error.into()),
        Err(NotRekeyed::Unfit(unfit)) => Err(AdminError::new(StatusCode::UNPROCESSABLE_ENTITY, unfit.to_string())),
        Err(NotRekeyed::Refused) => {
            Err(AdminError::new(StatusCode::UNPROCESSABLE_ENTITY, "The upstream does not accept the new credential."))
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Listing {
    state: Option<message::State>,
    account: Option<String>,
    sender: Option<String>,
    external_id: Option<String>,
    before: Option<String>,
    limit: Option<usize>,
}

async fn list(node: State<Arc<Node>>, Query(listing): Query<Listing>) -> Answer {
    let Listing { state, account, sender, external_id, before, limit } = listing;
    let before = before.map(|id| {
        node.queue
            .secret
            .seq(&id)
            .ok_or_else(|| AdminError::new(StatusCode::BAD_REQUEST, "`before` is no message's id."))
    });
    let (lanes, limit) = (canonical(&node, Selection { account, sender }), limit.unwrap_or(50).clamp(1, MAX_PAGE));
    let page = node
        .queue
        .store
        .list(Filter { state, lanes, route: None, external_id, before: before.transpose()?, limit: limit + 1 })
        .await?;
    let next = (page.len() > limit).then(|| node.queue.secret.id(page[limit - 1].seq));
    let shown = |message: &Message| {
        let mut shown = node.queue.show_briefly(message);
        shown["account"] = message.lane.account.as_str().into();
        shown
    };
    Ok(Json(json!({ "messages": page.iter().take(limit).map(shown).collect::<Value>(), "next": next })))
}

async fn find(node: &Node, id: &str) -> Result<Message, AdminError> {
    node.queue
        .find(id)
        .await?
        .ok_or_else(|| AdminError::new(StatusCode::NOT_FOUND, format!("There is no message {id:?}.")))
}

async fn show(node: State<Arc<Node>>, Path(id): Path<String>) -> Answer {
    Ok(Json(node.queue.show_whole(&find(&node, &id).await?)))
}

async fn retry(node: State<Arc<Node>>, Path(id): Path<String>) -> Answer {
    let expires = node.engine.now().wall + node.policy.load().queue.ttl;
    change(&node, &id, Change::Retry(expires)).await
}

async fn resolve(node: State<Arc<Node>>, Path(id): Path<String>, body: Bytes) -> Answer {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, rename_all = "camelCase")]
    struct Resolution {
        status: message::State,
        provider_id: Option<String>,
    }
    let Resolution { status, provider_id } = parse(&body)?;
    change(&node, &id, Change::Resolve(status, provider_id)).await
}

async fn change(node: &Arc<Node>, id: &str, change: Change) -> Answer {
    let from = node.queue.store.change(find(node, id).await?.seq, change.clone()).await?;
    if let Some(state) = from.filter(|&from| change.target_state(from).is_none()) {
        let rule = match change {
            Change::Retry(_) => "Only a failed, expired or unknown one can be retried",
            Change::Cancel | Change::Withdraw | Change::Supersede => {
                "Only a waiting, failed or expired one can be cancelled"
            }
            Change::Resolve(..) => "Only an unknown one can be resolved, as sent or as failed",
        };
        return Err(AdminError::new(StatusCode::CONFLICT, format!("The message is {state}. {rule}.")));
    }
    Ok(Json(node.queue.show_whole(&find(node, id).await?)))
}
