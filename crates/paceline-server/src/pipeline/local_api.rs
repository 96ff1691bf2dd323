//! This module serves the API that paceline answers itself on the main listener.
//!
//! Callers use the API to look up and cancel their queued messages, and the provider posts its webhooks to it. A caller
//! sees only the messages of its own account; another account's message looks like a missing one.

use http::{HeaderValue, Method, Response, StatusCode};
use paceline_core::classify::Account;
use paceline_core::policy::Side;
use paceline_core::problem::{Problem, ProblemKind};
use paceline_queue::message::{Change, Message, Seq, State};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;
use serde_json::json;

use super::Exchange;
use super::queueing::unavailable;
use super::responses::json_response;
use crate::provider::ycloud;
use crate::upstream::Body;

/// Paths below this segment are never forwarded.
pub(super) const ROOT: &str = "_paceline";
pub(super) const MESSAGES: &str = "/_paceline/messages";
/// The most ids and keys, together, in one bulk look-up.
const MAX_LOOKUP: usize = 1_000;
const ESCAPED_IN_PATH: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'=');

type ApiResult = Result<Response<Body>, Problem<'static>>;

fn no_such_message() -> Problem<'static> {
    Problem::new(ProblemKind::NotFound, "This account has no such message.")
}

impl Exchange<'_> {
    /// Routes a request by the segments of its path below [`ROOT`].
    pub(super) async fn serve_local_api(&mut self, path: &[String]) -> ApiResult {
        let segments: Vec<&str> = path.iter().map(String::as_str).collect();
        match (self.head.method.clone(), &segments[..]) {
            (Method::POST, ["webhooks"]) => self.handle_webhook().await,
            (Method::POST, ["messages"]) => self.look_up_many().await,
            (Method::GET, ["messages", id]) => {
                let message = self.own_message(id).await?;
                Ok(self.show(&message))
            }
            (Method::DELETE, ["messages", id]) => {
                let seq = self.own_message(id).await?.seq;
                self.connection_state.worker.node.queue.store.change(seq, Change::Cancel).await.map_err(unavailable)?;
                let message = self.own_message(id).await?;
                if message.state != State::Cancelled {
                    return Err(Problem::new(
                        ProblemKind::Conflict,
                        format!("The message is {}, and cannot be cancelled.", message.state),
                    ));
                }
                Ok(self.show(&message))
            }
            _ => Err(Problem::new(ProblemKind::NotFound, "paceline has nothing at this path.")),
        }
    }

    /// Identifies the caller. A caller without a credential is anonymous, and sees the messages of routes that need
    /// none.
    async fn caller(&mut self) -> Result<Account, Problem<'static>> {
        let has_credential = self.policy.auth.credential(self.policy.preflight(), &self.head.headers)?.is_some();
        let route = if has_credential { self.policy.unmatched() } else { self.policy.preflight() };
        self.connection_state.worker.node.engine.identify(self.policy, route, self).await
    }

    /// Finds a message by its id, provided that the message belongs to the caller.
    async fn own_message(&mut self, id: &str) -> Result<Message, Problem<'static>> {
        let caller = self.caller().await?;
        let message = self.connection_state.worker.node.queue.find(id).await.map_err(unavailable)?;
        message.filter(|message| self.owns(&caller, message)).ok_or_else(no_such_message)
    }

    fn owns(&self, account: &Account, message: &Message) -> bool {
        message.lane.account == account.name || self.former_names(account).contains(&message.lane.account)
    }

    /// Returns, for each of the caller's idempotency keys, the message that was queued with that key.
    async fn queued_with(&self, caller: &Account, keys: &[String]) -> Result<Vec<Option<Seq>>, Problem<'static>> {
        let digests = |key: &String| {
            let (current, earlier) = self.key_digests(caller, key.as_bytes());
            Vec::from_iter([current].into_iter().chain(earlier.iter().map(|earlier| earlier.key)))
        };
        let digests: Vec<Vec<[u8; 32]>> = keys.iter().map(digests).collect();
        let store = &self.connection_state.worker.node.queue.store;
        let mut found = store.accepted_with(digests.concat()).await.map_err(unavailable)?.into_iter();
        // A key's first match wins. `fold` consumes all of the key's results, so the next key starts at its own.
        Ok(digests.iter().map(|of_one_key| found.by_ref().take(of_one_key.len()).fold(None, Option::or)).collect())
    }

    fn show(&self, message: &Message) -> Response<Body> {
        json_response(StatusCode::OK, json!(self.connection_state.worker.node.queue.status(message)).to_string())
    }

    /// Looks up messages in bulk, by id or by idempotency key. With `withdraw`, first withdraws those named by id.
    async fn look_up_many(&mut self) -> ApiResult {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct LookupRequest {
            #[serde(default)]
            ids: Vec<String>,
            #[serde(default)]
            keys: Vec<String>,
            #[serde(default)]
            withdraw: bool,
            #[serde(default)]
            supersede: bool,
        }
        let lookup = serde_json::from_slice::<LookupRequest>(&self.whole_body().await?)
            .ok()
            .filter(|lookup| lookup.ids.len() + lookup.keys.len() <= MAX_LOOKUP);
        let malformed =
            || Problem::new(ProblemKind::BadRequest, format!("The body lists up to {MAX_LOOKUP} `ids` and `keys`."));
        let LookupRequest { ids, keys, withdraw, supersede } = lookup.ok_or_else(malformed)?;
        let node = &self.connection_state.worker.node;
        let caller = self.caller().await?;
        let queue = &node.queue;
        let mut messages =
            queue.store.get(ids.iter().filter_map(|id| queue.secret.seq(id)).collect()).await.map_err(unavailable)?;
        messages.retain(|message| self.owns(&caller, message));
        let changes = [withdraw.then_some(Change::Withdraw), supersede.then_some(Change::Supersede)];
        for change in changes.into_iter().flatten() {
            let own = Vec::from_iter(messages.iter().map(|message| message.seq));
            queue.store.change_all(own.clone(), change).await.map_err(unavailable)?;
            messages = queue.store.get(own).await.map_err(unavailable)?;
        }
        let shown = Vec::from_iter(messages.iter().map(|message| queue.summary(message)));
        let mut answer = json!({ "messages": shown, "ids": [] });
        if !keys.is_empty() {
            let found = self.queued_with(&caller, &keys).await?;
            answer["ids"] = found.into_iter().map(|seq| seq.map(|seq| queue.secret.id(seq))).collect();
        }
        // `paceline send --via` must know that its rows will be queued, and for which destination.
        if self.policy.side == Side::Caller && !node.mode.shadow {
            answer["queuesFor"] = node.destination.name().into();
            answer["restored"] = queue.lane_status.settings.read().restored.is_some().into();
        }
        Ok(json_response(StatusCode::OK, answer.to_string()))
    }

    /// Checks a webhook's signature, and applies its event to the queue.
    async fn handle_webhook(&mut self) -> ApiResult {
        let body = self.whole_body().await?;
        let node = &self.connection_state.worker.node;
        let unset =
            || Problem::new(ProblemKind::NotFound, "Webhooks are off, because PACELINE_WEBHOOK_SECRET is not set.");
        let secret = node.webhook_secret.as_deref().ok_or_else(unset)?;
        let signature =
            self.head.headers.get(ycloud::SIGNATURE_HEADER).and_then(|value| value.to_str().ok()).unwrap_or_default();
        if !ycloud::is_signed(secret, signature, &body, node.engine.now().wall) {
            return Err(Problem::new(
                ProblemKind::Unauthorized,
                "The webhook's signature is wrong, or over five minutes old.",
            ));
        }
        if let Some(event) = ycloud::event(&body) {
            node.queue.store.apply_webhook(event).await.map_err(unavailable)?;
        }
        Ok(json_response(StatusCode::OK, "{}"))
    }

    /// Answers a `GET` on a route's `status_at` path from the queue.
    ///
    /// Returns `None` if the request is to be forwarded instead. For a message that has been sent, paceline's id in the
    /// path is first replaced with the provider's id.
    pub(super) async fn message_status(
        &mut self,
        account: &Account,
    ) -> Result<Option<Response<Body>>, Problem<'static>> {
        let policy = self.policy;
        let queue = &self.connection_state.worker.node.queue;
        let asked = policy.status_route(&self.head.method, self.head.uri.path()).filter(|_| policy.side == Side::Owner);
        let Some((queueing, id)) = asked else { return Ok(None) };
        let Some(message) = Box::pin(queue.find(&id)).await.map_err(unavailable)? else { return Ok(None) };
        if !self.owns(account, &message) {
            return Err(no_such_message());
        }
        if let (State::Sent, Some(provider_id), Some(path)) =
            (message.state, &message.receipt.provider_id, &queueing.status_at)
        {
            let path = path.replace("{id}", &utf8_percent_encode(provider_id, ESCAPED_IN_PATH).to_string());
            let query = self.head.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
            if let Ok(uri) = (path + &query).parse() {
                self.head.uri = uri;
                return Ok(None);
            }
        }
        let lane = &message.lane;
        let business = ycloud::is_whatsapp(&message.routing.path)
            .then(|| queue.business(&lane.account, &lane.sender).unwrap_or_default());
        let as_ycloud = if queueing.reply == Some(ycloud::NAME) {
            ycloud::status_reply(&id, &message, business.as_deref())
        } else {
            None
        };
        let mut response = as_ycloud.map_or_else(|| self.show(&message), |body| json_response(StatusCode::OK, body));
        response.headers_mut().insert("paceline-state", HeaderValue::from_static(message.state.name()));
        Ok(Some(response))
    }
}
