//! The queue as `send` sees it: over HTTP, whether it is its own or that of a running `pace`.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow};
use http::request::Parts;
use http::{HeaderMap, Method, StatusCode, Uri};
use paceline_queue::drain::Hold;
use paceline_queue::message::State;
use reqwest::RequestBuilder;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::table::cell;

/// The most ids in one look-up.
const MAX_LOOKUP: usize = 1_000;
const EMBEDDED_QUEUE_PREFIX: &str = "its own queue, as ";

pub struct QueueClient {
    http: reqwest::Client,
    /// Without a closing slash.
    pub url: String,
    pub credential: HeaderMap,
    /// What the ledger calls this queue and account.
    pub name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MessageStatus {
    id: String,
    pub status: State,
    pub provider_id: Option<String>,
    pub note: Option<String>,
    pub held_by: Option<Hold>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LookupResponse {
    messages: Vec<MessageStatus>,
    ids: Vec<Option<String>>,
    queues_for: Option<String>,
    #[serde(default)]
    restored: bool,
}

impl QueueClient {
    /// The client of the `pace` at `via`, or else of a queue of this run's own, whose `url` is set when that starts.
    pub fn new(via: Option<&Uri>, credential: HeaderMap, account: &str) -> Result<Self> {
        let url = via.map(|url| url.to_string().trim_end_matches('/').to_owned());
        let name = url
            .as_ref()
            .map_or_else(|| format!("{EMBEDDED_QUEUE_PREFIX}{account}"), |url| format!("{url}, as {account}"));
        Ok(Self { http: crate::args::local_client()?, url: url.unwrap_or_default(), credential, name })
    }

    /// The account in the ledger's name for a queue, if that queue is the state folder's own.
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
        let answer = async { request.send().await.map(|response| (response.status(), response)) };
        let (status, response) = answer.await.map_err(|_| anyhow!("no paceline answers at {}", self.url))?;
        Ok((status, response.bytes().await?))
    }

    /// Queues a row, and returns the message's id. After an error it may or may not be queued.
    pub async fn submit(&self, head: &Parts, key: &str, body: String) -> Result<String> {
        let request = (self.request(head.method.clone(), &head.uri.to_string()).body(body))
            .header("content-type", "application/json")
            .header("prefer", "respond-async")
            .header("priority", "u=5")
            .header("idempotency-key", key);
        let (status, body) = self.call(request).await?;
        let id = serde_json::from_slice::<Value>(&body).ok().filter(|_| status == StatusCode::ACCEPTED);
        id.and_then(|answer| Some(answer["id"].as_str()?.into())).ok_or_else(|| error_from_response(status, &body))
    }

    async fn find(&self, wanted: Value) -> Result<LookupResponse> {
        let (status, body) =
            self.call(self.request(Method::POST, "/_paceline/messages").body(wanted.to_string())).await?;
        serde_json::from_slice(&body).map_err(|_| error_from_response(status, &body))
    }

    /// The states of those of the messages that the queue has. With `withdraw`, it first cancels those that wait.
    pub async fn look_up(&self, ids: &[&str], withdraw: bool) -> Result<HashMap<String, MessageStatus>> {
        let mut all = HashMap::new();
        for ids in ids.chunks(MAX_LOOKUP) {
            all.extend(
                self.find(json!({ "ids": ids, "withdraw": withdraw }))
                    .await?
                    .messages
                    .into_iter()
                    .map(|message| (message.id.clone(), message)),
            );
        }
        Ok(all)
    }

    /// For each `Idempotency-Key`, the id of the message that was queued with it.
    pub async fn ids_by_idempotency_key(&self, keys: &[&str]) -> Result<Vec<Option<String>>> {
        let mut all = Vec::new();
        for keys in keys.chunks(MAX_LOOKUP) {
            all.extend(self.find(json!({ "keys": keys })).await?.ids);
        }
        Ok(all)
    }

    /// Whether the queue may be older than what it has sent.
    pub async fn is_restored(&self) -> Result<bool> {
        Ok(self.find(json!({})).await?.restored)
    }

    /// Makes sure that a `pace` is there to queue the rows, and returns where it sends them.
    pub async fn upstream_name(&self) -> Result<String> {
        self.find(json!({}))
            .await?
            .queues_for
            .with_context(|| format!("{} is not a `paceline pace`, or is in shadow mode", self.url))
    }
}

fn error_from_response(status: StatusCode, body: &[u8]) -> anyhow::Error {
    let body: Value = serde_json::from_slice(body).unwrap_or_default();
    let said = [&body["error"]["message"], &body["detail"]].into_iter().find(|text| text.is_string()).map(cell);
    anyhow!("the queue answered {status}: {}", said.unwrap_or_else(|| "is it a `paceline pace`?".into()))
}
