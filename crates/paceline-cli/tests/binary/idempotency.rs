//! A request that repeats an `Idempotency-Key` gets the first request's answer, and sends nothing new.

use std::time::Duration;

use reqwest::{Method, RequestBuilder};
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;

use crate::harness::*;

/// A POST of the numbered message under an idempotency key.
fn keyed(gateway: &Paceline, path: &str, key: &str, number: usize) -> RequestBuilder {
    gateway.request(Method::POST, path).header("idempotency-key", key).body(message(number).to_string())
}

#[tokio::test]
async fn a_repeated_key_gets_the_first_answer_from_the_queue() {
    let upstream = Upstream::start().await;
    let mut gateway = Paceline::serve(PRESET, &upstream.url).await;
    let replies =
        (0..20).map(|_| Reply::to(keyed(&gateway, QUEUED, "\"k\"", 0))).collect::<JoinSet<_>>().join_all().await;
    gateway.drained().await;
    gateway.restart("KILL").await;
    let last = Reply::to(keyed(&gateway, QUEUED, "k", 0)).await;
    for reply in replies {
        assert_eq!(reply.status, 200);
        assert_eq!(reply.text, last.text);
    }
    gateway.drained().await;
    assert_eq!(upstream.posts().len(), 1);
}

#[tokio::test]
async fn a_queued_key_with_another_body_gets_422_even_after_a_crash() {
    let upstream = Upstream::start().await;
    let mut gateway = Paceline::serve(PRESET, &upstream.url).await;
    Reply::to(keyed(&gateway, QUEUED, "k", 0)).await;
    gateway.drained().await;
    gateway.restart("KILL").await;
    assert_eq!(Reply::to(keyed(&gateway, QUEUED, "k", 1)).await.status, 422);
    gateway.drained().await;
    assert_eq!(upstream.posts().len(), 1);
}

#[tokio::test]
async fn neither_another_accounts_key_nor_a_repeated_external_id_holds_a_message_back() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    Reply::to(keyed(&gateway, QUEUED, "k", 0)).await;

    let request = gateway.request_as("another", Method::POST, QUEUED).header("idempotency-key", "k");
    Reply::to(request.body(message(0).to_string())).await;
    gateway.post(QUEUED, &message(0)).await;
    gateway.drained().await;
    assert_eq!(upstream.posts().len(), 3);
}

#[tokio::test]
async fn a_workers_own_retry_sends_nothing_unless_the_first_had_no_effect() {
    let upstream = Upstream::start().await;
    let proxy = Setup::new("pace", &format!("{PRESET}upstream.max_attempts = 1"), &upstream.url).start().await;
    for (key, answer, sends) in [
        ("accepted", Answer::ok(), 1),
        ("hung-up", Answer::hang_up(), 1),
        ("invalid", Answer::status(400), 2),
        ("throttled", Answer::status(429), 2),
        ("no-balance", Answer::error(403, "BALANCE_INSUFFICIENT"), 2),
        ("server-error", Answer::status(500), 1),
    ] {
        let before = upstream.seen().len();
        upstream.answers([answer]);
        let first = Reply::to(keyed(&proxy, "/v2/sms", key, 0)).await;
        let again = Reply::to(keyed(&proxy, "/v2/sms", key, 0)).await;
        assert_eq!(upstream.seen().len() - before, sends, "{key}");
        let is_same = (first.status, first.header("paceline-outcome"), &first.text)
            == (again.status, again.header("paceline-outcome"), &again.text);
        assert_eq!(is_same, sends == 1, "{key}: {first:?}, and then {again:?}");
    }
    assert_eq!(Reply::to(keyed(&proxy, "/v2/sms", "accepted", 1)).await.status, 422);
}

