//! Every size and count has a limit and a quick refusal, in a process whose memory is capped.

use rlimit::Resource;
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use crate::harness::*;

/// The allocator reserves a gibibyte at once, and then may not have another.
const DATA: u64 = 1_536 << 20;
const RESIDENT_KIB: u64 = 200 << 10;

/// Serves the preset and `policy` in a process whose data segment is capped.
async fn capped(policy: &str, upstream: &str) -> Paceline {
    let gateway = Paceline::serve(&format!("{PRESET}{policy}"), upstream).await;
    limit(&gateway, Resource::DATA, DATA);
    gateway
}

/// Lowers the soft limit on one of the process's resources.
fn limit(gateway: &Paceline, resource: Resource, to: u64) {
    let mut soft = 0;
    let mut hard = 0;
    rlimit::prlimit(gateway.id() as i32, resource, None, Some((&mut soft, &mut hard))).unwrap();
    rlimit::prlimit(gateway.id() as i32, resource, Some((to, hard)), None).unwrap();
}

fn assert_stayed_small(gateway: &Paceline) {
    let status = std::fs::read_to_string(format!("/proc/{}/status", gateway.id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    assert!(
        peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() < RESIDENT_KIB,
        "the peak of resident memory was {peak}"
    );
}

/// The head of a direct send, with further header lines.
fn post(more_headers: &str) -> String {
    format!("POST {DIRECT} HTTP/1.1\r\nx-api-key: {KEY}\r\n{more_headers}\r\n")
}

/// Sends raw bytes on a new connection. Returns the status code, or `reset` if the connection closes without one.
async fn status_of(gateway: &Paceline, request: &str) -> String {
    let (mut reader, mut writer) = connect(gateway.address(), "").await.into_split();
    let mut line = [0; 12];
    let (_, read) =
        tokio::join!(writer.write_all(request.as_bytes()), tokio::io::AsyncReadExt::read_exact(&mut reader, &mut line));
    read.map_or("reset".into(), |_| String::from_utf8_lossy(&line[9..]).into())
}

#[tokio::test]
async fn what_is_too_large_or_too_deep_is_answered_at_once() {
    let upstream = Upstream::start().await;
    let gateway = capped("", &upstream.url).await;
    let with_body = |body: &str| post(&format!("content-length: {}\r\n", body.len())) + body;
    let chunks = format!("10000\r\n{}\r\n", " ".repeat(1 << 16)).repeat(17);
    let nested = format!(r#"{{"from":"1","x":{}{}}}"#, "[".repeat(500_000), "]".repeat(500_000));
    for (request, status) in [
        (post(&format!("x: {}", "y".repeat(66_000))), "431"),
        (post(&"x: y\r\n".repeat(101)), "431"),
        (post("content-length: 99999999999\r\n"), "413"),
        (post("transfer-encoding: chunked\r\n") + &chunks, "413"),
        (with_body(&"[".repeat(1 << 20)), "400"),
        (with_body(&json!({ "from": "x".repeat(257) }).to_string()), "400"),
        (post(&format!("idempotency-key: {}\r\ncontent-length: 12\r\n", "k".repeat(256))) + r#"{"from":"1"}"#, "400"),
        (with_body(&nested), "200"),
    ] {
        assert_eq!(status_of(&gateway, &request).await, status, "{:.200}", request);
    }
    assert_eq!(upstream.posts().len(), 1);

    let queued = Reply::to(gateway.request(reqwest::Method::POST, QUEUED).body(nested)).await;
    let id = queued.text.split('"').nth(3).unwrap();
    assert_eq!(gateway.admin_get(&format!("/api/queue/messages/{id}")).await.status, 200);
    assert_stayed_small(&gateway);
}

#[tokio::test]
async fn clients_that_never_finish_a_large_body_neither_fill_memory_nor_crowd_out_small_ones() {
    let gateway = capped("server = { max_buffered = '16 MiB', client_timeout = '20s' }", "sandbox").await;
    let almost = post("content-length: 1000000\r\n") + &" ".repeat(999_999);
    let mut clients = Vec::new();
    for _ in 0..400 {
        clients.push(connect(gateway.address(), &almost).await);
    }
    assert_eq!(gateway.post(DIRECT, &message(0)).await.status, 200);
    assert_contains!(read_until(clients.last_mut().unwrap(), "\r\n").await, "503");
    assert_stayed_small(&gateway);

    drop(clients);
    let mut large = message(0);
    large["text"]["body"] = "x".repeat(500_000).into();
    until("there is room again", async || gateway.post(DIRECT, &large).await.status == 200).await;
}

#[tokio::test]
async fn connections_past_the_bound_are_closed_and_those_that_say_nothing_are_let_go() {
    let gateway = capped("server = { max_connections = 1, client_timeout = '2s' }", "sandbox").await;
    let mut silent = connect(gateway.address(), "GET / HT").await;
    until("it is counted", async || gateway.admin_get("/metrics").await.text.contains("paceline_connections 1")).await;
    assert_eq!(status_of(&gateway, "GET / HTTP/1.1\r\n\r\n").await, "reset");
    assert_eq!(read_until(&mut silent, "").await, "");
    until("there is room again", async || status_of(&gateway, "GET / HTTP/1.1\r\n\r\n").await == "401").await;
}

#[tokio::test]
async fn running_out_of_descriptors_loses_nothing_and_the_gateway_recovers() {
    let upstream = Upstream::start().await;
    let gateway = capped("", &upstream.url).await;
    gateway.queue(&["pause"]).await;
    gateway.post(QUEUED, &message(0)).await;
    assert_eq!(gateway.count("waiting").await, 1);
    limit(&gateway, Resource::NOFILE, 80);
    let mut idle = Vec::new();
    for _ in 0..120 {
        idle.push(TcpStream::connect(gateway.address()).await.unwrap());
    }
    until("it runs out", async || gateway.setup.log().contains("cannot accept")).await;
    assert_eq!(gateway.post(QUEUED, &message(1)).await.status, 200, "an open connection is still served");
    assert_eq!(gateway.admin(reqwest::Method::POST, "/api/queue/resume", "").await.status, 200);

    drop(idle);
    gateway.drained().await;
    assert_eq!(gateway.count("sent").await, 2);
    assert_eq!(upstream.posts().len(), 2);
    until("it accepts again", async || status_of(&gateway, "GET / HTTP/1.1\r\n\r\n").await == "401").await;
}

/// Answers each request with `beginning`, and then with `forever` until its reader goes.
async fn endless_upstream(beginning: &'static str, forever: &'static str) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                read_until(&mut stream, "\r\n\r\n").await;
                let more = forever.repeat(10_000);
                let mut wrote = stream.write_all(beginning.as_bytes()).await;
                while wrote.is_ok() {
                    wrote = stream.write_all(more.as_bytes()).await;
                }
            });
        }
    });
    url
}

