//! These tests reserve, settle and cancel charges through `Limiter` and `Pacer`, in memory and in Redis.

use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use paceline::redis::Store;
use paceline::{Call, Clock, Limit, Limiter, Pacer, Reservation, SharedLimiter, Tried};
use paceline_test_support::{Redis, signal};

use crate::redis_support::{connect, until};
use crate::{HOUR, SECOND, YEAR, clock, limiter};

fn each_algorithm(quantity: u32, period: Duration) -> [Limit; 3] {
    [Limit::token_bucket, Limit::fixed_window, Limit::sliding_window].map(|limit| limit(quantity, period))
}

fn pacer(limit: Limit, clock: &Clock, max_wait: Duration) -> Pacer {
    Pacer::builder().limit(limit).clock(clock.clone()).max_wait(max_wait).build().unwrap()
}

/// Waits until the store has received all of this node's refunds and settlements, by making a round trip after them.
async fn flush(store: &Store) {
    let other = Limiter::builder().limit(Limit::in_flight(9)).build().unwrap().shared(store.clone());
    drop(other.check("flush").await.unwrap());
}

async fn remaining(limiter: &SharedLimiter) -> Option<u32> {
    limiter.check_cost("key", 0).await.unwrap().remaining()
}

#[test]
fn a_reservation_that_is_dropped_stands() {
    let limiter = limiter(&[Limit::fixed_window(10, HOUR)], &clock());
    drop(limiter.reserve("key", 4));
    assert_eq!(limiter.check("key").remaining(), Some(5));
}

#[test]
fn cancelling_a_refused_reservation_frees_nothing() {
    let limiter = limiter(&[Limit::fixed_window(10, HOUR)], &clock());
    drop(limiter.reserve("key", 10));
    limiter.reserve("key", 4).cancel();
    assert!(!limiter.check("key").is_admitted());
}

#[test]
fn a_late_refund_frees_no_units_that_others_have_taken_since() {
    for limit in each_algorithm(10, HOUR) {
        let clock = clock();
        let limiter = limiter(&[limit], &clock);
        let slow = limiter.reserve("key", 10);
        clock.advance(HOUR);
        assert!(limiter.check_cost("key", 10).is_admitted(), "{limit}");
        slow.cancel();
        assert!(!limiter.check("key").is_admitted(), "{limit}");
    }
}

#[test]
fn a_bucket_repays_a_debt_and_a_window_forgets_it() {
    for (limit, hours) in each_algorithm(10, HOUR).into_iter().zip([3, 1, 1]) {
        let limiter = limiter(&[limit], &clock());
        limiter.reserve("key", 1).settle(30);
        assert_eq!(limiter.check_cost("key", 10).retry_after(), hours * HOUR, "{limit}");
    }
}

#[tokio::test]
async fn a_debt_counts_though_its_key_was_swept_meanwhile() {
    let clock = clock();
    let limiter = limiter(&[Limit::token_bucket(10, SECOND)], &clock);
    let reservation = limiter.reserve("key", 1);
    clock.advance(5 * SECOND);
    until("the key is swept", async || limiter.keys() == 0).await;
    reservation.settle(21);
    assert_eq!(limiter.check_cost("key", 10).retry_after(), 2 * SECOND);
}

#[tokio::test]
async fn a_cost_that_can_never_fit_does_not_keep_its_key_for_ever() {
    let clock = clock();
    let limiter = limiter(&[Limit::token_bucket(10, SECOND)], &clock);
    assert!(limiter.check("key").is_admitted());
    assert!(!limiter.check_cost("key", 11).is_admitted());
    clock.advance(5 * SECOND);
    until("the key is swept", async || limiter.keys() == 0).await;
}

#[test]
fn a_manual_clock_gives_a_turn_when_it_is_advanced() {
    let clock = clock();
    let pacer = pacer(Limit::sliding_window(60, 60 * SECOND), &clock, HOUR);
    drop(pacer.turn(Call::new("key").cost(10)).now_or_never().unwrap().unwrap());
    let mut next = pin!(pacer.turn("key"));
    clock.advance(9 * SECOND);
    assert!((&mut next).now_or_never().is_none());
    clock.advance(SECOND);
    assert!(next.now_or_never().unwrap().is_ok());
}

#[test]
fn a_call_waits_for_an_estimate_ahead_of_it_and_goes_as_soon_as_that_is_settled() {
    for limit in each_algorithm(1_000, HOUR) {
        let pacer = pacer(limit, &clock(), 30 * SECOND);
        let first = pacer.turn(Call::new("key").estimate(900)).now_or_never().unwrap().unwrap();
        let mut second = pin!(pacer.turn(Call::new("key").estimate(400)));
        assert!((&mut second).now_or_never().is_none(), "{limit}");
        first.settle(0);
        assert!(second.now_or_never().unwrap().is_ok(), "{limit}");
    }
}

#[test]
fn a_cancelled_turn_is_given_back() {
    for limit in each_algorithm(2, HOUR) {
        let pacer = pacer(limit, &clock(), Duration::ZERO);
        for _ in 0..5 {
            pacer.turn("key").now_or_never().unwrap().expect("there is room").cancel();
        }
    }
}

