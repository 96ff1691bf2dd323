//! How a backlog of queued messages drains: pauses end, limits survive an edit of the policy, and live traffic cannot
//! starve the queue.

use std::time::{Duration, UNIX_EPOCH};

use reqwest::Method;
use serde_json::json;
use tokio::task::JoinSet;

use crate::harness::*;

/// Gives `answer` to the first POST, and 200 to every other request.
fn throttle_once(upstream: &Upstream, answer: Answer) {
    let mut throttle = Some(answer);
    upstream.script(move |seen| throttle.take_if(|_| seen.head.method == "POST").unwrap_or_else(Answer::ok));
}

#[tokio::test]
async fn a_pause_ends_at_the_unix_time_in_retry_after() {
    on_both_stores("serve", PRESET, async |setup, upstream| {
        let gateway = setup.start().await;
        let now = || UNIX_EPOCH.elapsed().unwrap().as_secs();
        let end = now() + 3;
        throttle_once(&upstream, Answer::status(429).header("retry-after", &end.to_string()));
        gateway.enqueue(0..3).await;
        gateway.drained().await;
        assert_eq!(gateway.count("sent").await, 3);
        // One second is allowed for rounding.
        assert!(now() >= end - 1, "the pause was until {end}, but ended at {}", now());
    })
    .await;
}

#[tokio::test]
async fn a_pause_ends_after_max_pause() {
    on_both_stores("serve", &format!("{PRESET}upstream.max_pause = '2s'"), async |setup, upstream| {
        throttle_once(&upstream, Answer::status(429).header("retry-after", "999999999"));
        let gateway = setup.start().await;
        gateway.enqueue(0..3).await;
        gateway.drained().await;
        assert_eq!(gateway.count("sent").await, 3);
    })
    .await;
}

async fn assert_lower_max_pause_applies(restarts: bool) {
    on_both_stores("serve", PRESET, async |setup, upstream| {
        throttle_once(&upstream, Answer::status(429).header("retry-after", "3600"));
        let mut gateway = setup.start().await;
        let id = gateway.enqueue(0..1).await.remove(0);
        until("it is throttled", async || gateway.queue(&["show", &id]).await.contains("HTTP 429")).await;
        let policy = format!("{PRESET}upstream.max_pause = '2s'");
        if restarts {
            setup.write("policy.toml", policy);
            gateway.restart("TERM").await;
        } else {
            gateway.reload(&policy).await;
        }
        gateway.drained().await;
        assert_eq!(gateway.count("sent").await, 1);
    })
    .await;
}

#[tokio::test]
async fn a_reload_with_a_lower_max_pause_shortens_the_pauses_in_force() {
    assert_lower_max_pause_applies(false).await;
}

#[tokio::test]
async fn a_restart_with_a_lower_max_pause_shortens_the_pauses_in_force() {
    assert_lower_max_pause_applies(true).await;
}

/// Meta's refusal of too many messages from one sender to one recipient.
fn pair_rate_throttle() -> Answer {
    Answer::json(429, &json!({ "error": { "whatsappApiError": { "code": "131056" } } }))
}

/// Has `throttle` pause `subject` for an hour, resets the subject's usage, crashes, and expects the message to go.
async fn assert_reset_releases(subcommand: &str, throttle: Answer, subject: &str) {
    on_both_stores(subcommand, PRESET, async |setup, upstream| {
        throttle_once(&upstream, throttle.clone().header("retry-after", "3600"));
        let mut gateway = setup.start().await;
        let id = gateway.enqueue(0..1).await.remove(0);
        until("it is throttled", async || gateway.queue(&["show", &id]).await.contains("HTTP 429")).await;
        gateway.restart("TERM").await;
        gateway.queue(&["pause"]).await;
        assert_eq!(gateway.admin(Method::DELETE, &format!("/api/usage/{subject}"), "").await.status, 200);
        gateway.restart("KILL").await;
        gateway.queue(&["resume"]).await;
        gateway.drained().await;
        assert_eq!(upstream.posts().len(), 2);
    })
    .await;
}

#[tokio::test]
async fn a_reset_lifts_a_senders_pause_and_outlasts_a_crash() {
    assert_reset_releases("serve", Answer::status(429), &format!("sender/{SENDER}")).await;
}

