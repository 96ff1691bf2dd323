//! A stand-in for the messaging API. It accepts any key, and sends nothing.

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
use numbers::NumberLimiter;
use parking_lot::Mutex;
use replies::{Channel, SandboxError};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::node::Node;

/// How many bytes of recent WhatsApp messages can be looked up.
const MAX_REPLY_BYTES: usize = 8 << 20;

struct Sandbox {
    numbers: NumberLimiter,
    recent_replies: Mutex<RecentReplies>,
}

/// Replies by the key that sent them and their id.
#[derive(Default)]
struct RecentReplies {
    replies: HashMap<(Option<HeaderValue>, String), Bytes>,
    oldest_first: VecDeque<(Option<HeaderValue>, String)>,
    bytes: usize,
}

/// Serves on a free loopback port, and returns its URL.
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
    if !sandbox.numbers.try_acquire(reply["from"].as_str().unwrap_or_default()) {
        return Err(SandboxError::throttled());
    }
    sandbox.recent_replies.lock().remember((api_key(&headers), id), reply.to_string().into());
    let is_upgraded = sandbox.numbers.is_upgraded(reply["from"].as_str().unwrap_or_default());
    Ok((is_upgraded.then_some([("paceline-plan", "sender=high_throughput")]), Json(reply)).into_response())
}

/// As Meta does by itself to a busy number. The answers to its sends say so from then on.
async fn upgrade(sandbox: State<Arc<Sandbox>>, Path(sender): Path<String>) -> Result<Json<Value>, SandboxError> {
    let upgraded = sandbox.numbers.upgrade(&sender).then(|| Json(json!({ "ceiling": 1_000 })));
    upgraded.ok_or_else(|| SandboxError::not_found("That is no phone number."))
}

/// Meta's own API, which tells a throttle by its code alone.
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

async fn look_up(
    sandbox: State<Arc<Sandbox>>,
    headers: HeaderMap,
    Path(id): Path<String>,
) -> Result<Json<Value>, SandboxError> {
    let reply = sandbox.recent_replies.lock().replies.get(&(api_key(&headers), id)).cloned();
    let mut message: Value = reply
        .and_then(|reply| serde_json::from_slice(&reply).ok())
        .ok_or_else(|| SandboxError::not_found("The sandbox remembers no such message."))?;
    message["status"] = "sent".into();
    Ok(Json(message))
}

/// A copy, because the value itself would keep its connection's whole buffer alive.
fn api_key(headers: &HeaderMap) -> Option<HeaderValue> {
    HeaderValue::from_bytes(headers.get("x-api-key")?.as_bytes()).ok()
}

impl RecentReplies {
    fn remember(&mut self, name: (Option<HeaderValue>, String), reply: Bytes) {
        self.bytes += reply.len();
        self.bytes -= self.replies.insert(name.clone(), reply).map_or(0, |earlier| earlier.len());
        self.oldest_first.push_back(name);
        while let Some(oldest) = self.oldest_first.pop_front_if(|_| self.bytes > MAX_REPLY_BYTES) {
            self.bytes -= self.replies.remove(&oldest).map_or(0, |reply| reply.len());
        }
    }
}
