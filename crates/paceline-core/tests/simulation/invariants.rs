//! A randomised test of the invariants that must hold for any callers, limits and upstream.

use paceline_core::time::Span;

use crate::call::Call;
use crate::upstream::{ModelUpstream, SECOND, UpstreamAlgorithm};
use crate::world::{World, peak_count};

const CALLS: usize = 80;

fn random_call(random: &mut fastrand::Rng) -> Call {
    // A quarter of the calls start together at time zero.
    let at = random.u64(..4) * random.u64(..2 * SECOND);
    let mut call = Call::at(at, &format!("/?a={}", random.u8(..3)));
    if random.u8(..10) == 0 {
        call.hangs_up_after = Some(random.u64(..SECOND));
    }
    call.account = random.choice(["acme", "globex"]).unwrap();
    call.retry_policy.urgency = random.u8(2..5);
    call.retry_policy.retries.unknown = random.bool();
    call.waiting(random.choice([0, 2, 100_000]).unwrap())
}

#[test]
fn no_overrun_no_repeat_no_waiter_lost_and_no_permit_leaked() {
    for seed in 0..3_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let quantity = random.u64(2..40);
        let seconds = random.u64(1..4);
        let shared_rate = random.u64(10..60);
        let (algorithm, upstream_algorithm) = random
            .choice([
                ("token_bucket", UpstreamAlgorithm::Bucket),
                ("fixed_window", UpstreamAlgorithm::Fixed(0)),
                ("sliding_window", UpstreamAlgorithm::Sliding),
            ])
            .unwrap();
        let max_in_flight = random.choice([2, 4_096]).unwrap();
        let max_held = random.choice([10, 10_000]).unwrap();
        let mut world = World::new(&format!(
            "upstream = {{ max_in_flight = {max_in_flight}, max_held = {max_held} }}\n\
             quotas.own = {{ per = ['a'], limits = [{{ rate = '{quantity}/{seconds}s', algorithm = '{algorithm}' }}] }}\n\
             quotas.all = {{ per = [], limits = [{{ rate = '{shared_rate}/s', algorithm = 'sliding_window' }}, {{ in_flight = 9 }}] }}\n\
             routes.'/*'.pace = ['own', 'all']"
        ));
        let policy_is_accurate = random.u8(..3) > 0;
        let real_quantity = if policy_is_accurate { quantity } else { quantity / 2 };
        let mut model = ModelUpstream::new(upstream_algorithm, real_quantity, seconds);
        model.sends_headers = random.bool();
        world.model = Some(model);
        world.latency = random.u64(1_000..300_000);
        world.jitter = random.u64(..3_000);
        world.loss_percent = random.choice([0, 10]).unwrap();
        world.random = random.fork();
        let world = world.run((0..CALLS).map(|_| random_call(&mut random)));

        let load = world.scheduler.load();
        assert_eq!(load.waiting, 0, "seed {seed}: a waiter is left");
        assert_eq!(load.in_flight, 0, "seed {seed}: a grant is left");
        assert_eq!(load.scopes, 0, "seed {seed}: a scope is left");
        assert!(world.peak_in_flight <= max_in_flight.min(9), "seed {seed}: too many were in flight");
        assert!(
            peak_count(&world.sends(), SECOND) <= shared_rate as usize,
            "seed {seed}: the shared quota was overrun"
        );
        if policy_is_accurate {
            assert_eq!(world.throttles, 0, "seed {seed}: an accurate policy was throttled");
        }
        for call in &world.calls {
            let max_wait = call.retry_policy.max_wait;
            let ended_at = call.ended_at.unwrap_or_else(|| panic!("seed {seed}: a waiter is lost"));
            if !call.retry_policy.retries.unknown {
                assert!(call.accepted <= 1, "seed {seed}: a POST was repeated");
            }
            assert!(call.sent.iter().all(|&at| at <= ended_at), "seed {seed}: a call was sent after it ended");
            if let Some(first_sent) = call.sent.first() {
                let waited = Span(first_sent - call.at);
                assert!(waited <= max_wait + Span::millis(2), "seed {seed}: a call was sent after its deadline");
            }
            if max_wait > Span::secs(2) && max_held > CALLS {
                assert!(call.refusal.is_none(), "seed {seed}: a waiter starved");
            }
        }
    }
}
