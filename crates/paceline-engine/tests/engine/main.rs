//! Tests of the engine and its counter stores. They run on a manual clock, so their results do not depend on timing.

mod bounds;
mod stores;

use std::time::{Duration, UNIX_EPOCH};

use paceline_engine::Clock;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3_600);

/// Returns a manual clock at the top of an hour, where every fixed window of up to an hour begins.
fn clock() -> Clock {
    Clock::manual(UNIX_EPOCH + 500_000 * HOUR)
}
