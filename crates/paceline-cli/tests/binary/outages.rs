//! An upstream that fails as a whole, and faults that only look like that.

use std::time::Duration;

use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::harness::*;

/// Queues five messages from each sender, and releases them all at once to an upstream that answers with `fault`.
async fn backlog_meets(
    setup: &Setup,
    upstream: &Upstream,
    senders: usize,
    fault: impl FnMut(&Seen) -> Answer + Send + 'static,
) -> Paceline {
    let gateway = setup.start().await;
    gateway.queue(&["pause"]).await;
    gateway.enqueue_as(KEY, (0..5 * senders).map(|number| message_from(number % senders, number))).await;
    upstream.script(fault);
    gateway.queue(&["resume"]).await;
    gateway
}

/// Mends the upstream, and waits until the backlog has gone.
async fn recover(gateway: &Paceline, upstream: &Upstream) {
    upstream.answers([]);
    gateway.queue(&["resume"]).await;
    gateway.drained().await;
}

async fn assert_outage_costs_few_messages(fault: Answer) {
    on_both_stores("serve", &format!("{PRESET}upstream.timeout = '1s'"), async |setup, upstream| {
        let fault = fault.clone();
        let gateway = backlog_meets(&setup, &upstream, 60, move |_| fault.clone()).await;
        until("it has probed twice", async || upstream.probes() >= 3).await;
        assert_contains!(gateway.queue(&[]).await, "stopped");
        let risked = upstream.posts().len();
        recover(&gateway, &upstream).await;
        assert!(risked <= 18, "{risked} were sent while auth.verify failed");
        assert_eq!(gateway.count("unknown").await, risked);
        assert_eq!(gateway.count("sent").await, 300 - risked);
    })
    .await;
}

#[tokio::test]
async fn an_upstream_that_fails_costs_at_most_25_messages_however_many_senders_there_are() {
    assert_outage_costs_few_messages(Answer::status(503)).await;
}

#[tokio::test]
async fn an_upstream_that_hangs_costs_at_most_25_messages_however_many_senders_there_are() {
    assert_outage_costs_few_messages(Answer::ok().after_millis(600_000)).await;
}

/// Only the sends fail, so the queue can probe for the end of the outage only with real messages.
async fn assert_probes_lose_at_most_25(policy: &str, senders: usize) {
    let upstream = Upstream::start().await;
    let sends_fail = |seen: &Seen| if seen.head.method == "GET" { Answer::ok() } else { Answer::status(503) };
    let gateway = backlog_meets(&Setup::new("serve", policy, &upstream.url), &upstream, senders, sends_fail).await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    let unknown = gateway.count("unknown").await;
    assert!((18..=25).contains(&unknown), "{unknown} are unknown:\n{}", gateway.queue(&[]).await);
    recover(&gateway, &upstream).await;
}

#[tokio::test]
async fn probes_lose_at_most_25_messages_when_auth_verify_does_not_show_the_outage() {
    assert_probes_lose_at_most_25(PRESET, 5).await;
}

#[tokio::test]
async fn probes_lose_at_most_25_messages_when_the_policy_has_no_auth_verify() {
    let policy = format!(
        "keys.sender.json = '/from'\nquotas.q = {{ per = ['sender'], limits = [{{ rate = '60/s' }}] }}\n\
         routes.'POST {QUEUED}' = {{ pace = ['q'], queue = {{}} }}"
    );
    assert_probes_lose_at_most_25(&policy, 40).await;
}

#[tokio::test]
async fn a_restart_during_an_outage_costs_one_probe_and_then_recovers() {
    on_both_stores("serve", PRESET, async |setup, upstream| {
        let sends_fail = |seen: &Seen| if seen.head.method == "GET" { Answer::ok() } else { Answer::status(503) };
        let mut gateway = backlog_meets(&setup, &upstream, 20, sends_fail).await;
        until("the drain has stopped", async || gateway.count("unknown").await >= 18).await;
        for _ in 0..2 {
            let before = upstream.posts().len();
            gateway.restart("TERM").await;
            until("it has probed", async || upstream.posts().len() > before).await;
        }
        let risked = upstream.posts().len();
        assert!(risked <= 25, "{risked} messages were sent into the outage");
        upstream.answers([]);
        gateway.restart("TERM").await;
        gateway.drained().await;
    })
    .await;
}

/// An ingress in front of the API refuses every request with `fault`, which says nothing about any one message.
async fn assert_ingress_fails_no_message(fault: Answer, senders: usize) {
    let upstream = Upstream::start().await;
    let setup = Setup::new("serve", PRESET, &upstream.url);
    let gateway = backlog_meets(&setup, &upstream, senders, move |_| fault.clone()).await;
    until("it has probed twice", async || upstream.probes() >= 4).await;
    assert_contains!(setup.log(), "has stopped");
    recover(&gateway, &upstream).await;
    assert_eq!(gateway.count("sent").await, 5 * senders);
}

#[tokio::test]
async fn an_ingress_404_page_fails_no_message() {
    assert_ingress_fails_no_message(Answer::page(404), 1).await;
}

#[tokio::test]
async fn an_ingress_403_page_fails_no_message() {
    assert_ingress_fails_no_message(Answer::page(403), 30).await;
}

#[tokio::test]
async fn an_ingress_408_page_fails_no_message() {
    assert_ingress_fails_no_message(Answer::page(408), 2).await;
}

