//! These tests run several limiters on one real Redis, and check that the shared counts stay right through clock skew,
//! outages, data loss and expired leases.

use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use futures_util::future::join_all;
use paceline::redis::{Store, Unreachable};
use paceline::{Clock, Limit, Limiter, Pacer, SharedLimiter};
use paceline_test_support::{Cluster, Redis, signal};

use crate::redis_support::{connect, connect_with_latency, until};
use crate::{HOUR, SECOND, YEAR, clock, limiter};

/// Starts a node: a limiter with its own connection to the store.
async fn node(redis: &Redis, limit: Limit) -> (SharedLimiter, Store) {
    let store = connect(redis).await;
    (Limiter::builder().limit(limit).build().unwrap().shared(store.clone()), store)
}

/// Makes `calls` concurrent checks of `key`, and counts the admitted checks.
async fn admitted(limiter: &SharedLimiter, key: &str, calls: usize) -> usize {
    let verdicts = join_all((0..calls).map(|_| limiter.check(key))).await;
    verdicts.iter().flatten().filter(|verdict| verdict.is_admitted()).count()
}

/// Returns the message of the error that connecting to `url` gives.
async fn connect_error(url: &str) -> String {
    Store::builder(url, "test").connect().await.err().unwrap().to_string()
}

fn url_with_password(redis: &Redis, password: &str) -> String {
    redis.url.replace("//", &format!("//:{password}@"))
}

#[tokio::test]
async fn nodes_whose_clocks_differ_get_no_extra_units() {
    let redis = Redis::start(&[]);
    for limit in [Limit::token_bucket(40, HOUR), Limit::fixed_window(40, YEAR), Limit::sliding_window(40, HOUR)] {
        let mut total = 0;
        for ahead in [Duration::ZERO, 5 * SECOND, 9_000 * HOUR] {
            let clock = Clock::manual(SystemTime::now() + ahead);
            let store = Store::builder(&redis.url, "test").timeout(60 * SECOND).connect().await.unwrap();
            total += admitted(&limiter(&[limit], &clock).shared(store), "key", 25).await;
        }
        assert_eq!(total, 40, "{limit}");
    }
}

#[tokio::test]
async fn every_key_has_a_version_and_expires_with_its_window() {
    let redis = Redis::start(&[]);
    let minute = 60 * SECOND;
    let limits = [Limit::token_bucket(1, minute), Limit::sliding_window(9, minute), Limit::in_flight(9)];
    let limiter = limiter(&limits, &Clock::default()).shared(connect(&redis).await);
    let _in_flight = limiter.check("key").await.unwrap();
    let keys = redis.cli(&["keys", "*"]);
    assert_eq!(keys.lines().filter(|key| key.starts_with("paceline:1:test:")).count(), 3, "{keys}");
    for key in keys.lines() {
        let ttl_millis: i64 = redis.cli(&["pttl", key]).parse().unwrap();
        assert!((1..=61_000).contains(&ttl_millis), "{key}: {ttl_millis}");
    }
}

#[tokio::test]
async fn a_silent_store_is_waited_for_once_and_gets_the_outages_usage_once() {
    let redis = Redis::start(&[]);
    for (key, limit) in [
        ("a", Limit::token_bucket(100, 24 * HOUR)),
        ("b", Limit::fixed_window(100, YEAR)),
        ("c", Limit::sliding_window(100, HOUR)),
    ] {
        let (one, store) = node(&redis, limit).await;
        assert_eq!(admitted(&one, key, 60).await, 60, "{limit}");
        signal(redis.id(), "STOP");
        assert_eq!(admitted(&one, key, 10).await, 10, "{limit}");
        until("the node notices the outage", async || !store.is_reachable()).await;
        let verdict = one.check(key).now_or_never().expect("the check does not wait").unwrap();
        assert_eq!(verdict.remaining(), Some(29), "{limit}");
        signal(redis.id(), "CONT");
        until("the store is back", async || store.is_reachable()).await;
        let (other, _) = node(&redis, limit).await;
        assert_eq!(admitted(&other, key, 100).await, 29, "{limit}");
    }
}

#[tokio::test]
async fn calls_in_an_outage_that_outlasts_their_window_are_not_charged_to_the_next() {
    let redis = Redis::start(&[]);
    let clock = clock();
    let limits = [Limit::fixed_window(10, 60 * SECOND)];
    let open =
        async || Store::builder(&redis.url, "test").timeout(SECOND).clock(clock.clone()).connect().await.unwrap();
    let store = open().await;
    let one = limiter(&limits, &clock).shared(store.clone());
    signal(redis.id(), "STOP");
    assert_eq!(admitted(&one, "key", 20).await, 10);
    clock.advance(60 * SECOND);
    signal(redis.id(), "CONT");
    until("the store is back", async || store.is_reachable()).await;
    assert_eq!(admitted(&limiter(&limits, &clock).shared(open().await), "key", 20).await, 10);
}