#[tokio::test]
async fn the_answer_is_kept_for_a_worker_that_gave_up_and_a_crash_leaves_it_unknown() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::ok().after_millis(2_000), Answer::ok().after_millis(600_000)]);
    let mut proxy = Setup::new("pace", PRESET, &upstream.url).start().await;
    for (sent, key) in [(1, "slow"), (2, "lost")] {
        let worker = tokio::spawn(keyed(&proxy, "/v2/sms", key, 0).timeout(Duration::from_secs(600)).send());
        until("it arrives", async || upstream.seen().len() == sent).await;
        worker.abort();
    }
    assert_eq!(Reply::to(keyed(&proxy, "/v2/sms", "lost", 0)).await.status, 409);
    until("the answer is there", async || Reply::to(keyed(&proxy, "/v2/sms", "slow", 0)).await.status == 200).await;
    proxy.restart("KILL").await;
    let lost = Reply::to(keyed(&proxy, "/v2/sms", "lost", 0)).await;
    assert_eq!(lost.status, 502);
    assert_eq!(lost.header("paceline-outcome"), "unknown");
    assert_eq!(upstream.seen().len(), 2);
}

#[tokio::test]
async fn a_throttle_that_may_have_had_an_effect_keeps_its_key() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::status(429)]);
    let policy = format!("{PRESET}routes.'POST /v2/sms' = {{ pace = ['sms'], retry_throttled = false }}");
    let proxy = Setup::new("pace", &policy, &upstream.url).start().await;
    for _ in 0..2 {
        assert_eq!(Reply::to(keyed(&proxy, "/v2/sms", "k", 0)).await.status, 429);
    }
    assert_eq!(upstream.posts().len(), 1);
}

#[tokio::test]
async fn a_key_belongs_to_one_caller_however_that_is_identified() {
    let policy = format!("{PRESET}accounts.acme.keys = [{{ env = 'OLD' }}, {{ env = 'NEW' }}]");
    on_both_stores("pace", &policy, async |setup, upstream| {
        let proxy = setup.env("OLD", KEY).env("NEW", "new-key").start().await;
        for prefer in ["wait=5", "respond-async"] {
            let call = async |key: &str, headers: &[(&str, &str)]| {
                let request = proxy.request_as(key, Method::POST, "/v2/sms").header("idempotency-key", prefer);
                let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
                let reply = Reply::to(request.header("prefer", prefer).body("{}")).await;
                (reply.status, reply.text)
            };
            let before = upstream.posts().len();
            let first = call(KEY, &[("stripe-account", "A")]).await;
            for other in [
                &[][..],
                &[("stripe-account", "B")],
                &[("stripe-account", "A"), ("openai-organization", "org")],
                &[("stripe-account", "A"), ("authorization", "Bearer user-2")],
                &[("stripe-account", "A"), ("x-session-token", "t")],
            ] {
                assert_ne!(call(KEY, other).await, first, "{other:?}");
            }
            let retry = [
                ("x-stainless-retry-count", "1"),
                ("x-auth-date", "now"),
                ("x-tenant-trace-id", "7"),
                ("stripe-account", "A"),
            ];
            assert_eq!(call("new-key", &retry).await, first, "{prefer}");
            assert_eq!(call(KEY, &[("stripe-account", "A"), ("cookie", "user=2")]).await.0, 422, "{prefer}");
            proxy.drained().await;
            assert_eq!(upstream.posts().len() - before, 6, "{prefer}");
        }
    })
    .await;
}

async fn assert_the_key_is_left_to_the_provider(setup: Setup, upstream: &Upstream) {
    upstream.answers([Answer::hang_up()]);
    let proxy = setup.start().await;
    let long_key = "k".repeat(300);
    assert_eq!(Reply::to(keyed(&proxy, "/v2/sms", &long_key, 0)).await.status, 502);
    assert_eq!(Reply::to(keyed(&proxy, "/v2/sms", &long_key, 0)).await.status, 200);
    assert_eq!(upstream.posts().pop().unwrap().header("idempotency-key"), long_key);
}

#[tokio::test]
async fn a_provider_that_honours_the_key_gets_every_retry() {
    let upstream = Upstream::start().await;
    let setup = Setup::new("pace", &format!("{PRESET}upstream.idempotency = 'upstream'"), &upstream.url);
    assert_the_key_is_left_to_the_provider(setup, &upstream).await;
}

