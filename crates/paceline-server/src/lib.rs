//! The gateway: listeners, the pipeline that each request travels, the upstream's connections, and the state folder.
//!
//! This crate serves the `paceline` command, and its API changes with it.

mod admin;
mod listener;
mod metrics;
mod node;
mod options;
mod pipeline;
mod provider;
mod rekey;
mod reload;
mod run;
mod sandbox;
mod shared_stores;
mod state;
mod subject;
mod threads;
mod tls;
mod transport;
mod upstream;
mod verify;
mod wake_filter;
mod write_batch;

pub use options::{Destination, Mode, Options, PolicySource, QueueUrl};
pub use paceline_queue::Secret;
pub use run::{Gateway, Started};
