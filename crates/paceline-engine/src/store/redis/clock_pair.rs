//! Converts times between this node's clock and the store's clock.
//!
//! The nodes' clocks may disagree, so every time in Redis is on the Redis server's clock. A node converts by the offset
//! between two readings that were taken at about the same moment.

use paceline_core::time::{Mono, Now, Wall};

/// One moment on two clocks: `mono` is this node's monotonic clock, and `wall` is the store's clock.
#[derive(Clone, Copy, Default)]
pub(super) struct ClockPair(pub Now);

impl ClockPair {
    /// Converts a time on this node's clock to the store's clock.
    pub fn to_store(self, time: Mono) -> Wall {
        // Subtraction saturates, so at most one of the two differences is not zero.
        self.0.wall + (time - self.0.mono) - (self.0.mono - time)
    }

    /// Converts microseconds on the store's clock to this node's clock. Zero means "unset" on both clocks.
    pub fn to_local(self, time: u64) -> Mono {
        if time == 0 { Mono(0) } else { self.0.mono + (Wall(time) - self.0.wall) - (self.0.wall - Wall(time)) }
    }
}