#[tokio::test]
async fn a_store_that_lost_its_data_gets_it_back() {
    let mut redis = Redis::start(&[]);
    let limit = Limit::sliding_window(10, HOUR);
    let (one, store) = node(&redis, limit).await;
    assert_eq!(admitted(&one, "key", 7).await, 7);
    let is_resynced = |redis: &Redis| redis.cli(&["keys", "*"]).contains(":key") && store.is_reachable();
    redis.restart();
    until("the usage is back after a restart", async || is_resynced(&redis)).await;
    redis.cli(&["flushall"]);
    until("the usage is back after a flush", async || is_resynced(&redis)).await;
    let (other, _) = node(&redis, limit).await;
    assert_eq!(admitted(&other, "key", 9).await, 3);
}

#[tokio::test]
async fn a_sliding_window_that_is_resynced_goes_on_sliding() {
    let mut redis = Redis::start(&[]);
    let clock = clock();
    let limits = [Limit::sliding_window(60, HOUR)];
    let open =
        async |url: &str| Store::builder(url, "test").timeout(SECOND).clock(clock.clone()).connect().await.unwrap();
    let one = limiter(&limits, &clock).shared(open(&redis.url).await);
    for _ in 0..6 {
        clock.advance(600 * SECOND);
        assert_eq!(admitted(&one, "key", 10).await, 10);
    }
    redis.restart();
    until("the usage is back in the store", async || redis.cli(&["keys", "*"]).contains(":key")).await;
    let other = limiter(&limits, &clock).shared(open(&redis.url).await);
    assert_eq!(admitted(&other, "key", 60).await, 0);
    clock.advance(1_201 * SECOND);
    assert_eq!(admitted(&other, "key", 60).await, 20);
}

#[tokio::test]
async fn what_is_admitted_during_a_resync_is_resynced_too() {
    struct Node {
        limiter: SharedLimiter,
        pacer: Pacer,
    }
    struct TakeResult {
        by_limiter: bool,
        by_pacer: bool,
    }

    let redis = Redis::start(&[]);
    let limit = Limit::fixed_window(1, YEAR);
    let node_on = |store: &Store| {
        let pacer = Pacer::builder().limit(limit).max_wait(SECOND).build().unwrap();
        Node { limiter: limiter(&[limit], &Clock::default()).shared(store.clone()), pacer: pacer.shared(store.clone()) }
    };
    let take = async |node: &Node, key: usize| {
        let key = key.to_string();
        let by_limiter = admitted(&node.limiter, &key, 1).await == 1;
        let by_pacer = node.pacer.turn(key.as_str()).await.is_ok();
        TakeResult { by_limiter, by_pacer }
    };
    let store = connect_with_latency(&redis).await;
    let one = node_on(&store);
    let mut keys = 100;
    join_all((0..keys).map(|key| take(&one, key))).await;
    redis.cli(&["flushall"]);
    until("the node notices the loss", async || !store.is_reachable()).await;
    while !store.is_reachable() {
        take(&one, keys).await;
        keys += 1;
        tokio::time::sleep(SECOND / 200).await;
    }
    take(&one, keys).await;
    let other = node_on(&connect(&redis).await);
    let retaken = join_all((0..keys).map(|key| take(&other, key))).await;
    for (key, taken) in retaken.iter().enumerate() {
        assert!(!taken.by_limiter, "key {key}");
        assert!(!taken.by_pacer, "key {key}");
    }
}

#[tokio::test]
async fn a_cluster_that_loses_a_shard_charges_nothing_twice() {
    let mut cluster = Cluster::start();
    let limit = Limit::sliding_window(10, HOUR);
    let (one, store) = node(&cluster.0[0], limit).await;
    let keys: Vec<String> = (0..40).map(|number| number.to_string()).collect();
    let each = async |limiter, calls| join_all(keys.iter().map(|key| admitted(limiter, key, calls))).await;
    assert_eq!(each(&one, 3).await, [3; 40]);
    cluster.0[0].kill();
    assert_eq!(each(&one, 3).await, [3; 40]);
    cluster.0[0].restart();
    until("the store is back", async || store.is_reachable()).await;
    assert_eq!(each(&node(&cluster.0[1], limit).await.0, 9).await, [4; 40]);
}

