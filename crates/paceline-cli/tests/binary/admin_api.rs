//! The admin API agrees with its OpenAPI description.

use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::*;

/// A gateway with one waiting message, so that lists and reports are not empty, and that message's id.
async fn gateway_with_a_message() -> (Paceline, String) {
    let gateway = Paceline::serve(PRESET, "sandbox").await;
    gateway.admin(Method::POST, "/api/queue/pause", "").await;
    let id = gateway.post(QUEUED, &message(0)).await.json()["id"].as_str().unwrap().to_owned();
    (gateway, id)
}

/// A valid body for each call that needs one.
fn body_for(method: &str, path: &str) -> Value {
    match (method, path) {
        ("put", "/api/plans/{key}/{value}") => json!({ "plan": "high_throughput" }),
        ("post", "/api/queue/messages/{id}/resolve") => json!({ "status": "sent" }),
        _ => json!({}),
    }
}

#[tokio::test]
async fn every_described_call_answers_as_described() {
    let (gateway, id) = gateway_with_a_message().await;
    let description = gateway.admin_get("/api/openapi.json").await.json();
    let mut schemas = boon::Schemas::new();
    let mut compiler = boon::Compiler::new();
    let paths = description["paths"].as_object().unwrap();
    assert!(paths.contains_key("/api/queue/messages/{id}"), "the description has {:?}", Vec::from_iter(paths.keys()));

    for (path, calls) in paths {
        let url = path.replace("{id}", &id).replace("{key}/{value}", &format!("sender/{SENDER}"));
        for (method, call) in calls.as_object().unwrap() {
            let body = body_for(method, path).to_string();
            let reply = gateway.admin(method.to_uppercase().parse().unwrap(), &url, &body).await;
            assert!([200, 400, 409].contains(&reply.status), "{method} {path}: {}", reply.status);

            let response = &call["responses"][if reply.status == 200 { "200" } else { "default" }];
            let media_type = reply.header("content-type").split(';').next().unwrap();
            let content = &response["content"][media_type];
            assert!(content.is_object(), "{method} {path} answers with {media_type}, which is not described");
            if media_type.ends_with("json") {
                let name = format!("urn:{method}:{}", path.replace(['{', '}'], ""));
                let schema = json!({ "allOf": [content["schema"]], "components": description["components"] });
                compiler.add_resource(&name, schema).unwrap();
                let schema = compiler.compile(&name, &mut schemas).unwrap();
                let result = schemas.validate(&reply.json(), schema).map_err(|error| format!("{error:#}"));
                assert_eq!(result, Ok(()), "{method} {path}");
            }
        }
    }
}

#[tokio::test]
async fn a_bad_query_is_answered_with_a_problem() {
    let gateway = Paceline::serve(PRESET, "sandbox").await;
    let reply = gateway.admin_get("/api/queue/messages?state=lost").await;
    assert_eq!(reply.status, 400);
    assert_eq!(reply.header("content-type"), "application/problem+json");
    assert_contains!(reply.text, "lost");
}

#[tokio::test]
async fn cancel_goes_on_after_an_id_that_it_cannot_cancel() {
    let (gateway, id) = gateway_with_a_message().await;
    let mut cancel = command(&gateway.setup.path(""));
    let (code, said) = run(cancel.args(["queue", "--admin", &gateway.admin, "cancel", "nope", &id])).await;
    assert_eq!(code, 1);
    assert_contains!(said, "cannot cancel nope");
    assert_eq!(gateway.count("cancelled").await, 1);
}

#[tokio::test]
async fn a_pause_of_an_account_that_cannot_exist_is_refused() {
    let gateway = Paceline::serve(PRESET, "sandbox").await;
    assert_eq!(gateway.admin(Method::POST, "/api/queue/pause", r#"{"account":"nobody"}"#).await.status, 404);
}
