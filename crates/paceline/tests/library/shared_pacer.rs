//! These tests run several pacers on one real Redis. Together the pacers must stay inside the limit, share pauses,
//! survive outages, and starve no node.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::join_all;
use paceline::{Call, Limit, Pacer, Tried};
use paceline_test_support::{Redis, signal};

use crate::redis_support::{connect, connect_with_latency, until};
use crate::{HOUR, SECOND, YEAR};

/// Starts two nodes: pacers of the same name, each with its own connection to the store.
async fn pacers(redis: &Redis, limit: Limit, max_wait: Duration) -> [Pacer; 2] {
    let pacer = async || {
        Pacer::builder().name("api").limit(limit).max_wait(max_wait).build().unwrap().shared(connect(redis).await)
    };
    [pacer().await, pacer().await]
}

/// Asks for `count` turns at once, and counts the turns that are granted.
async fn granted(pacer: &Pacer, key: &str, count: usize) -> usize {
    join_all((0..count).map(|_| pacer.turn(key))).await.iter().flatten().count()
}

/// Counts the script calls that carried a claim, by Redis's statistics for `MGET`.
fn claim_calls(redis: &Redis) -> u32 {
    let stats = redis.cli(&["info", "commandstats"]);
    let calls = stats.split_once("cmdstat_mget:calls=").and_then(|(_, rest)| rest.split_once(','));
    calls.map_or(0, |(calls, _)| calls.parse().unwrap())
}

#[tokio::test]
async fn two_pacers_take_no_more_than_one_would_and_both_get_turns() {
    let redis = Redis::start(&[]);
    let pacers = pacers(&redis, "100/s".parse().unwrap(), 60 * SECOND).await;
    let order = Mutex::new(Vec::new());
    let take_turn = async |call: usize| {
        let _turn = pacers[call % 2].turn("key").await.unwrap();
        order.lock().unwrap().push(call);
    };
    let began = Instant::now();
    join_all((0..200).map(take_turn)).await;
    assert!(began.elapsed() >= Duration::from_millis(1_990));
    let order = order.lock().unwrap();
    for node in 0..2 {
        let early_turns = order[..100].iter().filter(|&call| call % 2 == node).count();
        assert!(early_turns >= 20, "node {node}: {order:?}");
    }
}

#[tokio::test]
async fn pacers_share_long_limits_and_slots_in_flight() {
    let redis = Redis::start(&[]);
    for (key, limit) in
        [("a", Limit::fixed_window(10, YEAR)), ("b", Limit::token_bucket(20, HOUR)), ("c", Limit::in_flight(10))]
    {
        let pacers = pacers(&redis, limit, 2 * SECOND).await;
        let turns = join_all((0..40).map(|n| pacers[n % 2].turn(key))).await;
        assert_eq!(turns.iter().flatten().count(), 10, "{limit}");
    }
}

#[tokio::test]
async fn a_caller_that_waits_for_another_nodes_slot_asks_sparingly_and_gives_up_in_time() {
    let redis = Redis::start(&[]);
    let [holder, waiter] = pacers(&redis, Limit::in_flight(1), SECOND / 2).await;
    let _slot = holder.turn("key").await.unwrap();
    redis.cli(&["config", "resetstat"]);
    tokio::time::timeout(60 * SECOND, waiter.turn("key")).await.expect("it gives up").unwrap_err();
    let calls = claim_calls(&redis);
    assert!((1..=30).contains(&calls), "{calls}");
}

#[tokio::test]
async fn a_slow_caller_that_waits_for_another_nodes_slot_still_gives_up() {
    let redis = Redis::start(&[]);
    let [holder, waiter] = pacers(&redis, Limit::in_flight(1), SECOND / 2).await;
    let _slot = holder.turn("key").await.unwrap();
    // The caller polls so rarely that, by the time it reads each reply, the store is worth asking again.
    let mut turn = std::pin::pin!(waiter.turn("key"));
    until("the waiter gives up", async || {
        tokio::time::sleep(SECOND / 10).await;
        (&mut turn).now_or_never().map(Result::unwrap_err).is_some()
    })
    .await;
}

