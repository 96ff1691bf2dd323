//! `serve` as an HTTP proxy: headers, streaming, upgrades, framing, and peers that fail or stall.

use reqwest::Method;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};

use crate::harness::*;

/// A gateway in front of a bare socket: the client's end, and the upstream's once `request` has reached it.
async fn bare(policy: &str, request: &str) -> (Paceline, TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let gateway = Paceline::serve(policy, &format!("http://{}", listener.local_addr().unwrap())).await;
    let client = connect(gateway.address(), request).await;
    (gateway, client, listener.accept().await.unwrap().0)
}

async fn write(stream: &mut TcpStream, text: &str) {
    stream.write_all(text.as_bytes()).await.unwrap();
}

/// Sends a request with hop-by-hop and forwarding headers, whose answer has a hop-by-hop header too. Checks what holds
/// under any policy, and returns the request as it reached the upstream.
async fn forwarded_under(policy: &str) -> Seen {
    let upstream = Upstream::start().await;
    upstream
        .script(|_| Answer::status(302).header("location", "/b").header("connection", "x-hop").header("x-hop", "1"));
    let request = "GET http://other.example/a HTTP/1.1\r\nconnection: close, x-private\r\nx-private: 1\r\nx-kept: 1\r\n\
                   upgrade: h2c\r\nx-forwarded-for: 203.0.113.9\r\nx-forwarded-proto: https\r\nx-request-id: mine\r\n\r\n";
    let gateway = Paceline::serve(policy, &upstream.url).await;
    let response = read_until(&mut connect(gateway.address(), request).await, "").await;
    let seen = upstream.seen().pop().unwrap();
    assert_eq!(seen.head.uri, "/a");
    for name in ["x-private", "upgrade", "connection"] {
        assert_eq!(seen.header(name), "", "{name} is hop-by-hop");
    }
    assert_eq!(seen.header("x-kept"), "1");
    assert_eq!(seen.header("x-forwarded-host"), "other.example");
    assert_eq!(format!("http://{}", seen.header("host")), upstream.url);
    assert_ne!(seen.header("x-request-id"), "");
    assert_contains!(response, "HTTP/1.1 302");
    assert_contains!(response, seen.header("x-request-id"));
    assert_lacks!(response, "x-hop");
    seen
}

#[tokio::test]
async fn forwarding_headers_from_an_untrusted_client_are_replaced() {
    let seen = forwarded_under("").await;
    assert_eq!(seen.header("x-forwarded-for"), "127.0.0.1");
    assert_eq!(seen.header("x-forwarded-proto"), "http");
    assert_ne!(seen.header("x-request-id"), "mine");
}

#[tokio::test]
async fn forwarding_headers_from_a_trusted_proxy_are_kept() {
    let seen = forwarded_under("server.trusted_proxies = ['127.0.0.1']").await;
    assert_eq!(seen.header("x-forwarded-for"), "203.0.113.9, 127.0.0.1");
    assert_eq!(seen.header("x-forwarded-proto"), "https");
    assert_eq!(seen.header("x-request-id"), "mine");
}

#[tokio::test]
async fn bodies_stream_both_ways_past_max_body() {
    let request = "GET / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n5\r\nfirst\r\n";
    let (_gateway, mut client, mut upstream) = bare("server.max_body = 2", request).await;
    assert_contains!(read_until(&mut upstream, "first").await, "transfer-encoding: chunked");
    write(&mut upstream, "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n5\r\nearly\r\n").await;
    assert_contains!(read_until(&mut client, "early").await, "early");
    write(&mut client, "6\r\nsecond\r\n0\r\n\r\n").await;
    assert_contains!(read_until(&mut upstream, "0\r\n\r\n").await, "second");
    drop(upstream);
    assert_lacks!(read_until(&mut client, "").await, "0\r\n\r\n", "a body cut short must not look whole");
}