#[tokio::test]
async fn a_reset_lifts_a_recipients_pause_and_outlasts_a_crash() {
    assert_reset_releases("serve", pair_rate_throttle(), "recipient/+15550200000").await;
}

#[tokio::test]
async fn a_reset_lifts_an_accounts_pause_and_outlasts_a_crash() {
    assert_reset_releases("pace", Answer::status(429), &format!("account/{}", account_of(KEY))).await;
}

#[tokio::test]
async fn a_backlog_without_a_route_is_held_until_it_has_one_again() {
    let sending = |path: &str| {
        format!(
            "quotas.q = {{ per = [], limits = [{{ rate = '100/s' }}] }}\nroutes.'POST {path}' = {{ pace = ['q'], queue = {{}} }}"
        )
    };
    for subcommand in ["serve", "pace"] {
        println!("case: {subcommand}");
        on_both_stores(subcommand, &sending(QUEUED), async |setup, upstream| {
            let mut gateway = setup.start().await;
            gateway.queue(&["pause"]).await;
            gateway.enqueue(0..80).await;
            let warnings = gateway.reload(&sending("/elsewhere")).await["warnings"].to_string();
            assert_contains!(warnings, "are held");
            assert_contains!(warnings, "80 are waiting");
            gateway.queue(&["resume"]).await;
            until("it is held", async || gateway.queue(&[]).await.contains("unrouted")).await;
            gateway.restart("TERM").await;
            until("it is held again", async || gateway.queue(&[]).await.contains("unrouted")).await;
            assert_eq!(upstream.posts().len(), 0, "nothing may reach the upstream");

            assert_eq!(gateway.reload(&sending(QUEUED)).await["warnings"], json!([]));
            gateway.drained().await;
            assert_eq!(upstream.posts().len(), 80);
        })
        .await;
    }
}

#[tokio::test]
async fn a_caller_may_queue_on_a_path_without_a_route() {
    let upstream = Upstream::start().await;
    let proxy = Setup::new("pace", "routes.'GET /other' = {}", &upstream.url).start().await;
    proxy.enqueue(0..1).await;
    proxy.drained().await;
    assert_eq!(upstream.posts().len(), 1);
}

#[tokio::test]
async fn a_backlog_gets_a_turn_in_twenty_and_its_priority_buys_no_more() {
    let policy = format!(
        "upstream.max_wait = '60s'\nquotas.q = {{ per = [], limits = [{{ rate = '80/s' }}] }}\n\
         routes = {{ 'POST {QUEUED}' = {{ pace = ['q'], queue = {{}} }}, 'POST {DIRECT}'.pace = ['q'] }}"
    );
    on_both_stores("serve", &policy, async |setup, upstream| {
        let gateway = setup.start().await;
        gateway.queue(&["pause"]).await;
        for number in 0..60 {
            Reply::to(
                gateway.request(Method::POST, QUEUED).header("priority", "u=0").body(message(number).to_string()),
            )
            .await;
        }
        let direct: JoinSet<_> = (100..500).map(|number| gateway.post(DIRECT, &message(number))).collect();
        until("all are in line", async || {
            gateway.admin_get("/api/overview").await.json()["waiting"].as_u64() > Some(250)
        })
        .await;
        gateway.queue(&["resume"]).await;
        direct.join_all().await;
        let was_queued: Vec<bool> = upstream.posts().iter().map(|seen| seen.head.uri == QUEUED).collect();
        let queued =
            was_queued.iter().skip_while(|is_queued| !**is_queued).take(200).filter(|is_queued| **is_queued).count();
        assert!((10..=20).contains(&queued), "{queued} of 200 turns");
    })
    .await;
}

