//! `--sandbox`, the built-in stand-in for YCloud's API.

use reqwest::Method;
use serde_json::json;
use tokio::task::JoinSet;

use crate::harness::*;

#[tokio::test]
async fn the_sandbox_answers_each_kind_of_send() {
    let gateway = Paceline::serve(PRESET, "sandbox").await;
    let email =
        json!({ "from": "Shop <a@example.com>", "to": "b@example.com,c@example.com", "subject": "s", "content": "c" });
    for (path, body, pointer, expected) in [
        ("/v2/emails", email, "/to/1/address", "c@example.com"),
        ("/v2/sms", json!({ "to": SENDER, "text": "hi" }), "/status", "accepted"),
        ("/v2/voices", json!({ "to": SENDER, "verificationCode": "1234" }), "/to", SENDER),
        (QUEUED, message(0), "/externalId", "m0"),
        (DIRECT, message(1), "/wabaId", "sandbox"),
        ("/v2/sms", json!({ "to": SENDER }), "/error/code", "PARAM_MISSING"),
    ] {
        assert_eq!(gateway.post(path, &body).await.json().pointer(pointer).unwrap(), expected, "{path} {pointer}");
    }
}

#[tokio::test]
async fn the_sandbox_says_that_nothing_is_really_sent() {
    let gateway = Paceline::serve(PRESET, "sandbox").await;
    assert_contains!(gateway.banner, "nothing is really sent");
    let balance = gateway.get("/v2/balance").await;
    assert_eq!(balance.header("paceline-sandbox"), "nothing is really sent");
    assert_eq!(balance.json()["currency"], "USD");
}

#[tokio::test]
async fn the_sandbox_shows_a_sent_message_only_to_its_own_account() {
    let gateway = Paceline::serve(PRESET, "sandbox").await;
    let path = format!("{QUEUED}/{}", gateway.post(DIRECT, &message(2)).await.json()["id"].as_str().unwrap());
    assert_eq!(gateway.get(&path).await.json()["externalId"], "m2");
    assert_eq!(Reply::to(gateway.request_as("another", Method::GET, &path)).await.status, 404);
}

#[tokio::test]
async fn a_number_over_its_ceiling_gets_metas_code() {
    let gateway = Paceline::serve("", "sandbox").await;
    let replies = (0..400).map(|n| gateway.post(DIRECT, &message(n))).collect::<JoinSet<_>>().join_all().await;
    let accepted = replies.iter().filter(|reply| reply.status == 200).count();
    assert!(accepted >= 80, "only {accepted} were accepted");
    let refusal = replies.iter().find(|reply| reply.status == 429).unwrap();
    assert_eq!(refusal.json()["error"]["whatsappApiError"]["code"], "130429");
}
