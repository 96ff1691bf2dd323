use std::time::Duration;

use reqwest::{Method, RequestBuilder};
use tokio::task::JoinSet;

use crate::harness::*;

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
    assert!(replies.iter().all(|reply| reply.status == 200 && reply.text == last.text));
    assert_eq!(Reply::to(keyed(&gateway, QUEUED, "k", 1)).await.status, 422);

    let request = gateway.request_as("another", Method::POST, QUEUED).header("idempotency-key", "k");
    Reply::to(request.body(message(0).to_string())).await;
    gateway.post(QUEUED, &message(0)).await;
    gateway.drained().await;
    assert_eq!(upstream.posts().len(), 3, "another account's key, and an externalId, hold nothing back");
}

#[tokio::test]
async fn a_workers_own_retry_sends_nothing_unless_the_first_had_no_effect() {
    let upstream = Upstream::start().await;
    let proxy = Setup::new("pace", &format!("{PRESET}upstream.max_attempts = 1"), &upstream.url).start().await;
    for (key, answer, sends) in [
        ("a", Answer::ok(), 1),
        ("b", Answer::hang_up(), 1),
        ("c", Answer::status(400), 1),
        ("d", Answer::status(429), 2),
    ] {
        let before = upstream.seen().len();
        upstream.answers([answer]);
        let (first, again) =
            (Reply::to(keyed(&proxy, "/v2/sms", key, 0)).await, Reply::to(keyed(&proxy, "/v2/sms", key, 0)).await);
        assert_eq!(upstream.seen().len() - before, sends, "{key}");
        let is_same = (first.status, first.header("paceline-outcome"), &first.text)
            == (again.status, again.header("paceline-outcome"), &again.text);
        assert_eq!(is_same, sends == 1, "{key}");
    }
    assert_eq!(Reply::to(keyed(&proxy, "/v2/sms", "a", 1)).await.status, 422);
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
    assert_eq!((lost.status, lost.header("paceline-outcome"), upstream.seen().len()), (502, "unknown", 2));
}
