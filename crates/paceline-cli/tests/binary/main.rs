//! The real binary, end to end, against servers on loopback.

mod adapters;
mod admin_api;
mod backlog;
mod charges;
mod commands;
mod dashboard;
mod decide;
#[cfg(target_os = "linux")]
mod disk;
mod docs;
mod enforce;
mod faults;
mod harness;
mod http2;
mod idempotency;
mod keys;
mod lifecycle;
#[cfg(target_os = "linux")]
mod limits;
mod nodes;
mod operate;
mod outages;
mod pace;
mod proxy;
mod queue;
mod renames;
mod rows;
mod sandbox;
mod schema;
mod send;
mod shadow;
mod stored;
mod tls;
