//! Tests how an upstream's rate-limit headers are read.

use http::HeaderMap;
use paceline_core::headers::Report;
use paceline_core::time::{Span, Wall};

/// Sun, 06 Nov 1994 08:49:37 GMT.
const THEN: Wall = Wall(784_111_777_000_000);

fn read_at(now: Wall, lines: &str) -> Report {
    let pairs = lines.lines().map(|line| line.split_once(':').unwrap());
    let headers: HeaderMap =
        pairs.map(|(name, value)| (name.parse().unwrap(), value.trim().parse().unwrap())).collect();
    Report::read(&headers, now)
}

#[test]
fn retry_after_in_all_its_forms() {
    for (value, expected) in [
        ("120", Some(Span::secs(120))),
        ("2.5", Some(Span::millis(2_500))),
        ("Sun, 06 Nov 1994 08:50:37 GMT", Some(Span::secs(60))),
        ("Sunday, 06-Nov-94 08:50:37 GMT", Some(Span::secs(60))),
        ("Sun Nov  6 08:50:37 1994", Some(Span::secs(60))),
        ("Sun, 06 Nov 1994 08:00:00 GMT", Some(Span::ZERO)),
        (&"9".repeat(400), Some(Wall(u64::MAX / 1_000) - THEN)),
        ("5\nRetry-After: 7", Some(Span::secs(7))),
        ("-5", None),
        ("abc", None),
        ("1e309", None),
        ("NaN", None),
        ("", None),
    ] {
        assert_eq!(read_at(THEN, &format!("Retry-After: {value}")).retry_after, expected, "{value}");
    }
}

#[test]
fn a_retry_after_date_is_measured_from_the_responses_date() {
    let by_their_clock = "Date: Sun, 06 Nov 1994 08:50:00 GMT\nRetry-After: Sun, 06 Nov 1994 08:50:37 GMT";
    assert_eq!(read_at(Wall(0), by_their_clock).retry_after, Some(Span::secs(37)));
}

#[test]
fn every_dialect_says_50_left_for_30_seconds() {
    let now = Wall(1_800_000_000_000_000);
    for lines in [
        "RateLimit-Limit: 100\nRateLimit-Remaining: 50\nRateLimit-Reset: 30\nRateLimit-Policy: 100;w=60;odd=?1",
        "RateLimit: limit=100, remaining=50, reset=30",
        "RateLimit-Policy: \"day\";q=100;w=60\nRateLimit: \"day\";r=50;t=30",
        "RateLimit-Policy: burst;q=5;w=1\nRateLimit-Policy: day;q=100;w=60\nRateLimit: day;a=50;w=30",
        "X-RateLimit-Limit: 100\nX-RateLimit-Remaining: 50\nX-RateLimit-Reset: 1800000030",
        "X-RateLimit-Limit: 100\nX-RateLimit-Remaining: 50\nX-RateLimit-Reset: 1800000030000",
        "X-RateLimit-Limit: 100\nX-RateLimit-Remaining: 50\nX-RateLimit-Reset: 1.5\nX-RateLimit-Reset-After: 30.0",
        "X-Rate-Limit-Limit: 100, 100;w=60\nX-Rate-Limit-Remaining: 50\nX-Rate-Limit-Reset: 30\nRateLimit-Policy: ;;",
    ] {
        let budgets = read_at(now, lines).budgets;
        assert_eq!(budgets.len(), 1, "{lines}");
        assert_eq!(budgets[0].quantity, Some(100), "{lines}");
        assert_eq!(budgets[0].remaining, 50, "{lines}");
        assert_eq!(budgets[0].reset, Some(Span::secs(30)), "{lines}");
    }
}

#[test]
fn malformed_and_cached_fields_say_nothing() {
    for lines in [
        "RateLimit-Remaining: -1",
        "RateLimit: \"day\";r=-1;t=5",
        "RateLimit-Policy: 0;w=1, 5;w=0, 5, 99999999999;w=1, b;q=9;w=1;qu=\"content-bytes\"",
        "Age: 3\nRetry-After: 5\nRateLimit-Remaining: 0",
    ] {
        assert_eq!(read_at(THEN, lines), Report::default(), "{lines}");
    }
}

#[test]
fn a_retry_after_of_a_thousand_million_or_more_is_a_time_since_the_epoch() {
    let now = Wall(0) + Span::secs(1_800_000_000);
    for (value, seconds) in [("1800000005", 5), ("1800000005000", 5), ("1000000000", 0), ("999999999", 999_999_999)] {
        assert_eq!(read_at(now, &format!("Retry-After: {value}")).retry_after, Some(Span::secs(seconds)), "{value}");
    }
}
