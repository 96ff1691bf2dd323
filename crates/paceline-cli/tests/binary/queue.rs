//! The durable queue on one node: what it accepts, the order in which it delivers, and how an operator steers it.

use reqwest::Method;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::harness::*;

/// A script that gives `answer` to POSTs, and 200 to every other request.
fn on_posts(answer: impl Fn(&Seen) -> Answer + Send + 'static) -> impl FnMut(&Seen) -> Answer + Send {
    move |seen| if seen.head.method == "POST" { answer(seen) } else { Answer::ok() }
}

#[tokio::test]
async fn a_message_is_delivered_as_it_came_and_then_looked_up_under_the_upstreams_id() {
    let upstream = Upstream::start().await;
    upstream.script(|_| Answer::json(200, &json!({ "id": "their/id" })));
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    gateway.queue(&["pause"]).await;
    let request = gateway
        .request(Method::POST, &format!("{QUEUED}?a=b"))
        .header("x-custom", "kept")
        .header("paceline-message-id", "forged");
    let reply = Reply::to(request.body(message(0).to_string())).await.json();
    let path = format!("{QUEUED}/{}", reply["id"].as_str().unwrap());
    assert_eq!(reply["to"], message(0)["to"], "{reply}");
    assert!(reply["createTime"].is_string(), "{reply}");
    let waiting = gateway.get(&path).await;
    assert_eq!(waiting.header("paceline-state"), "waiting");
    assert_eq!(waiting.json(), reply.clone());
    assert_eq!(Reply::to(gateway.request_as("another", Method::GET, &path)).await.status, 404);

    gateway.queue(&["resume"]).await;
    gateway.drained().await;
    let seen = upstream.posts().remove(0);
    assert_eq!(seen.head.uri.query(), Some("a=b"));
    assert_eq!(seen.header("x-custom"), "kept");
    assert_eq!(seen.header("x-api-key"), KEY);
    assert_eq!(seen.json(), message(0));
    assert_eq!(seen.header("paceline-message-id"), reply["id"]);
    gateway.get(&path).await;
    assert_eq!(upstream.seen().pop().unwrap().head.uri, "/v2/whatsapp/messages/their%2Fid");
}

#[tokio::test]
async fn nothing_is_stored_for_a_credential_that_is_not_known_to_be_good() {
    let upstream = Upstream::start().await;
    upstream.answers([Answer::status(401), Answer::status(500), Answer::ok().after_millis(300)]);
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    assert_eq!(gateway.post(QUEUED, &message(0)).await.status, 401);
    assert_eq!(gateway.post(QUEUED, &message(0)).await.status, 503);
    gateway.queue(&["pause"]).await;
    (0..20).map(|n| gateway.post(QUEUED, &message(n))).collect::<JoinSet<_>>().join_all().await;
    assert_eq!(gateway.count("waiting").await, 20);
    assert_eq!(upstream.seen().len(), 3);
    for file in std::fs::read_dir(gateway.setup.path("state")).unwrap() {
        let path = file.unwrap().path();
        let has_key = String::from_utf8_lossy(&std::fs::read(&path).unwrap()).contains(KEY);
        assert!(!has_key, "{} has the credential in the clear", path.display());
    }
}

#[tokio::test]
async fn one_recipients_messages_keep_their_order_through_throttles_and_hold_up_nobody() {
    let upstream = Upstream::start().await;
    let mut throttles = 1;
    upstream.script(move |seen| {
        let throttles_it = seen.head.method == "POST" && std::mem::take(&mut throttles) > 0;
        if throttles_it {
            Answer::json(429, &json!({ "error": { "whatsappApiError": { "code": "131056" } } }))
        } else {
            Answer::ok()
        }
    });
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    for (number, to) in [0, 0, 0, 1, 2].into_iter().enumerate() {
        let mut body = message(number);
        body["to"] = message(to)["to"].take();
        gateway.post(QUEUED, &body).await;
    }
    gateway.drained().await;
    assert_eq!(upstream.external_ids(), ["m0", "m3", "m4", "m0", "m1", "m2"]);
}