#[tokio::test]
async fn without_a_policy_the_provider_gets_every_retry() {
    let upstream = Upstream::start().await;
    assert_the_key_is_left_to_the_provider(Setup::new("pace", "", &upstream.url).without_policy(), &upstream).await;
}

#[tokio::test]
async fn a_stream_is_passed_on_as_it_comes_and_kept_whole_even_if_its_caller_leaves() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Setup::new("pace", PRESET, &format!("http://{}", listener.local_addr().unwrap())).start().await;
    for (key, stays) in [("a", true), ("b", false)] {
        let response = tokio::spawn(keyed(&proxy, "/v2/sms", key, 0).send());
        let (mut stream, _) = listener.accept().await.unwrap();
        read_until(&mut stream, r#""type":"text"}"#).await;
        let head = "HTTP/1.1 200 OK\r\nConnection: close\r\nTransfer-Encoding: chunked\r\n\r\n";
        stream.write_all(format!("{head}5\r\nfirst\r\n").as_bytes()).await.unwrap();
        let first_chunk = async {
            let mut response = response.await.unwrap().unwrap();
            assert_eq!(response.chunk().await.unwrap().unwrap(), "first", "the caller stays: {stays}");
            response
        };
        let response = tokio::time::timeout(Duration::from_secs(30), first_chunk).await.unwrap();
        let response = stays.then_some(response);
        assert_eq!(Reply::to(keyed(&proxy, "/v2/sms", key, 0)).await.status, 409, "the caller stays: {stays}");
        stream.write_all(b"5\r\n last\r\n0\r\n\r\n").await.unwrap();
        match response {
            Some(response) => assert_eq!(response.text().await.unwrap(), " last", "the caller stays: {stays}"),
            None => until("it is kept", async || Reply::to(keyed(&proxy, "/v2/sms", key, 0)).await.status == 200).await,
        }
        assert_eq!(Reply::to(keyed(&proxy, "/v2/sms", key, 0)).await.text, "first last", "the caller stays: {stays}");
    }
}

#[tokio::test]
async fn an_answer_that_was_too_large_to_keep_is_not_replayed_as_an_empty_one() {
    let upstream = Upstream::start().await;
    let proxy = Setup::new("pace", PRESET, &upstream.url).start().await;
    upstream.answers([Answer::json(200, &"x".repeat(1_100_000).into())]);
    let length = Reply::to(keyed(&proxy, DIRECT, "k", 0)).await.text.len();
    assert!(length > 1_100_000, "the first answer was cut to {length} bytes");
    let repeat = Reply::to(keyed(&proxy, DIRECT, "k", 0)).await;
    assert_eq!(repeat.status, 502);
    assert_eq!(repeat.header("paceline-outcome"), "unknown");
    assert_eq!(upstream.posts().len(), 1);
    assert_contains!(repeat.text, "was answered 200", "{repeat:?}");
}

#[tokio::test]
async fn a_repeat_is_recognised_after_its_account_is_named_or_renamed_or_its_route_is_gone() {
    let policy = |route: &str, account: &str| {
        let account = if account.is_empty() {
            String::new()
        } else {
            format!("accounts.{account}.keys = [{{ env = 'THE_KEY' }}]")
        };
        format!(
            "auth = {{ header = 'X-API-Key', verify = 'GET /v2/balance' }}\n{account}\nroutes.'POST {route}'.queue = {{}}"
        )
    };
    let upstream = Upstream::start().await;
    let gateway = Setup::new("serve", &policy("/m", ""), &upstream.url).env("THE_KEY", KEY).start().await;
    gateway.queue(&["pause"]).await;
    let mut ids = Vec::new();
    for (route, account) in [("/m", ""), ("/m", "acme"), ("/m", "renamed"), ("/elsewhere", "renamed")] {
        gateway.reload(&policy(route, account)).await;
        // Each round repeats the keys of the rounds before it, and all but the last add one.
        for number in 0..(ids.len() + 1).min(3) {
            let id = Reply::to(keyed(&gateway, "/m", &format!("k{number}"), number)).await.json()["id"].clone();
            assert!(id.is_string(), "{route} {account}: the reply has no id");
            if number == ids.len() {
                ids.push(id.clone());
            }
            assert_eq!(id, ids[number], "{route} {account}");
        }
    }
    assert_eq!(gateway.count("waiting").await, 3);
    assert_eq!(upstream.posts().len(), 0);
}

