//! Several gateways on one Redis and one PostgreSQL.

use paceline_test_support::{Postgres, Redis};
use reqwest::Method;
use serde_json::json;
use tokio::task::JoinSet;

use crate::harness::*;

/// A busy machine must not be taken for an outage.
const PATIENT: &str = "counters.timeout = '20s'\n";

async fn two(setup: impl Fn() -> Setup) -> [Paceline; 2] {
    let (one, other) = (setup(), setup());
    tokio::join!(one.start(), other.start()).into()
}

async fn two_on(redis: &Redis, command: &str, policy: &str, upstream: &Upstream) -> [Paceline; 2] {
    two(|| Setup::new(command, &format!("{PATIENT}{policy}"), &upstream.url).env("PACELINE_COUNTERS", &redis.url)).await
}

async fn store_is_up(node: &Paceline, store: &str) -> bool {
    node.admin_get("/metrics").await.text.contains(&format!("paceline_store_up{{store=\"{store}\"}} 1"))
}

#[tokio::test]
async fn two_nodes_admit_exactly_the_limit_and_either_shows_and_resets_it() {
    let (redis, upstream) = (Redis::start(&[]), Upstream::start().await);
    let policy = hourly(40) + "accounts.acme.keys = [{ env = 'KEY' }]";
    let setup = || Setup::new("serve", &format!("{PATIENT}{policy}"), &upstream.url).env("KEY", KEY);
    let nodes = two(|| setup().env("PACELINE_COUNTERS", &redis.url)).await;
    let replies = (0..500).map(|n| nodes[n % 2].get("/")).collect::<JoinSet<_>>().join_all().await;
    assert_eq!((replies.iter().filter(|reply| reply.status == 200).count(), upstream.seen().len()), (40, 40));
    assert!(nodes[0].banner.contains("shared with other nodes") && !redis.cli(&["keys", "*"]).contains(KEY));

    let newcomer = setup().env("PACELINE_COUNTERS", &redis.url).start().await;
    let usage = newcomer.admin_get("/api/usage/account/acme").await.json();
    assert_eq!(usage["counters"][0]["limits"][0]["remaining"], 0);
    assert_eq!(newcomer.admin(Method::DELETE, "/api/usage/account/acme", "").await.status, 200);
    until("the reset arrives", async || nodes[0].get("/").await.header("ratelimit-remaining") == "39").await;
}

