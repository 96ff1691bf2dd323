//! Each adapter of the engine, behind one way of making a call.

use std::time::Duration;

use axum::Router;
use axum::body::Body;
use paceline::reqwest::Pace;
use paceline::tower::PolicyLayer;
use paceline::{Call, Pacer, Tried};
use paceline_test_support::Redis;
use reqwest::{Client, Method, Response};
use reqwest_middleware::ClientWithMiddleware;
use serde_json::json;
use tokio::net::TcpListener;

use crate::harness::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Adapter {
    Serve,
    ServeOnRedis,
    Tower,
    Pace,
    PaceOnRedis,
    Reqwest,
    Drain,
    Pacer,
}

#[allow(clippy::large_enum_variant, reason = "a test has one")]
pub enum Front {
    /// A server, and whatever must live as long as that does.
    Server {
        url: String,
        _gateway: Option<Box<Paceline>>,
        _redis: Option<Redis>,
    },
    Client(ClientWithMiddleware, String),
    Queue(Box<Paceline>),
    Pacer(Pacer, String),
}

fn client() -> Client {
    Client::builder().no_proxy().build().unwrap()
}

impl Front {
    /// Puts `adapter` in front of `upstream`. The policy's quota is called `units`.
    pub async fn start(adapter: Adapter, policy: &str, upstream: &str) -> Self {
        let parsed = paceline::parse_policy(policy).unwrap();
        let command = if matches!(adapter, Adapter::Serve | Adapter::ServeOnRedis) { "serve" } else { "pace" };
        let setup = Setup::new(command, policy, upstream);
        match adapter {
            Adapter::Serve | Adapter::Pace => Self::gateway(setup, None).await,
            Adapter::ServeOnRedis | Adapter::PaceOnRedis => {
                let redis = Redis::start(&[]);
                Self::gateway(setup.arg("--counters").arg(&redis.url), Some(redis)).await
            }
            Adapter::Drain => Self::Queue(setup.start().await.into()),
            Adapter::Tower => Self::service(PolicyLayer::new(parsed), upstream.into()).await,
            Adapter::Reqwest => {
                Self::Client(Pace::from_policy(parsed).client(Client::builder().no_proxy()).unwrap(), upstream.into())
            }
            Adapter::Pacer => Self::Pacer(Pacer::from_policy(parsed, "units").unwrap(), upstream.into()),
        }
    }

    async fn gateway(setup: Setup, redis: Option<Redis>) -> Self {
        let gateway = setup.start().await;
        Self::Server { url: gateway.url.clone(), _gateway: Some(gateway.into()), _redis: redis }
    }

    /// A service that answers whatever the upstream does.
    async fn service(layer: PolicyLayer, upstream: String) -> Self {
        let relay = async move |body: String| match client().post(&upstream).body(body).send().await {
            Ok(response) => http::Response::from(response).map(Body::new),
            Err(_) => http::Response::builder().status(502).body(Body::empty()).unwrap(),
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        tokio::spawn(axum::serve(listener, Router::new().fallback(relay).layer(layer)).into_future());
        Self::Server { url, _gateway: None, _redis: None }
    }

    /// Makes a POST that is estimated at `units`, and returns its response with the body unread.
    pub async fn open(&self, key: &str, units: u32) -> Option<Response> {
        let body = json!({ "units": units }).to_string();
        match self {
            Self::Server { url, .. } => client().post(url).header("x-api-key", key).body(body).send().await.ok(),
            Self::Client(client, url) => client.post(url).header("x-api-key", key).body(body).send().await.ok(),
            Self::Queue(_) | Self::Pacer(..) => unreachable!("its caller sees no response"),
        }
    }

    /// Makes a POST that is estimated at `units`, and waits until nothing more will come of it.
    pub async fn call(&self, units: u32) {
        match self {
            Self::Queue(gateway) => deliver(gateway, units).await,
            Self::Pacer(pacer, url) => _ = pacer.run(Call::new("key").estimate(units), || attempt(url)).await,
            _ => {
                if let Some(response) = self.open(KEY, units).await {
                    _ = response.bytes().await;
                }
            }
        }
    }
}

/// Queues a message, and cancels it if a quota holds it or it cannot be sent.
async fn deliver(gateway: &Paceline, units: u32) {
    let request = gateway.request(Method::POST, "/").header("prefer", "respond-async");
    let reply = Reply::to(request.body(json!({ "units": units }).to_string())).await;
    let path = reply.header("location");
    until("the message has ended", async || {
        let message = gateway.get(path).await.json();
        // A sender may still be stopped by an earlier message, and then this message goes as its probe.
        let awaits_its_probe = message["heldBy"]["state"] == "stopped" && message["attempts"] == 0;
        if message["status"] == "waiting" && !message["heldBy"].is_null() && !awaits_its_probe {
            Reply::to(gateway.request(Method::DELETE, path)).await;
        }
        !["waiting", "sending"].contains(&message["status"].as_str().unwrap())
    })
    .await;
    // A sender that has been stopped or held need not wait for its next probe.
    gateway.queue(&["resume"]).await;
}

/// What a program does that paces its own calls.
async fn attempt(url: &str) -> Tried<()> {
    let response = match client().post(url).body("{}").timeout(Duration::from_secs(30)).send().await {
        Ok(response) => response,
        Err(error) if error.is_connect() => return Tried::NotSent(()),
        Err(_) => return Tried::Unknown(()),
    };
    if response.status() == 429 {
        return Tried::Throttled((), None);
    }
    let body: serde_json::Value = serde_json::from_slice(&response.bytes().await.unwrap()).unwrap();
    body["usage"]["total"].as_u64().map_or(Tried::Done(()), |units| Tried::Used((), units as u32))
}
