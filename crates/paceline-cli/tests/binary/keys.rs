//! Credentials that stop working while their messages wait.

use reqwest::Method;
use serde_json::{Value, json};

use crate::harness::*;

const NEW_KEY: &str = "new-key-91b3f07ce2";

/// The preset, with these keys as the account `acme`.
fn named(keys: &[&str]) -> String {
    let digest = |key: &&str| hex::encode(ring::digest::digest(&ring::digest::SHA256, key.as_bytes()));
    let keys: Vec<String> = keys.iter().map(|key| format!("{{ sha256 = '{}' }}", digest(key))).collect();
    format!("{PRESET}accounts.acme.keys = [{}]\n", keys.join(", "))
}

/// Has the upstream answer 401 to `key`, and 200 to any other.
fn revoke(upstream: &Upstream, key: &'static str) {
    upstream.script(
        move |seen| if seen.header("x-api-key") == key { Answer::error(401, "UNAUTHORIZED") } else { Answer::ok() },
    );
}

/// The `externalId` of each message that went with `key`.
fn sent_with(upstream: &Upstream, key: &str) -> Vec<Value> {
    upstream
        .posts()
        .iter()
        .filter(|seen| seen.header("x-api-key") == key)
        .map(|seen| seen.json()["externalId"].clone())
        .collect()
}

/// Queues 60 messages with the old key, which the upstream refuses by the time that they are sent.
async fn stranded(setup: &Setup, upstream: &Upstream) -> Paceline {
    let gateway = setup.start().await;
    gateway.queue(&["pause"]).await;
    gateway.enqueue(0..60).await;
    revoke(upstream, KEY);
    gateway.queue(&["resume"]).await;
    until("the key is refused", async || gateway.queue(&[]).await.contains("UNAUTHORIZED")).await;
    gateway
}

/// Runs `paceline queue rekey`, asserts its exit code and that it prints `expected`, and returns all that it printed.
async fn rekey(gateway: &Paceline, account: &str, key: &str, code: i32, expected: &str) -> String {
    let mut command = command(&gateway.setup.path(""));
    command.args(["queue", "--admin", &gateway.admin, "rekey", "--account", account]).env("PACELINE_API_KEY", key);
    assert_exits(&mut command, code, expected).await
}

#[tokio::test]
async fn a_named_accounts_messages_go_with_its_other_key_once_that_is_seen() {
    on_both_stores("serve", &named(&[KEY, NEW_KEY]), async |setup, upstream| {
        let gateway = stranded(&setup, &upstream).await;
        Reply::to(gateway.request_as(NEW_KEY, Method::GET, "/v2/balance")).await;
        gateway.drained().await;
        assert_eq!(gateway.count("sent").await, 60);
        assert_eq!(sent_with(&upstream, NEW_KEY).len(), 60);
    })
    .await;
}

#[tokio::test]
async fn a_good_key_is_found_behind_a_refused_one_after_a_restart() {
    let upstream = Upstream::start().await;
    revoke(&upstream, KEY);
    let mut gateway = Paceline::serve(&named(&[KEY, NEW_KEY]), &upstream.url).await;
    gateway.queue(&["pause"]).await;
    gateway.enqueue(0..1).await;
    let mut follower = message(0);
    follower["externalId"] = "follower".into();
    gateway.enqueue_as(NEW_KEY, [follower]).await;
    gateway.restart("KILL").await;
    gateway.queue(&["resume"]).await;
    gateway.drained().await;
    assert_eq!(sent_with(&upstream, NEW_KEY), ["m0", "follower"]);
}

#[tokio::test]
async fn a_key_that_may_not_send_fails_none_of_anothers_messages() {
    let upstream = Upstream::start().await;
    let gateway = stranded(&Setup::new("serve", &named(&[KEY, NEW_KEY]), &upstream.url), &upstream).await;
    upstream.script(|seen| match (seen.header("x-api-key"), seen.head.method.as_str()) {
        (KEY, _) => Answer::error(401, "UNAUTHORIZED"),
        (_, "POST") => Answer::error(403, "FORBIDDEN"),
        _ => Answer::ok(),
    });
    Reply::to(gateway.request_as(NEW_KEY, Method::GET, "/v2/balance")).await;
    until("the other key is given up on", async || sent_with(&upstream, NEW_KEY).len() >= 16).await;
    upstream
        .script(|seen| if seen.header("x-api-key") == KEY { Answer::ok() } else { Answer::error(403, "FORBIDDEN") });
    gateway.drained().await;
    assert_eq!(gateway.count("sent").await, 60);
}

async fn assert_probing_finds_the_key_good_again(policy: &str) {
    let upstream = Upstream::start().await;
    let gateway = stranded(&Setup::new("serve", policy, &upstream.url), &upstream).await;
    let refused = upstream.seen().len();
    until("it has probed twice", async || upstream.seen().len() >= refused + 2).await;
    assert!(upstream.posts().len() < 20, "{} were refused", upstream.posts().len());
    upstream.answers([]);
    gateway.drained().await;
    assert_eq!(gateway.count("sent").await, 60);
}

#[tokio::test]
async fn a_named_accounts_key_that_works_again_is_found_by_probing() {
    assert_probing_finds_the_key_good_again(&named(&[KEY, NEW_KEY])).await;
}

#[tokio::test]
async fn an_unnamed_accounts_key_that_works_again_is_found_by_probing() {
    assert_probing_finds_the_key_good_again(PRESET).await;
}

