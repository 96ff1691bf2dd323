//! This module does client-side rate limiting: it holds requests until the upstream has capacity, and retries the
//! requests that are safe to retry.
//!
//! [`Turns`] runs the core's scheduler on a clock. A [`Turn`] is a permit for one attempt, and every attempt needs its
//! own turn. A [`RetryState`] drives one request through its attempts. The gateway, the reqwest middleware, `Pacer` and
//! the queue's drain all use that one retry driver.

mod retry_state;
mod turn;
mod turns;

pub use retry_state::{MAX_ERROR_BODY, NoReply, RetryState, Sender, retry_policy};
pub use turn::Turn;
pub use turns::Turns;
#[cfg(feature = "redis")]
pub(crate) use turns::WeakTurns;
