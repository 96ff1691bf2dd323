//! Several gateways on one Redis and one PostgreSQL.

use paceline_test_support::{Postgres, Redis};
use reqwest::Method;
use serde_json::json;
use tokio::task::JoinSet;

use crate::harness::*;

/// A long timeout for Redis, so that a busy machine is not taken for an outage.
const LONG_TIMEOUT: &str = "counters.timeout = '20s'\n";

/// Starts two nodes at the same time.
async fn two_nodes(setup: impl Fn() -> Setup) -> [Paceline; 2] {
    let one = setup();
    let other = setup();
    tokio::join!(one.start(), other.start()).into()
}

/// Starts two nodes that share only their counters.
async fn two_nodes_on(redis: &Redis, command: &str, policy: &str, upstream: &Upstream) -> [Paceline; 2] {
    two_nodes(|| {
        Setup::new(command, &format!("{LONG_TIMEOUT}{policy}"), &upstream.url).env("PACELINE_COUNTERS", &redis.url)
    })
    .await
}

/// Asserts the value of the gauge `paceline_store_up` for one store.
async fn assert_store_up(node: &Paceline, store: &str, is_up: bool) {
    let metrics = node.admin_get("/metrics").await.text;
    assert_contains!(metrics, format!("paceline_store_up{{store=\"{store}\"}} {}", u8::from(is_up)));
}

async fn wait_for_the_pause(node: &Paceline) {
    until("the pause arrives", async || {
        let senders = node.admin_get("/api/queue/senders").await.json();
        !senders["paused"].as_array().unwrap().is_empty()
    })
    .await;
}

#[tokio::test]
async fn two_nodes_admit_exactly_the_limit_and_either_shows_and_resets_it() {
    let redis = Redis::start(&[]);
    let upstream = Upstream::start().await;
    let policy = hourly(40) + "accounts.acme.keys = [{ env = 'KEY' }]";
    let setup = || Setup::new("serve", &format!("{LONG_TIMEOUT}{policy}"), &upstream.url).env("KEY", KEY);
    let nodes = two_nodes(|| setup().env("PACELINE_COUNTERS", &redis.url)).await;
    let replies = (0..500).map(|n| nodes[n % 2].get("/")).collect::<JoinSet<_>>().join_all().await;
    assert_eq!(replies.iter().filter(|reply| reply.status == 200).count(), 40);
    assert_eq!(upstream.seen().len(), 40);
    assert_contains!(nodes[0].banner, "shared with other nodes");
    assert_lacks!(redis.cli(&["keys", "*"]), KEY);

    let newcomer = setup().env("PACELINE_COUNTERS", &redis.url).start().await;
    let usage = newcomer.admin_get("/api/usage/account/acme").await.json();
    assert_eq!(usage["counters"][0]["limits"][0]["remaining"], 0);
    assert_eq!(newcomer.admin(Method::DELETE, "/api/usage/account/acme", "").await.status, 200);
    until("the reset arrives", async || nodes[0].get("/").await.header("ratelimit-remaining") == "39").await;
}

