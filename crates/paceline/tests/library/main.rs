//! The library through its public API, on a virtual clock wherever time matters.

mod enforcing;
mod layers;
mod model;
mod pacing;
mod reservations;
mod shared_limiter;
mod shared_pacer;

use std::time::{Duration, UNIX_EPOCH};

use paceline::{Clock, Limit, Limiter};

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3_600);

/// A clock at the top of an hour.
fn clock() -> Clock {
    Clock::manual(UNIX_EPOCH + 500_000 * HOUR)
}

fn limiter(limits: &[Limit], clock: &Clock) -> Limiter {
    limits.iter().fold(Limiter::builder(), |builder, limit| builder.limit(*limit)).clock(clock.clone()).build().unwrap()
}