#[tokio::test]
async fn an_upstream_header_without_end_is_502() {
    let gateway = capped("", &endless_upstream("HTTP/1.1 200 OK\r\nx: ", "y").await).await;
    assert_eq!(gateway.get("/").await.status, 502);
    assert_stayed_small(&gateway);
}

#[tokio::test]
async fn an_upstream_body_without_end_fills_no_memory() {
    let gateway =
        capped("server.client_timeout = '1s'", &endless_upstream("HTTP/1.1 200 OK\r\n\r\n", "body").await).await;
    let _never_read = connect(gateway.address(), &format!("GET / HTTP/1.1\r\nx-api-key: {KEY}\r\n\r\n")).await;
    assert_eq!(gateway.post(QUEUED, &message(0)).await.status, 200);
    until("it is sent", async || gateway.count("sent").await == 1).await;
    until("the reader is let go", async || gateway.admin_get("/metrics").await.text.contains("paceline_connections 0"))
        .await;
    assert_stayed_small(&gateway);
}

#[tokio::test]
async fn an_account_can_neither_see_nor_touch_anothers_messages_keys_or_capacity() {
    let gateway = capped("queue.max_waiting = 2", "sandbox").await;
    gateway.queue(&["pause"]).await;
    let send = |key, name: &str| {
        let request = gateway.request_as(key, reqwest::Method::POST, QUEUED).header("idempotency-key", name);
        Reply::to(request.body(message(0).to_string()))
    };
    let own = send(KEY, "first").await.json()["id"].as_str().unwrap().to_owned();
    assert_eq!(send(KEY, "second").await.status, 200);
    assert_eq!(send(KEY, "third").await.status, 429);
    assert_ne!(send("other", "first").await.json()["id"].as_str().unwrap(), own);

    let as_other = |method, path: &str| gateway.request_as("other", method, path);
    for (method, path) in [("GET", QUEUED), ("GET", "/_paceline/messages"), ("DELETE", "/_paceline/messages")] {
        assert_eq!(
            Reply::to(as_other(method.parse().unwrap(), &format!("{path}/{own}"))).await.status,
            404,
            "{method} {path}"
        );
    }
    let wanted = json!({ "ids": [own], "keys": ["second"], "withdraw": true }).to_string();
    let found = Reply::to(as_other(reqwest::Method::POST, "/_paceline/messages").body(wanted)).await;
    assert_eq!(found.json(), json!({ "messages": [], "ids": [null] }));
    assert_eq!(gateway.count("waiting").await, 3);
}
