//! Stored data stays with its owner when a policy changes the names of accounts.

use reqwest::Method;
use serde_json::Value;

use crate::harness::*;

const OTHER_KEY: &str = "test-key-0b8f3e22cc";

/// A policy with these accounts, each with the keys in the named variables.
fn policy(accounts: &[(&str, &[&str])]) -> String {
    let mut policy = WITHOUT_PAIR_RATE.to_owned();
    for (name, variables) in accounts {
        let keys = Vec::from_iter(variables.iter().map(|variable| format!("{{ env = '{variable}' }}")));
        policy += &format!("accounts.{name}.keys = [{}]\n", keys.join(", "));
    }
    policy
}

fn with_keys(setup: Setup) -> Setup {
    setup.env("FIRST", KEY).env("SECOND", OTHER_KEY)
}

/// Queues a message under an idempotency key, and returns its id.
async fn queue_keyed(gateway: &Paceline, api_key: &str) -> Value {
    let request = gateway.request_as(api_key, Method::POST, QUEUED).header("idempotency-key", "k");
    Reply::to(request.body(message(0).to_string())).await.json()["id"].take()
}

#[tokio::test]
async fn a_name_cannot_pass_from_one_caller_to_another() {
    let upstream = Upstream::start().await;
    let before = policy(&[("a", &["FIRST"]), ("b", &["SECOND"])]);
    let gateway = with_keys(Setup::new("serve", &before, &upstream.url)).start().await;
    let swapped = policy(&[("b", &["FIRST"]), ("a", &["SECOND"])]);
    let shifted = policy(&[("b", &["FIRST"]), ("c", &["SECOND"])]);
    let taken_over = policy(&[("a", &["SECOND"])]);
    for edited in [&swapped, &taken_over, &shifted] {
        assert_contains!(gateway.reload(edited).await.to_string(), "has passed from one caller's keys to another's");
    }
    let setup = gateway.setup.clone();
    gateway.kill().await;
    let (code, said) = run(&mut setup.command()).await;
    assert_eq!(code, 1);
    assert_contains!(said, "the account name `b` has passed");
}

#[tokio::test]
async fn a_former_name_can_be_taken_back_but_not_given_to_another_caller() {
    let upstream = Upstream::start().await;
    let gateway = with_keys(Setup::new("serve", &policy(&[("a", &["FIRST"])]), &upstream.url)).start().await;
    gateway.reload(&policy(&[("c", &["FIRST"])])).await;
    let reused = gateway.reload(&policy(&[("c", &["FIRST"]), ("a", &["SECOND"])])).await;
    assert_eq!(reused["status"], 422);
    let taken_back = gateway.reload(&policy(&[("a", &["FIRST"])])).await;
    assert!(taken_back["warnings"].is_array(), "{taken_back}");
}

#[tokio::test]
async fn idempotency_keys_outlast_naming_an_account_and_then_rotating_its_key() {
    on_both_stores("serve", &policy(&[]), async |setup, upstream| {
        let gateway = with_keys(setup).start().await;
        let id = queue_keyed(&gateway, KEY).await;
        gateway.drained().await;
        gateway.reload(&policy(&[("a", &["FIRST", "SECOND"])])).await;
        gateway.reload(&policy(&[("a", &["SECOND"])])).await;
        assert_eq!(queue_keyed(&gateway, OTHER_KEY).await, id);
        assert_eq!(upstream.posts().len(), 1);
    })
    .await;
}

#[tokio::test]
async fn a_backlog_moves_to_the_new_name_with_its_order_and_its_pause() {
    let to_one_recipient = |number| {
        let mut body = message(number);
        body["to"] = "+15550200001".into();
        body
    };
    on_both_stores("serve", &policy(&[("a", &["FIRST"])]), async |setup, upstream| {
        let gateway = with_keys(setup).start().await;
        gateway.queue(&["pause", "--account", "a"]).await;
        for number in 0..10 {
            if number == 5 {
                gateway.reload(&policy(&[("c", &["FIRST"])])).await;
            }
            gateway.enqueue_as(KEY, [to_one_recipient(number)]).await;
        }
        assert_eq!(upstream.posts().len(), 0, "the pause has followed the account");
        assert_contains!(gateway.queue(&["resume", "--account", "c"]).await, "Nothing is paused");
        gateway.drained().await;
        let in_order = Vec::from_iter((0..10).map(|number| message(number)["externalId"].as_str().unwrap().to_owned()));
        assert_eq!(upstream.external_ids(), in_order);
    })
    .await;
}
