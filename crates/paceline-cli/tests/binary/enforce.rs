//! `serve` admits exactly what its quotas allow, and tells a refused client why.

use reqwest::Method;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;

use crate::harness::*;

#[tokio::test]
async fn counts_are_exact_across_threads_and_a_refusal_never_reaches_the_upstream() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(&hourly(150), &upstream.url).await;
    let replies = (0..400).map(|_| gateway.get("/")).collect::<JoinSet<_>>().join_all().await;
    let admitted = replies.iter().filter(|reply| reply.status == 200);
    let mut remaining: Vec<u32> = admitted.map(|reply| reply.header("ratelimit-remaining").parse().unwrap()).collect();
    remaining.sort_unstable();
    assert_eq!(remaining, Vec::from_iter(0..150));
    assert_eq!(upstream.seen().len(), 150);

    let refusal = replies.iter().find(|reply| reply.status == 429).unwrap();
    assert_ne!(refusal.header("retry-after"), "");
    assert_eq!(refusal.header("retry-after"), refusal.header("ratelimit-reset"));
    assert_eq!(refusal.json()["requestId"], refusal.header("x-request-id"));
}

#[tokio::test]
async fn refusals_in_a_row_each_tell_their_own_limit_and_wait() {
    let policy = "quotas.a = { per = [], limits = [{ rate = '1/h' }] }\nquotas.b = { per = [], limits = [{ rate = '2/day' }] }\n\
                  routes = { '/a'.enforce = ['a'], '/b'.enforce = ['b'] }";
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(policy, &upstream.url).await;
    let mut refusals = Vec::new();
    for path in ["/a", "/b", "/b", "/a", "/a", "/b", "/b", "/a"] {
        let reply = gateway.get(path).await;
        if reply.status == 429 {
            refusals.push(reply);
        }
    }
    assert_eq!(refusals.iter().map(|reply| reply.header("ratelimit-limit")).collect::<String>(), "11221");
    for refusal in &refusals {
        assert_eq!(refusal.json()["requestId"], refusal.header("x-request-id"));
    }
    assert_ne!(refusals[0].header("x-request-id"), refusals[1].header("x-request-id"));
    let first = refusals[4].header("retry-after");
    until("the wait shrinks", async || gateway.get("/a").await.header("retry-after") != first).await;
}

#[tokio::test]
async fn a_wrong_request_is_neither_charged_nor_forwarded() {
    let upstream = Upstream::start().await;
    let policy =
        "server.max_body = '1 KiB'\nquotas.whatsapp_direct = { per = ['sender'], limits = [{ rate = '9/h' }] }";
    let gateway = Paceline::serve(&format!("{PRESET}{policy}"), &upstream.url).await;
    let post = || gateway.request(Method::POST, DIRECT).body(message(0).to_string());
    for (request, status, code) in [
        (post().body("{"), 400, "BAD_REQUEST"),
        (post().body("{}"), 400, "PARAM_MISSING"),
        (post().header("x-api-key", "second"), 400, "BAD_REQUEST"),
        (post().header("connection", "x-api-key"), 401, "UNAUTHORIZED"),
        (gateway.client.post(format!("{}{DIRECT}", gateway.url)), 401, "UNAUTHORIZED"),
        (post().body(json!({ "from": SENDER, "text": "x".repeat(3 << 20) }).to_string()), 413, "CONTENT_TOO_LARGE"),
        (post().header("content-encoding", "gzip"), 415, "BAD_REQUEST"),
        (gateway.request(Method::GET, "/_paceline/other"), 404, "NOT_FOUND"),
    ] {
        let reply = Reply::to(request).await;
        assert_eq!(reply.status, status, "expected {code}: {reply:?}");
        assert_eq!(reply.json()["error"]["code"], code, "{reply:?}");
    }
    let chunks = format!("400\r\n{}\r\n", " ".repeat(0x400)).repeat(2);
    let request = format!("POST {DIRECT} HTTP/1.1\r\nx-api-key: k\r\ntransfer-encoding: chunked\r\n\r\n{chunks}");
    assert_contains!(read_until(&mut connect(gateway.address(), &request).await, "\r\n").await, "413");

    assert_eq!(upstream.seen().len(), 0, "nothing may reach the upstream");
    assert_eq!(Reply::to(post()).await.header("ratelimit-remaining"), "8");
}

#[tokio::test]
async fn a_401_says_how_to_authenticate() {
    for (header, challenge) in
        [("X-API-Key", r#"APIKey header="x-api-key""#), ("Authorization", r#"Bearer realm="api""#)]
    {
        let gateway = Paceline::serve(&hourly(1).replace("X-API-Key", header), "sandbox").await;
        let reply = Reply::to(gateway.client.get(&gateway.url)).await;
        assert_eq!(reply.status, 401, "{header}");
        assert_eq!(reply.header("www-authenticate"), challenge, "{header}");
    }
}

#[tokio::test]
async fn a_refused_client_keeps_its_connection_though_its_body_comes_late() {
    let gateway = Paceline::serve(&hourly(1), "sandbox").await;
    let mut stream = connect(gateway.address(), "POST / HTTP/1.1\r\ncontent-length: 2\r\n\r\n").await;
    assert_contains!(read_until(&mut stream, "}").await, "HTTP/1.1 401");
    stream.write_all(b"{}GET /v2/balance HTTP/1.1\r\nx-api-key: k\r\n\r\n").await.unwrap();
    assert_contains!(read_until(&mut stream, "}").await, "200 OK");
}

#[tokio::test]
async fn routes_match_the_path_that_the_upstream_will_see() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(PRESET, &format!("{}/v2/", upstream.url)).await;
    let reply = gateway.post("//SMS/;x?a=%20", &json!({})).await;
    assert!(reply.header("ratelimit-policy").ends_with("scope=sms"), "{reply:?}");
    assert_eq!(upstream.seen()[0].head.uri, "/v2//SMS/;x?a=%20");
}

#[tokio::test]
async fn an_in_flight_slot_is_freed_by_an_answer_and_by_a_hang_up() {
    let upstream = Upstream::start().await;
    let policy = "quotas.api = { per = [], limits = [{ in_flight = 1 }] }\nroutes.'/*'.enforce = ['api']";
    let gateway = Paceline::serve(policy, &upstream.url).await;
    upstream.answers([Answer::ok().after_millis(600_000)]);
    let stuck = connect(gateway.address(), "GET / HTTP/1.1\r\n\r\n").await;
    until("it arrives", async || upstream.seen().len() == 1).await;
    assert_eq!(gateway.get("/").await.status, 429);
    drop(stuck);
    until("the slot is free", async || gateway.get("/").await.status == 200).await;
    assert_eq!(gateway.get("/").await.status, 200);
}