#[tokio::test]
async fn an_urgent_message_takes_the_next_turn() {
    let upstream = Upstream::start().await;
    let slow = "quotas.whatsapp_drain = { per = ['sender'], limits = [{ rate = '1/s' }] }\nquotas.whatsapp_queued = { per = [], limits = [] }";
    let gateway = Paceline::serve(&format!("{PRESET}{slow}"), &upstream.url).await;
    for hundred in 0..50 {
        (0..100).map(|n| gateway.post(QUEUED, &message(hundred * 100 + n))).collect::<JoinSet<_>>().join_all().await;
    }
    Reply::to(gateway.request(Method::POST, QUEUED).header("priority", "u=0").body(message(9_999).to_string())).await;
    let before = upstream.posts().len();
    until("two more have gone", async || upstream.posts().len() >= before + 2).await;
    let sent = upstream.external_ids();
    assert!(sent.contains(&"m9999".into()), "the urgent message is not among {sent:?}");
}

#[tokio::test]
async fn a_full_account_gets_429_and_nothing_accepted_is_lost() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(&format!("{PRESET}queue.max_waiting = 20"), &upstream.url).await;
    let replies = (0..150).map(|n| gateway.post(QUEUED, &message(n))).collect::<JoinSet<_>>().join_all().await;
    let (accepted, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 200);
    assert!(!refused.is_empty(), "the account never became full");
    for reply in refused {
        assert_eq!(reply.status, 429, "{reply:?}");
        assert_eq!(reply.header("retry-after"), "1", "{reply:?}");
    }
    gateway.drained().await;
    assert_eq!(upstream.posts().len(), accepted.len());
}

#[tokio::test]
async fn a_long_retry_after_outlasts_a_restart_and_a_short_ttl_expires_meanwhile() {
    let upstream = Upstream::start().await;
    upstream.script(on_posts(|_| Answer::status(429).header("retry-after", "1800")));
    let mut gateway = Paceline::serve(PRESET, &upstream.url).await;
    let id = gateway.enqueue(0..1).await.remove(0);
    until("it is throttled", async || gateway.queue(&["show", &id]).await.contains("HTTP 429")).await;
    gateway.restart("KILL").await;
    upstream.answers([]);
    let with_ttl =
        |ttl| Reply::to(gateway.request(Method::POST, QUEUED).header("paceline-ttl", ttl).body(message(1).to_string()));
    assert_eq!(with_ttl("soon").await.status, 400);
    assert_eq!(with_ttl("1").await.status, 200);
    until("it expires", async || gateway.count("expired").await == 1).await;
    assert_eq!(gateway.post(DIRECT, &message(2)).await.status, 429);
    assert_eq!(upstream.posts().len(), 1);
    assert_eq!(gateway.count("waiting").await, 1);
}

/// Sends one sender's 100 messages into an outage, which may leave only a few of them unknown.
async fn assert_outage_costs_at_most(most: usize, fault: Answer) {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(&format!("{PRESET}upstream.timeout = '1s'"), &upstream.url).await;
    gateway.get("/v2/balance").await;
    upstream.script(move |_| fault.clone());
    gateway.enqueue(0..100).await;
    until("it has probed", async || upstream.probes() >= 3).await;
    assert_contains!(gateway.queue(&[]).await, "stopped");
    upstream.answers([]);
    gateway.drained().await;
    let unknown = gateway.count("unknown").await;
    assert!((3..=most).contains(&unknown), "{unknown} are unknown");
    assert_eq!(gateway.count("sent").await, 100 - unknown);
    assert_eq!(upstream.posts().len(), 100);
}

#[tokio::test]
async fn an_upstream_that_fails_costs_a_few_messages() {
    assert_outage_costs_at_most(8, Answer::status(503)).await;
}

#[tokio::test]
async fn an_upstream_that_hangs_costs_a_few_messages() {
    assert_outage_costs_at_most(16, Answer::ok().after_millis(600_000)).await;
}

