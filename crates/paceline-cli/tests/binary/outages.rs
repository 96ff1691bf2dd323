//! An upstream that fails as a whole, and faults that only look like that.

use std::time::Duration;

use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::harness::*;

/// Five messages from each of many senders, which are all let go at once into `fault`.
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

async fn recover(gateway: &Paceline, upstream: &Upstream) {
    upstream.answers([]);
    gateway.queue(&["resume"]).await;
    gateway.drained().await;
}

#[tokio::test]
async fn an_outage_costs_at_most_25_messages_however_many_senders_there_are() {
    for fault in [Answer::status(503), Answer::ok().after_millis(600_000)] {
        on_both_stores("serve", &format!("{PRESET}upstream.timeout = '1s'"), async |setup, upstream| {
            let fault = fault.clone();
            let gateway = backlog_meets(&setup, &upstream, 60, move |_| fault.clone()).await;
            until("it has probed twice", async || upstream.probes() >= 3).await;
            assert!(gateway.queue(&[]).await.contains("stopped"));
            let risked = upstream.posts().len();
            recover(&gateway, &upstream).await;
            assert!(risked <= 18, "{risked} were sent while auth.verify failed");
            assert_eq!([gateway.count("unknown").await, gateway.count("sent").await], [risked, 300 - risked]);
        })
        .await;
    }
}

#[tokio::test]
async fn probes_keep_to_that_bound_when_no_harmless_call_shows_the_outage() {
    let without_verify = format!(
        "keys.sender.json = '/from'\nquotas.q = {{ per = ['sender'], limits = [{{ rate = '60/s' }}] }}\n\
                                  routes.'POST {QUEUED}' = {{ pace = ['q'], queue = {{}} }}"
    );
    for (policy, senders) in [(PRESET, 5), (&without_verify, 40)] {
        let upstream = Upstream::start().await;
        let sends_fail = |seen: &Seen| if seen.head.method == "GET" { Answer::ok() } else { Answer::status(503) };
        let gateway = backlog_meets(&Setup::new("serve", policy, &upstream.url), &upstream, senders, sends_fail).await;
        tokio::time::sleep(Duration::from_secs(5)).await;
        assert!((18..=25).contains(&gateway.count("unknown").await), "{}", gateway.queue(&[]).await);
        recover(&gateway, &upstream).await;
    }
}

#[tokio::test]
async fn an_ingress_that_refuses_everything_fails_no_message() {
    let kong = Answer::json(404, &json!({ "message": "no Route matched with those values", "request_id": "1" }));
    for (fault, senders) in [(Answer::page(404), 1), (Answer::page(403), 30), (Answer::page(408), 2), (kong, 30)] {
        let upstream = Upstream::start().await;
        let setup = Setup::new("serve", PRESET, &upstream.url);
        let gateway = backlog_meets(&setup, &upstream, senders, move |_| fault.clone()).await;
        until("it has probed twice", async || upstream.probes() >= 4).await;
        assert!(setup.log().contains("has stopped"), "{}", setup.log());
        recover(&gateway, &upstream).await;
        assert_eq!(gateway.count("sent").await, 5 * senders);
    }
}

#[tokio::test]
async fn a_refusal_is_the_messages_own_in_the_apis_json_or_beside_an_acceptance() {
    let upstream = Upstream::start().await;
    upstream.script(|seen| match seen.body.is_empty() {
        false if seen.json()["externalId"] == "m0" => Answer::error(404, "NOT_FOUND"),
        false if ["m1", "m9"].contains(&seen.json()["externalId"].as_str().unwrap()) => Answer::page(403),
        _ => Answer::ok(),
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
    let only_they_fail = |seen: &Seen| match !seen.body.is_empty() && seen.json()["from"] != SENDER {
        true => Answer::status(500),
        false => Answer::ok(),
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
                // As if it had closed just when the next request was written.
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
    let (upstream, began) = (Upstream::start().await, std::time::Instant::now());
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
async fn an_acceptance_fails_no_message_while_the_harmless_call_is_refused_too() {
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
