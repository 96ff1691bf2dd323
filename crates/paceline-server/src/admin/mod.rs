//! The admin listener.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::Router;
use axum::extract::State;
use axum::routing::get;
use http::StatusCode;
use tokio::net::TcpListener;

use crate::node::Node;

pub(crate) async fn serve(listener: TcpListener, node: Arc<Node>) {
    let router = Router::new().route("/healthz", get("ok\n")).route("/readyz", get(ready)).with_state(node);
    axum::serve(listener, router).await.expect("axum retries a failed accept");
}

async fn ready(State(node): State<Arc<Node>>) -> (StatusCode, &'static str) {
    if node.ready.load(Relaxed) { (StatusCode::OK, "ready\n") } else { (StatusCode::SERVICE_UNAVAILABLE, "stopping\n") }
}
