//! The real binary, end to end, against servers on loopback.

mod commands;
mod enforce;
mod faults;
mod harness;
mod idempotency;
mod lifecycle;
mod pace;
mod proxy;
mod queue;
mod sandbox;
mod send;
mod tls;