#[tokio::test]
async fn an_upstream_that_redirects_costs_a_few_messages() {
    assert_outage_costs_at_most(12, Answer::status(301)).await;
}

fn empty_balance() -> Answer {
    Answer::json(403, &json!({ "error": { "code": "BALANCE_INSUFFICIENT" } }))
}

async fn assert_refusal_halts_the_account(refusal: Answer, reason: &str) {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    gateway.queue(&["pause"]).await;
    gateway.enqueue(0..50).await;
    upstream.script(on_posts(move |_| refusal.clone()));
    gateway.queue(&["resume"]).await;
    until("it has probed twice", async || upstream.probes() >= 3).await;
    assert_contains!(gateway.queue(&[]).await, reason);
    assert!(upstream.posts().len() < 15, "{} were refused", upstream.posts().len());
    upstream.answers([]);
    gateway.drained().await;
    assert_eq!(gateway.count("sent").await, 50);
}

#[tokio::test]
async fn an_empty_balance_halts_the_account_and_fails_no_message() {
    assert_refusal_halts_the_account(empty_balance(), "BALANCE_INSUFFICIENT").await;
}

#[tokio::test]
async fn a_revoked_key_halts_the_account_and_fails_no_message() {
    assert_refusal_halts_the_account(Answer::status(401), "HTTP 401").await;
}

#[tokio::test]
async fn a_halted_account_comes_back_though_one_of_its_senders_has_nothing_to_probe_with() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    upstream.script(on_posts(|_| empty_balance()));
    let first = gateway.enqueue(0..1).await.remove(0);
    until("it is halted", async || gateway.queue(&[]).await.contains("BALANCE_INSUFFICIENT")).await;
    let cancel = || gateway.request(Method::DELETE, &format!("/_paceline/messages/{first}"));
    until("it is cancelled", async || Reply::to(cancel()).await.status == 200).await;

    let mut other = message(1);
    other["from"] = "+15550100002".into();
    assert_eq!(gateway.post(QUEUED, &other).await.status, 200);
    until("it has probed twice", async || upstream.external_ids().iter().filter(|id| *id == "m1").count() >= 2).await;
    upstream.answers([]);
    until("it is sent", async || gateway.count("sent").await == 1).await;
}

#[tokio::test]
async fn withdrawn_messages_leave_their_turns_to_others() {
    let policy = format!(
        "quotas.q = {{ per = [], limits = [{{ rate = '100/s' }}, {{ rate = '200/366 days', algorithm = 'fixed_window' }}] }}\n\
         routes.'POST {QUEUED}' = {{ pace = ['q'], queue.reply = 'ycloud' }}"
    );
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(&policy, &upstream.url).await;
    gateway.queue(&["pause"]).await;
    let ids = gateway.enqueue(0..150).await;
    gateway.queue(&["resume"]).await;
    until("the lane has its widest window", async || upstream.posts().len() > 62).await;
    gateway.post("/_paceline/messages", &json!({ "ids": ids, "withdraw": true })).await;
    gateway.drained().await;
    // Up to 16 withdrawn messages may have used a turn before the store reported the first withdrawal.
    gateway.enqueue(upstream.posts().len()..200 - 16).await;
    gateway.drained().await;
    assert_eq!(upstream.posts().len(), 200 - 16);
}

/// A gateway with four messages: `m0` and `m1` have failed, `m2` is unknown and `m3` is sent. Returns their ids too.
async fn with_each_outcome(upstream: &Upstream) -> (Paceline, Vec<String>) {
    upstream.answers([
        Answer::ok(),
        Answer::json(400, &json!({ "error": { "code": "PARAM_INVALID" } })),
        Answer::status(400),
        Answer::hang_up(),
    ]);
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    let ids = gateway.enqueue(0..4).await;
    gateway.drained().await;
    (gateway, ids)
}

#[tokio::test]
async fn a_failed_message_shows_the_upstreams_error_code() {
    let (gateway, ids) = with_each_outcome(&Upstream::start().await).await;
    assert_eq!(gateway.get(&format!("{QUEUED}/{}", ids[0])).await.json()["errorCode"], "PARAM_INVALID");
}

