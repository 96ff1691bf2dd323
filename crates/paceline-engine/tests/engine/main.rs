//! The engine and its stores, on a virtual clock.

mod bounds;
mod stores;

use std::time::{Duration, UNIX_EPOCH};

use paceline_engine::Clock;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3_600);

/// A clock at the top of an hour.
fn clock() -> Clock {
    Clock::manual(UNIX_EPOCH + 500_000 * HOUR)
}
