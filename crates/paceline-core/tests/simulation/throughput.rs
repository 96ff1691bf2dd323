//! Using all of a limit, whether it is known or not.

use crate::upstream::{ModelUpstream, SECOND, UpstreamAlgorithm};
use crate::world::{Call, UpstreamResponse, World, peak_count};
use crate::{URI, burst};

#[test]
fn a_known_limit_is_filled_without_a_429() {
    for (algorithm, kind) in [
        ("token_bucket", UpstreamAlgorithm::Bucket),
        ("fixed_window", UpstreamAlgorithm::Fixed(123_456)),
        ("sliding_window", UpstreamAlgorithm::Sliding),
    ] {
        for (rate, latency) in [(20, 5_000), (80, 500_000), (1_000, 5_000), (5_000, 500_000)] {
            let mut world = World::with_limits(&format!("{{ rate = '{rate}/s', algorithm = '{algorithm}' }}"));
            (world.model, world.latency) = (Some(ModelUpstream::new(kind, rate, 1).with_headers()), latency);
            world.workers = Some(rate as usize);
            let world = world.run(burst(rate as usize * 6));
            assert_eq!((world.throttles, world.failures()), (0, 0), "{algorithm} {rate}");
            assert!(world.rate() >= 0.985 * rate as f64, "{algorithm} {rate}: {}", world.rate());
        }
    }
}

#[test]
fn a_slow_sliding_window_is_filled_though_its_headers_say_that_nothing_is_left() {
    let mut world = World::with_limits("{ rate = '100/min', algorithm = 'sliding_window' }");
    (world.model, world.workers) =
        (Some(ModelUpstream::new(UpstreamAlgorithm::Sliding, 100, 60).with_headers()), Some(8));
    let world = world.run(burst(500));
    assert!(world.throttles == 0 && world.rate() * 60.0 > 97.0, "{}", world.rate() * 60.0);
}

#[test]
fn a_wrong_or_unstated_limit_is_found_and_nothing_is_lost() {
    for seed in 0..10 {
        for kind in [UpstreamAlgorithm::Bucket, UpstreamAlgorithm::Fixed(0), UpstreamAlgorithm::Sliding] {
            for (limits, real, latency) in
                [("{ rate = '80/s' }", 40, 50_000), ("{ rate = '1000/s' }", 500, 5_000), ("", 40, 50_000)]
            {
                let mut world = World::with_limits(limits);
                (world.model, world.latency, world.workers) =
                    (Some(ModelUpstream::new(kind, real, 1)), latency, Some(64));
                world.random.seed(seed);
                let world = world.run(burst(real as usize * 30));
                let figures =
                    format!("{kind:?} {limits} seed {seed}: {:.1}/s, {} throttles", world.rate(), world.throttles);
                assert_eq!(world.failures(), 0, "{figures}");
                assert!(world.rate() >= 0.85 * real as f64, "{figures}");
                if seed == 0 {
                    println!("{figures}");
                }
                // With no limit to start from, the first 64 all go at once.
                assert!(
                    world.throttles <= 20 + real as usize / 4 + if limits.is_empty() { 64 } else { 10 },
                    "{figures}"
                );
            }
        }
    }
}

#[test]
fn after_a_throttle_and_1000_successes_the_rate_is_back() {
    let mut world = World::with_limits("{ rate = '80/s' }").answering([UpstreamResponse::new(429, &[])]);
    world.workers = Some(16);
    let sends = world.run(burst(1_400)).sends("");
    assert!(peak_count(&sends[..100], SECOND) < 65, "it slows first");
    assert!(sends[1_400] - sends[1_004] <= 5 * SECOND);
}

#[test]
fn concurrency_falls_when_that_is_what_the_upstream_limits() {
    for seed in 0..50 {
        let mut world = World::with_limits("");
        (world.model, world.latency) = (Some(ModelUpstream::new(UpstreamAlgorithm::InFlight, 10, 1)), 200_000);
        world.random.seed(seed);
        assert_eq!(world.run(burst(100)).failures(), 0, "seed {seed}");
    }
}

#[test]
fn a_window_is_spread_evenly_after_idling_or_a_stall() {
    let mut world = World::with_limits("{ rate = '5/5s', algorithm = 'sliding_window' }");
    world.model = Some(ModelUpstream::new(UpstreamAlgorithm::Sliding, 5, 5));
    let world = world.run(burst(1).chain(std::iter::repeat_n(Call::at(6 * SECOND, URI), 6)));
    assert_eq!((world.throttles, peak_count(&world.sends(""), 900_000)), (0, 1));

    let mut world = World::with_limits("{ rate = '60/s' }");
    world.stall = (2 * SECOND, 5 * SECOND);
    let sends = world.run(burst(600)).sends("");
    assert!(sends.len() == 600 && peak_count(&sends, SECOND) == 60 && peak_count(&sends, 100_000) <= 8);
}

#[test]
fn a_slow_bucket_uses_half_its_burst() {
    let sends = World::with_limits("{ rate = '60/min' }").run(burst(40)).sends("");
    assert_eq!(sends.iter().filter(|&&at| at == 0).count(), 30);
}

#[test]
fn a_fixed_window_takes_its_boundary_from_the_upstream() {
    let mut world = World::with_limits("{ rate = '100/min', algorithm = 'fixed_window' }");
    (world.model, world.workers) =
        (Some(ModelUpstream::new(UpstreamAlgorithm::Fixed(20 * SECOND), 100, 60).with_headers()), Some(10));
    let world = world.run(burst(400).map(|call| call.waiting(90)));
    assert_eq!((world.throttles, world.failures()), (0, 0));
    assert!((140 * SECOND..200 * SECOND).contains(world.sends("").last().unwrap()), "{:?}", world.sends(""));
}