#[tokio::test]
async fn a_plan_given_on_one_node_holds_on_all_and_outlasts_the_store() {
    let (mut redis, upstream) = (Redis::start(&[]), Upstream::start().await);
    let [one, other] = two_on(&redis, "serve", PRESET, &upstream).await;
    let has_limit =
        async |node: &Paceline, limit| node.post(DIRECT, &message(0)).await.header("ratelimit-limit") == limit;
    one.admin(Method::PUT, &format!("/api/plans/sender/{SENDER}"), r#"{"plan":"high_throughput"}"#).await;
    until("the plan arrives", async || has_limit(&other, "1000").await).await;
    redis.restart();
    until("the plan is back", async || redis.cli(&["keys", "*"]).contains("entries")).await;
    let [newcomer, _] = two_on(&redis, "serve", PRESET, &upstream).await;
    assert!(has_limit(&newcomer, "1000").await);
    newcomer.admin(Method::DELETE, &format!("/api/plans/sender/{SENDER}"), "").await;
    until("the plan is gone", async || has_limit(&one, "80").await).await;
}

#[tokio::test]
async fn what_one_pacer_is_told_the_other_obeys() {
    let (redis, upstream) = (Redis::start(&[]), Upstream::start().await);
    let [one, other] = two_on(&redis, "pace", PRESET, &upstream).await;
    let advertised = Answer::ok().header("ratelimit-policy", "1;w=3600;algorithm=sliding_window;scope=emails");
    upstream.answers([Answer::status(429).header("retry-after", "1800"), advertised]);
    assert_eq!(one.post("/v2/sms", &json!({})).await.status, 429);
    assert_eq!(one.post("/v2/emails", &json!({})).await.status, 200);
    one.get("/v2/balance").await;

    let paused = other.post("/v2/sms", &json!({})).await;
    assert_eq!((paused.status, paused.header("paceline-outcome")), (429, "not-sent"));
    assert!(paused.header("retry-after").parse::<u32>().unwrap() > 1_700);
    let mut statuses = Vec::new();
    for _ in 0..4 {
        statuses.push(other.post("/v2/emails", &json!({})).await.status);
    }
    assert_eq!(statuses, [200, 429, 429, 429], "it learns the limit with its first turn");
}

#[tokio::test]
async fn with_deny_an_outage_is_503_and_a_metric() {
    let (mut redis, upstream) = (Redis::start(&[]), Upstream::start().await);
    for command in ["serve", "pace"] {
        let [node, _] = two_on(&redis, command, &(hourly(360_000) + "counters.on_failure = 'deny'"), &upstream).await;
        redis.kill();
        let reply = node.get("/").await;
        assert_eq!((reply.status, reply.header("paceline-outcome")), (503, "not-sent"));
        assert!(!store_is_up(&node, "counters").await);
        redis.restart();
        until("it is back", async || node.get("/").await.status == 200).await;
        assert!(store_is_up(&node, "counters").await);
    }
}

#[tokio::test]
async fn any_node_accepts_shows_pauses_and_settles() {
    let (stores, upstream) = (Stores::start(), Upstream::start().await);
    let setup = || stores.share(Setup::new("serve", PRESET, &upstream.url)).env("PACELINE_WEBHOOK_SECRET", "whsec");
    let [one, other] = two(setup).await;
    upstream.script(|seen| if seen.body.is_empty() { Answer::ok() } else { Answer::status(500) });
    let keyed = |node: &Paceline| {
        node.request(Method::POST, QUEUED).header("idempotency-key", "k").body(message(0).to_string())
    };
    let (first, again) = tokio::join!(Reply::to(keyed(&one)), Reply::to(keyed(&other)));
    assert_eq!((first.status, &first.text), (200, &again.text));
    until("it is unknown", async || other.count("unknown").await == 1).await;

    let about = json!({ "id": "theirs", "from": SENDER, "to": message(0)["to"], "externalId": "m0" });
    let event = json!({ "type": "whatsapp.message.updated", "whatsappMessage": about });
    assert_eq!(other.webhook("whsec", 0, &event).await.status, 200);
    assert!(one.queue(&["list", "--state", "sent"]).await.contains(first.json()["id"].as_str().unwrap()));

    upstream.script(|_| Answer::ok());
    other.queue(&["pause"]).await;
    until("the pause arrives", async || one.admin_get("/api/queue/senders").await.json()["paused"] != json!([])).await;
    one.post(QUEUED, &message(1)).await;
    tokio::time::sleep(std::time::Duration::from_millis(300)).await;
    assert_eq!(upstream.posts().len(), 1);
    other.queue(&["resume"]).await;
    one.drained().await;
    assert_eq!(upstream.external_ids(), ["m0", "m1"]);
    assert!(!stores.postgres.dump().contains(&hex::encode(KEY)));
}

#[tokio::test]
async fn an_upstream_that_takes_twice_as_long_as_a_lease_gets_one_send() {
    let (stores, upstream) = (Stores::start(), Upstream::start().await);
    upstream.script(|seen| Answer::ok().after_millis(if seen.body.is_empty() { 0 } else { 12_500 }));
    let [one, other] = two(|| stores.share(Setup::new("serve", PRESET, &upstream.url))).await;
    one.post(QUEUED, &message(0)).await;
    other.drained().await;
    assert_eq!((other.count("sent").await, upstream.posts().len()), (1, 1));
}

#[tokio::test]
async fn a_node_that_ends_hands_its_senders_over_in_order() {
    let (stores, upstream) = (Stores::start(), Upstream::start().await);
    for (signal, unknown) in [("TERM", 0), ("KILL", 1)] {
        let [one, other] = two(|| stores.share(Setup::new("serve", PRESET, &upstream.url))).await;
        let (before, mut delays) = (upstream.posts().len(), [3_000].into_iter());
        upstream.script(move |seen| {
            Answer::ok().after_millis(if seen.body.is_empty() { 0 } else { delays.next().unwrap_or(0) })
        });
        for (number, node) in [&one, &other, &one, &other].into_iter().enumerate() {
            let mut body = message(number);
            body["to"] = "+15550200000".into();
            assert_eq!(node.post(QUEUED, &body).await.status, 200);
        }
        until("the first is on its way", async || upstream.posts().len() > before).await;
        one.signal(signal);
        other.drained().await;
        assert_eq!(upstream.external_ids()[before..], ["m0", "m1", "m2", "m3"]);
        assert_eq!(other.count("unknown").await, unknown);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn while_the_database_is_away_accepts_get_503_and_nothing_is_lost() {
    let (mut stores, upstream) = (Stores::start(), Upstream::start().await);
    upstream.script(|_| Answer::ok().after_millis(300));
    let [one, other] = two(|| stores.share(Setup::new("serve", PRESET, &upstream.url))).await;
    (0..100).map(|n| [&one, &other][n % 2].post(QUEUED, &message(n))).collect::<JoinSet<_>>().join_all().await;
    stores.postgres.kill();
    until("it notices", async || one.setup.log().contains("database is away")).await;
    let refused = one.post(QUEUED, &message(100)).await;
    assert_eq!((refused.status, refused.header("paceline-outcome")), (503, "not-sent"));
    assert!(!store_is_up(&one, "queue").await && one.post(DIRECT, &message(101)).await.status == 200);

    stores.postgres.restart();
    until("it is back", async || other.post(QUEUED, &message(102)).await.status == 200).await;
    other.drained().await;
    assert_eq!((other.count("sent").await, upstream.posts().len()), (101, 102));
}

#[tokio::test]
async fn bad_settings_stop_the_start_with_their_cause_and_no_password() {
    let (stores, locked) = (Stores::start(), Redis::start(&["--requirepass", "right"]));
    let (base, nowhere) = (Setup::new("serve", PRESET, "sandbox"), free_port());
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
        let (exit, said) = run(&mut setup.command()).await;
        assert!(exit == code && said.contains(cause), "{cause}: {said}");
        assert!(!said.contains("hunter2") && !said.contains(Postgres::PASSWORD), "{said}");
    }

    let alone = base.start().await;
    alone.queue(&["pause"]).await;
    alone.post(QUEUED, &message(0)).await;
    alone.kill().await;
    assert!(run(&mut queue(&stores.postgres.url).command()).await.1.contains("1 messages still to send"));
}

#[tokio::test]
async fn both_stores_speak_tls_and_their_certificates_are_verified() {
    let [own, other] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let (cert, key, port) = (own.cert.pem(), own.signing_key.serialize_pem(), free_port().to_string());
    let base = Setup::new("serve", &format!("{PRESET}counters.ca_file = 'redis-ca'"), "sandbox");
    [("cert", &cert), ("key", &key)].iter().for_each(|(name, text)| base.write(name, text));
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
        let (code, said) = run(&mut setup.command()).await;
        assert!(code == 1 && said.contains("certificate"), "{said}");
    }
    setup.write("postgres-ca", &cert);
    let node = setup.start().await;
    assert_eq!(node.post(QUEUED, &message(0)).await.status, 200);
    node.drained().await;
}

#[tokio::test]
async fn a_paced_limit_that_is_raised_frees_room_at_once_on_every_node() {
    let (redis, upstream) = (Redis::start(&[]), Upstream::start().await);
    for algorithm in ["sliding_window", "fixed_window", "token_bucket"] {
        let policy = |quantity| {
            format!("{PATIENT}{}", hourly(quantity).replace("sliding_window", algorithm).replace("/h", "/30 days"))
        };
        let nodes = two(|| Setup::new("pace", &policy(1), &upstream.url).env("PACELINE_COUNTERS", &redis.url)).await;
        let get = |node: &Paceline| Reply::to(node.request_as(algorithm, Method::GET, "/").header("prefer", "wait=9"));
        assert_eq!([get(&nodes[0]).await.status, get(&nodes[1]).await.status], [200, 429]);
        for node in &nodes {
            node.setup.write("policy.toml", policy(1_000_000));
            assert_eq!(node.admin(Method::POST, "/api/reload", "").await.status, 200);
        }
        assert_eq!([get(&nodes[1]).await.status, get(&nodes[0]).await.status], [200, 200], "{algorithm}");
    }
}

#[tokio::test]
async fn a_401_on_one_node_stops_the_others_from_storing_for_that_key() {
    let (stores, upstream) = (Stores::start(), Upstream::start().await);
    let [one, other] = two(|| stores.share(Setup::new("serve", PRESET, &upstream.url))).await;
    assert_eq!([one.get("/").await.status, other.get("/").await.status], [200, 200]);
    one.queue(&["pause"]).await;
    until("the pause arrives", async || other.admin_get("/api/queue/senders").await.json()["paused"] != json!([]))
        .await;
    upstream.script(|_| Answer::status(401));
    assert_eq!(one.get("/").await.status, 401);
    until("the other hears of it", async || other.post(QUEUED, &message(0)).await.status == 401).await;
}

#[tokio::test]
async fn a_stopping_node_hands_its_senders_over_while_it_still_finishes_a_request() {
    let (stores, upstream) = (Stores::start(), Upstream::start().await);
    let policy = format!("{PRESET}server = {{ shutdown_timeout = '1h', client_timeout = '1h' }}");
    let [one, other] = two(|| stores.share(Setup::new("serve", &policy, &upstream.url))).await;
    let _slow =
        connect(one.address(), &format!("POST {DIRECT} HTTP/1.1\r\nx-api-key: k\r\ncontent-length: 9\r\n\r\n{{")).await;
    (0..150).map(|n| one.post(QUEUED, &message(n))).collect::<JoinSet<_>>().join_all().await;
    one.signal("TERM");
    other.drained().await;
    assert_eq!((other.count("sent").await, upstream.posts().len()), (150, 150));
}

#[tokio::test]
async fn serve_and_pace_cannot_share_a_queue() {
    let stores = Stores::start();
    let _serve = stores.share(Setup::new("serve", PRESET, "sandbox")).start().await;
    let (code, said) = run(&mut stores.share(Setup::new("pace", PRESET, "sandbox")).command()).await;
    assert!(code == 1 && said.contains("the queue of paceline serve"), "{said}");
}
