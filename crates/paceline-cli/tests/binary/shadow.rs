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
    let requests = [
        ("without a key", keyless),
        ("within the limit", gateway.request(Method::POST, "/v2/sms")),
        ("over the limit", gateway.request(Method::POST, "/v2/sms")),
        ("on a queued route", gateway.request(Method::POST, QUEUED)),
    ];
    for (case, request) in requests {
        let before = upstream.posts().len();
        let reply = Reply::to(request.body("{")).await;
        assert_eq!(reply.status, 200, "{case}");
        assert_eq!(reply.header("ratelimit-limit"), "", "{case}");
        assert_eq!(upstream.posts().len(), before + 1, "a request {case} was not forwarded");
        assert_eq!(upstream.posts()[before].body, "{", "{case}");
    }
    let metrics = gateway.admin_get("/metrics").await.text;
    assert_contains!(metrics, r#"paceline_shadow_refusals_total{route="POST /v2/sms"} 2"#);
}

#[tokio::test]
async fn a_shadow_quota_counts_but_does_not_refuse() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(&format!("{}quotas.api.shadow = true", hourly(1)), &upstream.url).await;
    assert_eq!(gateway.get("/").await.status, 200);
    assert_eq!(gateway.get("/").await.status, 200);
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
        assert_eq!(Reply::to(gateway.request(Method::POST, "/").body(body.clone())).await.status, 200, "{body:.20}");
        assert_eq!(upstream.seen().pop().unwrap().body.len(), body.len(), "{body:.20}");
    }
    assert_eq!(gateway.get("/").await.status, 429, "the other quota has counted them");
}

#[tokio::test]
async fn shadow_mode_denies_nothing_while_redis_is_down() {
    let mut redis = Redis::start(&[]);
    let upstream = Upstream::start().await;
    let node = |more: &str| {
        let policy = format!("{}counters.on_failure = 'deny'\n{more}", hourly(9));
        Setup::new("serve", &policy, &upstream.url).env("PACELINE_COUNTERS", &redis.url)
    };
    let by_flag = node("").arg("--shadow").start().await;
    let by_policy = node("quotas.api.shadow = true").start().await;
    redis.kill();
    for (case, node) in [("--shadow", by_flag), ("shadow = true", by_policy)] {
        assert_eq!(node.get("/").await.status, 200, "{case}");
        assert_eq!(node.get("/").await.status, 200, "{case}");
    }
}

#[tokio::test]
async fn half_a_body_is_not_forwarded_as_a_whole_one() {
    let upstream = Upstream::start().await;
    let gateway = Setup::new("serve", PRESET, &upstream.url).arg("--shadow").start().await;
    let head = format!("POST {DIRECT} HTTP/1.1\r\nx-api-key: k\r\ntransfer-encoding: chunked\r\n\r\n");
    let mut client = connect(gateway.address(), &format!("{head}2\r\n{{}}\r\n")).await;
    client.write_all(b"no chunk\r\n").await.unwrap();
    assert_contains!(read_until(&mut client, "\r\n").await, "400");
    assert_eq!(upstream.seen().len(), 0, "nothing may reach the upstream");
}