#[tokio::test]
async fn an_operator_lists_a_senders_failed_messages_a_page_at_a_time() {
    let (gateway, ids) = with_each_outcome(&Upstream::start().await).await;
    let page = gateway.queue(&["list", "--state", "failed", "--sender", "1 555 010 0001", "--limit", "1"]).await;
    assert!(page.starts_with("ID "), "{page}");
    assert!(page.ends_with(&format!("--before {}\n", ids[1])), "{page}");
}

#[tokio::test]
async fn an_operator_finds_a_message_by_its_external_id() {
    let (gateway, _) = with_each_outcome(&Upstream::start().await).await;
    let found: Value = serde_json::from_str(&gateway.queue(&["list", "--external-id", "m2", "--json"]).await).unwrap();
    assert_eq!(found["messages"][0]["status"], "unknown");
}

#[tokio::test]
async fn an_operator_retries_cancels_and_resolves_and_only_the_retried_message_goes_again() {
    let upstream = Upstream::start().await;
    let (gateway, ids) = with_each_outcome(&upstream).await;
    assert_contains!(gateway.queue(&["retry", &ids[3]]).await, "The message is sent.");
    let retried = gateway.queue(&["retry", &ids[0]]).await;
    assert!(retried.starts_with(&ids[0]), "{retried}");
    let cancelled = gateway.queue(&["cancel", &ids[1]]).await;
    assert!(cancelled.ends_with("is cancelled\n"), "{cancelled}");
    let resolved = gateway.queue(&["resolve", &ids[2], "sent"]).await;
    assert!(resolved.ends_with("is sent\n"), "{resolved}");
    gateway.drained().await;
    assert_eq!(upstream.external_ids(), ["m0", "m1", "m2", "m3", "m0"]);
    assert_eq!(gateway.count("sent").await, 3);
}

#[tokio::test]
async fn only_a_fresh_signed_webhook_settles_an_unknown_message() {
    let upstream = Upstream::start().await;
    upstream.script(on_posts(|_| Answer::hang_up()));
    let gateway = Setup::new("serve", PRESET, &upstream.url).env("PACELINE_WEBHOOK_SECRET", "whsec").start().await;
    let id = gateway.enqueue(0..1).await.remove(0);
    gateway.drained().await;
    let mut about = message(0);
    about["id"] = "theirs".into();
    let body = json!({ "id": "evt", "type": "whatsapp.message.updated", "whatsappMessage": about });
    for (secret, age, status, unknown) in
        [("forged", 0, 401, 1), ("whsec", 400, 401, 1), ("whsec", 0, 200, 0), ("whsec", 0, 200, 0)]
    {
        let reply = gateway.webhook(secret, age, &body).await;
        assert_eq!(reply.status, status, "signed with {secret} {age} s ago");
        assert_eq!(gateway.count("unknown").await, unknown, "signed with {secret} {age} s ago");
    }
    assert_contains!(gateway.queue(&["show", &id]).await, "providerId  theirs");
}

#[tokio::test]
async fn a_caller_that_cannot_wait_gets_202_and_a_location() {
    let upstream = Upstream::start().await;
    let proxy = Setup::new("pace", PRESET, &upstream.url).start().await;
    let request = proxy.request(Method::POST, "/v2/sms").header("prefer", "respond-async").body(message(0).to_string());
    let reply = Reply::to(request).await;
    assert_eq!(reply.status, 202);
    proxy.drained().await;
    let shown = proxy.get(reply.header("location")).await.json();
    assert!(shown["id"].is_string(), "{shown}");
    assert!(shown["providerId"].is_string(), "{shown}");
    assert_eq!(shown["id"], reply.json()["id"]);
    assert_eq!(shown["status"], "sent");
    assert_eq!(shown["providerId"], shown["response"]["body"]["id"]);
    assert_eq!(Reply::to(proxy.request_as("another", Method::GET, reply.header("location"))).await.status, 404);
    assert_eq!(Reply::to(proxy.request(Method::DELETE, reply.header("location"))).await.status, 409);
}