#[tokio::test]
async fn callers_that_cannot_wait_are_not_refused_for_a_shortage_that_is_over() {
    let redis = Redis::start(&[]);
    let builder = || Pacer::builder().name("api").limit(Limit::in_flight(4)).limit(Limit::fixed_window(100, YEAR));
    let holder = builder().build().unwrap().shared(connect(&redis).await);
    let pacer = builder().max_wait(Duration::ZERO).build().unwrap().shared(connect(&redis).await);
    drop(pacer.turn("key").await.unwrap());
    let slots = join_all((0..4).map(|_| holder.turn("key"))).await;
    pacer.turn("key").await.unwrap_err();
    drop(slots);
    drop(holder.turn("a later batch").await);
    tokio::time::sleep(SECOND / 10).await;
    assert_eq!(granted(&pacer, "key", 4).await, 4);
}

#[tokio::test]
async fn one_nodes_throttle_pauses_the_other_for_that_key_alone() {
    let redis = Redis::start(&[]);
    let [one, other] = pacers(&redis, "100/s".parse().unwrap(), 5 * SECOND).await;
    one.run("key", || async { Tried::Throttled((), Some(HOUR)) }).await.unwrap();
    drop(one.turn("a later batch").await);
    assert!(other.turn("key").await.unwrap_err().retry_after > HOUR - 60 * SECOND);
    assert!(other.turn("another key").await.is_ok());
}

#[tokio::test]
async fn a_pacer_in_an_outage_goes_by_what_it_saw_and_tells_the_rest_afterwards() {
    let redis = Redis::start(&[]);
    let limit = Limit::fixed_window(10, YEAR);
    let store = connect(&redis).await;
    let [other, _] = pacers(&redis, limit, SECOND).await;
    let one = Pacer::builder().name("api").limit(limit).max_wait(SECOND).build().unwrap().shared(store.clone());
    assert_eq!(granted(&other, "seen", 8).await, 8);
    assert_eq!(granted(&one, "seen", 1).await, 1);

    signal(redis.id(), "STOP");
    until("the node notices the outage", async || !store.is_reachable()).await;
    assert_eq!(granted(&one, "seen", 9).await, 1);
    assert_eq!(granted(&one, "unseen", 7).await, 7);
    one.run("paused", || async { Tried::Throttled((), Some(HOUR)) }).await.unwrap();

    signal(redis.id(), "CONT");
    until("the store is back", async || store.is_reachable()).await;
    let [newcomer, _] = pacers(&redis, limit, SECOND).await;
    assert_eq!(granted(&newcomer, "unseen", 9).await, 3);
    assert_eq!(granted(&newcomer, "paused", 1).await, 0);
}

#[tokio::test]
async fn a_store_that_lost_its_data_gets_back_paced_usage_and_pauses() {
    let mut redis = Redis::start(&[]);
    let limit = Limit::fixed_window(5, YEAR);
    let [one, _] = pacers(&redis, limit, SECOND).await;
    assert_eq!(granted(&one, "used", 3).await, 3);
    one.run("paused", || async { Tried::Throttled((), Some(HOUR)) }).await.unwrap();
    redis.restart();
    until("both are back", async || redis.cli(&["keys", "*:p:*"]).lines().count() >= 2).await;
    let [newcomer, _] = pacers(&redis, limit, 5 * SECOND).await;
    assert_eq!(granted(&newcomer, "used", 5).await, 2);
    assert!(newcomer.turn("paused").await.is_err());
}

#[tokio::test]
async fn a_caller_that_hangs_up_while_the_store_is_asked_is_not_charged() {
    let redis = Redis::start(&[]);
    let builder = Pacer::builder().name("api").limit(Limit::in_flight(1)).limit(Limit::fixed_window(5, YEAR));
    let [holder, _] = pacers(&redis, Limit::in_flight(1), SECOND).await;
    let pacer = builder.build().unwrap().shared(connect(&redis).await);
    let slot = holder.turn("key").await.unwrap();
    for _ in 0..9 {
        drop(pacer.turn("key").now_or_never());
    }
    drop(slot);
    assert!(pacer.turn("key").await.is_ok());
}