#[tokio::test]
async fn a_plan_given_on_one_node_holds_on_all_and_outlasts_the_store() {
    let mut redis = Redis::start(&[]);
    let upstream = Upstream::start().await;
    let [one, other] = two_nodes_on(&redis, "serve", PRESET, &upstream).await;
    let limit_on = async |node: &Paceline| node.post(DIRECT, &message(0)).await.header("ratelimit-limit").to_owned();
    one.admin(Method::PUT, &format!("/api/plans/sender/{SENDER}"), r#"{"plan":"high_throughput"}"#).await;
    until("the plan arrives", async || limit_on(&other).await == "1000").await;
    redis.restart();
    until("the plan is back", async || redis.cli(&["keys", "*"]).contains("entries")).await;
    let [newcomer, _] = two_nodes_on(&redis, "serve", PRESET, &upstream).await;
    assert_eq!(limit_on(&newcomer).await, "1000");
    newcomer.admin(Method::DELETE, &format!("/api/plans/sender/{SENDER}"), "").await;
    until("the plan is gone", async || limit_on(&one).await == "80").await;
}

#[tokio::test]
async fn a_pause_that_one_pacer_is_given_holds_on_the_other() {
    let redis = Redis::start(&[]);
    let upstream = Upstream::start().await;
    let [one, other] = two_nodes_on(&redis, "pace", PRESET, &upstream).await;
    upstream.answers([Answer::status(429).header("retry-after", "1800")]);
    assert_eq!(one.post("/v2/sms", &json!({})).await.status, 429);
    assert_eq!(one.post("/v2/emails", &json!({})).await.status, 200);
    one.get("/v2/balance").await;

    let paused = other.post("/v2/sms", &json!({})).await;
    assert_eq!(paused.status, 429);
    assert_eq!(paused.header("paceline-outcome"), "not-sent");
    let wait: u32 = paused.header("retry-after").parse().unwrap();
    assert!(wait > 1_700, "the wait is only {wait} s");
}

#[tokio::test]
async fn a_limit_that_one_pacer_learns_holds_on_the_other() {
    let redis = Redis::start(&[]);
    let upstream = Upstream::start().await;
    let [one, other] = two_nodes_on(&redis, "pace", PRESET, &upstream).await;
    upstream.answers([Answer::ok().header("ratelimit-policy", "1;w=3600;algorithm=sliding_window;scope=emails")]);
    assert_eq!(one.post("/v2/emails", &json!({})).await.status, 200);
    one.get("/v2/balance").await;

    let mut statuses = Vec::new();
    for _ in 0..4 {
        statuses.push(other.post("/v2/emails", &json!({})).await.status);
    }
    assert_eq!(statuses, [200, 429, 429, 429], "the other node learns the limit with its first turn");
}

#[tokio::test]
async fn with_deny_an_outage_is_503_and_a_metric() {
    let mut redis = Redis::start(&[]);
    let upstream = Upstream::start().await;
    for command in ["serve", "pace"] {
        let [node, _] =
            two_nodes_on(&redis, command, &(hourly(360_000) + "counters.on_failure = 'deny'"), &upstream).await;
        redis.kill();
        let reply = node.get("/").await;
        assert_eq!(reply.status, 503, "{command}");
        assert_eq!(reply.header("paceline-outcome"), "not-sent", "{command}");
        assert_store_up(&node, "counters", false).await;
        redis.restart();
        until("it is back", async || node.get("/").await.status == 200).await;
        assert_store_up(&node, "counters", true).await;
    }
}

#[tokio::test]
async fn any_node_accepts_shows_pauses_and_settles() {
    let stores = Stores::start();
    let upstream = Upstream::start().await;
    let setup = || stores.share(Setup::new("serve", PRESET, &upstream.url)).env("PACELINE_WEBHOOK_SECRET", "whsec");
    let [one, other] = two_nodes(setup).await;
    let id = one_key_on_both_nodes_queues_one_message(&one, &other, &upstream).await;
    a_webhook_to_one_node_settles_the_message_on_both(&one, &other, &id).await;
    a_pause_on_one_node_holds_on_both(&one, &other, &upstream).await;
    assert_lacks!(stores.postgres.dump(), hex::encode(KEY), "the database has the credential in the clear");
}

/// Returns the id of the message, which the upstream's 500 leaves unknown.
async fn one_key_on_both_nodes_queues_one_message(one: &Paceline, other: &Paceline, upstream: &Upstream) -> String {
    upstream.script(|seen| if seen.body.is_empty() { Answer::ok() } else { Answer::status(500) });
    let keyed = |node: &Paceline| {
        node.request(Method::POST, QUEUED).header("idempotency-key", "k").body(message(0).to_string())
    };
    let (first, again) = tokio::join!(Reply::to(keyed(one)), Reply::to(keyed(other)));
    assert_eq!(first.status, 200);
    assert_eq!(first.text, again.text);
    until("it is unknown", async || other.count("unknown").await == 1).await;
    first.json()["id"].as_str().unwrap().into()
}

async fn a_webhook_to_one_node_settles_the_message_on_both(one: &Paceline, other: &Paceline, id: &str) {
    let about = json!({ "id": "theirs", "from": SENDER, "to": message(0)["to"], "externalId": "m0" });
    let event = json!({ "type": "whatsapp.message.updated", "whatsappMessage": about });
    assert_eq!(other.webhook("whsec", 0, &event).await.status, 200);
    assert_contains!(one.queue(&["list", "--state", "sent"]).await, id);
}

async fn a_pause_on_one_node_holds_on_both(one: &Paceline, other: &Paceline, upstream: &Upstream) {
    upstream.script(|_| Answer::ok());
    other.queue(&["pause"]).await;
    wait_for_the_pause(one).await;
    one.post(QUEUED, &message(1)).await;
    tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    assert_eq!(upstream.posts().len(), 1);
    other.queue(&["resume"]).await;
    one.drained().await;
    assert_eq!(upstream.external_ids(), ["m0", "m1"]);
}

#[tokio::test]
async fn an_upstream_that_takes_twice_as_long_as_a_lease_gets_one_send() {
    let stores = Stores::start();
    let upstream = Upstream::start().await;
    upstream.script(|seen| Answer::ok().after_millis(if seen.body.is_empty() { 0 } else { 12_500 }));
    let [one, other] = two_nodes(|| stores.share(Setup::new("serve", PRESET, &upstream.url))).await;
    one.post(QUEUED, &message(0)).await;
    other.drained().await;
    assert_eq!(other.count("sent").await, 1);
    assert_eq!(upstream.posts().len(), 1);
}

#[tokio::test]
async fn a_node_that_ends_hands_its_senders_over_in_order() {
    let stores = Stores::start();
    let upstream = Upstream::start().await;
    for (signal, unknown) in [("TERM", 0), ("KILL", 1)] {
        let [one, other] = two_nodes(|| stores.share(Setup::new("serve", PRESET, &upstream.url))).await;
        let before = upstream.posts().len();
        let mut delays = [3_000].into_iter();
        upstream.script(move |seen| {
            Answer::ok().after_millis(if seen.body.is_empty() { 0 } else { delays.next().unwrap_or(0) })
        });
        for (number, node) in [&one, &other, &one, &other].into_iter().enumerate() {
            let mut body = message(number);
            body["to"] = "+15550200000".into();
            assert_eq!(node.post(QUEUED, &body).await.status, 200, "SIG{signal}");
        }
        until("the first is on its way", async || upstream.posts().len() > before).await;
        one.signal(signal);
        other.drained().await;
        assert_eq!(upstream.external_ids()[before..], ["m0", "m1", "m2", "m3"], "SIG{signal}");
        assert_eq!(other.count("unknown").await, unknown, "SIG{signal}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn while_the_database_is_away_accepts_get_503_and_nothing_is_lost() {
    let mut stores = Stores::start();
    let upstream = Upstream::start().await;
    upstream.script(|_| Answer::ok().after_millis(300));
    let [one, other] = two_nodes(|| stores.share(Setup::new("serve", PRESET, &upstream.url))).await;
    (0..100).map(|n| [&one, &other][n % 2].post(QUEUED, &message(n))).collect::<JoinSet<_>>().join_all().await;
    stores.postgres.kill();
    until("it notices", async || one.setup.log().contains("database is away")).await;
    let refused = one.post(QUEUED, &message(100)).await;
    assert_eq!(refused.status, 503);
    assert_eq!(refused.header("paceline-outcome"), "not-sent");
    assert_store_up(&one, "queue", false).await;
    assert_eq!(one.post(DIRECT, &message(101)).await.status, 200, "a direct send needs no database");

    stores.postgres.restart();
    until("it is back", async || other.post(QUEUED, &message(102)).await.status == 200).await;
    other.drained().await;
    assert_eq!(other.count("sent").await, 101);
    assert_eq!(upstream.posts().len(), 102);
}

#[tokio::test]
async fn bad_settings_stop_the_start_with_their_cause_and_no_password() {
    let stores = Stores::start();
    let locked = Redis::start(&["--requirepass", "right"]);
    let base = Setup::new("serve", PRESET, "sandbox");
    let nowhere = free_port();
    let counters = |url: &str| base.clone().arg("--counters").arg(url);
    let queue = |url: &str| counters(&stores.redis.url).arg("--queue").arg(url).env("PACELINE_SECRET", SECRET);
    for (setup, code, cause) in [
        (counters("reds://:hunter2@127.0.0.1"), 2, "--counters must be a URL"),
        (counters(""), 2, "--counters must be a URL"),
        (counters(&format!("redis://:hunter2@127.0.0.1:{nowhere}")), 1, "refused"),
        (counters(&locked.url.replace("//", "//:hunter2@")), 1, "password"),
        (queue("postgres//u:hunter2@127.0.0.1"), 2, "--queue must be a URL"),
        (queue(&format!("postgres://u:hunter2@127.0.0.1:{nowhere}/q")), 1, "refused"),
        (queue(&stores.postgres.url.replace(Postgres::PASSWORD, "hunter2")), 1, "password authentication failed"),
        (queue(&format!("{}?sslmode=verify-full", stores.postgres.url)), 1, "TLS"),
        (queue(&stores.postgres.url).env("PACELINE_SECRET", ""), 2, "needs PACELINE_SECRET"),
        (base.clone().arg("--queue").arg(&stores.postgres.url), 2, "needs --counters"),
    ] {
        let said = assert_exits(&mut setup.command(), code, cause).await;
        assert_lacks!(said, "hunter2");
        assert_lacks!(said, Postgres::PASSWORD);
    }
}

#[tokio::test]
async fn a_node_with_messages_in_its_own_queue_does_not_start_on_a_shared_one() {
    let setup = Setup::new("serve", PRESET, "sandbox");
    let alone = setup.start().await;
    alone.queue(&["pause"]).await;
    alone.post(QUEUED, &message(0)).await;
    alone.kill().await;
    let stores = Stores::start();
    let (code, said) = run(&mut stores.share(setup).command()).await;
    assert_ne!(code, 0, "{said}");
    assert_contains!(said, "1 messages still to send");
}

#[tokio::test]
async fn both_stores_speak_tls_and_their_certificates_are_verified() {
    let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let cert = own.cert.pem();
    let key = own.signing_key.serialize_pem();
    let port = free_port().to_string();
    let base = Setup::new("serve", &format!("{PRESET}counters.ca_file = 'redis-ca'"), "sandbox");
    base.write("cert", &cert);
    base.write("key", &key);
    let [cert_file, key_file] = ["cert", "key"].map(|name| base.path(name).display().to_string());
    let _redis = Redis::start(&[
        "--tls-port",
        &port,
        "--tls-cert-file",
        &cert_file,
        "--tls-key-file",
        &key_file,
        "--tls-auth-clients",
        "no",
    ]);
    let postgres = Postgres::start(&["ssl=on"], &[("server.crt", &cert), ("server.key", &key)]);
    let setup = (base.env("PACELINE_COUNTERS", &format!("rediss://127.0.0.1:{port}")).env("PACELINE_SECRET", SECRET))
        .env("PACELINE_QUEUE", &format!("{}?sslmode=verify-full&sslrootcert=postgres-ca", postgres.url));
    for (wrong, right) in [("redis-ca", "postgres-ca"), ("postgres-ca", "redis-ca")] {
        setup.write(wrong, other.cert.pem());
        setup.write(right, &cert);
        println!("case: {wrong} is another's certificate");
        assert_exits(&mut setup.command(), 1, "certificate").await;
    }
    setup.write("postgres-ca", &cert);
    let node = setup.start().await;
    assert_eq!(node.post(QUEUED, &message(0)).await.status, 200);
    node.drained().await;
}

#[tokio::test]
async fn a_paced_limit_that_is_raised_frees_room_at_once_on_every_node() {
    let redis = Redis::start(&[]);
    let upstream = Upstream::start().await;
    for algorithm in ["sliding_window", "fixed_window", "token_bucket"] {
        let policy = |quantity| {
            format!("{LONG_TIMEOUT}{}", hourly(quantity).replace("sliding_window", algorithm).replace("/h", "/30 days"))
        };
        let nodes =
            two_nodes(|| Setup::new("pace", &policy(1), &upstream.url).env("PACELINE_COUNTERS", &redis.url)).await;
        let get = |node: &Paceline| Reply::to(node.request_as(algorithm, Method::GET, "/").header("prefer", "wait=9"));
        assert_eq!(get(&nodes[0]).await.status, 200, "{algorithm}");
        assert_eq!(get(&nodes[1]).await.status, 429, "{algorithm}");
        for node in &nodes {
            node.setup.write("policy.toml", policy(1_000_000));
            assert_eq!(node.admin(Method::POST, "/api/reload", "").await.status, 200, "{algorithm}");
        }
        assert_eq!(get(&nodes[1]).await.status, 200, "{algorithm}");
        assert_eq!(get(&nodes[0]).await.status, 200, "{algorithm}");
    }
}

#[tokio::test]
async fn a_401_on_one_node_stops_the_others_from_storing_for_that_key() {
    let stores = Stores::start();
    let upstream = Upstream::start().await;
    let [one, other] = two_nodes(|| stores.share(Setup::new("serve", PRESET, &upstream.url))).await;
    assert_eq!(one.get("/").await.status, 200);
    assert_eq!(other.get("/").await.status, 200);
    one.queue(&["pause"]).await;
    wait_for_the_pause(&other).await;
    upstream.script(|_| Answer::status(401));
    assert_eq!(one.get("/").await.status, 401);
    until("the other hears of it", async || other.post(QUEUED, &message(0)).await.status == 401).await;
}

#[tokio::test]
async fn a_stopping_node_hands_its_senders_over_while_it_still_finishes_a_request() {
    let stores = Stores::start();
    let upstream = Upstream::start().await;
    let policy = format!("{PRESET}server = {{ shutdown_timeout = '1h', client_timeout = '1h' }}");
    let [one, other] = two_nodes(|| stores.share(Setup::new("serve", &policy, &upstream.url))).await;
    let _slow =
        connect(one.address(), &format!("POST {DIRECT} HTTP/1.1\r\nx-api-key: k\r\ncontent-length: 9\r\n\r\n{{")).await;
    (0..150).map(|n| one.post(QUEUED, &message(n))).collect::<JoinSet<_>>().join_all().await;
    one.signal("TERM");
    other.drained().await;
    assert_eq!(other.count("sent").await, 150);
    assert_eq!(upstream.posts().len(), 150);
}

#[tokio::test]
async fn serve_and_pace_cannot_share_a_queue() {
    let stores = Stores::start();
    let _serve = stores.share(Setup::new("serve", PRESET, "sandbox")).start().await;
    let pace = stores.share(Setup::new("pace", PRESET, "sandbox"));
    assert_exits(&mut pace.command(), 1, "the queue of paceline serve").await;
}
