//! Inputs that limiters are known to get wrong.

use std::time::{Duration, UNIX_EPOCH};

use http::HeaderMap;
use paceline::{Dialect, Limit, Limiter, Verdict};

use crate::{HOUR, SECOND, clock, limiter};

const MILLISECOND: Duration = Duration::from_millis(1);

fn management() -> [Limit; 2] {
    [Limit::token_bucket(200, SECOND), Limit::fixed_window(10_000, HOUR)]
}

fn admitted(limiter: &Limiter, calls: usize) -> usize {
    (0..calls).filter(|_| limiter.check("key").is_admitted()).count()
}

/// The response's headers, sorted, starting from those of the upstream.
fn headers(verdict: &Verdict, upstream: &[(&'static str, &str)]) -> String {
    let mut headers: HeaderMap = upstream.iter().map(|(k, v)| (k.parse().unwrap(), v.parse().unwrap())).collect();
    verdict.write_headers(&mut headers);
    let mut lines: Vec<String> = headers.iter().map(|(k, v)| format!("{k}: {}\n", v.to_str().unwrap())).collect();
    lines.sort();
    lines.concat()
}

#[test]
fn retry_after_is_rounded_up_and_is_enough() {
    let clock = clock();
    let fast = limiter(&management(), &clock);
    assert_eq!(admitted(&fast, 200), 200);
    assert!(headers(&fast.check("key"), &[]).contains("retry-after: 1\n"));

    let slow = limiter(&["1/10s".parse().unwrap()], &clock);
    assert!(headers(&slow.check("key"), &[]).contains("retry-after: 10\n"), "also on the success");
    clock.advance(500 * MILLISECOND);
    assert!(headers(&slow.check("key"), &[]).contains("retry-after: 10\n"));
    clock.advance(10 * SECOND);
    assert!(slow.check("key").is_admitted());
}

#[test]
fn refusals_by_the_second_cost_the_hour_nothing_and_the_longest_wait_is_reported() {
    let clock = clock();
    let limiter = limiter(&management(), &clock);
    assert_eq!(admitted(&limiter, 1_000), 200);
    assert_eq!(limiter.check("key").limit().unwrap().quantity(), 200);
    for _ in 0..49 {
        clock.advance(SECOND);
        assert_eq!(admitted(&limiter, 1_000), 200);
    }
    assert_eq!(limiter.check("key").limit().unwrap().quantity(), 10_000);

    clock.advance(HOUR - 49 * SECOND - MILLISECOND);
    assert_eq!(admitted(&limiter, 200), 0);
    clock.advance(MILLISECOND);
    assert_eq!(admitted(&limiter, 200), 200);
}

#[test]
fn a_bucket_has_no_boundary_to_straddle() {
    let clock = clock();
    let limiter = limiter(&management()[..1], &clock);
    clock.advance(999 * MILLISECOND);
    let before = admitted(&limiter, 200);
    clock.advance(5 * MILLISECOND);
    assert_eq!(before + admitted(&limiter, 200), 201);
}

#[test]
fn a_steady_stream_gets_the_rate_and_is_never_locked_out() {
    for (rate, expected) in [(200, 12_000), (300, 12_199)] {
        let clock = clock();
        let limiter = limiter(&management()[..1], &clock);
        let mut passed = 0;
        for call in 1..=60 * rate {
            passed += admitted(&limiter, 1);
            clock.advance(Duration::from_micros(call * 1_000_000 / rate - (call - 1) * 1_000_000 / rate));
        }
        assert_eq!(passed, expected);
    }
}

#[test]
fn setting_the_clock_back_grants_nothing_and_stops_nothing() {
    let clock = clock();
    let limiter = limiter(&[Limit::token_bucket(2, SECOND), Limit::fixed_window(5, HOUR)], &clock);
    assert_eq!(admitted(&limiter, 9), 2);
    clock.set_date(UNIX_EPOCH + 499_999 * HOUR + HOUR / 2);
    for expected in [2, 1, 0] {
        clock.advance(SECOND);
        assert_eq!(admitted(&limiter, 9), expected);
    }
    clock.advance(HOUR - 4 * SECOND);
    assert_eq!(admitted(&limiter, 9), 0);
    clock.advance(SECOND);
    assert_eq!(limiter.check_cost("key", 2).limit().unwrap().quantity(), 2);
}

#[test]
fn ten_idle_years_fill_a_bucket_and_overflow_nothing() {
    let clock = clock();
    let limiter = limiter(&["1000000/s".parse().unwrap()], &clock);
    assert!(limiter.check_cost("key", 1_000_000).is_admitted());
    clock.advance(87_600 * HOUR);
    assert_eq!(limiter.check("key").remaining(), Some(999_999));
    assert!(!limiter.check_cost("other", u32::MAX).is_admitted());
}

#[test]
fn counts_are_exact_across_threads() {
    let limiter = limiter(&[Limit::token_bucket(9_000, HOUR), Limit::sliding_window(5_000, HOUR)], &clock());
    let mut seen: Vec<u32> = std::thread::scope(|scope| {
        let work =
            || (0..2_000).map(|_| limiter.check("key")).filter(Verdict::is_admitted).filter_map(|v| v.remaining());
        let threads: Vec<_> = (0..8).map(|_| scope.spawn(move || work().collect::<Vec<_>>())).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..5_000));
}

#[test]
fn a_request_is_in_flight_until_its_verdict_is_dropped() {
    let limiter = limiter(&[Limit::in_flight(3), Limit::fixed_window(9, HOUR)], &clock());
    let (two, one) = (limiter.check_cost("key", 2), limiter.check("key"));
    assert!(two.is_admitted() && one.is_admitted() && !limiter.check("key").is_admitted());
    drop(two);
    assert_eq!(admitted(&limiter, 100), 6);
}

#[test]
fn each_dialect_says_the_same() {
    let say = |dialect| {
        let limits = Limiter::builder().name("api").limit(management()[0]).limit(Limit::fixed_window(200, HOUR));
        headers(&limits.dialect(dialect).clock(clock()).build().unwrap().check("key"), &[])
    };
    assert_eq!(
        say(Dialect::Draft06),
        "ratelimit-limit: 200\nratelimit-policy: 200;w=3600;algorithm=fixed_window;level=key;scope=api\n\
         ratelimit-remaining: 199\nratelimit-reset: 3600\n"
    );
    assert_eq!(
        say(Dialect::Draft10),
        "ratelimit-policy: \"api.1s\";q=200;w=1, \"api.3600s\";q=200;w=3600\nratelimit: \"api.3600s\";r=199;t=3600\n"
    );
    assert_eq!(
        say(Dialect::XRateLimit),
        "x-ratelimit-limit: 200\nx-ratelimit-remaining: 199\nx-ratelimit-reset: 3600\n"
    );
}

#[test]
fn of_ours_and_the_upstreams_headers_only_the_tighter_set_goes_out() {
    let limiter = limiter(&[Limit::fixed_window(10, HOUR)], &clock());
    let verdict = limiter.check("key");
    assert_eq!(headers(&verdict, &[("x-ratelimit-remaining", "3")]), "x-ratelimit-remaining: 3\n");
    assert_eq!(headers(&verdict, &[("x-ratelimit-remaining", "30"), ("ratelimit", "a;r=40")]), headers(&verdict, &[]));
}

#[test]
fn a_policys_quota_brings_its_formats_and_plans() {
    let policy = paceline::parse_policy("preset = 'ycloud'\nassign.sender.'+15550100001' = 'high_throughput'").unwrap();
    let limiter = Limiter::from_policy(policy, "whatsapp_direct").unwrap();
    assert_eq!(["1 555 010 0001", "+15550100002"].map(|key| limiter.check(key).remaining()), [Some(999), Some(79)]);
}