#[tokio::test]
async fn a_recorded_answer_that_is_cut_short_still_shows_its_status() {
    let policy = "quotas.api = { per = [], limits = [{ rate = '9/s' }] }\nroutes.'/*'.pace = ['api']";
    let request = "POST / HTTP/1.1\r\nx-api-key: k\r\nidempotency-key: a\r\ncontent-length: 0\r\n\r\n";
    let (_gateway, mut client, mut upstream) = bare(policy, request).await;
    read_until(&mut upstream, "\r\n\r\n").await;
    write(&mut upstream, "HTTP/1.1 200 OK\r\ncontent-length: 50\r\n\r\nhalf").await;
    drop(upstream);
    let answer = read_until(&mut client, "").await;
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
    assert!(answer.ends_with("half"), "{answer}");
}

#[tokio::test]
async fn a_websocket_carries_bytes_both_ways() {
    let request = "GET / HTTP/1.1\r\nx-api-key: k\r\nconnection: keep-alive, Upgrade\r\nupgrade: WebSocket\r\n\r\n";
    let (_gateway, mut client, mut upstream) = bare(&hourly(5), request).await;
    assert_contains!(read_until(&mut upstream, "\r\n\r\n").await, "upgrade: websocket");
    write(&mut upstream, "HTTP/1.1 101 Switching Protocols\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\nhello")
        .await;
    let answer = read_until(&mut client, "hello").await;
    assert_contains!(answer, " 101 ");
    assert_contains!(answer, "ratelimit-remaining: 4");
    assert!(answer.ends_with("hello"), "{answer}");
    write(&mut client, "goodbye").await;
    drop(client);
    assert_eq!(read_until(&mut upstream, "").await, "goodbye");
}

#[tokio::test]
async fn http_2_goes_in_and_out() {
    let upstream = Upstream::start().await;
    let client = reqwest::Client::builder().no_proxy().http2_prior_knowledge().build().unwrap();
    for (policy, version, cookie) in
        [("", http::Version::HTTP_11, "a=1; b=2"), ("upstream.http2 = true", http::Version::HTTP_2, "a=1")]
    {
        let gateway = Paceline::serve(policy, &upstream.url).await;
        let request = client.post(format!("{}/a?b", gateway.url)).header("cookie", "a=1").header("cookie", "b=2");
        assert_eq!(Reply::to(request.body("x".repeat(3 << 20))).await.status, 200, "to an upstream of {version:?}");
        let seen = upstream.seen().pop().unwrap();
        assert_eq!(seen.head.version, version, "to an upstream of {version:?}");
        assert_eq!(seen.header("cookie"), cookie, "to an upstream of {version:?}");
        assert_eq!(seen.body.len(), 3 << 20, "to an upstream of {version:?}");
        assert_eq!(seen.head.uri.path_and_query().unwrap(), "/a?b", "to an upstream of {version:?}");
    }
}

#[tokio::test]
async fn a_failing_upstream_is_502_or_504_and_nothing_is_sent_twice() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(&format!("{}upstream.timeout = '1500ms'", hourly(9)), &upstream.url).await;
    upstream.answers([Answer::ok(), Answer::hang_up(), Answer::ok().after_millis(600_000)]);
    for expected in [200, 502, 504] {
        let reply = Reply::to(gateway.request(Method::POST, "/").body("x")).await;
        assert_eq!(reply.status, expected, "{reply:?}");
        assert!(!reply.header("ratelimit-remaining").is_empty(), "{reply:?}");
    }
    assert_eq!(upstream.seen().len(), 3);
}

#[tokio::test]
async fn an_upstream_that_refuses_the_connection_is_502() {
    let closed = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap();
    assert_eq!(Paceline::serve("", &format!("http://{closed}")).await.get("/").await.status, 502);
}

#[tokio::test]
async fn a_client_that_stalls_in_its_head_is_disconnected() {
    let gateway = Paceline::serve(&format!("{PRESET}server.client_timeout = '1s'"), "sandbox").await;
    let mut no_head = connect(gateway.address(), "GET / HTTP/1.1\r\nx-slow").await;
    assert_eq!(read_until(&mut no_head, "").await, "");
}

