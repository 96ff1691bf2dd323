//! What must hold for any callers, limits and upstream.

use paceline_core::time::Span;

use crate::upstream::{ModelUpstream, SECOND, UpstreamAlgorithm};
use crate::world::{Call, World, peak_count};

#[test]
fn no_overrun_no_repeat_no_waiter_lost_and_no_permit_leaked() {
    for seed in 0..3_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (quantity, seconds, shared) = (random.u64(2..40), random.u64(1..4), random.u64(10..60));
        let (algorithm, kind) = random
            .choice([
                ("token_bucket", UpstreamAlgorithm::Bucket),
                ("fixed_window", UpstreamAlgorithm::Fixed(0)),
                ("sliding_window", UpstreamAlgorithm::Sliding),
            ])
            .unwrap();
        let (max_in_flight, max_held) = (random.choice([2, 4_096]).unwrap(), random.choice([10, 10_000]).unwrap());
        let mut world = World::new(&format!(
            "upstream = {{ max_in_flight = {max_in_flight}, max_held = {max_held} }}\n\
             quotas.own = {{ per = ['a'], limits = [{{ rate = '{quantity}/{seconds}s', algorithm = '{algorithm}' }}] }}\n\
             quotas.all = {{ per = [], limits = [{{ rate = '{shared}/s', algorithm = 'sliding_window' }}, {{ in_flight = 9 }}] }}\n\
             routes.'/*'.pace = ['own', 'all']"
        ));
        let is_truthful = random.u8(..3) > 0;
        let mut model = ModelUpstream::new(kind, if is_truthful { quantity } else { quantity / 2 }, seconds);
        model.sends_headers = random.bool();
        (world.model, world.latency, world.jitter) = (Some(model), random.u64(1_000..300_000), random.u64(..3_000));
        (world.loss_percent, world.random) = (random.choice([0, 10]).unwrap(), random.fork());
        let call = |_| {
            let mut call = Call::at(random.u64(..4) * random.u64(..2 * SECOND), &format!("/?a={}", random.u8(..3)));
            call.hangs_up_after = (random.u8(..10) == 0).then(|| random.u64(..SECOND));
            call.account = random.choice(["acme", "globex"]).unwrap();
            (call.retry_policy.urgency, call.retry_policy.retries.unknown) = (random.u8(2..5), random.bool());
            call.waiting(random.choice([0, 2, 100_000]).unwrap())
        };
        let world = world.run((0..80).map(call));

        assert_eq!(world.scheduler.load(), (0, 0, 0), "seed {seed}: something is left");
        assert!(world.peak_in_flight <= max_in_flight.min(9), "seed {seed}");
        assert!(peak_count(&world.sends(""), SECOND) <= shared as usize, "seed {seed}");
        assert!(!is_truthful || world.throttles == 0, "seed {seed}: {} throttles", world.throttles);
        for call in &world.calls {
            let (ended, _) = call.ended.unwrap_or_else(|| panic!("seed {seed}: a waiter is lost"));
            assert!(call.accepted <= 1 || call.retry_policy.retries.unknown, "seed {seed}: a POST was repeated");
            assert!(call.sent.iter().all(|&at| at <= ended), "seed {seed}: it was sent after its end");
            assert!(
                call.sent.first().is_none_or(|at| Span(at - call.at) <= call.retry_policy.max_wait + Span::millis(2)),
                "seed {seed}"
            );
            let is_patient = call.retry_policy.max_wait > Span::secs(2) && max_held > 80;
            assert!(!is_patient || call.refusal.is_none(), "seed {seed}: a waiter starved");
        }
    }
}
