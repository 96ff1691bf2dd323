//! What the gateway gives back, and what outlasts a restart. `adapters` has what all adapters have in common.

use std::time::Duration;

use reqwest::Method;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use crate::harness::*;

/// A hundred units an hour, with further fields of the quota, and further lines of the policy before it.
fn policy(top: &str, fields: &str) -> String {
    format!(
        "{top}\nroutes.'GET /left' = {{ enforce = ['units'], auth = false }}\n[quotas.units]\nper = ['client_ip']\n\
         limits = [{{ rate = '100/h', algorithm = 'sliding_window' }}]\n{fields}"
    )
}

const ESTIMATED: &str = "cost = { header = 'X-Units', default = 1 }\nsettle = { json = '/used' }";

/// What is left after one more unit.
async fn remaining(gateway: &Paceline) -> u32 {
    gateway.get("/left").await.header("ratelimit-remaining").parse().unwrap()
}

#[tokio::test]
async fn a_request_that_a_full_queue_turns_away_or_that_repeats_a_key_costs_nothing() {
    let top = "queue.max_waiting = 1\nroutes.'POST /m' = { enforce = ['units'], queue = {} }";
    let gateway = Paceline::serve(&policy(top, ""), &Upstream::start().await.url).await;
    gateway.queue(&["pause"]).await;
    for (key, status) in [("a", 202), ("a", 202), ("b", 429), ("", 400)] {
        let reply = Reply::to(gateway.request(Method::POST, "/m").header("idempotency-key", key)).await;
        assert_eq!(reply.status, status, "{key}");
        assert_eq!(reply.header("ratelimit-remaining"), "99", "{key}");
    }
    assert_eq!(remaining(&gateway).await, 98);
}

#[tokio::test]
async fn a_caller_that_hangs_up_while_it_waits_for_a_turn_is_not_charged() {
    let top = "upstream.max_wait = '1h'\nroutes.'POST /slow' = { enforce = ['units'], pace = ['printer'] }\n\
               quotas.printer = { per = [], limits = [{ rate = '1/min', algorithm = 'sliding_window' }] }";
    let gateway = Paceline::serve(&policy(top, ""), &Upstream::start().await.url).await;
    gateway.post("/slow", &json!({})).await;
    let impatient = gateway.request(Method::POST, "/slow").timeout(Duration::from_millis(300));
    assert!(impatient.send().await.unwrap_err().is_timeout());
    until("it has left the line", async || gateway.admin_get("/api/overview").await.json()["waiting"] == 0).await;
    assert_eq!(remaining(&gateway).await, 98);
}

#[tokio::test]
async fn guessing_keys_on_a_queued_route_is_charged() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::status(401)]);
    let top =
        "auth = { header = 'X-API-Key', verify = 'GET /me' }\nroutes.'POST /m' = { enforce = ['units'], queue = {} }";
    let gateway = Paceline::serve(&policy(top, ""), &upstream.url).await;
    assert_eq!(gateway.post("/m", &json!({})).await.status, 401);
    assert_eq!(remaining(&gateway).await, 98);
}

#[tokio::test]
async fn hanging_up_before_the_last_event_does_not_lower_the_charge() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let gateway = Paceline::serve(&policy("routes.'POST /chat'.enforce = ['units']", ESTIMATED), &url).await;
    let mut caller =
        connect(gateway.address(), "POST /chat HTTP/1.1\r\nHost: a\r\nX-Units: 60\r\nContent-Length: 0\r\n\r\n").await;
    let (mut stream, _) = listener.accept().await.unwrap();
    read_until(&mut stream, "\r\n\r\n").await;
    stream
        .write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: {\"used\":1}\n\n")
        .await
        .unwrap();
    read_until(&mut caller, "{\"used\":1}").await;
    drop(caller);
    read_until(&mut stream, "").await;
    Upstream::on(listener, None);
    assert_eq!(remaining(&gateway).await, 39);
}

