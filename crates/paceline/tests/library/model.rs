//! These are model-based property tests. The reference model keeps every admitted request and applies each algorithm's
//! definition directly, so the model shares no arithmetic with the limiter.

use std::time::Duration;

use futures_util::FutureExt;
use paceline::{Algorithm, Call, Limit, Pacer};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::{SECOND, clock, limiter};

/// A request that the model has admitted.
struct Admitted {
    /// The time in microseconds.
    at: u64,
    cost: u64,
}

type History = [Admitted];

/// Whether `limit` admits `cost` more units at `now`, after the requests in `history`.
fn fits(limit: &Limit, history: &History, now: u64, cost: u64) -> bool {
    let quantity = u64::from(limit.quantity());
    let period = limit.period().as_micros() as u64;
    let used = |counts: &dyn Fn(u64) -> bool| {
        cost + history.iter().filter(|request| counts(request.at)).map(|request| request.cost).sum::<u64>()
    };
    match limit.algorithm() {
        Algorithm::FixedWindow => used(&|at| at / period == now / period) <= quantity,
        Algorithm::SlidingWindow => used(&|at| at + period > now) <= quantity,
        // Under a token bucket, no interval holds more than the burst plus the refill during that interval.
        _ => history.iter().map(|request| request.at).chain([now]).all(|start| {
            used(&|at| at >= start) * period <= u64::from(limit.burst()) * period + (now - start) * quantity
        }),
    }
}

/// Generates one to four limits, each with a different shape. A shape is one of three algorithms and of three periods.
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

/// Generates requests, each as the microseconds since the previous request and a cost.
fn trace() -> impl Strategy<Value = Vec<(u64, u32)>> {
    let gap = prop_oneof![Just(0), 0..400_000_u64, (0..5_u64).prop_map(|halves| halves * 500_000)];
    proptest::collection::vec((gap, 1..4_u32), 1..80)
}

/// One reservation in a trace.
#[derive(Debug)]
struct Step {
    /// The microseconds since the previous step.
    gap: u64,
    /// The units to reserve.
    cost: u32,
    /// An open reservation to settle, by its index, and its true cost.
    settlement: Option<(usize, u32)>,
}

fn settling_trace() -> impl Strategy<Value = Vec<Step>> {
    let gap = prop_oneof![Just(0), 0..700_000_u64];
    let settlement = proptest::option::weighted(0.7, (0..4_usize, prop_oneof![Just(0), 0..4_u32, 0..30_u32]));
    let step = (gap, 0..4_u32, settlement).prop_map(|(gap, cost, settlement)| Step { gap, cost, settlement });
    proptest::collection::vec(step, 1..60)
}

/// A token bucket as a queue of charges, in which the refill repays the oldest charge first. Amounts are [`scaled`].
#[derive(Default)]
struct BucketModel {
    owed: u64,
    /// The refill so far, whether there was anything to repay or not.
    refilled: u64,
    /// For each reservation, the value that `refilled` will have when the reservation's last unit is repaid.
    repaid_at: Vec<u64>,
}

impl BucketModel {
    fn pass(&mut self, limit: &Limit, micros: u64) {
        let refill = micros * u64::from(limit.quantity());
        self.owed = self.owed.saturating_sub(refill);
        self.refilled += refill;
    }

    fn reserve(&mut self, limit: &Limit, units: u32) {
        self.owed += scaled(limit, units);
        self.repaid_at.push(self.refilled + self.owed.next_multiple_of(limit.quantity().into()));
    }

    fn settle(&mut self, limit: &Limit, index: usize, reserved: u32, actual: u32) {
        let unpaid = self.repaid_at[index].saturating_sub(self.refilled);
        self.owed += scaled(limit, actual.saturating_sub(reserved));
        self.owed = self.owed.saturating_sub(scaled(limit, reserved.saturating_sub(actual)).min(unpaid));
    }
}

