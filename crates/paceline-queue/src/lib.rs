//! Keeps messages safe, and drains them at the pacer's rate.
//!
//! One rule gives "never twice": a message is committed as `sending` before a byte of it is written, and only an
//! operator can send it again once it is `unknown`. One rule gives "never lost": a request is answered only after its
//! message is committed.
//!
//! | Term | Meaning |
//! |---|---|
//! | Sender | The value that a route's rate is counted by, such as a business phone number. |
//! | Lane | The messages of one account and one sender, on one route. Its id is a fingerprint of the three. |
//! | Drain | The tasks that deliver stored messages, one task for each lane. |
//! | Front | The messages of a lane that may be sent now, most urgent first. Urgency 0 is the most urgent. |
//! | Held | Waiting behind an earlier message that has the same ordering key, such as the same recipient. |
//! | Deferred | Waiting until a known time, after a throttle or a failed attempt. |
//! | Parked | Waiting for no known time, because the message's credential is refused or its route is gone. |
//! | Pause, throttle | An operator pauses lanes. The upstream throttles a quota's key. |
//! | Unknown | The request was written and no answer came, so the upstream may or may not have acted on it. |
//!
//! This crate serves the `paceline` command, and its API changes with it.

pub mod api;
mod businesses;
pub mod drain;
pub mod message;
mod queue;
pub mod reconcile;
pub mod rekey;
pub mod renames;
mod seal;
pub mod settings;
pub mod store;

pub use queue::{Queue, Submission};
pub use seal::Secret;
