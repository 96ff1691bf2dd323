//! The real binary, end to end, against servers on loopback.

mod commands;
mod dashboard;
mod decide;
mod docs;
mod enforce;
mod faults;
mod harness;
mod idempotency;
mod lifecycle;
mod nodes;
mod operate;
mod pace;
mod proxy;
mod queue;
mod sandbox;
mod send;
mod tls;
