//! Two nodes on one store: outages, expiry and leases.

use std::time::{Duration, Instant, SystemTime};

use futures_util::FutureExt;
use futures_util::future::join_all;
use paceline::redis::{Store, Unreachable};
use paceline::{Clock, Limit, Limiter, Pacer, SharedLimiter};
use paceline_test_support::{Cluster, Redis, signal};

use crate::{HOUR, SECOND, clock, limiter};

pub async fn connect(redis: &Redis) -> Store {
    Store::builder(&redis.url, "test").timeout(SECOND).connect().await.unwrap()
}

pub async fn connect_with_latency(redis: &Redis) -> Store {
    Store::builder(redis.url_from_afar(SECOND / 50), "test").timeout(5 * SECOND).connect().await.unwrap()
}

async fn node(redis: &Redis, limit: Limit) -> (SharedLimiter, Store) {
    let store = connect(redis).await;
    (Limiter::builder().limit(limit).build().unwrap().shared(store.clone()), store)
}

async fn admitted(limiter: &SharedLimiter, key: &str, calls: usize) -> usize {
    join_all((0..calls).map(|_| limiter.check(key))).await.iter().flatten().filter(|call| call.is_admitted()).count()
}

pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !condition().await {
        assert!(began.elapsed() < 60 * SECOND, "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

#[tokio::test]
async fn nodes_whose_clocks_differ_get_no_extra_units() {
    let redis = Redis::start(&[]);
    for limit in [Limit::token_bucket(40, HOUR), Limit::fixed_window(40, 8_784 * HOUR), Limit::sliding_window(40, HOUR)]
    {
        let mut total = 0;
        for ahead in [Duration::ZERO, 5 * SECOND, 9_000 * HOUR] {
            let clock = Clock::manual(SystemTime::now() + ahead);
            let store = Store::builder(&redis.url, "test").timeout(60 * SECOND).connect().await.unwrap();
            total += admitted(&limiter(&[limit], &clock).shared(store), "key", 25).await;
        }
        assert_eq!(total, 40);
    }
}

#[tokio::test]
async fn every_key_has_a_version_and_expires_with_its_window() {
    let (redis, minute) = (Redis::start(&[]), 60 * SECOND);
    let limits = [Limit::token_bucket(1, minute), Limit::sliding_window(9, minute), Limit::in_flight(9)];
    let limiter = limiter(&limits, &Clock::default()).shared(connect(&redis).await);
    let _in_flight = limiter.check("key").await.unwrap();
    let keys = redis.cli(&["keys", "*"]);
    assert_eq!(keys.lines().filter(|key| key.starts_with("paceline:1:test:")).count(), 3, "{keys}");
    assert!(keys.lines().all(|key| (1..=61_000).contains(&redis.cli(&["pttl", key]).parse::<i64>().unwrap())));
}

#[tokio::test]
async fn a_silent_store_is_waited_for_once_and_gets_the_outages_usage_once() {
    let redis = Redis::start(&[]);
    for (key, limit) in ["a", "b", "c"].into_iter().zip([
        Limit::token_bucket(100, 24 * HOUR),
        Limit::fixed_window(100, 8_784 * HOUR),
        Limit::sliding_window(100, HOUR),
    ]) {
        let (one, store) = node(&redis, limit).await;
        assert_eq!(admitted(&one, key, 60).await, 60);
        signal(redis.id(), "STOP");
        assert_eq!(admitted(&one, key, 10).await, 10);
        until("it notices", async || !store.is_reachable()).await;
        let at_once = one.check(key).now_or_never();
        assert_eq!(at_once.expect("it waits for nothing").unwrap().remaining(), Some(29));
        signal(redis.id(), "CONT");
        until("it is back", async || store.is_reachable()).await;
        assert_eq!(admitted(&node(&redis, limit).await.0, key, 100).await, 29);
    }
}

#[tokio::test]
async fn calls_in_an_outage_that_outlasts_their_window_are_not_charged_to_the_next() {
    let (redis, clock, limits) = (Redis::start(&[]), clock(), [Limit::fixed_window(10, 60 * SECOND)]);
    let open =
        async || Store::builder(&redis.url, "test").timeout(SECOND).clock(clock.clone()).connect().await.unwrap();
    let store = open().await;
    let one = limiter(&limits, &clock).shared(store.clone());
    signal(redis.id(), "STOP");
    assert_eq!(admitted(&one, "key", 20).await, 10);
    clock.advance(60 * SECOND);
    signal(redis.id(), "CONT");
    until("it is back", async || store.is_reachable()).await;
    assert_eq!(admitted(&limiter(&limits, &clock).shared(open().await), "key", 20).await, 10);
}

#[tokio::test]
async fn a_store_that_lost_its_data_gets_it_back() {
    let (mut redis, limit) = (Redis::start(&[]), Limit::sliding_window(10, HOUR));
    let (one, store) = node(&redis, limit).await;
    assert_eq!(admitted(&one, "key", 7).await, 7);
    for by_restart in [true, false] {
        if by_restart {
            redis.restart()
        } else {
            drop(redis.cli(&["flushall"]))
        }
        until("it is back", async || redis.cli(&["keys", "*"]).contains(":key") && store.is_reachable()).await;
    }
    assert_eq!(admitted(&node(&redis, limit).await.0, "key", 9).await, 3);
}

#[tokio::test]
async fn a_sliding_window_that_is_resynced_goes_on_sliding() {
    let (mut redis, clock, limits) = (Redis::start(&[]), clock(), [Limit::sliding_window(60, HOUR)]);
    let open =
        async |url: &str| Store::builder(url, "test").timeout(SECOND).clock(clock.clone()).connect().await.unwrap();
    let one = limiter(&limits, &clock).shared(open(&redis.url).await);
    for _ in 0..6 {
        clock.advance(600 * SECOND);
        assert_eq!(admitted(&one, "key", 10).await, 10);
    }
    redis.restart();
    until("it is back", async || redis.cli(&["keys", "*"]).contains(":key")).await;
    let other = limiter(&limits, &clock).shared(open(&redis.url).await);
    assert_eq!(admitted(&other, "key", 60).await, 0);
    clock.advance(1_201 * SECOND);
    assert_eq!(admitted(&other, "key", 60).await, 20);
}

#[tokio::test]
async fn what_is_admitted_during_a_resync_is_resynced_too() {
    let (redis, limit) = (Redis::start(&[]), Limit::fixed_window(1, 8_784 * HOUR));
    let both = |store: &Store| {
        let pacer = Pacer::builder().limit(limit).max_wait(SECOND).build().unwrap();
        (limiter(&[limit], &Clock::default()).shared(store.clone()), pacer.shared(store.clone()))
    };
    let take = async |(limiter, pacer): &(SharedLimiter, Pacer), key: usize| {
        let key = key.to_string();
        (admitted(limiter, &key, 1).await == 1, pacer.turn(key.as_str()).await.is_ok())
    };
    let store = connect_with_latency(&redis).await;
    let (one, mut keys) = (both(&store), 100);
    join_all((0..keys).map(|key| take(&one, key))).await;
    redis.cli(&["flushall"]);
    until("it notices", async || !store.is_reachable()).await;
    while !store.is_reachable() {
        take(&one, keys).await;
        keys += 1;
        tokio::time::sleep(SECOND / 200).await;
    }
    take(&one, keys).await;
    let other = both(&connect(&redis).await);
    assert!(join_all((0..keys).map(|key| take(&other, key))).await.iter().all(|&taken| taken == (false, false)));
}

#[tokio::test]
async fn a_cluster_that_loses_a_shard_charges_nothing_twice() {
    let (mut cluster, limit) = (Cluster::start(), Limit::sliding_window(10, HOUR));
    let ((one, store), keys) = (node(&cluster.0[0], limit).await, Vec::from_iter((0..40).map(|n| n.to_string())));
    let each = async |limiter, calls| join_all(keys.iter().map(|key| admitted(limiter, key, calls))).await;
    assert_eq!(each(&one, 3).await, [3; 40]);
    cluster.0[0].kill();
    assert_eq!(each(&one, 3).await, [3; 40]);
    cluster.0[0].restart();
    until("it is back", async || store.is_reachable()).await;
    assert_eq!(each(&node(&cluster.0[1], limit).await.0, 9).await, [4; 40]);
}

#[tokio::test]
async fn deny_fails_and_never_refuses() {
    let mut redis = Redis::start(&[]);
    let store = Store::builder(&redis.url, "test").deny_on_failure(true).connect().await.unwrap();
    let limiter = Limiter::builder().limit("9/h".parse().unwrap()).build().unwrap().shared(store);
    redis.kill();
    assert_eq!(limiter.check("key").await.err(), Some(Unreachable));
}

#[tokio::test]
async fn slots_in_flight_outlast_a_lease_and_a_dead_node_holds_none() {
    let (redis, limit) = (Redis::start(&[]), Limit::in_flight(2));
    let ((one, _), (other, _)) = (node(&redis, limit).await, node(&redis, limit).await);
    let _held = one.check("key").await.unwrap();
    // Its clock stands still, so it never renews.
    let stopped = Clock::manual(SystemTime::now());
    let dead = Store::builder(&redis.url, "test").timeout(HOUR).clock(stopped).connect().await.unwrap();
    let dead = Limiter::builder().limit(limit).build().unwrap().shared(dead);
    let _never_released = dead.check("key").await.unwrap();
    assert_eq!(admitted(&other, "key", 5).await, 0);
    until("the lease ends", async || admitted(&other, "key", 5).await > 0).await;
    assert_eq!(admitted(&other, "key", 5).await, 1);
}

#[tokio::test]
async fn a_newer_format_and_a_wrong_password_are_named_and_no_password_is_shown() {
    let (open, locked) = (Redis::start(&[]), Redis::start(&["--requirepass", "right"]));
    open.cli(&["hset", "paceline:{test}:format", "format", "2"]);
    let with = |password| locked.url.replace("//", &format!("//:{password}@"));
    for (url, cause) in
        [(&open.url, "format version 2"), (&locked.url, "asks for a password"), (&with("wrong-77"), "password")]
    {
        let error = Store::builder(url, "test").connect().await.err().unwrap().to_string();
        assert!(error.contains(cause) && !error.contains("wrong-77"), "{error}");
    }
    assert_eq!(open.cli(&["dbsize"]), "1");
    Store::builder(with("right"), "test").connect().await.unwrap();
}

#[tokio::test]
async fn a_node_that_saw_little_before_an_outage_lowers_nothing_and_one_that_saw_nothing_resyncs_all() {
    let (redis, limit) = (Redis::start(&[]), Limit::token_bucket(40, 24 * HOUR));
    let [(stale, store), (busy, _), (fresh, fresh_store)] =
        [node(&redis, limit).await, node(&redis, limit).await, node(&redis, limit).await];
    assert_eq!([admitted(&stale, "a", 1).await, admitted(&busy, "a", 50).await], [1, 39]);
    signal(redis.id(), "STOP");
    until("they notice", async || !store.is_reachable() && !fresh_store.is_reachable()).await;
    assert_eq!([admitted(&stale, "a", 1).await, admitted(&fresh, "b", 50).await], [1, 40]);
    signal(redis.id(), "CONT");
    until("they are back", async || store.is_reachable() && fresh_store.is_reachable()).await;
    let (other, _) = node(&redis, limit).await;
    assert_eq!([admitted(&other, "a", 9).await, admitted(&other, "b", 9).await], [0, 0]);
}

#[tokio::test]
async fn the_tower_layer_takes_a_shared_limiter() {
    use tower::{Layer, ServiceExt};
    let (redis, mut statuses) = (Redis::start(&[]), Vec::new());
    for _ in 0..3 {
        let layer =
            paceline::tower::LimitLayer::new(node(&redis, Limit::sliding_window(2, HOUR)).await.0, |_| Some("key"));
        let inner = tower::service_fn(|_| async { Ok::<_, Unreachable>(http::Response::new(String::new())) });
        statuses.push(layer.layer(inner).oneshot(http::Request::new(())).await.unwrap().status());
    }
    assert_eq!(statuses, [200, 200, 429]);
}
