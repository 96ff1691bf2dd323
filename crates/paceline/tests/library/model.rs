//! The limiter against a model that keeps every admitted request and applies each algorithm's definition.

use std::time::Duration;

use paceline::{Algorithm, Limit};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::{SECOND, clock, limiter};

/// Times in microseconds, and costs.
type History = [(u64, u64)];

fn fits(limit: &Limit, history: &History, now: u64, cost: u64) -> bool {
    let (quantity, period) = (u64::from(limit.quantity()), limit.period().as_micros() as u64);
    let used =
        |counts: &dyn Fn(u64) -> bool| cost + history.iter().filter(|(at, _)| counts(*at)).map(|r| r.1).sum::<u64>();
    match limit.algorithm() {
        Algorithm::FixedWindow => used(&|at| at / period == now / period) <= quantity,
        Algorithm::SlidingWindow => used(&|at| at + period > now) <= quantity,
        // No stretch of time holds more than the burst and what refills in it.
        _ => history.iter().map(|(at, _)| *at).chain([now]).all(|start| {
            used(&|at| at >= start) * period <= u64::from(limit.burst()) * period + (now - start) * quantity
        }),
    }
}

fn limits() -> impl Strategy<Value = Vec<Limit>> {
    let shapes = proptest::sample::subsequence((0..9).collect::<Vec<u32>>(), 1..5);
    (shapes, proptest::collection::vec((3..12_u32, 3..12_u32), 4)).prop_map(|(shapes, sizes)| {
        let limit = |(shape, (quantity, burst)): (u32, (u32, u32))| {
            let period = [1, 3, 10][shape as usize / 3] * SECOND;
            match shape % 3 {
                0 => Limit::token_bucket(quantity, period).with_burst(burst),
                1 => Limit::fixed_window(quantity, period),
                _ => Limit::sliding_window(quantity, period),
            }
        };
        shapes.into_iter().zip(sizes).map(limit).collect()
    })
}

fn trace() -> impl Strategy<Value = Vec<(u64, u32)>> {
    let gap = prop_oneof![Just(0), 0..400_000_u64, (0..5_u64).prop_map(|halves| halves * 500_000)];
    proptest::collection::vec((gap, 1..4_u32), 1..80)
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(400) })]

    /// The model never sees a refusal, so agreeing with it also shows that a refusal changes nothing.
    #[test]
    fn decisions_waits_and_remainders_are_exact(limits in limits(), trace in trace()) {
        let clock = clock();
        let (limiter, mut history, mut now) = (limiter(&limits, &clock), Vec::new(), 0);
        for (gap, cost) in trace {
            clock.advance(Duration::from_micros(gap));
            now += gap;
            let all_fit = |history: &History, at, cost: u32| limits.iter().all(|l| fits(l, history, at, cost.into()));
            let verdict = limiter.check_cost("key", cost);
            prop_assert_eq!(verdict.is_admitted(), all_fit(&history, now, cost));
            if verdict.is_admitted() {
                history.push((now, cost.into()));
                let remaining = verdict.remaining().unwrap();
                prop_assert!(all_fit(&history, now, remaining) && !all_fit(&history, now, remaining + 1));
            }
            let wait = verdict.retry_after().as_micros() as u64;
            prop_assert!(all_fit(&history, now + wait, cost));
            prop_assert!(wait == 0 || !all_fit(&history, now + wait - 1, cost));
        }
    }

    #[test]
    fn the_order_of_limits_does_not_matter(limits in limits(), trace in trace()) {
        let clock = clock();
        let reversed: Vec<Limit> = limits.iter().rev().copied().collect();
        let (one, other) = (limiter(&limits, &clock), limiter(&reversed, &clock));
        for (gap, cost) in trace {
            clock.advance(Duration::from_micros(gap));
            let (a, b) = (one.check_cost("key", cost), other.check_cost("key", cost));
            prop_assert_eq!((format!("{a:?}"), a.reset()), (format!("{b:?}"), b.reset()));
        }
    }
}
