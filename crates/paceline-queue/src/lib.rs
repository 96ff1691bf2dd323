//! Keeps messages safe, and drains them at the pacer's rate.
//!
//! One rule gives "never twice": a message is committed as `sending` before a byte of it is written, and nothing but
//! an operator moves it back from `unknown`. One rule gives "never lost": it is answered only after it is committed.
//!
//! This crate serves the `paceline` command, and its API changes with it.

pub mod api;
mod businesses;
pub mod drain;
pub mod message;
mod queue;
pub mod reconcile;
pub mod rekey;
mod seal;
pub mod settings;
pub mod store;

pub use queue::{Queue, Submission};
pub use seal::Secret;
