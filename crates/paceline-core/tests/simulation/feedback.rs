//! Obeying the upstream.

use paceline_core::judge::Outcome;
use paceline_core::time::Span;

use crate::upstream::{ModelUpstream, SECOND, UpstreamAlgorithm};
use crate::world::{Call, UpstreamResponse, World, peak_count};
use crate::{URI, burst};

const NESTED_QUOTAS: &str = "
quotas.number = { per = ['a'], limits = [{ rate = '80/s' }], throttled_by = { json = '/code', values = [130429] } }
quotas.pair = { per = ['a', 'b'], limits = [], throttled_by = { json = '/code', values = ['131056'], pause = '6s' } }
quotas.hour = { per = [], limits = [{ rate = '9000/h', algorithm = 'fixed_window' }] }
routes.'/*'.pace = ['number', 'pair', 'hour']";

#[test]
fn retry_after_is_a_minimum_that_nothing_shortens() {
    let throttle =
        UpstreamResponse::new(429, &[("retry-after", "1800"), ("ratelimit-remaining", "0"), ("ratelimit-reset", "1")]);
    let calls = [Call::at(0, URI).waiting(3_600), Call::at(SECOND, URI), Call::at(SECOND, "/?a=2")];
    let world = World::with_limits("{ rate = '80/s' }").answering([throttle]).run(calls);
    let [patient, hasty, other] = &world.calls[..] else { unreachable!() };
    assert!(patient.succeeded() && patient.sent[1] > 1_800 * SECOND && other.sent == [SECOND]);
    assert_eq!(
        (hasty.ended, hasty.refusal.as_ref().unwrap().retry_after.ceil_secs()),
        (Some((SECOND, Outcome::NotSent)), 1_800)
    );
}

#[test]
fn after_the_longest_pause_one_request_asks_before_the_others_go() {
    const SIX_HOURS: u64 = 6 * 3_600 * SECOND;
    let throttle = || UpstreamResponse::new(429, &[("retry-after", "999999999")]);
    let calls = (0..20).map(|number| Call::at(number * SECOND, URI).waiting(86_400));
    let mut world = World::with_limits("{ rate = '80/s' }").answering([throttle(), throttle()]);
    world.latency = SECOND / 2;
    let world = world.run(calls);
    let periods: Vec<u64> = world.sends("/").iter().map(|at| at / SIX_HOURS).collect();
    assert_eq!((&periods[..2], &periods[2..]), (&[0, 1][..], &[2; 18][..]));
    assert_eq!(world.failures(), 2, "only those that were throttled, whose callers get the upstream's answer");
}

#[test]
fn those_who_cannot_outlast_a_pause_are_told_when_it_begins() {
    let world = World::with_limits("{ rate = '10/s' }")
        .answering([UpstreamResponse::new(429, &[("retry-after", "100")])])
        .run(burst(20));
    assert!(world.calls.iter().all(|call| call.ended.unwrap().0 < 10_000));
}

#[test]
fn retry_after_on_a_success_delays_the_next_and_resends_nothing() {
    let world = World::with_limits("").answering([UpstreamResponse::new(200, &[("retry-after", "2")])]);
    let world = world.run([Call::at(0, URI), Call::at(100_000, URI)]);
    assert!(world.calls[0].sent == [0] && world.calls[1].sent[0] > 2 * SECOND);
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
            let headers: Vec<_> = (0..4)
                .map(|_| (random.choice(names).unwrap(), values[random.usize(..values.len())].to_owned()))
                .collect();
            let headers: Vec<_> = headers.iter().map(|(name, value)| (*name, value.as_str())).collect();
            Some(UpstreamResponse::new(random.choice([200, 429]).unwrap(), &headers))
        });
        let world = world.run(burst(100));
        assert!(peak_count(&world.sends(""), SECOND) <= 10 && world.sends("").len() <= 60, "seed {seed}");
        assert!(
            world.calls.iter().all(|call| call.sent.windows(2).all(|pair| pair[1] - pair[0] >= 50_000)),
            "seed {seed}"
        );
    }
}

#[test]
fn retries_are_paced_too() {
    let mut world = World::with_limits("{ rate = '1/s' }");
    world.script = Box::new(|count, _| (count % 3 == 1).then(|| UpstreamResponse::new(429, &[])));
    world.workers = Some(2);
    let world = world.run(burst(8).map(|call| call.waiting(600)));
    assert_eq!((world.failures(), peak_count(&world.sends(""), SECOND)), (0, 1));
}

