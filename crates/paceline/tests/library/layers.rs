//! These tests put the tower layers in front of an axum service, and check what the client and the service each see.

use axum::Router;
use axum::body::{Body, to_bytes};
use http::{Request, Response};
use paceline::tower::{LimitLayer, PolicyLayer};
use paceline::{Limit, parse_policy};
use serde_json::Value;
use tower::ServiceExt;

use crate::{SECOND, clock, limiter};

const SEND_DIRECTLY: &str = "/v2/whatsapp/messages/sendDirectly";

fn echo() -> Router {
    Router::new().fallback(async |body: String| body)
}

async fn call(app: &Router, path: &str, body: &str) -> Response<Body> {
    let request = Request::post(path).header("x-api-key", "key").body(Body::from(body.to_owned()));
    app.clone().oneshot(request.unwrap()).await.unwrap()
}

async fn text(response: Response<Body>) -> String {
    String::from_utf8(to_bytes(response.into_body(), usize::MAX).await.unwrap().into()).unwrap()
}

#[tokio::test]
async fn an_hourly_quota_spent_by_half_past_gives_the_presets_429() {
    let clock = clock();
    let app = echo().layer(PolicyLayer::with_clock(parse_policy("preset = 'ycloud'").unwrap(), clock.clone()));
    for _ in 0..10_000 {
        assert_eq!(call(&app, "/v2/balance", "").await.status(), 200);
        clock.advance(SECOND * 1_800 / 10_000);
    }
    let response = call(&app, "/v2/balance", "").await;
    let header = |name| response.headers()[name].to_str().unwrap().to_owned();
    assert_eq!(response.status(), 429);
    assert_eq!(header("content-type"), "application/json");
    assert_eq!(header("retry-after"), "1800");
    assert_eq!(header("ratelimit-limit"), "10000");
    assert_eq!(header("ratelimit-remaining"), "0");
    assert_eq!(header("ratelimit-reset"), "1800");
    assert_eq!(
        header("ratelimit-policy"),
        "200;w=1;burst=200;algorithm=token_bucket;level=account;scope=management_api, \
         10000;w=3600;algorithm=fixed_window;level=account;scope=management_api"
    );
    let id = header("ycloud-request-id");
    let message = "The management_api limit of 10000 an hour (fixed window) is used up.";
    assert_eq!(
        text(response).await,
        format!(
            r#"{{"error":{{"status":429,"code":"ACCOUNT_RATE_LIMITED","message":"{message}","requestId":"{id}"}}}}"#
        )
    );
}

#[tokio::test]
async fn a_body_that_gave_a_key_still_reaches_the_service() {
    let app = echo().layer(PolicyLayer::new(parse_policy("preset = 'ycloud'").unwrap()));
    let response = call(&app, SEND_DIRECTLY, r#"{"from":"+15550100001"}"#).await;
    assert_eq!(response.headers()["ratelimit-remaining"], "79");
    assert_eq!(text(response).await, r#"{"from":"+15550100001"}"#);
}

#[tokio::test]
async fn a_malformed_body_that_should_give_a_key_gets_400() {
    let app = echo().layer(PolicyLayer::new(parse_policy("preset = 'ycloud'").unwrap()));
    assert_eq!(call(&app, SEND_DIRECTLY, "{").await.status(), 400);
}

#[tokio::test]
async fn a_request_is_in_flight_until_its_response_has_been_read() {
    let app = echo().layer(LimitLayer::new(limiter(&[Limit::in_flight(1)], &clock()), |_| Some("all")));
    let first = call(&app, "/", "hello").await;
    let second = call(&app, "/", "").await;
    assert_eq!(second.headers()["content-type"], "application/problem+json");
    let problem: Value = serde_json::from_str(&text(second).await).unwrap();
    assert_eq!(problem["status"], 429);
    assert_eq!(problem["violated-policies"][0], "default");
    assert_eq!(text(first).await, "hello");
    assert_eq!(call(&app, "/", "").await.status(), 200);
}