#[tokio::test]
async fn deny_on_failure_gives_an_error_instead_of_a_refusal() {
    let mut redis = Redis::start(&[]);
    let store = Store::builder(&redis.url, "test").deny_on_failure(true).connect().await.unwrap();
    let limiter = Limiter::builder().limit("9/h".parse().unwrap()).build().unwrap().shared(store);
    redis.kill();
    assert_eq!(limiter.check("key").await.err(), Some(Unreachable));
}

#[tokio::test]
async fn slots_in_flight_outlast_a_lease_and_a_dead_node_holds_none() {
    let redis = Redis::start(&[]);
    let limit = Limit::in_flight(2);
    let (one, _) = node(&redis, limit).await;
    let (other, _) = node(&redis, limit).await;
    let _held = one.check("key").await.unwrap();
    // The dead node's clock stands still, so the node never renews its lease.
    let stopped = Clock::manual(SystemTime::now());
    let dead = Store::builder(&redis.url, "test").timeout(HOUR).clock(stopped).connect().await.unwrap();
    let dead = Limiter::builder().limit(limit).build().unwrap().shared(dead);
    let _never_released = dead.check("key").await.unwrap();
    assert_eq!(admitted(&other, "key", 5).await, 0);
    until("the lease ends", async || admitted(&other, "key", 5).await > 0).await;
    assert_eq!(admitted(&other, "key", 5).await, 1);
}

#[tokio::test]
async fn a_store_with_a_newer_format_is_named_and_left_untouched() {
    let redis = Redis::start(&[]);
    redis.cli(&["hset", "paceline:{test}:format", "format", "2"]);
    let error = connect_error(&redis.url).await;
    assert!(error.contains("format version 2"), "{error}");
    assert_eq!(redis.cli(&["dbsize"]), "1");
}

#[tokio::test]
async fn a_missing_password_is_named() {
    let redis = Redis::start(&["--requirepass", "right"]);
    let error = connect_error(&redis.url).await;
    assert!(error.contains("asks for a password"), "{error}");
}

#[tokio::test]
async fn a_wrong_password_is_reported_without_being_shown() {
    let redis = Redis::start(&["--requirepass", "right"]);
    let error = connect_error(&url_with_password(&redis, "wrong-77")).await;
    assert!(error.contains("password"), "{error}");
    assert!(!error.contains("wrong-77"), "{error}");
}

#[tokio::test]
async fn the_right_password_connects() {
    let redis = Redis::start(&["--requirepass", "right"]);
    Store::builder(url_with_password(&redis, "right"), "test").connect().await.unwrap();
}

#[tokio::test]
async fn a_node_that_saw_little_before_an_outage_lowers_no_usage() {
    let redis = Redis::start(&[]);
    let limit = Limit::token_bucket(40, 24 * HOUR);
    let (stale, store) = node(&redis, limit).await;
    let (busy, _) = node(&redis, limit).await;
    assert_eq!(admitted(&stale, "key", 1).await, 1);
    assert_eq!(admitted(&busy, "key", 50).await, 39);
    signal(redis.id(), "STOP");
    until("the node notices the outage", async || !store.is_reachable()).await;
    assert_eq!(admitted(&stale, "key", 1).await, 1);
    signal(redis.id(), "CONT");
    until("the store is back", async || store.is_reachable()).await;
    let (other, _) = node(&redis, limit).await;
    assert_eq!(admitted(&other, "key", 9).await, 0);
}

#[tokio::test]
async fn a_node_that_saw_nothing_before_an_outage_resyncs_all_its_usage() {
    let redis = Redis::start(&[]);
    let limit = Limit::token_bucket(40, 24 * HOUR);
    let (fresh, store) = node(&redis, limit).await;
    signal(redis.id(), "STOP");
    until("the node notices the outage", async || !store.is_reachable()).await;
    assert_eq!(admitted(&fresh, "key", 50).await, 40);
    signal(redis.id(), "CONT");
    until("the store is back", async || store.is_reachable()).await;
    let (other, _) = node(&redis, limit).await;
    assert_eq!(admitted(&other, "key", 9).await, 0);
}

#[tokio::test]
async fn the_tower_layer_takes_a_shared_limiter() {
    use tower::{Layer, ServiceExt};
    let redis = Redis::start(&[]);
    let mut statuses = Vec::new();
    for _ in 0..3 {
        let (limiter, _) = node(&redis, Limit::sliding_window(2, HOUR)).await;
        let layer = paceline::tower::LimitLayer::new(limiter, |_| Some("key"));
        let inner = tower::service_fn(|_| async { Ok::<_, Unreachable>(http::Response::new(String::new())) });
        statuses.push(layer.layer(inner).oneshot(http::Request::new(())).await.unwrap().status());
    }
    assert_eq!(statuses, [200, 200, 429]);
}
