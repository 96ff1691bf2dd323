//! The admin listener.

mod backup;
mod dashboard;
mod guard;
mod queue;
mod usage;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use paceline_queue::store::StoreError;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::metrics::exposition;
use crate::node::Node;

pub(crate) async fn serve(listener: TcpListener, node: Arc<Node>, token: Option<String>) {
    tokio::spawn(keep_history(node.clone()));
    let router = Router::new()
        .route("/", get(async || dashboard::page()))
        .route(
            "/metrics",
            get(async |node: State<Arc<Node>>| {
                ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], exposition(&node).await)
            }),
        )
        .route("/api/openapi.json", get(([(CONTENT_TYPE, "application/json")], include_str!("openapi.json"))))
        .route("/api/overview", get(dashboard::overview))
        .route("/api/reload", post(reload))
        .merge(usage::routes())
        .merge(queue::routes())
        .fallback(async || AdminError::new(StatusCode::NOT_FOUND, "The admin listener has nothing at this path."))
        .layer(axum::middleware::from_fn_with_state(token.map(Into::into), guard::check))
        .route("/healthz", get("ok\n"))
        .route("/readyz", get(ready))
        .with_state(node);
    axum::serve(listener, router).await.expect("axum retries a failed accept");
}

async fn ready(State(node): State<Arc<Node>>) -> (StatusCode, &'static str) {
    if node.ready.load(Relaxed) { (StatusCode::OK, "ready\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "stopping\n") }
}

async fn reload(node: State<Arc<Node>>) -> Answer {
    let warnings = node.reload().await.map_err(|errors| AdminError::new(StatusCode::UNPROCESSABLE_ENTITY, errors))?;
    Ok(Json(json!({ "warnings": warnings })))
}

async fn keep_history(node: Arc<Node>) {
    let mut seconds = tokio::time::interval(std::time::Duration::from_secs(1));
    loop {
        seconds.tick().await;
        node.history.lock().sample(&node.metrics.totals());
    }
}

type Answer = Result<Json<Value>, AdminError>;

/// An RFC 9457 problem.
struct AdminError(StatusCode, String);

impl AdminError {
    fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        Self(status, detail.into())
    }
}

impl From<StoreError> for AdminError {
    fn from(error: StoreError) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, format!("The queue cannot be used just now: {error}."))
    }
}

impl From<paceline_engine::store::redis::Unreachable> for AdminError {
    fn from(_: paceline_engine::store::redis::Unreachable) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, "The shared counters cannot be reached just now.".into())
    }
}

impl From<std::io::Error> for AdminError {
    fn from(error: std::io::Error) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, format!("The change is in force, but cannot be saved yet: {error}."))
    }
}

impl IntoResponse for AdminError {
    fn into_response(self) -> Response {
        let problem = json!({ "title": self.0.canonical_reason(), "status": self.0.as_u16(), "detail": self.1 });
        (self.0, [(CONTENT_TYPE, "application/problem+json")], problem.to_string()).into_response()
    }
}

/// JSON whatever the `Content-Type`, as `curl -d` sends it. No body is `{}`.
fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T, AdminError> {
    serde_json::from_slice(if body.is_empty() { b"{}" } else { body }).map_err(|error| {
        AdminError::new(StatusCode::BAD_REQUEST, format!("The body is not what this call takes: {error}."))
    })
}
