//! `--shadow` and `shadow = true`, which must never be the reason that a request fails.

use paceline_test_support::Redis;
use reqwest::Method;
use tokio::io::AsyncWriteExt;

use crate::harness::*;

#[tokio::test]
async fn shadow_mode_forwards_everything_and_counts_what_it_would_refuse() {
    let upstream = Upstream::start().await;
    let gateway = Setup::new(
        "serve",
        &format!("{PRESET}quotas.sms = {{ per = [], limits = [{{ rate = '1/h' }}] }}"),
        &upstream.url,
    )
    .arg("--shadow")
    .start()
    .await;
    let keyless = gateway.client.post(format!("{}/v2/sms", gateway.url));
    for request in
        [keyless].into_iter().chain(["/v2/sms", "/v2/sms", QUEUED].map(|path| gateway.request(Method::POST, path)))
    {
        let reply = Reply::to(request.body("{")).await;
        assert_eq!(
            (reply.status, reply.header("ratelimit-limit"), &upstream.seen().pop().unwrap().body[..]),
            (200, "", &b"{"[..])
        );
    }
    assert!(
        gateway.admin_get("/metrics").await.text.contains(r#"paceline_shadow_refusals_total{route="POST /v2/sms"} 2"#)
    );

    let gateway = Paceline::serve(&format!("{}quotas.api.shadow = true", hourly(1)), &upstream.url).await;
    assert_eq!([gateway.get("/").await.status, gateway.get("/").await.status], [200; 2]);
    assert_eq!(gateway.admin_get("/api/overview").await.json()["tightest"][0]["used"], 100);
}

#[tokio::test]
async fn a_shadow_quotas_key_is_no_reason_to_refuse() {
    let upstream = Upstream::start().await;
    let policy = "keys.team.json = '/team'
        quotas.trial = { per = ['team'], limits = [{ rate = '1/h' }], shadow = true }
        quotas.api = { per = [], limits = [{ rate = '4/day' }] }
        routes.'/*'.enforce = ['trial', 'api']";
    let gateway = Paceline::serve(policy, &upstream.url).await;
    for body in ["{}".into(), "{".into(), r#"{"team":[]}"#.into(), "x".repeat(2 << 20)] {
        assert_eq!(Reply::to(gateway.request(Method::POST, "/").body(body.clone())).await.status, 200);
        assert_eq!(upstream.seen().pop().unwrap().body.len(), body.len());
    }
    assert_eq!(gateway.get("/").await.status, 429, "the other quota has counted them");
}

#[tokio::test]
async fn a_store_that_is_away_denies_nothing_in_the_shadow() {
    let (mut redis, upstream) = (Redis::start(&[]), Upstream::start().await);
    let node = |more: &str| {
        let policy = format!("{}counters.on_failure = 'deny'\n{more}", hourly(9));
        Setup::new("serve", &policy, &upstream.url).env("PACELINE_COUNTERS", &redis.url)
    };
    let nodes = [node("").arg("--shadow").start().await, node("quotas.api.shadow = true").start().await];
    redis.kill();
    for node in nodes {
        assert_eq!([node.get("/").await.status, node.get("/").await.status], [200; 2]);
    }
}

#[tokio::test]
async fn half_a_body_is_not_forwarded_as_a_whole_one() {
    let upstream = Upstream::start().await;
    let gateway = Setup::new("serve", PRESET, &upstream.url).arg("--shadow").start().await;
    let head = format!("POST {DIRECT} HTTP/1.1\r\nx-api-key: k\r\ntransfer-encoding: chunked\r\n\r\n");
    let mut client = connect(gateway.address(), &format!("{head}2\r\n{{}}\r\n")).await;
    client.write_all(b"no chunk\r\n").await.unwrap();
    assert!(read_until(&mut client, "\r\n").await.contains("400") && upstream.seen().is_empty());
}
