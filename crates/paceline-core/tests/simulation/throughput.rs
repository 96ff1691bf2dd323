//! Tests that the scheduler uses nearly all of the upstream's limit, whether or not the policy states that limit.

use crate::call::Call;
use crate::upstream::{ModelUpstream, SECOND, UpstreamAlgorithm, UpstreamResponse};
use crate::world::{World, peak_count};
use crate::{URI, burst};

#[test]
fn a_known_limit_is_filled_without_a_429() {
    for (algorithm, upstream_algorithm) in [
        ("token_bucket", UpstreamAlgorithm::Bucket),
        ("fixed_window", UpstreamAlgorithm::Fixed(123_456)),
        ("sliding_window", UpstreamAlgorithm::Sliding),
    ] {
        for (rate, latency) in [(20, 5_000), (80, 500_000), (1_000, 5_000), (5_000, 500_000)] {
            let mut world = World::with_limits(&format!("{{ rate = '{rate}/s', algorithm = '{algorithm}' }}"));
            world.model = Some(ModelUpstream::new(upstream_algorithm, rate, 1).with_headers());
            world.latency = latency;
            world.workers = Some(rate as usize);
            let world = world.run(burst(rate as usize * 6));
            assert_eq!(world.throttles, 0, "{algorithm} {rate}");
            assert_eq!(world.failures(), 0, "{algorithm} {rate}");
            assert!(world.rate() >= 0.985 * rate as f64, "{algorithm} {rate}: {}", world.rate());
        }
    }
}

#[test]
fn a_slow_sliding_window_is_filled_though_its_headers_say_that_nothing_is_left() {
    let mut world = World::with_limits("{ rate = '100/min', algorithm = 'sliding_window' }");
    world.model = Some(ModelUpstream::new(UpstreamAlgorithm::Sliding, 100, 60).with_headers());
    world.workers = Some(8);
    let world = world.run(burst(500));
    assert_eq!(world.throttles, 0);
    let per_minute = world.rate() * 60.0;
    assert!(per_minute > 97.0, "{per_minute} a minute");
}

#[test]
fn a_wrong_or_unstated_limit_is_found_and_nothing_is_lost() {
    for seed in 0..10 {
        for algorithm in [UpstreamAlgorithm::Bucket, UpstreamAlgorithm::Fixed(0), UpstreamAlgorithm::Sliding] {
            for (limits, real_rate, latency) in
                [("{ rate = '80/s' }", 40, 50_000), ("{ rate = '1000/s' }", 500, 5_000), ("", 40, 50_000)]
            {
                let mut world = World::with_limits(limits);
                world.model = Some(ModelUpstream::new(algorithm, real_rate, 1));
                world.latency = latency;
                world.workers = Some(64);
                world.random.seed(seed);
                let world = world.run(burst(real_rate as usize * 30));
                let figures =
                    format!("{algorithm:?} {limits} seed {seed}: {:.1}/s, {} throttles", world.rate(), world.throttles);
                assert_eq!(world.failures(), 0, "{figures}");
                assert!(world.rate() >= 0.85 * real_rate as f64, "{figures}");
                if seed == 0 {
                    println!("{figures}");
                }
                // With no limit to start from, all 64 workers send their first request at once.
                let initial_throttles = if limits.is_empty() { 64 } else { 10 };
                assert!(world.throttles <= 20 + real_rate as usize / 4 + initial_throttles, "{figures}");
            }
        }
    }
}

#[test]
fn after_a_throttle_and_1000_successes_the_rate_is_back() {
    let mut world = World::with_limits("{ rate = '80/s' }").answering([UpstreamResponse::new(429, &[])]);
    world.workers = Some(16);
    let sends = world.run(burst(1_400)).sends();
    assert!(peak_count(&sends[..100], SECOND) < 65, "the rate falls after the throttle");
    assert!(sends[1_400] - sends[1_004] <= 5 * SECOND, "the rate recovers");
}

#[test]
fn concurrency_falls_when_that_is_what_the_upstream_limits() {
    for seed in 0..50 {
        let mut world = World::with_limits("");
        world.model = Some(ModelUpstream::new(UpstreamAlgorithm::InFlight, 10, 1));
        world.latency = 200_000;
        world.random.seed(seed);
        assert_eq!(world.run(burst(100)).failures(), 0, "seed {seed}");
    }
}

#[test]
fn a_window_is_spread_evenly_after_idling() {
    let mut world = World::with_limits("{ rate = '5/5s', algorithm = 'sliding_window' }");
    world.model = Some(ModelUpstream::new(UpstreamAlgorithm::Sliding, 5, 5));
    let after_idling = std::iter::repeat_n(Call::at(6 * SECOND, URI), 6);
    let world = world.run(burst(1).chain(after_idling));
    assert_eq!(world.throttles, 0);
    assert_eq!(peak_count(&world.sends(), 900_000), 1);
}

#[test]
fn a_window_is_spread_evenly_after_a_stall() {
    let mut world = World::with_limits("{ rate = '60/s' }");
    world.stall = 2 * SECOND..5 * SECOND;
    let sends = world.run(burst(600)).sends();
    assert_eq!(sends.len(), 600);
    assert_eq!(peak_count(&sends, SECOND), 60);
    assert!(peak_count(&sends, 100_000) <= 8);
}

#[test]
fn a_slow_bucket_uses_half_its_burst() {
    let sends = World::with_limits("{ rate = '60/min' }").run(burst(40)).sends();
    assert_eq!(sends.iter().filter(|&&at| at == 0).count(), 30);
}

#[test]
fn a_fixed_window_takes_its_boundary_from_the_upstream() {
    let mut world = World::with_limits("{ rate = '100/min', algorithm = 'fixed_window' }");
    world.model = Some(ModelUpstream::new(UpstreamAlgorithm::Fixed(20 * SECOND), 100, 60).with_headers());
    world.workers = Some(10);
    let world = world.run(burst(400).map(|call| call.waiting(90)));
    assert_eq!(world.throttles, 0);
    assert_eq!(world.failures(), 0);
    let sends = world.sends();
    assert!((140 * SECOND..200 * SECOND).contains(sends.last().unwrap()), "{sends:?}");
}