#[tokio::test]
async fn a_stored_request_keeps_its_other_preferences_and_its_cookies() {
    let upstream = Upstream::start().await;
    let proxy = Setup::new("pace", PRESET, &upstream.url).start().await;
    let client = reqwest::Client::builder().no_proxy().http2_prior_knowledge().build().unwrap();
    let request = client.post(format!("{}/v2/sms", proxy.url)).header("x-api-key", KEY).body("{}");
    let request = request.header("prefer", r#"resolution=merge-duplicates, Respond-Async, note="a, wait=1""#);
    Reply::to(request.header("prefer", "wait=5").header("cookie", "a=1").header("cookie", "b=2")).await;
    proxy.drained().await;
    let seen = upstream.posts().remove(0);
    assert_eq!(seen.header("prefer"), r#"resolution=merge-duplicates, note="a, wait=1""#);
    assert_eq!(seen.header("cookie"), "a=1; b=2");
}

#[tokio::test]
async fn the_queued_reply_has_the_senders_last_waba_id() {
    on_both_stores("serve", PRESET, async |setup, upstream| {
        upstream
            .script(|seen| Answer::json(200, &json!({ "id": "theirs", "wabaId": format!("of {}", seen.head.uri) })));
        let mut gateway = setup.start().await;
        let first = gateway.post(QUEUED, &json!({ "from": 15_550_100_001_u64, "to": "+15550200001" })).await.json();
        assert_eq!(&first["wabaId"], "");
        assert_eq!(&first["from"], "15550100001");
        gateway.drained().await;
        gateway.post(DIRECT, &message_from(1, 0)).await;
        gateway.queue(&["pause"]).await;
        gateway.restart("TERM").await;

        let reply = gateway.post(QUEUED, &message(1)).await.json();
        assert_eq!(reply["wabaId"], format!("of {QUEUED}"));
        assert_eq!(gateway.get(&format!("{QUEUED}/{}", reply["id"].as_str().unwrap())).await.json(), reply);
        assert_eq!(gateway.post(QUEUED, &message_from(1, 1)).await.json()["wabaId"], format!("of {DIRECT}"));
        let anothers = gateway.request_as("another", Method::POST, QUEUED).body(message(2).to_string());
        assert_eq!(Reply::to(anothers).await.json()["wabaId"], "");
    })
    .await;
}

#[tokio::test]
async fn the_queued_route_keeps_one_pair_to_metas_rate() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    gateway.enqueue_as(KEY, (0..60).map(|_| message(0)).chain([message(1)])).await;
    until("the burst has gone", async || upstream.posts().len() > 22).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    let sent = upstream.external_ids();
    assert!(sent.len() <= 45, "{} were sent", sent.len());
    assert!(sent.contains(&"m1".into()), "the other recipient was held up: {sent:?}");
}

/// Sends from one number with two keys, under a limit of one an hour, and returns both statuses.
async fn statuses_with_two_keys(subcommand: &str) -> [u16; 2] {
    let slow =
        "quotas.whatsapp_number = { per = ['account', 'sender'], across_accounts = true, limits = [{ rate = '1/h' }] }";
    let upstream = Upstream::start().await;
    let gateway = Setup::new(subcommand, &format!("{PRESET}{slow}"), &upstream.url).start().await;
    let send =
        async |key| Reply::to(gateway.request_as(key, Method::POST, DIRECT).body(message(0).to_string())).await.status;
    [send("one").await, send("two").await]
}

#[tokio::test]
async fn a_callers_limit_on_a_number_holds_across_its_keys() {
    assert_eq!(statuses_with_two_keys("pace").await, [200, 429]);
}

#[tokio::test]
async fn an_owners_limit_on_a_number_is_separate_for_each_account() {
    assert_eq!(statuses_with_two_keys("serve").await, [200, 200]);
}

#[tokio::test]
async fn a_throttled_number_is_paused_for_all_of_a_callers_keys() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::json(429, &json!({ "error": { "code": "130429" } })).header("retry-after", "3600")]);
    let proxy = Setup::new("pace", PRESET, &upstream.url).start().await;
    for key in ["one", "two"] {
        assert_eq!(
            Reply::to(proxy.request_as(key, Method::POST, DIRECT).body(message(0).to_string())).await.status,
            429,
            "key {key}"
        );
    }
    assert_eq!(upstream.posts().len(), 1, "the preset counts a number across keys");
}

#[tokio::test]
async fn a_long_pause_shows_as_what_holds_a_backlog() {
    let upstream = Upstream::start().await;
    throttle_once(&upstream, Answer::status(429).header("retry-after", "2990"));
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    gateway.enqueue(0..5).await;
    let hold = "throttled: a quota has no room for about 50 min";
    until("it shows", async || gateway.queue(&[]).await.contains(hold)).await;
    gateway.admin(Method::DELETE, &format!("/api/usage/sender/{SENDER}"), "").await;
    gateway.drained().await;
}
