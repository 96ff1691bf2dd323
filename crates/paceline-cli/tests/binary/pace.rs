//! `pace` keeps its callers inside a provider's limits, and retries only what certainly had no effect.

use std::time::Duration;

use reqwest::Method;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

use crate::harness::*;

async fn pace(policy: &str, upstream: &str) -> Paceline {
    Setup::new("pace", policy, upstream).start().await
}

#[tokio::test]
async fn in_front_of_the_gateway_nothing_is_refused() {
    let gateway = Paceline::serve(PRESET, "sandbox").await;
    let proxy = pace(PRESET, &gateway.url).await;
    assert_contains!(proxy.banner, format!("base URL {}/v2\n", proxy.url));
    let replies = (0..240).map(|n| proxy.post(DIRECT, &message(n))).collect::<JoinSet<_>>().join_all().await;
    for reply in replies {
        assert_eq!(reply.status, 200, "{reply:?}");
        assert_eq!(reply.header("paceline-outcome"), "", "{reply:?}");
    }
    assert_lacks!(proxy.setup.log(), "throttled");
}

#[tokio::test]
async fn an_advertised_upgrade_brings_the_whole_plan() {
    let gateway = Paceline::serve(&format!("{PRESET}assign.sender.'{SENDER}' = 'high_throughput'"), "sandbox").await;
    // At 80 a second, most of these could not go within their 5 seconds.
    let proxy = pace(&format!("{PRESET}upstream.max_wait = '5s'"), &gateway.url).await;
    assert_eq!(proxy.post(DIRECT, &message(0)).await.header("ratelimit-limit"), "1000");
    let replies = (0..800).map(|n| proxy.post(DIRECT, &message(n))).collect::<JoinSet<_>>().join_all().await;
    for reply in replies {
        assert_eq!(reply.status, 200, "{reply:?}");
    }
}

#[tokio::test]
async fn requests_and_replies_pass_through_unchanged() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::status(404).header("ycloud-request-id", "theirs").header("ratelimit-remaining", "7")]);
    let reply = pace(PRESET, &upstream.url).await.post(QUEUED, &message(0)).await;
    assert_eq!(reply.header("ycloud-request-id"), "theirs");
    assert_eq!(reply.header("ratelimit-remaining"), "7");
    assert_eq!(reply.header("paceline-outcome"), "refused");
    let seen = &upstream.seen()[0];
    let mut names: Vec<&str> = seen.head.headers.keys().map(|name| name.as_str()).collect();
    names.sort_unstable();
    assert_eq!(names, ["accept", "content-length", "host", "x-api-key"]);
    assert_eq!(seen.body, message(0).to_string());
}

#[tokio::test]
async fn a_post_that_may_have_arrived_is_never_resent_and_a_get_is() {
    let upstream = Upstream::start().await;
    let proxy = pace(&format!("{PRESET}upstream.timeout = '1s'"), &upstream.url).await;
    for (answer, status) in
        [(Answer::hang_up(), 502), (Answer::status(500), 500), (Answer::ok().after_millis(600_000), 504)]
    {
        let before = upstream.seen().len();
        upstream.answers([answer.clone(), answer]);
        let reply = proxy.post("/v2/sms", &message(0)).await;
        assert_eq!(reply.status, status, "the failure that gives {status}");
        assert_eq!(reply.header("paceline-outcome"), "unknown", "the failure that gives {status}");
        assert_eq!(proxy.get("/v2/balance").await.status, 200, "the failure that gives {status}");
        assert_eq!(upstream.seen().len() - before, 3, "the failure that gives {status}");
    }
}

#[tokio::test]
async fn a_post_that_found_no_server_is_retried_until_there_is_one() {
    let address = TcpListener::bind("127.0.0.1:0").await.unwrap().local_addr().unwrap();
    let proxy = pace(&format!("{PRESET}upstream.max_attempts = 50"), &format!("http://{address}")).await;
    let hasty = Reply::to(proxy.request(Method::POST, "/v2/sms").header("prefer", "wait=0")).await;
    assert_eq!(hasty.status, 502);
    assert_eq!(hasty.header("paceline-outcome"), "not-sent");

    let patient = tokio::spawn(proxy.post("/v2/sms", &message(0)));
    until("it has failed once", async || proxy.setup.log().contains("not sent; retrying")).await;
    let upstream = Upstream::on(TcpListener::bind(address).await.unwrap(), None);
    assert_eq!(patient.await.unwrap().status, 200);
    assert_eq!(upstream.seen().len(), 1);
}

#[tokio::test]
async fn metas_code_under_400_is_a_throttle_and_the_log_is_private() {
    let upstream = Upstream::start().await;
    let error = json!({ "error": { "code": 130429, "fbtrace_id": "trace77", "message": "to +15550200000" } });
    upstream.answers([Answer::json(400, &error)]);
    let proxy = pace("preset = 'whatsapp-cloud'", &upstream.url).await;
    let request =
        proxy.request(Method::POST, "/v21.0/15550100001/messages").bearer_auth(KEY).header("accept-encoding", "gzip");
    assert_eq!(Reply::to(request.body(message(0).to_string())).await.status, 200);
    assert_eq!(upstream.seen().iter().map(|seen| seen.header("accept-encoding")).collect::<Vec<_>>(), ["identity"; 2]);

    let log = proxy.setup.log();
    for part in ["throttled", "POST /{version}/{phone_number_id}/messages", "130429", "trace77"] {
        assert_contains!(log, part);
    }
    for private in [KEY, "15550100001", "15550200000"] {
        assert_lacks!(log, private);
    }
}

