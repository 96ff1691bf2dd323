//! Holding requests until the upstream has room. The proxy, the reqwest middleware and the queue's drain all go
//! through one [`Course`] for each request.

mod course;
mod pacer;
mod turn;
mod turns;

pub use course::{Course, MAX_ERROR_BODY, terms, wants_plain_errors};
pub use pacer::{Call, NoTurn, Pacer, PacerBuilder, Tried};
pub use turn::Turn;
pub use turns::Turns;
#[cfg(feature = "redis")]
pub(crate) use turns::WeakTurns;
