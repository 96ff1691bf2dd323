//! Two nodes on one store: outages, expiry, leases, and pacing together.

use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use futures_util::FutureExt;
use futures_util::future::join_all;
use paceline::redis::{Store, Unreachable};
use paceline::{Clock, Limit, Limiter, Pacer, SharedLimiter, Tried};
use paceline_servers::{Cluster, Redis, signal};

use crate::{HOUR, SECOND, clock, limiter};

async fn connect(redis: &Redis) -> Store {
    Store::builder(&redis.url, "test").timeout(SECOND).connect().await.unwrap()
}

async fn node(redis: &Redis, limit: Limit) -> (SharedLimiter, Store) {
    let store = connect(redis).await;
    (Limiter::builder().limit(limit).build().unwrap().shared(store.clone()), store)
}

async fn admitted(limiter: &SharedLimiter, key: &str, calls: usize) -> usize {
    join_all((0..calls).map(|_| limiter.check(key))).await.iter().flatten().filter(|call| call.is_admitted()).count()
}

async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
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
async fn places_in_flight_outlast_a_lease_and_a_dead_node_holds_none() {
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

async fn pacers(redis: &Redis, limit: Limit, max_wait: Duration) -> [Pacer; 2] {
    let pacer = async || Pacer::builder().limit(limit).max_wait(max_wait).build().unwrap().shared(connect(redis).await);
    [pacer().await, pacer().await]
}

#[tokio::test]
async fn two_pacers_take_no_more_than_one_would_and_both_get_turns() {
    let redis = Redis::start(&[]);
    let (pacers, order) = (pacers(&redis, "100/s".parse().unwrap(), 60 * SECOND).await, Mutex::new(Vec::new()));
    let (began, pacers, order) = (Instant::now(), &pacers, &order);
    join_all(
        (0..200)
            .map(|n| async move { pacers[n % 2].turn("key").await.map(|_| order.lock().unwrap().push(n)).unwrap() }),
    )
    .await;
    assert!(began.elapsed() >= Duration::from_millis(1_990));
    let order = order.lock().unwrap();
    assert!((0..2).all(|node| order[..100].iter().filter(|&n| n % 2 == node).count() >= 20), "{order:?}");
}

#[tokio::test]
async fn pacers_share_long_limits_and_places_in_flight() {
    let redis = Redis::start(&[]);
    for (key, limit) in [
        ("a", Limit::fixed_window(10, 8_784 * HOUR)),
        ("b", Limit::token_bucket(20, HOUR)),
        ("c", Limit::in_flight(10)),
    ] {
        let pacers = pacers(&redis, limit, 2 * SECOND).await;
        let turns = join_all((0..40).map(|n| pacers[n % 2].turn(key))).await;
        assert_eq!(turns.iter().flatten().count(), 10, "{limit}");
    }
}

#[tokio::test]
async fn one_who_waits_for_another_nodes_place_asks_sparingly_and_gives_up_in_time() {
    let redis = Redis::start(&[]);
    let [holder, waiter] = pacers(&redis, Limit::in_flight(1), SECOND / 2).await;
    let _place = holder.turn("key").await.unwrap();
    redis.cli(&["config", "resetstat"]);
    tokio::time::timeout(60 * SECOND, waiter.turn("key")).await.expect("it gives up").unwrap_err();
    let stats = redis.cli(&["info", "commandstats"]);
    let asked = stats.split_once("cmdstat_mget:calls=").and_then(|(_, rest)| rest.split_once(',')).unwrap().0;
    assert!(asked.parse::<u32>().unwrap() <= 30, "{stats}");

    // A caller so busy that the store is worth asking again by the time it reads each answer.
    let mut turn = std::pin::pin!(waiter.turn("key"));
    until("it gives up", async || {
        tokio::time::sleep(SECOND / 10).await;
        (&mut turn).now_or_never().map(Result::unwrap_err).is_some()
    })
    .await;
}

#[tokio::test]
async fn one_nodes_throttle_pauses_the_other_for_that_key_alone() {
    let redis = Redis::start(&[]);
    let [one, other] = pacers(&redis, "100/s".parse().unwrap(), 5 * SECOND).await;
    one.run("key", || async { Tried::Throttled((), Some(HOUR)) }).await.unwrap();
    drop(one.turn("a later round").await);
    assert!(other.turn("key").await.unwrap_err().retry_after > HOUR - 60 * SECOND);
    assert!(other.turn("another key").await.is_ok());
}

#[tokio::test]
async fn a_node_that_saw_little_before_an_outage_lowers_nothing_and_one_that_saw_nothing_hands_back_all() {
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
async fn a_pacer_in_an_outage_goes_by_what_it_saw_and_tells_the_rest_afterwards() {
    let (redis, limit) = (Redis::start(&[]), Limit::fixed_window(10, 8_784 * HOUR));
    let (store, [other, _]) = (connect(&redis).await, pacers(&redis, limit, SECOND).await);
    let one = Pacer::builder().limit(limit).max_wait(SECOND).build().unwrap().shared(store.clone());
    let turns =
        async |pacer: &Pacer, key, count| join_all((0..count).map(|_| pacer.turn(key))).await.iter().flatten().count();
    assert_eq!([turns(&other, "seen", 8).await, turns(&one, "seen", 1).await], [8, 1]);
    signal(redis.id(), "STOP");
    until("it notices", async || !store.is_reachable()).await;
    assert_eq!([turns(&one, "seen", 9).await, turns(&one, "unseen", 7).await], [1, 7]);
    one.run("paused", || async { Tried::Throttled((), Some(HOUR)) }).await.unwrap();
    signal(redis.id(), "CONT");
    until("it is back", async || store.is_reachable()).await;
    let [newcomer, _] = pacers(&redis, limit, SECOND).await;
    assert_eq!([turns(&newcomer, "unseen", 9).await, turns(&newcomer, "paused", 1).await], [3, 0]);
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
