//! These tests give the limiter the inputs that rate limiters are known to get wrong: window boundaries, rounding,
//! clock changes, overflow and contention.

use std::time::{Duration, UNIX_EPOCH};

use http::HeaderMap;
use paceline::{Dialect, Limit, Limiter, Verdict};

use crate::{HOUR, SECOND, clock, limiter};

const MILLISECOND: Duration = Duration::from_millis(1);

/// The limits of YCloud's management API.
fn management() -> [Limit; 2] {
    [Limit::token_bucket(200, SECOND), Limit::fixed_window(10_000, HOUR)]
}

/// Makes `calls` checks of one key, and counts the admitted checks.
fn admitted(limiter: &Limiter, calls: usize) -> usize {
    (0..calls).filter(|_| limiter.check("key").is_admitted()).count()
}

/// Writes the verdict's headers into a response that has the `upstream` headers, and returns the sorted header lines.
fn headers(verdict: &Verdict, upstream: &[(&'static str, &str)]) -> String {
    let mut headers: HeaderMap =
        upstream.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())).collect();
    verdict.write_headers(&mut headers);
    let mut lines: Vec<String> =
        headers.iter().map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap())).collect();
    lines.sort();
    lines.concat()
}

#[test]
fn a_retry_after_of_less_than_a_second_is_rounded_up() {
    let fast = limiter(&management(), &clock());
    assert_eq!(admitted(&fast, 200), 200);
    assert!(headers(&fast.check("key"), &[]).contains("retry-after: 1\n"));
}

#[test]
fn waiting_for_retry_after_is_enough() {
    let clock = clock();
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
    for second in 1..=49 {
        clock.advance(SECOND);
        assert_eq!(admitted(&limiter, 1_000), 200, "second {second}");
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
        assert_eq!(passed, expected, "{rate} a second");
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
        let work = || {
            let admitted = (0..2_000).map(|_| limiter.check("key")).filter(Verdict::is_admitted);
            admitted.filter_map(|verdict| verdict.remaining()).collect::<Vec<_>>()
        };
        let threads: Vec<_> = (0..8).map(|_| scope.spawn(work)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..5_000));
}

#[test]
fn a_request_is_in_flight_until_its_verdict_is_dropped() {
    let limiter = limiter(&[Limit::in_flight(3), Limit::fixed_window(9, HOUR)], &clock());
    let two_units = limiter.check_cost("key", 2);
    let one_unit = limiter.check("key");
    assert!(two_units.is_admitted());
    assert!(one_unit.is_admitted());
    assert!(!limiter.check("key").is_admitted());
    drop(two_units);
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
fn only_the_tighter_of_our_headers_and_the_upstreams_is_sent() {
    let limiter = limiter(&[Limit::fixed_window(10, HOUR)], &clock());
    let verdict = limiter.check("key");
    assert_eq!(headers(&verdict, &[("x-ratelimit-remaining", "3")]), "x-ratelimit-remaining: 3\n");
    assert_eq!(headers(&verdict, &[("x-ratelimit-remaining", "30"), ("ratelimit", "a;r=40")]), headers(&verdict, &[]));
}

#[test]
fn a_policys_quota_brings_its_formats_and_plans() {
    let policy = paceline::parse_policy("preset = 'ycloud'\nassign.sender.'+15550100001' = 'high_throughput'").unwrap();
    let limiter = Limiter::from_policy(policy, "whatsapp_direct").unwrap();
    assert_eq!(limiter.check("1 555 010 0001").remaining(), Some(999));
    assert_eq!(limiter.check("+15550100002").remaining(), Some(79));
}
