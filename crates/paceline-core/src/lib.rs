//! This crate holds paceline's decision logic, in the sans-I/O style. It does no I/O, reads no clock and draws no random
//! numbers. Time, seeds and the environment are arguments, so every behaviour can be tested on a virtual clock.
//!
//! The modules are layers. Each module uses only the modules above it in this table, and a test enforces the order.
//!
//! | Module | Covers |
//! |---|---|
//! | [`time`] | Durations, and instants on the monotonic and the wall clock. |
//! | [`limit`] | The algorithms, and the counter of one limit for one key. |
//! | [`problem`] | paceline's own errors, and their bodies. |
//! | [`request`] | How to read a path, a JSON body, a credential, an address and a phone number. |
//! | [`answer`] | How to recognise an answer, and to read a request's true cost from it. |
//! | [`claim`] | What a request asks of the counters. |
//! | [`decision`] | Whether a claim fits. |
//! | [`headers`] | The rate-limit headers, in both directions. |
//! | [`plans`] | The plans that are assigned at run time. |
//! | [`policy`] | The policy file. |
//! | [`classify`] | How a policy turns a request into a claim. |
//! | [`judge`] | What the result of an attempt means. |
//! | [`schedule`] | When a paced request may go. |
//!
//! Programs should depend on the `paceline` crate, which adds clocks, storage and middleware. This crate's API
//! exists to serve `paceline`, and is not stable.

pub mod answer;
pub mod claim;
pub mod classify;
pub mod decision;
pub mod headers;
pub mod judge;
pub mod limit;
pub mod plans;
pub mod policy;
pub mod problem;
pub mod request;
pub mod schedule;
pub mod time;
