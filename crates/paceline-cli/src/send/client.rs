//! The queue as `send` sees it: over HTTP, whether it is its own or that of a running `pace`.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail};
use http::{HeaderMap, Method, StatusCode};
use paceline_queue::drain::Hold;
use paceline_queue::message::State;
use reqwest::RequestBuilder;
use serde::Deserialize;
use serde_json::{Value, json};

use super::ledger::Open;
use crate::table::cell;

/// The most ids in one look-up.
const MAX_LOOKUP: usize = 1_000;

pub struct QueueClient {
    pub http: reqwest::Client,
    /// Without a closing slash.
    pub url: String,
    pub credential: HeaderMap,
    /// What the ledger calls this queue and account.
    pub name: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    id: String,
    pub status: State,
    pub provider_id: Option<String>,
    pub note: Option<String>,
    pub held_by: Option<Hold>,
}

/// Why a row is not known to be queued.
pub enum Unqueued {
    /// This request added nothing.
    Refused(anyhow::Error),
    /// It may be queued.
    InDoubt(anyhow::Error),
}

impl QueueClient {
    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url)).headers(self.credential.clone())
    }

    async fn call(&self, request: RequestBuilder) -> Result<(StatusCode, bytes::Bytes)> {
        let answer = async { request.send().await.map(|response| (response.status(), response)) };
        let (status, response) = answer.await.map_err(|_| anyhow!("no paceline answers at {}", self.url))?;
        Ok((status, response.bytes().await?))
    }

    /// Queues a row, or finds it queued. Returns the message's id.
    pub async fn submit(&self, entry: &Open) -> Result<String, Unqueued> {
        let (method, path) = entry.route.split_once(' ').expect("it was checked");
        let request = (self.request(method.parse().expect("it was checked"), path).body(entry.body.clone()))
            .header("content-type", "application/json")
            .header("prefer", "respond-async")
            .header("priority", "u=5")
            .header("idempotency-key", &entry.idempotency_key);
        let (status, body) = self.call(request).await.map_err(Unqueued::InDoubt)?;
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        if let (StatusCode::ACCEPTED, Some(id)) = (status, body["id"].as_str()) {
            return Ok(id.into());
        }
        let said = [&body["error"]["message"], &body["detail"]].into_iter().find(|text| text.is_string()).map(cell);
        let error =
            anyhow!("the queue answered {status}: {}", said.unwrap_or_else(|| "is it a `paceline pace`?".into()));
        Err(if status.is_client_error() { Unqueued::Refused(error) } else { Unqueued::InDoubt(error) })
    }

    /// The states of those of the messages that the queue has.
    pub async fn look_up(&self, ids: &[&str]) -> Result<HashMap<String, Status>> {
        #[derive(Deserialize)]
        struct Found {
            messages: Vec<Status>,
        }
        let mut all = HashMap::new();
        for ids in ids.chunks(MAX_LOOKUP) {
            let (status, body) = self
                .call(self.request(Method::POST, "/_paceline/messages").body(json!({ "ids": ids }).to_string()))
                .await?;
            let found: Found = serde_json::from_slice(&body)
                .with_context(|| format!("{} answered {status}; is it a `paceline pace`?", self.url))?;
            all.extend(found.messages.into_iter().map(|message| (message.id.clone(), message)));
        }
        Ok(all)
    }

    /// Makes sure, before anything is entered in the ledger, that a `pace` is there to queue it.
    pub async fn greet(&self) -> Result<()> {
        let (status, body) = self.call(self.request(Method::POST, "/_paceline/messages").body(r#"{"ids":[]}"#)).await?;
        if serde_json::from_slice::<Value>(&body).unwrap_or_default()["respondAsync"] != true {
            bail!("{} answered {status}, and is not a `paceline pace`", self.url);
        }
        Ok(())
    }

    /// Withdraws a message, unless it has left.
    pub async fn cancel(&self, id: &str) -> Result<()> {
        match self.call(self.request(Method::DELETE, &format!("/_paceline/messages/{id}"))).await?.0 {
            StatusCode::OK | StatusCode::CONFLICT | StatusCode::NOT_FOUND => Ok(()),
            status => bail!("the queue answered {status} to a withdrawal"),
        }
    }
}