#[tokio::test]
async fn with_no_policy_each_credential_has_a_quota_of_its_own() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::status(429).header("retry-after", "1800")]);
    let proxy = Setup::new("pace", "", &upstream.url).without_policy().start().await;
    assert_eq!(proxy.get("/a").await.header("paceline-outcome"), "refused");
    let held_back = proxy.get("/b").await;
    assert_eq!(held_back.status, 429);
    assert_eq!(held_back.header("paceline-outcome"), "not-sent");
    let wait: u32 = held_back.header("retry-after").parse().unwrap();
    assert!(wait > 1_700, "the wait is only {wait} s");
    assert_eq!(Reply::to(proxy.request_as("other", Method::GET, "/a")).await.status, 200);
    assert_eq!(upstream.seen().len(), 2);
}

#[tokio::test]
async fn a_caller_that_hangs_up_is_never_sent_and_a_full_waiting_line_answers_at_once() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::ok().after_millis(600_000)]);
    let proxy = pace("upstream = { max_in_flight = 1, max_held = 1 }", &upstream.url).await;
    let first = connect(proxy.address(), "GET /first HTTP/1.1\r\n\r\n").await;
    until("it arrives", async || upstream.seen().len() == 1).await;
    let is_full = async || {
        Reply::to(proxy.request(Method::GET, "/probe").header("prefer", "wait=1").header("priority", "u=7"))
            .await
            .text
            .contains("Too many requests are waiting")
    };
    let quitter = connect(proxy.address(), "GET /quitter HTTP/1.1\r\n\r\n").await;
    until("the line is full", is_full).await;
    drop(quitter);
    until("its place is free", async || !is_full().await).await;
    drop(first);
    assert_eq!(proxy.get("/last").await.status, 200);
    assert_eq!(upstream.paths(), ["/first", "/last"]);
}

#[tokio::test]
async fn a_body_too_large_to_keep_gets_one_attempt() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::status(429)]);
    let proxy = pace("server.max_body = 10", &upstream.url).await;
    assert_eq!(Reply::to(proxy.request(Method::PUT, "/").body("x".repeat(200_000))).await.status, 429);
    let sizes: Vec<usize> = upstream.seen().iter().map(|seen| seen.body.len()).collect();
    assert_eq!(sizes, [200_000]);
}

#[tokio::test]
async fn the_gateway_paces_and_learns_but_leaves_retries_to_its_client() {
    let upstream = Upstream::start().await;
    let pair = json!({ "error": { "code": "TOO_MANY_REQUESTS", "whatsappApiError": { "code": "131056" } } });
    upstream.answers([Answer::json(429, &pair)]);
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    assert_eq!(gateway.post(DIRECT, &message(0)).await.json(), pair);
    let request = gateway.request(Method::POST, DIRECT).header("prefer", "wait=1").timeout(Duration::from_secs(60));
    assert_eq!(Reply::to(request.body(message(0).to_string())).await.header("paceline-outcome"), "not-sent");
    assert_eq!(gateway.post(DIRECT, &message(1)).await.status, 200);
    assert_eq!(upstream.seen().len(), 2);
}

#[tokio::test]
async fn a_restart_forgets_neither_a_long_limit_nor_a_long_pause() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::ok(), Answer::ok().header("retry-after", "900")]);
    let policy = "quotas.daily = { per = [], limits = [{ rate = '2/day' }] }\nquotas.free = { per = [], limits = [] }\n\
                  routes = { '/daily'.pace = ['daily'], '/free'.pace = ['free'] }";
    let mut proxy = pace(policy, &upstream.url).await;
    assert_eq!(proxy.get("/daily").await.status, 200);
    assert_eq!(proxy.get("/free").await.status, 200);
    proxy.restart("TERM").await;
    assert_eq!(proxy.get("/daily").await.status, 429, "the limit was forgotten");
    assert_eq!(proxy.get("/free").await.status, 429, "the pause was forgotten");
    proxy.restart("TERM").await;
}

#[tokio::test]
async fn the_state_that_was_saved_last_for_a_key_wins_after_a_restart() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::ok(), Answer::ok().header("retry-after", "900")]);
    let policy = "keys.k.query = 'k'\nquotas.free = { per = ['k'], limits = [] }\n\
                  quotas.daily = { per = [], limits = [{ rate = '4/day' }] }\n\
                  routes = { '/daily'.pace = ['daily'], '/free'.pace = ['free'] }";
    let setup = Setup::new("pace", policy, &upstream.url);
    let mut proxy = setup.start().await;
    assert_eq!(proxy.get("/daily").await.status, 200);
    assert_eq!(proxy.get("/free?k=a").await.status, 200);
    until("the pause is saved", async || {
        std::fs::read(setup.path("state/paced")).is_ok_and(|bytes| bytes.windows(2).any(|pair| pair == b"\x01a"))
    })
    .await;
    assert_eq!(proxy.get("/daily").await.status, 200);
    assert_eq!(proxy.get("/free?k=a").await.status, 429);
    proxy.admin(Method::DELETE, "/api/usage/k/a", "").await;
    proxy.restart("TERM").await;
    assert_eq!(proxy.get("/daily").await.status, 429);
    assert_eq!(proxy.get("/free?k=a").await.status, 200);
}