/// Multiplies `units` by the limit's period in microseconds, so that each microsecond's refill is a whole number.
fn scaled(limit: &Limit, units: u32) -> u64 {
    u64::from(units) * limit.period().as_micros() as u64
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(400) })]

    /// The model never sees a refusal, so agreement with the model also shows that a refusal changes nothing.
    #[test]
    fn decisions_waits_and_remainders_are_exact(limits in limits(), trace in trace()) {
        let clock = clock();
        let limiter = limiter(&limits, &clock);
        let mut history = Vec::new();
        let mut now = 0;
        for (gap, cost) in trace {
            clock.advance(Duration::from_micros(gap));
            now += gap;
            let all_fit =
                |history: &History, at, cost: u32| limits.iter().all(|limit| fits(limit, history, at, cost.into()));
            let verdict = limiter.check_cost("key", cost);
            prop_assert_eq!(verdict.is_admitted(), all_fit(&history, now, cost));
            if verdict.is_admitted() {
                history.push(Admitted { at: now, cost: cost.into() });
                let remaining = verdict.remaining().unwrap();
                prop_assert!(all_fit(&history, now, remaining));
                prop_assert!(!all_fit(&history, now, remaining + 1));
            }
            let wait = verdict.retry_after().as_micros() as u64;
            prop_assert!(all_fit(&history, now + wait, cost));
            if wait > 0 {
                prop_assert!(!all_fit(&history, now + wait - 1, cost));
            }
        }
    }

    /// For a window, the model settles a reservation by rewriting the cost in its history.
    #[test]
    fn a_reservation_is_settled_in_the_window_that_it_was_taken_from(limits in limits(), trace in settling_trace()) {
        let clock = clock();
        let limiter = limiter(&limits, &clock);
        let mut buckets: Vec<BucketModel> = limits.iter().map(|_| BucketModel::default()).collect();
        let mut history = Vec::new();
        let mut open = Vec::new();
        let mut now = 0;
        for Step { gap, cost, settlement } in trace {
            clock.advance(Duration::from_micros(gap));
            now += gap;
            for (limit, bucket) in limits.iter().zip(&mut buckets) {
                bucket.pass(limit, gap);
            }
            let has_room = limits.iter().zip(&buckets).all(|(limit, bucket)| match limit.algorithm() {
                Algorithm::TokenBucket => bucket.owed + scaled(limit, cost) <= scaled(limit, limit.burst()),
                _ => fits(limit, &history, now, cost.into()),
            });
            let reservation = limiter.reserve("key", cost);
            prop_assert_eq!(reservation.is_admitted(), has_room);
            if has_room {
                open.push((history.len(), reservation));
                history.push(Admitted { at: now, cost: cost.into() });
                for (limit, bucket) in limits.iter().zip(&mut buckets) {
                    bucket.reserve(limit, cost);
                }
            }
            if let Some((which, actual)) = settlement.filter(|_| !open.is_empty()) {
                let (index, reservation) = open.remove(which % open.len());
                let reserved = history[index].cost as u32;
                reservation.settle(actual);
                history[index].cost = actual.into();
                for (limit, bucket) in limits.iter().zip(&mut buckets) {
                    bucket.settle(limit, index, reserved, actual);
                }
            }
        }
    }

    /// The upstream counts each call at its true cost. A pacer keeps a margin for jitter, so the pacer may be stricter
    /// than the model, but never more lenient.
    #[test]
    fn a_pacer_keeps_to_the_true_costs_of_the_turns_that_it_gives(limits in limits(), trace in settling_trace()) {
        let clock = clock();
        let builder = limits.iter().fold(Pacer::builder(), |builder, limit| builder.limit(*limit));
        let pacer = builder.clock(clock.clone()).max_wait(Duration::ZERO).build().unwrap();
        let mut history = Vec::new();
        let mut now = 0;
        for Step { gap, cost, settlement } in trace {
            clock.advance(Duration::from_micros(gap));
            now += gap;
            let Some(Ok(turn)) = pacer.turn(Call::new("key").estimate(cost)).now_or_never() else { continue };
            for limit in &limits {
                prop_assert!(fits(limit, &history, now, cost.into()), "{}", limit);
            }
            let actual = settlement.map_or(cost, |(_, actual)| actual);
            turn.settle(actual);
            history.push(Admitted { at: now, cost: actual.into() });
        }
    }

    #[test]
    fn the_order_of_limits_does_not_matter(limits in limits(), trace in trace()) {
        let clock = clock();
        let reversed: Vec<Limit> = limits.iter().rev().copied().collect();
        let forward_limiter = limiter(&limits, &clock);
        let reversed_limiter = limiter(&reversed, &clock);
        for (gap, cost) in trace {
            clock.advance(Duration::from_micros(gap));
            let forward_verdict = forward_limiter.check_cost("key", cost);
            let reversed_verdict = reversed_limiter.check_cost("key", cost);
            prop_assert_eq!(format!("{forward_verdict:?}"), format!("{reversed_verdict:?}"));
            prop_assert_eq!(forward_verdict.reset(), reversed_verdict.reset());
        }
    }
}