#[tokio::test]
async fn an_ingress_404_in_kongs_json_fails_no_message() {
    assert_ingress_fails_no_message(
        Answer::json(404, &json!({ "message": "no Route matched with those values", "request_id": "1" })),
        30,
    )
    .await;
}

#[tokio::test]
async fn a_refusal_is_the_messages_own_in_the_apis_json_or_beside_an_acceptance() {
    let upstream = Upstream::start().await;
    upstream.script(|seen| {
        if seen.body.is_empty() {
            return Answer::ok();
        }
        match seen.json()["externalId"].as_str().unwrap() {
            "m0" => Answer::error(404, "NOT_FOUND"),
            "m1" | "m9" => Answer::page(403),
            _ => Answer::ok(),
        }
    });
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    gateway.enqueue(0..10).await;
    gateway.drained().await;
    assert_eq!(gateway.external_ids("failed").await, ["m9", "m1", "m0"]);
    assert_eq!(upstream.external_ids().iter().filter(|id| *id == "m0").count(), 1);
}

#[tokio::test]
async fn a_few_broken_senders_do_not_stop_the_others() {
    let upstream = Upstream::start().await;
    let only_they_fail = |seen: &Seen| {
        let is_broken = !seen.body.is_empty() && seen.json()["from"] != SENDER;
        if is_broken { Answer::status(500) } else { Answer::ok() }
    };
    let gateway = backlog_meets(&Setup::new("serve", PRESET, &upstream.url), &upstream, 6, only_they_fail).await;
    until("it looks like an outage", async || gateway.setup.log().contains("the upstream is failing")).await;
    gateway.enqueue(100..160).await;
    until("the healthy sender's have gone", async || gateway.count("sent").await == 60).await;
}

#[tokio::test]
async fn a_connection_is_not_reused_past_the_upstreams_keep_alive() {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            tokio::spawn(async move {
                read_until(&mut stream, "}").await;
                stream
                    .write_all(b"HTTP/1.1 200 OK\r\nKeep-Alive: max=100, timeout=1\r\nContent-Length: 0\r\n\r\n")
                    .await
                    .unwrap();
                // The server closes without an answer, as if its timeout had passed just as the next request came.
                read_until(&mut stream, "}").await;
            });
        }
    });
    let gateway = Paceline::serve(&format!("routes.'POST {QUEUED}'.queue = {{}}"), &url).await;
    for _ in 0..3 {
        gateway.post(QUEUED, &json!({})).await;
        gateway.drained().await;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    assert_eq!(gateway.count("sent").await, 3);
}

#[tokio::test]
async fn an_ingress_that_comes_and_goes_fails_no_message() {
    let upstream = Upstream::start().await;
    let began = std::time::Instant::now();
    let setup = Setup::new("serve", PRESET, &upstream.url);
    let gateway = backlog_meets(&setup, &upstream, 0, move |_| match began.elapsed().as_millis() / 700 % 2 {
        0 => Answer::ok(),
        _ => Answer::page(404),
    })
    .await;
    gateway.enqueue_as(KEY, (0..600).map(|number| message_from(number % 2, number))).await;
    tokio::time::sleep(Duration::from_secs(8)).await;
    recover(&gateway, &upstream).await;
    assert_eq!(gateway.count("sent").await, 600);
}

#[tokio::test]
async fn one_accounts_many_broken_senders_do_not_keep_another_from_probing() {
    let upstream = Upstream::start().await;
    let setup = Setup::new("serve", PRESET, &upstream.url);
    let is_broken = |seen: &Seen| seen.head.method == "POST" && seen.header("x-api-key") == KEY;
    let fault = move |seen: &Seen| if is_broken(seen) { Answer::status(500) } else { Answer::ok() };
    let gateway = backlog_meets(&setup, &upstream, 60, fault).await;
    until("the drain stops", async || setup.log().contains("the upstream is failing")).await;
    gateway.enqueue_as("another", [message(900)]).await;
    until("the other account's message goes", async || gateway.count("sent").await == 1).await;
    let before = upstream.posts().iter().take_while(|seen| is_broken(seen)).count();
    assert!(before <= 25, "{before} went first");
}

/// A gateway in front of the API goes on accepting for its own queue while it relays the 404s of the API's ingress.
#[tokio::test]
async fn an_acceptance_fails_no_message_while_auth_verify_is_refused_too() {
    let upstream = Upstream::start().await;
    let gateway = Paceline::serve(PRESET, &upstream.url).await;
    gateway.queue(&["pause"]).await;
    gateway.enqueue(0..1).await;
    upstream.script(|seen| if seen.head.uri.path() == DIRECT { Answer::ok() } else { Answer::page(404) });
    gateway.queue(&["resume"]).await;
    for _ in 0..120 {
        assert_eq!(gateway.post(DIRECT, &message(1)).await.status, 200);
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    recover(&gateway, &upstream).await;
    assert_eq!(gateway.count("sent").await, 1);
}

#[tokio::test]
async fn an_outage_of_the_sends_alone_ends_by_itself_within_the_bound() {
    let upstream = Upstream::start().await;
    let sends_fail = |seen: &Seen| if seen.head.method == "POST" { Answer::status(503) } else { Answer::ok() };
    let gateway = backlog_meets(&Setup::new("serve", PRESET, &upstream.url), &upstream, 60, sends_fail).await;
    until("a probe has been lost", async || upstream.posts().len() > 18).await;
    upstream.answers([]);
    gateway.drained().await;
    assert_eq!(gateway.count("unknown").await, 19);
}