#[tokio::test]
async fn an_account_that_is_renamed_across_a_restart_keeps_its_keys_and_its_messages() {
    let policy = |name: &str| format!("{PRESET}accounts.{name}.keys = [{{ env = 'THE_KEY' }}]");
    on_both_stores("serve", &policy("acme"), async |setup, upstream| {
        let mut gateway = setup.env("THE_KEY", KEY).start().await;
        let id = Reply::to(keyed(&gateway, QUEUED, "k", 0)).await.json()["id"].clone();
        gateway.drained().await;
        for edited in [policy("renamed"), PRESET.into()] {
            gateway.setup.write("policy.toml", &edited);
            gateway.restart("TERM").await;
            assert_eq!(Reply::to(keyed(&gateway, QUEUED, "k", 0)).await.json()["id"], id, "{edited}");
            assert_eq!(gateway.get(&format!("/_paceline/messages/{}", id.as_str().unwrap())).await.status, 200);
        }
        assert_eq!(upstream.posts().len(), 1);
    })
    .await;
}

/// Queues a message under `key`, and lets the upstream refuse it. Returns its id.
async fn refused(gateway: &Paceline, upstream: &Upstream, key: &str, refusal: Answer) -> String {
    upstream.script(move |seen| if seen.head.method == "POST" { refusal.clone() } else { Answer::ok() });
    let reply = Reply::to(keyed(gateway, QUEUED, key, 0).header("prefer", "respond-async")).await;
    gateway.drained().await;
    upstream.answers([]);
    reply.json()["id"].as_str().unwrap().into()
}

#[tokio::test]
async fn a_queued_message_that_is_refused_frees_its_key_and_cannot_be_retried_beside_the_repeat() {
    on_both_stores("pace", WITHOUT_PAIR_RATE, async |setup, upstream| {
        let proxy = setup.start().await;
        for (key, prefer, number) in
            [("same", "respond-async", 0), ("mended", "respond-async", 1), ("live", "wait=5", 0)]
        {
            let id = refused(&proxy, &upstream, key, Answer::error(400, "PARAM_INVALID")).await;
            let before = upstream.posts().len();
            let repeats = (0..5).map(|_| Reply::to(keyed(&proxy, QUEUED, key, number).header("prefer", prefer)));
            repeats.collect::<JoinSet<_>>().join_all().await;
            proxy.queue(&["retry", &id]).await;
            proxy.drained().await;
            assert_eq!(upstream.posts().len() - before, 1, "{key}");
            assert_eq!(proxy.get(&format!("/_paceline/messages/{id}")).await.json()["status"], "cancelled", "{key}");
        }
    })
    .await;
}

#[tokio::test]
async fn a_refused_message_that_an_operator_has_retried_keeps_its_key() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(WITHOUT_PAIR_RATE, &upstream.url).await;
    let id = refused(&gateway, &upstream, "k", Answer::error(400, "PARAM_INVALID")).await;
    gateway.queue(&["retry", &id]).await;
    let repeat = Reply::to(keyed(&gateway, QUEUED, "k", 0)).await;
    gateway.drained().await;
    assert_eq!(repeat.header("paceline-replayed"), "true");
    assert_eq!(upstream.posts().len(), 2);
}

#[tokio::test]
async fn a_queued_message_that_fails_on_a_throttle_keeps_its_key() {
    let upstream = Upstream::start().await;
    let policy = format!("{PRESET}routes.'POST {QUEUED}' = {{ queue = {{}}, retry_throttled = false }}");
    let gateway = Paceline::serve(&policy, &upstream.url).await;
    let id = refused(&gateway, &upstream, "k", Answer::status(429)).await;
    assert_eq!(Reply::to(keyed(&gateway, QUEUED, "k", 0)).await.json()["id"], id);
}