#[tokio::test]
async fn the_admin_listener_refuses_a_foreign_host_or_origin() {
    let gateway = Paceline::serve(PRESET, "sandbox").await;
    for (name, value) in [("host", "shop.example"), ("origin", "https://shop.example"), ("origin", "null")] {
        assert_eq!(
            Reply::to(gateway.client.post(format!("{}/api/queue/pause", gateway.admin)).header(name, value))
                .await
                .status,
            403,
            "{name}: {value}"
        );
    }
}

#[tokio::test]
async fn an_admin_listener_beyond_loopback_needs_a_token() {
    let setup = Setup::new("serve", PRESET, "sandbox").env("PACELINE_ADMIN", "0.0.0.0:0");
    assert_exits(&mut setup.command(), 2, "PACELINE_ADMIN_TOKEN").await;
}

#[tokio::test]
async fn an_admin_token_guards_the_api_but_not_readiness() {
    let gateway = Setup::new("serve", PRESET, "sandbox").env("PACELINE_ADMIN_TOKEN", "open sesame").start().await;
    let with = async |token| {
        Reply::to(gateway.client.get(format!("{}/api/queue", gateway.admin)).bearer_auth(token)).await.status
    };
    assert_eq!(gateway.admin_get("/api/queue").await.status, 401);
    assert_eq!(with("wrong").await, 401);
    assert_eq!(with("open sesame").await, 200);
    assert_eq!(gateway.admin_get("/readyz").await.status, 200);
}

#[tokio::test]
async fn an_outage_stops_a_trickle_too_and_a_restart_does_not_revoke_its_key() {
    let upstream = Upstream::start().await;
    let mut gateway = Paceline::serve(PRESET, &upstream.url).await;
    gateway.enqueue(0..1).await;
    gateway.drained().await;
    upstream.script(|_| Answer::status(503));
    gateway.restart("TERM").await;
    for number in 1..4 {
        gateway.enqueue(number..number + 1).await;
        gateway.drained().await;
    }
    gateway.enqueue(4..8).await;
    until("it has probed", async || upstream.probes() >= 3).await;
    assert_eq!(gateway.count("unknown").await, 3);
    assert_eq!(gateway.count("waiting").await, 4);
}

#[tokio::test]
async fn a_recipient_with_a_rate_of_its_own_holds_up_nobody() {
    let upstream = Upstream::start().await;
    let pair = "quotas.whatsapp_pair = { per = ['sender', 'recipient'], limits = [{ rate = '1/s' }] }";
    let gateway = Paceline::serve(&format!("{WITHOUT_PAIR_RATE}{pair}"), &upstream.url).await;
    for _ in 0..30 {
        gateway.enqueue(0..1).await;
    }
    gateway.enqueue(1..60).await;
    until("the others have gone", async || upstream.external_ids().contains(&"m59".into())).await;
    let waiting = gateway.count("waiting").await;
    assert!(waiting > 10, "only {waiting} of the slow recipient's messages still wait");
}

#[tokio::test]
async fn a_revoked_key_is_not_stored_from_a_reply_and_does_not_block_the_accounts_other_key() {
    let upstream = Upstream::start().await;
    upstream.script(|seen| {
        if seen.header("x-api-key") == KEY { Answer::json(401, &json!({ "bad key": KEY })) } else { Answer::ok() }
    });
    let setup = Setup::new(
        "serve",
        &format!("{PRESET}accounts.acme.keys = [{{ env = 'OLD' }}, {{ env = 'NEW' }}]"),
        &upstream.url,
    );
    let gateway = setup.env("OLD", KEY).env("NEW", "the-new-key").start().await;
    let id = gateway.enqueue(0..1).await.remove(0);
    until("it is refused", async || gateway.queue(&["show", &id]).await.contains("[credential]")).await;
    Reply::to(gateway.request_as("the-new-key", Method::POST, QUEUED).body(message(1).to_string())).await;
    until("the other goes", async || gateway.count("sent").await == 1).await;
}
