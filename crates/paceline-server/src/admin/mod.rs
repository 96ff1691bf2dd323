//! The admin listener: probes, metrics, the dashboard, and the JSON API that operators and `paceline queue` call.
//!
//! A handler's `#[utoipa::path]` attribute gives both its route and its entry in `/api/openapi.json`, so every call that
//! is served is described. The handler's doc comment becomes the entry's summary.

mod backup;
mod dashboard;
mod description;
mod error;
mod guard;
mod messages;
mod plans;
mod queue;
mod usage;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use axum::extract::State;
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Extension, Json};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use serde::Serialize;
use tokio::net::TcpListener;
use utoipa::ToSchema;
use utoipa::openapi::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use self::error::{AdminError, JsonResult};
use crate::metrics::exposition;
use crate::node::Node;

type Routes = OpenApiRouter<Arc<Node>>;

/// Serves the admin listener until the task is dropped. With a `token`, every call but the probes needs it.
pub(crate) async fn serve(listener: TcpListener, node: Arc<Node>, token: Option<String>) {
    tokio::spawn(sample_history(node.clone()));
    let (router, calls) = Routes::default()
        .route("/", get(async || dashboard::page()))
        .routes(routes!(metrics))
        .routes(routes!(describe_api))
        .routes(routes!(dashboard::overview))
        .routes(routes!(reload))
        .routes(routes!(backup::download_backup))
        .merge(usage::routes())
        .merge(plans::routes())
        .merge(queue::routes())
        .merge(messages::routes())
        .fallback(async || AdminError::new(StatusCode::NOT_FOUND, "The admin listener has nothing at this path."))
        // A layer covers only the routes that were added before it, which leaves the probes open.
        .layer(axum::middleware::from_fn_with_state(token.map(Into::into), guard::check))
        .routes(routes!(liveness))
        .routes(routes!(readiness))
        .split_for_parts();
    let router = router.layer(Extension(Arc::new(description::complete(calls)))).with_state(node);
    axum::serve(listener, router).await.expect("axum retries a failed accept");
}

/// Says that the process is alive.
#[utoipa::path(get, path = "/healthz", security(()), responses((status = OK, description = "It is.", body = str)))]
async fn liveness() -> &'static str {
    "ok\n"
}

/// Says whether the gateway wants traffic.
#[utoipa::path(get, path = "/readyz", security(()), responses(
    (status = OK, description = "It does.", body = str),
    (status = SERVICE_UNAVAILABLE, description = "It is stopping.", body = str),
))]
async fn readiness(State(node): State<Arc<Node>>) -> (StatusCode, &'static str) {
    if node.ready.load(Relaxed) { (StatusCode::OK, "ready\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "stopping\n") }
}

/// Returns the metrics in Prometheus's text format.
#[utoipa::path(get, path = "/metrics", responses((status = OK, description = "The metrics.", body = str)))]
async fn metrics(State(node): State<Arc<Node>>) -> impl IntoResponse {
    ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], exposition(&node).await)
}

/// Returns this description.
#[utoipa::path(get, path = "/api/openapi.json", responses((status = OK, description = "The description.", body = Object)))]
async fn describe_api(Extension(description): Extension<Arc<OpenApi>>) -> Json<OpenApi> {
    Json(OpenApi::clone(&description))
}

/// The result of a reload.
#[derive(Serialize, ToSchema)]
struct Reloaded {
    /// What an operator should know about the change.
    warnings: Vec<String>,
}

/// Reloads the policy.
///
/// A policy with errors gets 422 and a list of them, and the old policy stays in force.
#[utoipa::path(post, path = "/api/reload", responses((status = OK, description = "The policy is in force.", body = Reloaded)))]
async fn reload(State(node): State<Arc<Node>>) -> JsonResult<Reloaded> {
    let warnings = node.reload().await.map_err(|errors| AdminError::new(StatusCode::UNPROCESSABLE_ENTITY, errors))?;
    Ok(Json(Reloaded { warnings }))
}

/// Records the traffic of each second, for the dashboard's chart.
async fn sample_history(node: Arc<Node>) {
    let mut seconds = tokio::time::interval(Duration::from_secs(1));
    loop {
        seconds.tick().await;
        node.history.lock().sample(&node.metrics.totals());
    }
}