#[tokio::test]
async fn only_codings_that_can_be_read_are_asked_for() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(&policy("", ESTIMATED), &upstream.url).await;
    for (asked, passed_on) in
        [("br, GZIP;q=0.8, zstd, deflate", "GZIP;q=0.8, deflate"), ("br", "identity"), ("*", "identity")]
    {
        Reply::to(gateway.request(Method::GET, "/left").header("accept-encoding", asked)).await;
        assert_eq!(upstream.seen().pop().unwrap().header("accept-encoding"), passed_on);
    }
}

#[tokio::test]
async fn a_success_that_is_not_counted_tells_nobody_to_wait() {
    let policy = policy("", "cost = 100\ncount = { status = 401 }");
    let gateway = Paceline::serve(&policy, &Upstream::start().await.url).await;
    let reply = gateway.get("/left").await;
    assert_eq!(reply.header("retry-after"), "");
    assert_eq!(reply.header("ratelimit-remaining"), "100");
}

/// The estimate is saved while the upstream works, and is settled after a later charge has been saved too.
#[tokio::test]
async fn a_charge_that_is_settled_after_it_was_saved_outlasts_a_restart() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::json(200, &json!({ "used": 5 })).after_millis(3_000)]);
    let mut gateway = Paceline::serve(&policy("", ESTIMATED), &upstream.url).await;
    let slow = tokio::spawn(Reply::to(gateway.request(Method::GET, "/left").header("x-units", "60")));
    until("it has arrived", async || upstream.seen().len() == 1).await;
    assert_eq!(remaining(&gateway).await, 39);
    slow.await.unwrap();
    gateway.restart("TERM").await;
    assert_eq!(remaining(&gateway).await, 100 - 5 - 1 - 1);
}

#[tokio::test]
async fn halt_on_can_name_a_success() {
    let upstream = Upstream::start().await;
    upstream.script(|_| Answer::json(200, &json!({ "error": "account_inactive" })));
    let policy =
        "upstream.halt_on = { status = 200, json = '/error', contains = 'inactive' }\nroutes.'POST /m'.queue = {}";
    let gateway = Paceline::serve(policy, &upstream.url).await;
    let message = gateway.post("/m", &json!({})).await.header("location").to_owned();
    until("it is halted", async || gateway.get(&message).await.json()["heldBy"]["state"] == "halted").await;
    assert_eq!(gateway.count("sent").await, 0);
}

#[tokio::test]
async fn a_charge_from_before_a_reset_refunds_nothing_of_later_charges() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::json(200, &json!({ "used": 1 })).after_millis(1_500)]);
    let gateway = Paceline::serve(
        &policy("routes.'POST /m'.enforce = ['units']", ESTIMATED)
            .replace("sliding", "fixed")
            .replace("100/h", "100/week"),
        &upstream.url,
    )
    .await;
    let costing = |units: &str| Reply::to(gateway.request(Method::POST, "/m").header("x-units", units));
    let slow = tokio::spawn(costing("30"));
    until("the slow request has arrived", async || upstream.posts().len() == 1).await;
    gateway.admin(Method::DELETE, "/api/usage/client_ip/127.0.0.1", "").await;
    costing("50").await;
    slow.await.unwrap();
    assert_eq!(remaining(&gateway).await, 49);
}

#[tokio::test]
async fn a_stream_is_settled_at_done_although_its_caller_then_hangs_up() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let gateway = Paceline::serve(&policy("routes.'POST /m'.enforce = ['units']", ESTIMATED), &url).await;
    let mut caller = connect(gateway.address(), "POST /m HTTP/1.1\r\nHost: x\r\nX-Units: 90\r\n\r\n").await;
    let (mut upstream, _) = listener.accept().await.unwrap();
    read_until(&mut upstream, "\r\n\r\n").await;
    let stream = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: {\"used\":42}\n\ndata: [DONE]\n\n";
    upstream.write_all(stream.as_bytes()).await.unwrap();
    read_until(&mut caller, "[DONE]\n\n\r\n").await;
    drop(caller);
    let usage = gateway.admin_get("/api/usage/client_ip/127.0.0.1").await.json();
    assert_eq!(usage["counters"][0]["limits"][0]["remaining"], 58);
}
