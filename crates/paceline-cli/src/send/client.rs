//! The HTTP client through which `send` uses a queue. The embedded queue and the queue of a running `pace` have the
//! same API, so one client serves both.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow};
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode, Uri};
use paceline_queue::api::MessageSummary;
use reqwest::RequestBuilder;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::table::printable;

/// The most ids in one look-up.
const MAX_LOOKUP: usize = 1_000;
/// The start of the ledger's name for the embedded queue. The account follows. Ledgers store this text.
const EMBEDDED_QUEUE_PREFIX: &str = "its own queue, as ";

pub struct QueueClient {
    http: reqwest::Client,
    /// The queue's base URL, without a trailing slash.
    pub url: String,
    pub credential: HeaderMap,
    /// The name under which the ledger stores this queue and account.
    pub name: String,
}

/// The response to `POST /_paceline/messages`.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LookupResponse {
    messages: Vec<MessageSummary>,
    /// The message id for each idempotency key in the request.
    ids: Vec<Option<String>>,
    /// The name of the upstream, if the gateway is a `pace` that queues messages.
    queues_for: Option<String>,
    #[serde(default)]
    restored: bool,
}

impl QueueClient {
    /// Makes a client for the `pace` at `via`. Without `via`, the client is for the embedded queue, and `url` is set
    /// when that queue starts.
    pub fn new(via: Option<&Uri>, credential: HeaderMap, account: &str) -> Result<Self> {
        let url = via.map(|url| url.to_string().trim_end_matches('/').to_owned());
        let name = url
            .as_ref()
            .map_or_else(|| format!("{EMBEDDED_QUEUE_PREFIX}{account}"), |url| format!("{url}, as {account}"));
        Ok(Self { http: crate::args::local_client()?, url: url.unwrap_or_default(), credential, name })
    }

    /// Extracts the account from the ledger's name for a queue, or returns `None` if the queue is not the embedded one.
    pub fn embedded_account(name: &str) -> Option<&str> {
        name.strip_prefix(EMBEDDED_QUEUE_PREFIX)
    }

    pub fn is_embedded(&self) -> bool {
        Self::embedded_account(&self.name).is_some()
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url)).headers(self.credential.clone())
    }

    async fn call(&self, request: RequestBuilder) -> Result<(StatusCode, bytes::Bytes)> {
        let response = request.send().await.map_err(|_| anyhow!("no paceline answers at {}", self.url))?;
        let status = response.status();
        Ok((status, response.bytes().await?))
    }

    /// Queues a row, and returns its message's id. After an error, the row may or may not be in the queue.
    pub async fn submit(&self, head: &Parts, key: &str, body: String) -> Result<String> {
        let request = (self.request(head.method.clone(), &head.uri.to_string()).body(body))
            .header("content-type", "application/json")
            .header("prefer", "respond-async")
            .header("priority", "u=5")
            .header("idempotency-key", key);
        let (status, body) = self.call(request).await?;
        let accepted = serde_json::from_slice::<Value>(&body).ok().filter(|_| status == StatusCode::ACCEPTED);
        let id = accepted.as_ref().and_then(|accepted| accepted["id"].as_str());
        id.map(String::from).ok_or_else(|| error_from_response(status, &body))
    }

    async fn find(&self, query: Value) -> Result<LookupResponse> {
        let request = self.request(Method::POST, "/_paceline/messages").body(query.to_string());
        let (status, body) = self.call(request).await?;
        serde_json::from_slice(&body).map_err(|_| error_from_response(status, &body))
    }

    /// Returns the status, by id, of each message that the queue knows. With `withdraw`, the queue first cancels the
    /// messages that are still waiting.
    pub async fn look_up(&self, ids: &[&str], withdraw: bool) -> Result<HashMap<String, MessageSummary>> {
        self.find_by_ids(ids, json!({ "withdraw": withdraw })).await
    }

    /// Cancels those of the messages that have failed, and returns the status of each message that the queue knows.
    pub async fn supersede(&self, ids: &[&str]) -> Result<HashMap<String, MessageSummary>> {
        self.find_by_ids(ids, json!({ "supersede": true })).await
    }

    async fn find_by_ids(&self, ids: &[&str], mut query: Value) -> Result<HashMap<String, MessageSummary>> {
        let mut all = HashMap::new();
        for ids in ids.chunks(MAX_LOOKUP) {
            query["ids"] = ids.into();
            let response = self.find(query.clone()).await?;
            for message in response.messages {
                all.insert(message.id.clone(), message);
            }
        }
        Ok(all)
    }

    /// Returns, for each `Idempotency-Key`, the id of the message that was queued with that key.
    pub async fn ids_by_idempotency_key(&self, keys: &[&str]) -> Result<Vec<Option<String>>> {
        let mut all = Vec::new();
        for keys in keys.chunks(MAX_LOOKUP) {
            all.extend(self.find(json!({ "keys": keys })).await?.ids);
        }
        Ok(all)
    }

    /// Whether the queue was restored from an older copy, and so may have sent messages that it shows as waiting.
    pub async fn is_restored(&self) -> Result<bool> {
        Ok(self.find(json!({})).await?.restored)
    }

    /// Checks that the server is a `pace` that can queue the rows, and returns the name of its upstream.
    pub async fn upstream_name(&self) -> Result<String> {
        self.find(json!({}))
            .await?
            .queues_for
            .with_context(|| format!("{} is not a `paceline pace`, or is in shadow mode", self.url))
    }
}

fn error_from_response(status: StatusCode, body: &[u8]) -> anyhow::Error {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let reason = [&body["error"]["message"], &body["detail"]].into_iter().find_map(Value::as_str).map(printable);
    anyhow!("the queue answered {status}: {}", reason.unwrap_or_else(|| "is it a `paceline pace`?".into()))
}
