//! The JSON bodies of the HTTP calls on the queue.
//!
//! The gateway writes these types, the `paceline` command reads them, and the admin API's OpenAPI description is
//! generated from them, so the three cannot drift apart. The doc comments here become that description's text.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use crate::Queue;
use crate::drain::Hold;
use crate::message::{Message, Selection, State, timestamp};

/// A message's state, without its request or the upstream's response.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct MessageSummary {
    /// The message's id.
    pub id: String,
    /// The message's state.
    pub status: State,
    /// The pattern of the route that queued the message.
    pub route: String,
    /// The sender whose backlog the message belongs to.
    pub sender: String,
    /// The caller's own id for the message.
    pub external_id: Option<String>,
    /// When the message was accepted, in RFC 3339.
    pub create_time: String,
    /// When the message last changed, in RFC 3339.
    pub update_time: String,
    /// How many attempts have been made to send the message.
    pub attempts: u32,
    /// The upstream's id for the message.
    pub provider_id: Option<String>,
    /// Why the message has not been sent, or how it was settled.
    pub note: Option<String>,
    /// What is holding the message back.
    pub held_by: Option<Hold>,
}

/// A message as the account that sent it sees it.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct MessageStatus {
    /// The message's state.
    #[serde(flatten)]
    pub summary: MessageSummary,
    /// The upstream's response to the last attempt.
    pub response: Option<StoredResponse>,
}

/// A message as an operator's list shows it.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ListedMessage {
    /// The message's state.
    #[serde(flatten)]
    pub summary: MessageSummary,
    /// The account that sent the message.
    pub account: String,
}

/// All that an operator can see of a message. Its headers are never shown, because they hold the credential.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct MessageDetail {
    /// The message's state.
    #[serde(flatten)]
    pub summary: MessageSummary,
    /// The account that sent the message.
    pub account: String,
    /// The request that the upstream gets.
    pub request: StoredRequest,
    /// The upstream's response to the last attempt.
    pub response: Option<StoredResponse>,
}

/// A queued request, without its headers and query.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct StoredRequest {
    /// The HTTP method.
    pub method: String,
    /// The path.
    pub path: String,
    /// The body as JSON, or as a string if it is not JSON.
    pub body: Value,
}

/// A response from the upstream.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct StoredResponse {
    /// The HTTP status.
    pub status: u16,
    /// The body as JSON, or as a string if it is not JSON.
    pub body: Value,
}

/// Which messages to list. An absent filter matches every message.
#[derive(Serialize, Deserialize, IntoParams)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[into_params(parameter_in = Query)]
pub struct MessageQuery {
    /// Only messages in this state.
    pub state: Option<State>,
    /// Only this account's messages.
    pub account: Option<String>,
    /// Only this sender's messages.
    pub sender: Option<String>,
    /// Only messages with this `externalId`.
    pub external_id: Option<String>,
    /// Only messages that are older than the message with this id.
    pub before: Option<String>,
    /// The size of the page.
    #[param(minimum = 1, maximum = 1000, default = 50)]
    pub limit: Option<usize>,
}

/// One page of messages, newest first.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct MessagePage {
    /// The messages.
    pub messages: Vec<ListedMessage>,
    /// The value of `before` that gives the next page, if there is one.
    pub next: Option<String>,
}

/// How many messages are in each state.
#[derive(Serialize, Deserialize, ToSchema)]
#[expect(missing_docs, reason = "each field is named after the state that it counts")]
pub struct StateCounts {
    pub waiting: u64,
    pub sending: u64,
    pub sent: u64,
    pub failed: u64,
    pub expired: u64,
    pub cancelled: u64,
    pub unknown: u64,
}

impl From<[u64; State::ALL.len()]> for StateCounts {
    fn from([waiting, sending, sent, failed, expired, cancelled, unknown]: [u64; State::ALL.len()]) -> Self {
        Self { waiting, sending, sent, failed, expired, cancelled, unknown }
    }
}

/// The messages that one sender of one account has yet to send on one route.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SenderBacklog {
    /// The account.
    pub account: String,
    /// The sender.
    pub sender: String,
    /// The route's pattern.
    pub route: String,
    /// How many messages are waiting or sending.
    pub backlog: u64,
    /// How long those messages take at the sender's full rate.
    pub seconds_to_drain: u64,
    /// What is holding them back.
    pub held_by: Option<Hold>,
}

/// The largest backlogs, and the pauses in force.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Backlogs {
    /// The backlogs, largest first.
    pub senders: Vec<SenderBacklog>,
    /// How many backlogs there are, including those that are not listed.
    pub total: usize,
    /// When the oldest waiting message was accepted, in RFC 3339.
    pub oldest: Option<String>,
    /// The pauses in force.
    pub paused: Vec<Selection>,
    /// Why paceline paused the queue itself, if the queue is a restored copy or was damaged.
    pub restored: Option<String>,
}

/// The pauses in force.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Pauses {
    /// What each pause covers.
    pub paused: Vec<Selection>,
}

/// An operator's word on what became of an unknown message.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Resolution {
    /// Either `sent` or `failed`.
    pub status: State,
    /// The upstream's id for the message.
    pub provider_id: Option<String>,
}

/// A new credential for an account's messages.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RekeyRequest {
    /// The account that the messages belong to now.
    pub account: String,
    /// The new API key.
    pub credential: String,
}

/// The result of giving an account's messages a new credential.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct RekeyResult {
    /// The account that the messages now belong to.
    pub account: String,
    /// How many messages have the new credential.
    pub moved: u64,
    /// How many messages kept the old credential, because they were in flight or behind a message that was.
    pub left: u64,
    /// Whether `auth.verify` accepted the new credential.
    pub checked: bool,
    /// The other accounts that earlier calls gave this account's messages to.
    pub moved_before_to: Vec<String>,
}

impl Queue {
    /// Describes a message's state.
    pub fn summary(&self, message: &Message) -> MessageSummary {
        let is_in_backlog = message.state.is_in_backlog();
        MessageSummary {
            id: self.secret.id(message.seq),
            status: message.state,
            route: message.lane.route.to_string(),
            sender: message.lane.sender.to_string(),
            external_id: message.external_id.clone(),
            create_time: timestamp(message.created),
            update_time: timestamp(message.updated),
            attempts: message.attempts,
            provider_id: message.receipt.provider_id.clone(),
            note: message.receipt.note.clone(),
            held_by: if is_in_backlog { self.lane_status.hold(&message.lane, message.is_parked) } else { None },
        }
    }

    /// Describes a message for the account that sent it.
    pub fn status(&self, message: &Message) -> MessageStatus {
        MessageStatus { summary: self.summary(message), response: stored_response(message) }
    }

    /// Describes a message for an operator.
    pub fn detail(&self, message: &Message) -> MessageDetail {
        MessageDetail {
            summary: self.summary(message),
            account: message.lane.account.to_string(),
            request: StoredRequest {
                method: message.routing.method.to_string(),
                path: message.routing.path.to_string(),
                body: json_or_text(&message.body),
            },
            response: stored_response(message),
        }
    }
}

fn stored_response(message: &Message) -> Option<StoredResponse> {
    let (status, body) = message.receipt.reply.as_ref()?;
    Some(StoredResponse { status: *status, body: json_or_text(body) })
}

fn json_or_text(body: &[u8]) -> Value {
    serde_json::from_slice(body).unwrap_or_else(|_| String::from_utf8_lossy(body).into())
}
