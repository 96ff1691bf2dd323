//! This example is an axum service that allows each tenant 5 requests a minute.
//!
//! ```sh
//! cargo run -p paceline --example axum
//! curl -i -H 'X-Tenant: acme' http://127.0.0.1:3000/
//! ```

use std::error::Error;

use axum::Router;
use axum::routing::get;
use paceline::Limiter;
use paceline::tower::LimitLayer;
use tokio::net::TcpListener;

fn app() -> Result<Router, Box<dyn Error>> {
    let limiter = Limiter::builder().name("api").limit("5/min".parse()?).build()?;
    let by_tenant =
        LimitLayer::new(limiter, |request| Some(request.headers.get("x-tenant")?.to_str().ok()?.to_owned()));
    Ok(Router::new().route("/", get("hello\n")).layer(by_tenant))
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    Ok(axum::serve(TcpListener::bind("127.0.0.1:3000").await?, app()?).await?)
}

/// Serves the app on a free port, and returns its URL.
#[cfg(test)]
async fn spawn_app() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app().unwrap()).into_future());
    url
}

#[tokio::test]
async fn each_tenant_gets_five_requests() {
    let url = spawn_app().await;
    let client = reqwest::Client::builder().no_proxy().build().unwrap();

    let mut statuses = Vec::new();
    for tenant in ["acme"; 6].into_iter().chain(["globex"]) {
        statuses.push(client.get(&url).header("x-tenant", tenant).send().await.unwrap().status().as_u16());
    }
    assert_eq!(statuses, [200, 200, 200, 200, 200, 429, 200]);
}

#[tokio::test]
async fn a_request_without_a_tenant_gets_400() {
    let url = spawn_app().await;
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    assert_eq!(client.get(&url).send().await.unwrap().status(), 400);
}
