//! The admin API's calls on the queue as a whole: its backlogs, its pauses and its credentials.

use std::cmp::Reverse;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use bytes::Bytes;
use http::StatusCode;
use paceline_core::policy::{ACCOUNT, KeyFormat};
use paceline_core::request::phone;
use paceline_queue::api::{Backlogs, Pauses, RekeyRequest, RekeyResult, SenderBacklog, StateCounts};
use paceline_queue::message::{Lane, Selection, timestamp};
use paceline_queue::rekey::ReplacementError;
use paceline_queue::store::{Backlog, StoreError};
use utoipa_axum::routes;

use super::error::{AdminError, JsonResult, parse_body};
use super::{Routes, usage};
use crate::node::Node;
use crate::rekey::RekeyError;

const MAX_BACKLOGS: usize = 1_000;

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(count_messages))
        .routes(routes!(list_backlogs))
        .routes(routes!(pause_queue))
        .routes(routes!(resume_queue))
        .routes(routes!(rekey))
}

/// Counts the messages in each state.
#[utoipa::path(get, path = "/api/queue", responses((status = OK, description = "The counts.", body = StateCounts)))]
async fn count_messages(State(node): State<Arc<Node>>) -> JsonResult<StateCounts> {
    Ok(Json(node.queue.store.counts().await?.by_state.into()))
}

/// Lists the 1,000 largest backlogs.
#[utoipa::path(get, path = "/api/queue/senders", responses((status = OK, description = "The backlogs.", body = Backlogs)))]
async fn list_backlogs(State(node): State<Arc<Node>>) -> JsonResult<Backlogs> {
    Ok(Json(largest_backlogs(&node, MAX_BACKLOGS).await?))
}

pub(super) async fn largest_backlogs(node: &Node, limit: usize) -> Result<Backlogs, StoreError> {
    let mut backlogs = node.queue.store.backlogs().await?;
    backlogs.sort_unstable_by_key(|backlog| Reverse(backlog.messages));
    let describe = |Backlog { lane, messages }: &Backlog| SenderBacklog {
        account: lane.account.to_string(),
        sender: lane.sender.to_string(),
        route: lane.route.to_string(),
        backlog: *messages,
        seconds_to_drain: time_to_drain(node, lane, *messages).as_secs(),
        held_by: node.queue.lane_status.hold(lane, true),
    };
    let oldest = node.queue.store.counts().await?.oldest.map(timestamp);
    let senders = backlogs.iter().take(limit).map(describe).collect();
    let settings = node.queue.lane_status.settings.read();
    Ok(Backlogs {
        senders,
        total: backlogs.len(),
        oldest,
        paused: settings.pauses(),
        restored: settings.restored.clone(),
    })
}

/// Estimates how long a lane's messages take, at the full rate of the quotas that all of them share.
fn time_to_drain(node: &Node, lane: &Lane, messages: u64) -> Duration {
    let policy = node.policy.load();
    let plans = node.engine.plans.read();
    let Some(route) = policy.routes.iter().find(|route| route.pattern == lane.route) else { return Duration::ZERO };
    let sender_keys = policy.rate_quota(route).map_or(&[][..], |quota| &quota.per);
    let quotas = route
        .pace
        .iter()
        .map(|&quota| &policy.quotas[quota])
        .filter(|quota| quota.per.iter().all(|key| *key == ACCOUNT || sender_keys.contains(key)));
    let limits = quotas.flat_map(|quota| {
        &policy.limit_set(quota, |key| Some(if key == ACCOUNT { &lane.account } else { &lane.sender }), &plans).limits
    });
    limits.map(|limit| limit.time_for(messages * u64::from(route.cost))).max().unwrap_or_default()
}

/// Rewrites a sender's phone number, as an operator types it, in the form that lanes store.
pub(super) fn canonical(node: &Node, selection: Selection) -> Selection {
    let policy = node.policy.load();
    let mut sender_keys =
        policy.routes.iter().filter_map(|route| policy.rate_quota(route)).flat_map(|quota| &quota.per);
    let has_phones = sender_keys.any(|&key| policy.keys[key].format == KeyFormat::Phone);
    let sender = selection.sender.map(|sender| phone(&sender).filter(|_| has_phones).map_or(sender, Into::into));
    Selection { sender, ..selection }
}

/// Refuses a name that no account can have, unless an account that has left the policy still has messages under it.
async fn check_queue_account(node: &Node, account: &str) -> Result<(), AdminError> {
    let has_backlog = node.queue.store.backlogs().await?.iter().any(|backlog| backlog.lane.account == account);
    if has_backlog { Ok(()) } else { usage::check_account(&node.policy.load(), account) }
}

/// Stops delivering, for all senders or some. Messages are still accepted.
#[utoipa::path(post, path = "/api/queue/pause", request_body = Option<Selection>, responses(
    (status = OK, description = "The pauses that are now in force.", body = Pauses),
))]
async fn pause_queue(State(node): State<Arc<Node>>, body: Bytes) -> JsonResult<Pauses> {
    let selection = canonical(&node, parse_body(&body)?);
    if let Some(account) = &selection.account {
        check_queue_account(&node, account).await?;
    }
    node.queue.set_paused(selection, true).await?;
    Ok(Json(Pauses { paused: node.queue.lane_status.settings.read().pauses() }))
}

/// Delivers again, and probes a stopped sender or a halted account at once.
#[utoipa::path(post, path = "/api/queue/resume", request_body = Option<Selection>, responses(
    (status = OK, description = "The pauses that are still in force.", body = Pauses),
))]
async fn resume_queue(State(node): State<Arc<Node>>, body: Bytes) -> JsonResult<Pauses> {
    let selection = canonical(&node, parse_body(&body)?);
    node.queue.set_paused(selection.clone(), false).await?;
    let paused = node.queue.lane_status.settings.read().pauses();
    if paused.iter().any(|wider| wider.covers(selection.account.as_deref(), selection.sender.as_deref())) {
        return Err(AdminError::new(StatusCode::CONFLICT, "A wider pause still covers this. Resume that one."));
    }
    Ok(Json(Pauses { paused }))
}

/// Gives an account's messages, and its idempotency keys, to a new credential.
#[utoipa::path(post, path = "/api/queue/rekey", request_body = RekeyRequest, responses(
    (status = OK, description = "What was moved.", body = RekeyResult),
))]
async fn rekey(State(node): State<Arc<Node>>, body: Bytes) -> JsonResult<RekeyResult> {
    // The parser's own message is dropped, because it may quote the credential.
    let malformed =
        |_| AdminError::new(StatusCode::BAD_REQUEST, "The body must have the strings `account` and `credential`.");
    let RekeyRequest { account, credential } = parse_body(&body).map_err(malformed)?;
    check_queue_account(&node, &account).await?;
    // The work has a task of its own, so that a client that gives up does not leave the messages half moved.
    let task = tokio::spawn(async move { node.rekey(&account, &credential).await });
    let detail = match task.await.expect("a rekey does not panic") {
        Ok(result) => return Ok(Json(result)),
        Err(RekeyError::Replacement(ReplacementError::Store(error))) => return Err(error.into()),
        Err(RekeyError::Replacement(error)) => error.to_string(),
        Err(RekeyError::Refused) => "The upstream does not accept the new credential.".into(),
    };
    Err(AdminError::new(StatusCode::UNPROCESSABLE_ENTITY, detail))
}