#[tokio::test]
async fn without_auth_a_refused_message_holds_up_no_other() {
    let policy = format!("routes.'POST {QUEUED}'.queue = {{}}");
    on_both_stores("serve", &policy, async |setup, upstream| {
        let gateway = setup.start().await;
        // The first is refused for its header, and the second for something that paceline cannot see.
        upstream.script(|seen| {
            let is_refused = seen.header("x-api-key") == "revoked" || seen.json()["externalId"] == "m1";
            if is_refused { Answer::status(401) } else { Answer::ok() }
        });
        let refused = gateway.enqueue_as("revoked", [message(0)]).await.remove(0);
        gateway.enqueue(1..40).await;
        until("the others have gone", async || gateway.count("sent").await == 38).await;
        until("it says why", async || gateway.queue(&["show", &refused]).await.contains("halted")).await;
        assert_eq!(gateway.count("failed").await, 0);
    })
    .await;
}

#[tokio::test]
async fn rekey_moves_the_messages_and_their_idempotency_keys() {
    on_both_stores("serve", PRESET, async |setup, upstream| {
        let mut gateway = stranded(&setup, &upstream).await;
        gateway.queue(&["pause", "--account", &account_of(KEY)]).await;
        let keyed = async |gateway: &Paceline, key| {
            let request = gateway.request_as(key, Method::POST, QUEUED).header("idempotency-key", "order-1");
            Reply::to(request.body(message(60).to_string())).await.json()["id"].take()
        };
        upstream.answers([]);
        let id = keyed(&gateway, KEY).await;
        assert!(id.is_string(), "the reply has no id");
        upstream.script(|seen| if seen.header("x-api-key") == NEW_KEY { Answer::ok() } else { Answer::status(401) });

        rekey(&gateway, &account_of(KEY), "mistyped", 1, "does not accept").await;
        let said = rekey(&gateway, KEY, NEW_KEY, 1, "no such account").await;
        assert_lacks!(said, KEY);
        let said = rekey(&gateway, &account_of(KEY), NEW_KEY, 0, ": 61.").await;
        assert_contains!(said, account_of(NEW_KEY));
        upstream.answers([Answer::status(503)]);
        let said = rekey(&gateway, &account_of(KEY), "third", 0, ": 0.").await;
        assert_contains!(said, "could not be checked");
        assert_contains!(said, format!("To move those, use --account {}", account_of(NEW_KEY)));

        gateway.restart("TERM").await;
        assert_eq!(keyed(&gateway, NEW_KEY).await, id);
        assert!(sent_with(&upstream, NEW_KEY).is_empty(), "the operator's pause did not move with the messages");
        gateway.queue(&["resume"]).await;
        gateway.drained().await;
        assert_eq!(gateway.count("sent").await, 61);
        assert_eq!(sent_with(&upstream, NEW_KEY).len(), 61);
    })
    .await;
}

#[tokio::test]
async fn rekey_keeps_a_named_account_and_the_scheme_of_its_credential() {
    let policy = format!(
        "auth.header = 'Authorization'\nroutes.'POST {QUEUED}'.queue = {{}}\n\
         accounts = {{ acme.keys = [{{ env = 'OLD' }}], globex.keys = [{{ env = 'OTHER' }}] }}"
    );
    let upstream = Upstream::start().await;
    let gateway = Setup::new("serve", &policy, &upstream.url).env("OLD", KEY).env("OTHER", "other").start().await;
    gateway.queue(&["pause"]).await;
    Reply::to(gateway.request(Method::POST, QUEUED).basic_auth(KEY, Some("")).body("{}")).await;
    rekey(&gateway, "acme", "other", 1, "belongs to the account globex").await;
    let answer = gateway.admin(Method::POST, "/api/queue/rekey", r#"{"account":"acme","credential":"new"}"#).await;
    assert_eq!(
        answer.json(),
        json!({ "account": "acme", "moved": 1, "left": 0, "checked": false, "movedBeforeTo": [] })
    );
    gateway.queue(&["resume"]).await;
    gateway.drained().await;
    assert_eq!(upstream.posts()[0].header("authorization"), "Basic bmV3Og==");
}

/// An upstream that accepts messages, but throttles `auth.verify` for half an hour.
async fn upstream_that_throttles_verify() -> Upstream {
    let upstream = Upstream::start().await;
    upstream.script(|seen| match seen.head.method.as_str() {
        "POST" => Answer::ok(),
        _ => Answer::error(429, "ACCOUNT_RATE_LIMITED").header("retry-after", "1800"),
    });
    upstream
}

#[tokio::test]
async fn a_callers_key_may_queue_while_the_quota_for_checking_it_is_spent() {
    let upstream = upstream_that_throttles_verify().await;
    let proxy = Setup::new("pace", PRESET, &upstream.url).start().await;
    proxy.queue(&["pause"]).await;
    proxy.enqueue(0..20).await;
    proxy.queue(&["resume"]).await;
    proxy.drained().await;
    assert_eq!(proxy.count("sent").await, 20);
    assert_eq!(upstream.probes(), 1);
}

#[tokio::test]
async fn an_owner_stores_nothing_for_a_key_that_cannot_be_checked() {
    let upstream = upstream_that_throttles_verify().await;
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    assert_eq!(gateway.post(QUEUED, &message(0)).await.status, 503);
}
