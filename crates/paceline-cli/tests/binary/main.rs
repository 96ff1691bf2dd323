//! The real binary, end to end, against servers on loopback.

mod commands;
mod dashboard;
mod decide;
mod docs;
mod enforce;
mod faults;
mod harness;
mod http2;
mod idempotency;
mod lifecycle;
#[cfg(target_os = "linux")]
mod limits;
mod nodes;
mod operate;
mod pace;
mod proxy;
mod queue;
mod sandbox;
mod schema;
mod send;
mod shadow;
mod stored;
mod tls;
