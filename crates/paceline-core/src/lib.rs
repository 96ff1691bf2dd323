//! The decisions behind paceline. Nothing here does I/O, reads a clock or draws a random number: time, seeds and
//! the environment are arguments, so every behaviour can be tested on a virtual clock.
//!
//! A request is [`classify`]-ed under a [`policy`] into a [`claim`]. Counters take the claim against their
//! [`limit`]s and give a [`decision`], which [`headers`] and [`problem`] put into words. On the way out,
//! [`schedule`] says when a request may go, and [`judge`] what its answer means.
//!
//! Programs should depend on the `paceline` crate, which adds clocks, storage and middleware. This crate's API
//! serves that one, and changes with it.

pub mod claim;
pub mod classify;
pub mod decision;
pub mod headers;
pub mod judge;
pub mod limit;
pub mod plans;
pub mod policy;
pub mod problem;
pub mod schedule;
pub mod time;