#[test]
fn a_throttle_pauses_its_own_scope_only() {
    let policy = ("ratelimit-policy", "80;w=1;scope=number, 9000;w=3600;scope=hour");
    let spent_hour = UpstreamResponse::new(
        429,
        &[("retry-after", "7"), ("ratelimit-limit", "9000"), ("ratelimit-remaining", "0"), policy],
    );
    for (answer, expected) in [
        (UpstreamResponse { body: r#"{"code":131056}"#, ..UpstreamResponse::new(429, &[]) }, [true, false, false]),
        (
            UpstreamResponse { body: r#"{"code":"130429"}"#, ..UpstreamResponse::new(400, &[("retry-after", "7")]) },
            [true, true, false],
        ),
        (
            UpstreamResponse { body: r#"{"code":130429}"#, ..UpstreamResponse::new(500, &[("retry-after", "7")]) },
            [true, true, false],
        ),
        (spent_hour, [true, true, true]),
    ] {
        let later = ["/?a=1&b=1", "/?a=1&b=2", "/?a=2&b=1"].map(|uri| Call::at(SECOND, uri));
        let world =
            World::new(NESTED_QUOTAS).answering([answer]).run([Call::at(0, "/?a=1&b=1")].into_iter().chain(later));
        assert_eq!([1, 2, 3].map(|call| world.calls[call].sent[0] >= 6 * SECOND), expected);
        assert_eq!(world.failures(), 0);
    }
}

#[test]
fn it_sends_no_more_than_remaining_before_reset() {
    let world = World::with_limits("{ rate = '100/s' }");
    let world = world
        .answering([UpstreamResponse::new(200, &[("x-ratelimit-remaining", "5"), ("x-ratelimit-reset", "8")])])
        .run(burst(10));
    assert_eq!(world.sends("").iter().filter(|&&at| at < 8 * SECOND).count(), 6);
    assert_eq!(world.failures(), 0);
}

#[test]
fn with_no_policy_the_headers_are_enough() {
    let mut world = World::with_limits("");
    (world.model, world.workers) =
        (Some(ModelUpstream::new(UpstreamAlgorithm::Fixed(0), 100, 5).with_headers()), Some(32));
    let world = world.run(burst(1_000));
    assert_eq!((world.throttles, world.failures()), (0, 0));
    assert!(*world.sends("").last().unwrap() < 50 * SECOND);
}

#[test]
fn the_last_of_a_long_window_is_eked_out_but_nobody_is_refused_for_it() {
    let nearly_spent = || {
        [UpstreamResponse::new(
            200,
            &[("ratelimit-limit", "10000"), ("ratelimit-remaining", "99"), ("ratelimit-reset", "200")],
        )]
    };
    let mut world = World::with_limits("{ rate = '200/s' }").answering(nearly_spent());
    world.workers = Some(1);
    assert_eq!(peak_count(&world.run(burst(50)).sends(""), 1_900_000), 1);

    let later = (0..90).map(|call| Call::at(SECOND, URI).waiting(if call == 89 { 2 } else { 30 }));
    let world = World::with_limits("{ rate = '200/s' }").answering(nearly_spent()).run(burst(1).chain(later));
    assert_eq!(world.failures(), 0);
}

#[test]
fn an_advertised_limit_lowers_the_rate_and_never_raises_it() {
    for (policy, expected) in [("20;w=1", 20), ("\"api\";q=20;w=1", 20), ("500;w=1", 80)] {
        let mut world = World::with_limits("{ rate = '80/s' }");
        world.script = Box::new(move |_, _| Some(UpstreamResponse::new(200, &[("ratelimit-policy", policy)])));
        assert_eq!(peak_count(&world.run(burst(200)).sends(""), SECOND), expected);
    }
}

#[test]
fn what_is_retried_depends_on_what_happened() {
    let not_sent = UpstreamResponse::new(502, &[("paceline-outcome", "not-sent")]);
    for (answer, attempts, outcome) in [
        (UpstreamResponse::new(500, &[]), [1, 5], Outcome::Unknown),
        (UpstreamResponse::new(429, &[("paceline-outcome", "unknown")]), [1, 5], Outcome::Unknown),
        (UpstreamResponse::new(429, &[]), [5, 5], Outcome::Refused),
        (not_sent, [5, 5], Outcome::NotSent),
        (UpstreamResponse::new(400, &[("paceline-outcome", "not-sent")]), [1, 1], Outcome::NotSent),
        (UpstreamResponse::new(404, &[]), [1, 1], Outcome::Refused),
        (UpstreamResponse::new(302, &[]), [1, 1], Outcome::Succeeded),
    ] {
        let mut get = Call::at(0, "/?a=2");
        get.retry_policy.retries.unknown = true;
        let world = World::with_limits("").answering(vec![answer; 10]).run([Call::at(0, URI), get]);
        assert_eq!([0, 1].map(|call| world.calls[call].sent.len()), attempts);
        assert!(world.calls.iter().all(|call| call.ended.unwrap().1 == outcome));
    }
    let mut wary = Call::at(0, URI);
    (wary.retry_policy.retries.throttled, wary.retry_policy.max_wait) = (false, Span::FOREVER);
    assert_eq!(World::with_limits("").answering([UpstreamResponse::new(429, &[])]).run([wary]).calls[0].sent.len(), 1);
}
