//! The admin API's calls that find messages, and change the state of one message.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State};
use bytes::Bytes;
use http::StatusCode;
use paceline_queue::api::{ListedMessage, MessageDetail, MessagePage, MessageQuery, Resolution};
use paceline_queue::message::{Change, Message, Selection};
use paceline_queue::store::Filter;
use serde::Deserialize;
use utoipa::IntoParams;
use utoipa_axum::routes;

use super::error::{AdminError, JsonResult, parse_body};
use super::{Routes, queue};
use crate::node::Node;

const DEFAULT_PAGE: usize = 50;
const MAX_PAGE: usize = 1_000;

#[derive(Deserialize, IntoParams)]
struct MessagePath {
    /// The message's id.
    id: String,
}

pub(super) fn routes() -> Routes {
    Routes::default()
        .routes(routes!(list_messages))
        .routes(routes!(show_message))
        .routes(routes!(retry_message))
        .routes(routes!(cancel_message))
        .routes(routes!(resolve_message))
}

/// Lists messages, newest first.
#[utoipa::path(get, path = "/api/queue/messages", params(MessageQuery), responses(
    (status = OK, description = "One page.", body = MessagePage),
))]
async fn list_messages(
    State(node): State<Arc<Node>>,
    query: Result<Query<MessageQuery>, QueryRejection>,
) -> JsonResult<MessagePage> {
    let Query(query) = query.map_err(|error| AdminError::new(StatusCode::BAD_REQUEST, error.body_text()))?;
    let no_such_id = || AdminError::new(StatusCode::BAD_REQUEST, "`before` is no message's id.");
    let before = query.before.map(|id| node.queue.secret.seq(&id).ok_or_else(no_such_id)).transpose()?;
    let lanes = queue::canonical(&node, Selection { account: query.account, sender: query.sender });
    let limit = query.limit.unwrap_or(DEFAULT_PAGE).clamp(1, MAX_PAGE);
    // One extra message tells whether there is a next page.
    let filter =
        Filter { state: query.state, lanes, route: None, external_id: query.external_id, before, limit: limit + 1 };
    let found = node.queue.store.list(filter).await?;
    let next = (found.len() > limit).then(|| node.queue.secret.id(found[limit - 1].seq));
    let listed = |message: &Message| ListedMessage {
        summary: node.queue.summary(message),
        account: message.lane.account.to_string(),
    };
    Ok(Json(MessagePage { messages: found.iter().take(limit).map(listed).collect(), next }))
}

/// Shows a message, with its request and the upstream's response.
#[utoipa::path(get, path = "/api/queue/messages/{id}", params(MessagePath), responses(
    (status = OK, description = "The message.", body = MessageDetail),
))]
async fn show_message(State(node): State<Arc<Node>>, Path(path): Path<MessagePath>) -> JsonResult<MessageDetail> {
    Ok(Json(node.queue.detail(&find(&node, &path.id).await?)))
}

/// Sends a failed, expired or unknown message again. An unknown message may then arrive twice.
#[utoipa::path(post, path = "/api/queue/messages/{id}/retry", params(MessagePath), responses(
    (status = OK, description = "The message, after the change.", body = MessageDetail),
))]
async fn retry_message(State(node): State<Arc<Node>>, Path(path): Path<MessagePath>) -> JsonResult<MessageDetail> {
    let expires = node.engine.now().wall + node.policy.load().queue.ttl;
    apply(&node, &path.id, Change::Retry(expires)).await
}

/// Withdraws a waiting, failed or expired message.
#[utoipa::path(post, path = "/api/queue/messages/{id}/cancel", params(MessagePath), responses(
    (status = OK, description = "The message, after the change.", body = MessageDetail),
))]
async fn cancel_message(State(node): State<Arc<Node>>, Path(path): Path<MessagePath>) -> JsonResult<MessageDetail> {
    apply(&node, &path.id, Change::Cancel).await
}

/// Says what became of an unknown message.
#[utoipa::path(post, path = "/api/queue/messages/{id}/resolve", params(MessagePath), request_body = Resolution, responses(
    (status = OK, description = "The message, after the change.", body = MessageDetail),
))]
async fn resolve_message(
    State(node): State<Arc<Node>>,
    Path(path): Path<MessagePath>,
    body: Bytes,
) -> JsonResult<MessageDetail> {
    let Resolution { status, provider_id } = parse_body(&body)?;
    apply(&node, &path.id, Change::Resolve(status, provider_id)).await
}

async fn find(node: &Node, id: &str) -> Result<Message, AdminError> {
    let message = node.queue.find(id).await?;
    message.ok_or_else(|| AdminError::new(StatusCode::NOT_FOUND, format!("There is no message {id:?}.")))
}

/// Applies a change to a message, or answers 409 if the message's state does not allow the change.
async fn apply(node: &Node, id: &str, change: Change) -> JsonResult<MessageDetail> {
    let state_before = node.queue.store.change(find(node, id).await?.seq, change.clone()).await?;
    if let Some(state) = state_before.filter(|&state| change.target_state(state).is_none()) {
        let rule = match change {
            Change::Retry(_) => "Only a failed, expired or unknown one can be retried",
            Change::Cancel | Change::Withdraw | Change::Supersede => {
                "Only a waiting, failed or expired one can be cancelled"
            }
            Change::Resolve(..) => "Only an unknown one can be resolved, as sent or as failed",
        };
        return Err(AdminError::new(StatusCode::CONFLICT, format!("The message is {state}. {rule}.")));
    }
    Ok(Json(node.queue.detail(&find(node, id).await?)))
}
