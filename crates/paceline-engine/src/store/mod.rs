//! Where usage is counted: in this process's memory, or in Redis with a copy in memory.
//!
//! Either store takes a claim all or nothing, and gives a [`Receipt`] with which the charge can be amended later.

mod amend;
mod counters;
mod memory;
#[cfg(feature = "redis")]
pub mod redis;

pub use amend::{OpenCharge, Receipt};
pub use counters::{Counters, Permit, Taken};
pub use memory::{Memory, SHARDS, Saved};
