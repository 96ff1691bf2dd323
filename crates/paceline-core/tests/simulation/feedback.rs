//! Tests that the scheduler obeys the upstream's throttles and rate-limit headers, and retries only what is safe.

use paceline_core::judge::Outcome;
use paceline_core::time::Span;

use crate::call::Call;
use crate::upstream::{ModelUpstream, SECOND, UpstreamAlgorithm, UpstreamResponse};
use crate::world::{World, peak_count};
use crate::{URI, burst};

/// Three quotas of different widths: one for a sender, one for a sender and a recipient, and one for everything.
const NESTED_QUOTAS: &str = "
quotas.number = { per = ['a'], limits = [{ rate = '80/s' }], throttled_by = { json = '/code', values = [130429] } }
quotas.pair = { per = ['a', 'b'], limits = [], throttled_by = { json = '/code', values = ['131056'], pause = '6s' } }
quotas.hour = { per = [], limits = [{ rate = '9000/h', algorithm = 'fixed_window' }] }
routes.'/*'.pace = ['number', 'pair', 'hour']";

#[test]
fn retry_after_is_a_minimum_that_nothing_shortens() {
    let headers = [("retry-after", "1800"), ("ratelimit-remaining", "0"), ("ratelimit-reset", "1")];
    let calls = [Call::at(0, URI).waiting(3_600), Call::at(SECOND, URI), Call::at(SECOND, "/?a=2")];
    let world = World::with_limits("{ rate = '80/s' }").answering([UpstreamResponse::new(429, &headers)]).run(calls);
    let [patient, impatient, other_key] = &world.calls[..] else { unreachable!() };
    assert!(patient.succeeded());
    assert!(patient.sent[1] > 1_800 * SECOND);
    assert_eq!(other_key.sent, [SECOND]);
    assert_eq!(impatient.ended_at, Some(SECOND));
    assert_eq!(impatient.outcome, Some(Outcome::NotSent));
    assert_eq!(impatient.refusal.as_ref().unwrap().retry_after.ceil_secs(), 1_800);
}

#[test]
fn after_the_longest_pause_one_probe_goes_before_the_other_requests() {
    const MAX_PAUSE: u64 = 6 * 3_600 * SECOND;
    let throttle = || UpstreamResponse::new(429, &[("retry-after", "999999999")]);
    let calls = (0..20).map(|number| Call::at(number * SECOND, URI).waiting(86_400));
    let mut world = World::with_limits("{ rate = '80/s' }").answering([throttle(), throttle()]);
    world.latency = SECOND / 2;
    let world = world.run(calls);
    let pauses_before_send: Vec<u64> = world.sends().iter().map(|at| at / MAX_PAUSE).collect();
    assert_eq!(pauses_before_send[..2], [0, 1]);
    assert_eq!(pauses_before_send[2..], [2; 18]);
    assert_eq!(world.failures(), 2, "only the two throttled calls fail");
}

#[test]
fn waiters_that_cannot_outlast_a_pause_are_refused_when_it_begins() {
    let throttle = UpstreamResponse::new(429, &[("retry-after", "100")]);
    let world = World::with_limits("{ rate = '10/s' }").answering([throttle]).run(burst(20));
    for (index, call) in world.calls.iter().enumerate() {
        assert!(call.ended_at.unwrap() < 10_000, "call {index} ended at {:?}", call.ended_at);
    }
}

#[test]
fn retry_after_on_a_success_delays_the_next_and_resends_nothing() {
    let world = World::with_limits("").answering([UpstreamResponse::new(200, &[("retry-after", "2")])]);
    let world = world.run([Call::at(0, URI), Call::at(100_000, URI)]);
    assert_eq!(world.calls[0].sent, [0]);
    assert!(world.calls[1].sent[0] > 2 * SECOND);
}

