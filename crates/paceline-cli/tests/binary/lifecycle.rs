//! Starting, stopping and restarting the process.

use std::time::Duration;

use crate::harness::*;

#[tokio::test]
async fn usage_survives_a_restart_and_kill_9_and_no_key_is_on_disk() {
    let mut gateway = Paceline::serve(&hourly(10), "sandbox").await;
    assert_eq!(gateway.get("/v2/balance").await.header("ratelimit-remaining"), "9");
    gateway.restart("TERM").await;
    let saved = || std::fs::read(gateway.setup.path("state/counters")).unwrap();
    let before = saved();
    assert_eq!(gateway.get("/v2/balance").await.header("ratelimit-remaining"), "8");
    until("it is saved", async || saved()[..32] != before[..32]).await;
    assert_lacks!(String::from_utf8_lossy(&saved()), KEY);

    gateway.setup.write("policy.toml", hourly(20));
    gateway.restart("KILL").await;
    assert_eq!(gateway.get("/v2/balance").await.header("ratelimit-remaining"), "17");
}

#[tokio::test]
async fn sigterm_fails_readiness_then_finishes_what_is_in_flight() {
    let upstream = Upstream::start().await;
    let mut gateway = Setup::new("serve", &hourly(10), &upstream.url).arg("--drain-delay=2s").start().await;
    upstream.answers([Answer::ok().after_millis(3_000)]);
    let slow = tokio::spawn(gateway.get("/"));
    until("it arrives", async || upstream.seen().len() == 1).await;
    assert_eq!(gateway.admin_get("/readyz").await.status, 200);

    gateway.signal("TERM");
    until("it is not ready", async || gateway.admin_get("/readyz").await.status == 503).await;
    assert_eq!(gateway.admin_get("/healthz").await.status, 200);
    assert_eq!(gateway.get("/").await.status, 200);
    assert_eq!(slow.await.unwrap().status, 200);
    assert_eq!(gateway.exit_code().await, Some(0));
}

#[tokio::test]
async fn a_request_that_never_ends_does_not_hold_up_the_exit() {
    let upstream = Upstream::start().await;
    let mut gateway = Paceline::serve("server.shutdown_timeout = '200ms'", &upstream.url).await;
    upstream.answers([Answer::ok().after_millis(600_000)]);
    let _stuck = connect(gateway.address(), "GET / HTTP/1.1\r\n\r\n").await;
    until("it arrives", async || upstream.seen().len() == 1).await;
    gateway.signal("TERM");
    assert_eq!(tokio::time::timeout(Duration::from_secs(20), gateway.exit_code()).await, Ok(Some(0)));
}

/// Asserts that the start fails with one line, which contains `expected`.
async fn assert_start_fails(setup: &Setup, expected: &str) {
    let said = assert_exits(&mut setup.command(), 1, expected).await;
    assert_eq!(said.lines().count(), 1, "{said}");
}

#[tokio::test]
async fn a_state_folder_that_is_in_use_stops_the_start() {
    let running = Paceline::serve(PRESET, "sandbox").await;
    assert_start_fails(&running.setup, "another paceline is using the state folder").await;
}

#[tokio::test]
async fn an_address_that_is_in_use_stops_the_start() {
    let running = Paceline::serve(PRESET, "sandbox").await;
    let setup = Setup::new("serve", PRESET, "sandbox");
    assert_start_fails(&setup.env("PACELINE_LISTEN", &running.address().to_string()), "--listen").await;
}

#[tokio::test]
async fn damaged_counters_stop_the_start_and_are_left_as_they_are() {
    let setup = Setup::new("serve", PRESET, "sandbox");
    std::fs::create_dir(setup.path("state")).unwrap();
    setup.write("state/counters", "not a journal");
    assert_start_fails(&setup, "state/counters is damaged").await;
    assert_eq!(std::fs::read(setup.path("state/counters")).unwrap(), b"not a journal");
}

#[tokio::test]
async fn a_state_folder_that_cannot_be_written_stops_the_start() {
    let setup = Setup::new("serve", PRESET, "sandbox");
    setup.write("state", "a file");
    assert_start_fails(&setup, "cannot write to the state folder").await;
}

#[tokio::test]
async fn a_missing_tls_key_stops_the_start() {
    assert_start_fails(&Setup::new("serve", "tls = { cert = 'a.pem', key = 'b.pem' }", "sandbox"), "b.pem").await;
}
