//! Holding requests until the upstream has room, and retrying those that may be retried.
//!
//! [`Turns`] is the core's scheduler with a clock, and a [`Turn`] is its reservation. A [`RetryState`] takes one request through
//! its turns. The gateway, the reqwest middleware, `Pacer` and the queue's drain all use that one driver.

mod retry_state;
mod turn;
mod turns;

pub use retry_state::{MAX_ERROR_BODY, NoReply, RetryState, Sender, retry_policy};
pub use turn::Turn;
pub use turns::Turns;
#[cfg(feature = "redis")]
pub(crate) use turns::WeakTurns;