#[test]
fn absurd_headers_cause_no_instant_retry_and_lift_no_limit() {
    let huge = "999999999999999999999999999999";
    let values =
        ["", "0", "-5", "abc", "1e309", "0.0000001", "1", "999999999999999", huge, "1;w=999999999999999", "999999;w=1"];
    let names = [
        "retry-after",
        "ratelimit-limit",
        "ratelimit-remaining",
        "ratelimit-reset",
        "ratelimit-policy",
        "x-ratelimit-reset",
    ];
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::with_limits("{ rate = '10/s' }, { rate = '30/h', algorithm = 'fixed_window' }");
        world.script = Box::new(move |_, _| {
            let mut headers = Vec::new();
            for _ in 0..4 {
                let name = random.choice(names).unwrap();
                let value = values[random.usize(..values.len())];
                headers.push((name, value));
            }
            Some(UpstreamResponse::new(random.choice([200, 429]).unwrap(), &headers))
        });
        let world = world.run(burst(100));
        let sends = world.sends();
        assert!(peak_count(&sends, SECOND) <= 10, "seed {seed}: the limit for a second was lifted");
        assert!(sends.len() <= 60, "seed {seed}: the limit for an hour was lifted");
        for call in &world.calls {
            let backs_off = call.sent.windows(2).all(|pair| pair[1] - pair[0] >= 50_000);
            assert!(backs_off, "seed {seed}: a call was sent at {:?}", call.sent);
        }
    }
}

#[test]
fn retries_are_paced_too() {
    let mut world = World::with_limits("{ rate = '1/s' }");
    world.script = Box::new(|count, _| (count % 3 == 1).then(|| UpstreamResponse::new(429, &[])));
    world.workers = Some(2);
    let world = world.run(burst(8).map(|call| call.waiting(600)));
    assert_eq!(world.failures(), 0);
    assert_eq!(peak_count(&world.sends(), SECOND), 1);
}