#[tokio::test]
async fn a_client_that_stalls_in_its_body_gets_408() {
    let gateway = Paceline::serve(&format!("{PRESET}server.client_timeout = '1s'"), "sandbox").await;
    let request = format!("POST {DIRECT} HTTP/1.1\r\nx-api-key: k\r\ncontent-length: 9\r\n\r\n{{");
    assert_contains!(read_until(&mut connect(gateway.address(), &request).await, "\r\n").await, "408");
}

#[tokio::test]
async fn what_could_be_read_in_two_ways_is_not_passed_on() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve("", &upstream.url).await;
    for request in [
        "POST / HTTP/1.1\r\ncontent-length: 3\r\ncontent-length: 4\r\n\r\nabcd",
        "POST / HTTP/1.1\r\ntransfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.1\r\ntransfer-encoding : chunked\r\n\r\n0\r\n\r\n",
        "POST / HTTP/1.0\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n",
        "GET /a/../b HTTP/1.1\r\n\r\n",
        "CONNECT 127.0.0.1:1 HTTP/1.1\r\n\r\n",
    ] {
        assert_contains!(read_until(&mut connect(gateway.address(), request).await, "\r\n").await, "400", "{request}");
    }
    assert_eq!(upstream.seen().len(), 0, "nothing may reach the upstream");
}

#[tokio::test]
async fn a_length_beside_chunked_is_dropped_and_ends_the_connection() {
    let upstream = Upstream::start().await;
    let policy = "routes.'/*'.enforce = ['bytes']\n\
                  quotas.bytes = { per = [], limits = [{ rate = '100/day' }], cost = { body_bytes = 1 } }";
    let gateway = Paceline::serve(policy, &upstream.url).await;
    let orders = ["content-length: 1\r\ntransfer-encoding: chunked", "Transfer-Encoding: chunked\r\nContent-Length: 1"];
    for (framing, remaining) in orders.into_iter().zip([95, 90]) {
        let request =
            format!("POST / HTTP/1.1\r\n{framing}\r\n\r\n5\r\nhello\r\n0\r\n\r\nGET /smuggled HTTP/1.1\r\n\r\n");
        let response = read_until(&mut connect(gateway.address(), &request).await, "").await;
        assert_contains!(response, format!("ratelimit-remaining: {remaining}\r\n"), "{framing}");
        assert_eq!(upstream.posts().pop().unwrap().body, "hello", "{framing}");
    }
    assert_eq!(upstream.paths(), ["/", "/"]);
}

#[tokio::test]
async fn chunked_requests_may_be_pipelined() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve("", &upstream.url).await;
    let chunked = "POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n";
    let mut client = connect(gateway.address(), &chunked.repeat(3)).await;
    for _ in 0..3 {
        assert_contains!(read_until(&mut client, "}").await, "HTTP/1.1 200");
    }
}

#[tokio::test]
async fn many_small_answers_reach_a_client_that_reads_late() {
    let gateway = Paceline::serve(&hourly(1), "sandbox").await;
    let (mut answers, mut requests) = connect(gateway.address(), "").await.into_split();
    let flood = "GET / HTTP/1.1\r\n\r\n".repeat(30_000) + "GET / HTTP/1.1\r\nconnection: close\r\n\r\n";
    let read = async {
        // Long enough for every buffer on the way to fill.
        tokio::time::sleep(std::time::Duration::from_secs(4)).await;
        let mut text = String::new();
        tokio::io::AsyncReadExt::read_to_string(&mut answers, &mut text).await.unwrap();
        text
    };
    let (text, _) = tokio::join!(read, requests.write_all(flood.as_bytes()));
    assert_eq!(text.matches("HTTP/1.1 401").count(), 30_001);
    assert!(text.ends_with('}'), "the last answer was cut short");
}
