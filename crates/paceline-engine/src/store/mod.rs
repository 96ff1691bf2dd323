//! The stores that count usage: a table in this process's memory, and Redis for limits that several nodes share.
//!
//! A node that uses Redis keeps the table too, as a replica to decide from during an outage. Either store takes a claim
//! all or nothing, and returns a [`Receipt`] with which the charge can be amended later.

mod amend;
mod counters;
mod memory;
#[cfg(feature = "redis")]
pub mod redis;

pub use amend::{OpenCharge, Receipt};
pub use counters::{Counters, Permit, TakeResult};
pub use memory::{CounterTable, SHARDS, SavedKey};