#[test]
fn a_turn_that_is_told_of_a_throttle_pauses_its_key_alone() {
    let pacer = pacer(Limit::token_bucket(100, SECOND), &clock(), SECOND);
    pacer.turn("key").now_or_never().unwrap().unwrap().throttled(Some(HOUR));
    assert_eq!(pacer.turn("key").now_or_never().unwrap().unwrap_err().retry_after, HOUR);
    assert!(pacer.turn("another").now_or_never().unwrap().is_ok());
}

#[test]
fn a_call_that_is_run_can_say_what_it_used() {
    let pacer = pacer(Limit::fixed_window(1_000, HOUR), &clock(), Duration::ZERO);
    let run =
        |used| pacer.run(Call::new("key").estimate(600), move || async move { Tried::Used((), used) }).now_or_never();
    assert!(run(300).unwrap().is_ok());
    assert!(run(200).unwrap().is_ok());
    assert!(run(0).unwrap().is_err());
}

#[tokio::test]
async fn limiters_with_no_name_share_counters_only_if_their_limits_are_the_same() {
    let redis = Redis::start(&[]);
    let store = connect(&redis).await;
    let shared = |quantity| limiter(&[Limit::sliding_window(quantity, HOUR)], &Clock::default()).shared(store.clone());
    assert!(shared(100).check_cost("key", 50).await.unwrap().is_admitted());
    assert_eq!(remaining(&shared(5)).await, Some(5));
    assert_eq!(remaining(&shared(100)).await, Some(50));
}

#[tokio::test]
async fn a_named_limiter_keeps_its_usage_through_a_change_of_its_limits() {
    let redis = Redis::start(&[]);
    let store = connect(&redis).await;
    let named = |quantity| {
        Limiter::builder()
            .name("api")
            .limit(Limit::sliding_window(quantity, HOUR))
            .build()
            .unwrap()
            .shared(store.clone())
    };
    assert!(named(100).check_cost("key", 50).await.unwrap().is_admitted());
    assert_eq!(remaining(&named(60)).await, Some(10));
}

#[tokio::test]
async fn a_caller_that_hangs_up_before_the_store_has_answered_is_not_charged() {
    let redis = Redis::start(&[]);
    let store = connect(&redis).await;
    let limiter = limiter(&[Limit::fixed_window(10, YEAR)], &Clock::default()).shared(store.clone());
    let mut check = Box::pin(limiter.check_cost("key", 7));
    signal(redis.id(), "STOP");
    assert!((&mut check).now_or_never().is_none());
    signal(redis.id(), "CONT");
    flush(&store).await;
    drop(check);
    assert_eq!(remaining(&limiter).await, Some(10));
}

#[tokio::test]
async fn what_is_settled_during_an_outage_reaches_the_store_once() {
    struct OpenReservations {
        limiter: SharedLimiter,
        too_much: Reservation,
        too_little: Reservation,
    }

    let redis = Redis::start(&[]);
    let store = connect(&redis).await;
    let node = |limit, store: &Store| limiter(&[limit], &Clock::default()).shared(store.clone());
    let mut before = Vec::new();
    for limit in each_algorithm(100, YEAR) {
        let limiter = node(limit, &store);
        let too_much = limiter.reserve("key", 50).await.unwrap();
        let too_little = limiter.reserve("key", 5).await.unwrap();
        before.push(OpenReservations { limiter, too_much, too_little });
    }
    signal(redis.id(), "STOP");
    until("the node notices", async || !store.is_reachable()).await;
    for OpenReservations { limiter, too_much, too_little } in before {
        too_much.settle(10);
        too_little.settle(20);
        limiter.reserve("key", 30).await.unwrap().settle(3);
    }
    signal(redis.id(), "CONT");
    until("the store is back", async || store.is_reachable()).await;
    flush(&store).await;
    let other = connect(&redis).await;
    for limit in each_algorithm(100, YEAR) {
        assert_eq!(remaining(&node(limit, &other)).await, Some(67), "{limit}");
    }
}

/// Each shared call comes from a new pacer with no local state, so the store's script alone decides the call.
#[tokio::test]
async fn the_store_paces_and_settles_as_one_node_would() {
    let redis = Redis::start(&[]);
    for seed in 0..30 {
        let mut random = fastrand::Rng::with_seed(seed);
        let clock = clock();
        let limit = each_algorithm(40, 200 * SECOND)[seed as usize % 3];
        let store = Store::builder(&redis.url, format!("t{seed}")).timeout(30 * SECOND).clock(clock.clone());
        let store = store.connect().await.unwrap();
        let alone = pacer(limit, &clock, Duration::ZERO);
        let mut open = Vec::new();
        // The store and the local scheduler keep different margins for jitter at the ends of windows and gaps, so this
        // offset keeps the calls away from those ends.
        clock.advance(3 * SECOND);
        for step in 0..50 {
            let call = Call::new("key").cost(random.u32(1..4));
            let shared = pacer(limit, &clock, Duration::ZERO).shared(store.clone()).turn(call).await;
            let local = alone.turn(call).await;
            assert_eq!(shared.is_ok(), local.is_ok(), "seed {seed}, step {step}, {limit}");
            if let (Ok(shared), Ok(local)) = (shared, local) {
                open.push((shared, local));
            }
            if !open.is_empty() && random.bool() {
                let (shared, local) = open.remove(random.usize(..open.len()));
                let actual = random.choice([0, 1, 8, 25]).unwrap();
                shared.settle(actual);
                local.settle(actual);
                flush(&store).await;
            }
            clock.advance(20 * SECOND);
        }
    }
}
