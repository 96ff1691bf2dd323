use reqwest::Method;
use serde_json::json;
use tokio::task::JoinSet;

use crate::harness::*;

#[tokio::test]
async fn it_answers_each_send_and_says_that_nothing_is_sent() {
    let gateway = Paceline::serve(PRESET, "sandbox").await;
    assert!(gateway.banner.contains("nothing is really sent"));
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
        assert_eq!(gateway.post(path, &body).await.json().pointer(pointer).unwrap(), expected);
    }
    let balance = gateway.get("/v2/balance").await;
    assert_eq!(
        (balance.header("paceline-sandbox"), &balance.json()["currency"]),
        ("nothing is really sent", &"USD".into())
    );

    let path = format!("{QUEUED}/{}", gateway.post(DIRECT, &message(2)).await.json()["id"].as_str().unwrap());
    assert_eq!(gateway.get(&path).await.json()["externalId"], "m2");
    assert_eq!(Reply::to(gateway.request_as("another", Method::GET, &path)).await.status, 404);
}

#[tokio::test]
async fn a_number_over_its_ceiling_gets_metas_code() {
    let gateway = Paceline::serve("", "sandbox").await;
    let replies = (0..400).map(|n| gateway.post(DIRECT, &message(n))).collect::<JoinSet<_>>().join_all().await;
    assert!(replies.iter().filter(|reply| reply.status == 200).count() >= 80);
    let refusal = replies.iter().find(|reply| reply.status == 429).unwrap();
    assert_eq!(refusal.json()["error"]["whatsappApiError"]["code"], "130429");
}