#[tokio::test]
async fn a_busy_node_does_not_starve_another() {
    for (limit, cost) in [(Limit::in_flight(2), 2), (Limit::token_bucket(600, 60 * SECOND).with_burst(10), 5)] {
        let redis = Redis::start(&[]);
        let [busy, other] = pacers(&redis, limit, 30 * SECOND).await;
        let busy_turns = std::cell::Cell::new(0);
        let work = async |stagger: u32| loop {
            let _turn = busy.turn("key").await;
            busy_turns.update(|turns| turns + 1);
            tokio::time::sleep((20 + 7 * stagger) * SECOND / 1_000).await;
        };
        let wait = async {
            until("it is busy", async || busy_turns.get() > 10).await;
            other.turn(Call::new("key").cost(cost)).await.map(drop)
        };
        tokio::select! {
            _ = join_all((0..6).map(work)) => unreachable!(),
            turn = wait => assert!(turn.is_ok(), "{limit}"),
        }
    }
}

#[tokio::test]
async fn a_node_far_from_the_store_is_not_starved_by_two_near_it() {
    let redis = Redis::start(&[]);
    let limit = Limit::sliding_window(2, SECOND);
    let near = pacers(&redis, limit, 30 * SECOND).await;
    let far = Pacer::builder()
        .name("api")
        .limit(limit)
        .max_wait(20 * SECOND)
        .build()
        .unwrap()
        .shared(connect_with_latency(&redis).await);
    let work = async |pacer: &Pacer| loop {
        drop(pacer.turn("key").await);
    };
    let wait = async {
        for _ in 0..3 {
            drop(far.turn("key").await.unwrap());
        }
    };
    tokio::select! {
        _ = join_all(near.iter().chain(&near).map(work)) => unreachable!(),
        () = wait => {}
    }
}

/// Starts an expensive request on `waiter`, and waits until the capacity that the store reserves for that request
/// blocks `other`. Then runs `meanwhile`, and abandons the expensive request.
async fn while_capacity_is_reserved([waiter, other]: &[Pacer; 2], meanwhile: impl Future<Output = ()>) {
    drop(other.turn(Call::new("key").cost(100)).await.unwrap());
    let is_blocked = async || tokio::time::timeout(SECOND, other.turn("key")).await.is_err();
    let run_once_blocked = async {
        until("the other node is blocked", is_blocked).await;
        meanwhile.await;
    };
    tokio::select! {
        _ = waiter.turn(Call::new("key").cost(300)) => unreachable!(),
        () = run_once_blocked => {}
    }
}

#[tokio::test]
async fn an_expensive_request_that_hangs_up_holds_up_no_cheaper_one() {
    let redis = Redis::start(&[]);
    let pacers = pacers(&redis, Limit::token_bucket(600, HOUR), HOUR).await;
    while_capacity_is_reserved(&pacers, async {}).await;
    for pacer in pacers.iter().rev() {
        assert!(tokio::time::timeout(30 * SECOND, pacer.turn("key")).await.expect("there is room").is_ok());
    }
}

#[tokio::test]
async fn capacity_reserved_under_a_lower_limit_holds_nobody_up() {
    let redis = Redis::start(&[]);
    let [raised, _] = pacers(&redis, Limit::token_bucket(60_000, HOUR), 30 * SECOND).await;
    let pacers = pacers(&redis, Limit::token_bucket(600, HOUR), HOUR).await;
    while_capacity_is_reserved(&pacers, async { drop(raised.turn("key").await.unwrap()) }).await;
}

#[tokio::test]
async fn callers_that_wait_for_another_nodes_slots_keep_their_order() {
    let redis = Redis::start(&[]);
    let [holder, pacer] = pacers(&redis, Limit::in_flight(8), 60 * SECOND).await;
    let order = Mutex::new(Vec::new());
    let mut slots = join_all((0..8).map(|_| holder.turn("key"))).await;
    let wait = async |call: usize| {
        let urgency = if call == 7 { 0 } else { 3 };
        let _turn = pacer.turn(Call::new("key").urgency(urgency)).await.unwrap();
        order.lock().unwrap().push(call);
        tokio::time::sleep(SECOND / 5).await;
    };
    let free_one = async {
        redis.cli(&["config", "resetstat"]);
        until("they have asked for a while", async || claim_calls(&redis) > 10).await;
        slots.pop();
    };
    tokio::join!(join_all((0..8).map(wait)), free_one);
    assert_eq!(*order.lock().unwrap(), [7, 0, 1, 2, 3, 4, 5, 6]);
}
