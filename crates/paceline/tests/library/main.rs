//! These tests exercise the library through its public API, on a manual clock wherever they can.

mod enforcing;
mod layers;
mod model;
mod pacing;
mod redis_support;
mod reservations;
mod shared_limiter;
mod shared_pacer;

use std::time::{Duration, UNIX_EPOCH};

use paceline::{Clock, Limit, Limiter};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3_600);
/// A period so long that a test on the real clock is unlikely to cross the end of a fixed window.
const YEAR: Duration = Duration::from_secs(366 * 86_400);

/// Creates a manual clock at the top of an hour.
fn clock() -> Clock {
    Clock::manual(UNIX_EPOCH + 500_000 * HOUR)
}

fn limiter(limits: &[Limit], clock: &Clock) -> Limiter {
    limits.iter().fold(Limiter::builder(), |builder, limit| builder.limit(*limit)).clock(clock.clone()).build().unwrap()
}
