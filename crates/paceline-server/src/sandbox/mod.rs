//! The sandbox is a mock of YCloud's and Meta's messaging APIs, so that paceline can be tried without an account.
//!
//! The sandbox listens on loopback, accepts any API key, and throttles each WhatsApp number. It never sends a message.

mod numbers;
mod replies;

use std::collections::{HashMap, VecDeque};
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result};
use axum::extract::{Path, State};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use bytes::Bytes;
use http::{HeaderMap, HeaderValue, StatusCode, Uri};
use numbers::{HIGH_THROUGHPUT_CEILING, NumberLimiter};
use parking_lot::Mutex;
use replies::{Channel, SandboxError};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::node::Node;

/// The most bytes of replies that are kept for look-ups.
const MAX_REPLY_BYTES: usize = 8 << 20;

struct Sandbox {
    numbers: NumberLimiter,
    recent_replies: Mutex<RecentReplies>,
}

/// A FIFO cache of the replies to recent WhatsApp sends.
#[derive(Default)]
struct RecentReplies {
    replies: HashMap<ReplyKey, Bytes>,
    oldest_first: VecDeque<ReplyKey>,
    bytes: usize,
}

/// Identifies a reply. Only the API key that sent a message can look the message up.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ReplyKey {
    api_key: Option<HeaderValue>,
    id: String,
}

/// Starts the sandbox on a free loopback port, and returns the sandbox's URL.
pub(crate) async fn start(node: Arc<Node>) -> Result<Uri> {
    let sends = |channel| post(move |state, headers, body| send(channel, state, headers, body));
    let router = Router::new()
        .route("/v2/emails", sends(Channel::Email))
        .route("/v2/sms", sends(Channel::Sms))
        .route("/v2/voices", sends(Channel::Voice))
        .route("/v2/whatsapp/messages", sends(Channel::WhatsApp))
        .route("/v2/whatsapp/messages/sendDirectly", sends(Channel::WhatsApp))
        .route("/v2/whatsapp/messages/{id}", get(look_up))
        .route("/v2/balance", get(Json(json!({ "amount": 100.0, "currency": "USD" }))))
        .route("/{version}/{number}/messages", post(send_through_meta))
        .route("/sandbox/upgrade/{sender}", post(upgrade))
        .route("/me", get(Json(json!({ "id": "sandbox" }))))
        .fallback(async || {
            SandboxError::not_found("The sandbox has the five sends, the message look-up and /v2/balance.")
        })
        .layer(axum::middleware::map_response(add_sandbox_header))
        .with_state(Arc::new(Sandbox { numbers: NumberLimiter::new(node), recent_replies: Mutex::default() }));

    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot start the sandbox")?;
    let url = format!("http://{}", listener.local_addr()?).parse()?;
    tokio::spawn(axum::serve(listener.tap_io(|stream| _ = stream.set_nodelay(true)), router).into_future());
    Ok(url)
}

async fn add_sandbox_header(mut response: Response) -> Response {
    response.headers_mut().insert("paceline-sandbox", HeaderValue::from_static("nothing is really sent"));
    response
}

/// Imitates one of YCloud's send endpoints.
async fn send(
    channel: Channel,
    sandbox: State<Arc<Sandbox>>,
    headers: HeaderMap,
    body: Bytes,
) -> Result<Response, SandboxError> {
    let queue_id = headers.get("paceline-message-id").and_then(|id| id.to_str().ok());
    let id = queue_id.map_or_else(|| format!("{:024x}", fastrand::u128(..) >> 32), String::from);
    let reply = channel.reply(&body, &id)?;
    if channel != Channel::WhatsApp {
        return Ok(Json(reply).into_response());
    }
    let sender = reply["from"].as_str().unwrap_or_default();
    if !sandbox.numbers.try_acquire(sender) {
        return Err(SandboxError::throttled());
    }
    let key = ReplyKey { api_key: api_key(&headers), id };
    sandbox.recent_replies.lock().remember(key, reply.to_string().into());
    let plan_header = sandbox.numbers.is_upgraded(sender).then_some([("paceline-plan", "sender=high_throughput")]);
    Ok((plan_header, Json(reply)).into_response())
}

/// Raises a number's ceiling, as Meta does for a busy number. Replies to the number's sends then announce the new plan.
async fn upgrade(sandbox: State<Arc<Sandbox>>, Path(sender): Path<String>) -> Result<Json<Value>, SandboxError> {
    if !sandbox.numbers.upgrade(&sender) {
        return Err(SandboxError::not_found("That is no phone number."));
    }
    Ok(Json(json!({ "ceiling": HIGH_THROUGHPUT_CEILING })))
}

/// Imitates Meta's own send endpoint, which reports a throttle as a 400 with an error code.
async fn send_through_meta(
    sandbox: State<Arc<Sandbox>>,
    Path((_, number)): Path<(String, String)>,
) -> (StatusCode, Json<Value>) {
    if !sandbox.numbers.try_acquire(&number) {
        return (StatusCode::BAD_REQUEST, Json(json!({ "error": { "code": 130429, "message": "Rate limit hit" } })));
    }
    let id = format!("wamid.{:032x}", fastrand::u128(..));
    (StatusCode::OK, Json(json!({ "messaging_product": "whatsapp", "messages": [{ "id": id }] })))
}

/// Returns a recent WhatsApp message, with the status `sent`.
async fn look_up(
    sandbox: State<Arc<Sandbox>>,
    headers: HeaderMap,
    Path(id): Path<String>,
) -> Result<Json<Value>, SandboxError> {
    let key = ReplyKey { api_key: api_key(&headers), id };
    let reply = sandbox.recent_replies.lock().replies.get(&key).cloned();
    let mut message: Value = reply
        .and_then(|reply| serde_json::from_slice(&reply).ok())
        .ok_or_else(|| SandboxError::not_found("The sandbox remembers no such message."))?;
    message["status"] = "sent".into();
    Ok(Json(message))
}

/// Returns a copy of the request's API key. A clone would keep the connection's whole buffer alive.
fn api_key(headers: &HeaderMap) -> Option<HeaderValue> {
    HeaderValue::from_bytes(headers.get("x-api-key")?.as_bytes()).ok()
}

impl RecentReplies {
    /// Adds a reply, and evicts the oldest replies until the cache is within its bound.
    fn remember(&mut self, key: ReplyKey, reply: Bytes) {
        self.bytes += reply.len();
        if let Some(replaced) = self.replies.insert(key.clone(), reply) {
            self.bytes -= replaced.len();
        }
        self.oldest_first.push_back(key);
        while let Some(oldest) = self.oldest_first.pop_front_if(|_| self.bytes > MAX_REPLY_BYTES) {
            if let Some(evicted) = self.replies.remove(&oldest) {
                self.bytes -= evicted.len();
            }
        }
    }
}