#[test]
fn a_throttle_pauses_its_own_scope_only() {
    let same_pair = "/?a=1&b=1";
    let same_number = "/?a=1&b=2";
    let other_number = "/?a=2&b=1";
    let retry_after = ("retry-after", "7");
    let hour_is_spent = [
        retry_after,
        ("ratelimit-limit", "9000"),
        ("ratelimit-remaining", "0"),
        ("ratelimit-policy", "80;w=1;scope=number, 9000;w=3600;scope=hour"),
    ];
    for (throttle, expected) in [
        (UpstreamResponse::new(429, &[]).with_body(r#"{"code":131056}"#), vec![same_pair]),
        (UpstreamResponse::new(400, &[retry_after]).with_body(r#"{"code":"130429"}"#), vec![same_pair, same_number]),
        (UpstreamResponse::new(500, &[retry_after]).with_body(r#"{"code":130429}"#), vec![same_pair, same_number]),
        (UpstreamResponse::new(429, &hour_is_spent), vec![same_pair, same_number, other_number]),
    ] {
        let case = format!("{} {}", throttle.status, throttle.body);
        let later = [same_pair, same_number, other_number].map(|uri| Call::at(SECOND, uri));
        let calls = [Call::at(0, same_pair)].into_iter().chain(later);
        let world = World::new(NESTED_QUOTAS).answering([throttle]).run(calls);
        let paused = world.calls[1..].iter().filter(|call| call.sent[0] >= 6 * SECOND);
        let paused_uris: Vec<&str> = paused.map(|call| call.uri.as_str()).collect();
        assert_eq!(paused_uris, expected, "{case}");
        assert_eq!(world.failures(), 0, "{case}");
    }
}

#[test]
fn no_more_than_remaining_is_sent_before_reset() {
    let five_left = UpstreamResponse::new(200, &[("x-ratelimit-remaining", "5"), ("x-ratelimit-reset", "8")]);
    let world = World::with_limits("{ rate = '100/s' }").answering([five_left]).run(burst(10));
    assert_eq!(world.sends().iter().filter(|&&at| at < 8 * SECOND).count(), 6);
    assert_eq!(world.failures(), 0);
}

#[test]
fn with_no_policy_the_headers_are_enough() {
    let mut world = World::with_limits("");
    world.model = Some(ModelUpstream::new(UpstreamAlgorithm::Fixed(0), 100, 5).with_headers());
    world.workers = Some(32);
    let world = world.run(burst(1_000));
    assert_eq!(world.throttles, 0);
    assert_eq!(world.failures(), 0);
    assert!(*world.sends().last().unwrap() < 50 * SECOND);
}

/// Returns a world whose first response says that under 1% of a long window is left.
fn world_with_a_low_budget() -> World {
    let headers = [("ratelimit-limit", "10000"), ("ratelimit-remaining", "99"), ("ratelimit-reset", "200")];
    World::with_limits("{ rate = '200/s' }").answering([UpstreamResponse::new(200, &headers)])
}

#[test]
fn the_last_of_a_long_window_is_rationed() {
    let mut world = world_with_a_low_budget();
    world.workers = Some(1);
    let sends = world.run(burst(50)).sends();
    assert_eq!(peak_count(&sends, 1_900_000), 1);
}

#[test]
fn rationing_makes_no_request_miss_its_deadline() {
    let later = (0..90).map(|call| Call::at(SECOND, URI).waiting(if call == 89 { 2 } else { 30 }));
    let world = world_with_a_low_budget().run(burst(1).chain(later));
    assert_eq!(world.failures(), 0);
}

#[test]
fn an_advertised_limit_lowers_the_rate_and_never_raises_it() {
    for (policy, expected) in [("20;w=1", 20), ("\"api\";q=20;w=1", 20), ("500;w=1", 80)] {
        let mut world = World::with_limits("{ rate = '80/s' }");
        world.script = Box::new(move |_, _| Some(UpstreamResponse::new(200, &[("ratelimit-policy", policy)])));
        let sends = world.run(burst(200)).sends();
        assert_eq!(peak_count(&sends, SECOND), expected, "{policy}");
    }
}

#[test]
fn what_is_retried_depends_on_what_happened() {
    let not_sent = [("paceline-outcome", "not-sent")];
    let unknown = [("paceline-outcome", "unknown")];
    for (response, post_attempts, idempotent_attempts, outcome) in [
        (UpstreamResponse::new(500, &[]), 1, 5, Outcome::Unknown),
        (UpstreamResponse::new(429, &unknown), 1, 5, Outcome::Unknown),
        (UpstreamResponse::new(429, &[]), 5, 5, Outcome::Refused),
        (UpstreamResponse::new(502, &not_sent), 5, 5, Outcome::NotSent),
        (UpstreamResponse::new(400, &not_sent), 1, 1, Outcome::NotSent),
        (UpstreamResponse::new(404, &[]), 1, 1, Outcome::Refused),
        (UpstreamResponse::new(302, &[]), 1, 1, Outcome::Succeeded),
    ] {
        let case = format!("{} {:?}", response.status, response.headers);
        let mut idempotent = Call::at(0, "/?a=2");
        idempotent.retry_policy.retries.unknown = true;
        let world = World::with_limits("").answering(vec![response; 10]).run([Call::at(0, URI), idempotent]);
        let [post, idempotent] = &world.calls[..] else { unreachable!() };
        assert_eq!(post.sent.len(), post_attempts, "{case}");
        assert_eq!(idempotent.sent.len(), idempotent_attempts, "{case}");
        assert_eq!(post.outcome, Some(outcome), "{case}");
        assert_eq!(idempotent.outcome, Some(outcome), "{case}");
    }
}

#[test]
fn a_throttle_is_not_retried_if_the_retry_policy_forbids_it() {
    let mut call = Call::at(0, URI);
    call.retry_policy.retries.throttled = false;
    call.retry_policy.max_wait = Span::FOREVER;
    let world = World::with_limits("").answering([UpstreamResponse::new(429, &[])]).run([call]);
    assert_eq!(world.calls[0].sent.len(), 1);
}

#[test]
fn a_throttle_delays_costly_requests_by_seconds_and_not_by_a_second_for_each_unit() {
    for limits in ["[{ rate = '30000/min', algorithm = 'fixed_window' }]", "[]"] {
        let policy = format!("quotas.q = {{ per = [], limits = {limits}, cost = 1000 }}\nroutes.'/*'.pace = ['q']");
        let calls = (0..3).map(|number| Call::at(number * SECOND, URI).waiting(5));
        let world = World::new(&policy).answering([UpstreamResponse::new(429, &[])]).run(calls);
        assert_eq!(world.failures(), 0, "{limits}");
    }
}

#[test]
fn a_request_that_the_reduced_rate_would_keep_too_long_is_refused_at_once_with_the_true_wait() {
    let calls = [Call::at(0, URI).waiting(30), Call::at(10 * SECOND, URI).waiting(30)];
    let world = World::with_limits("{ rate = '1000/day' }").answering([UpstreamResponse::new(429, &[])]).run(calls);
    assert_eq!(world.calls[1].ended_at, Some(10 * SECOND));
    assert!(world.calls[1].refusal.as_ref().unwrap().retry_after > Span::secs(100));
}
