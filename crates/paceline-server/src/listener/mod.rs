//! The main listener, and the threads that serve it.
//!
//! Each thread has a runtime, an upstream pool and connections of its own, so a request never crosses threads and
//! shares nothing with other threads but the counters.

mod connection;
mod connection_state;
mod worker;

use std::sync::Arc;

use anyhow::Result;
pub(crate) use connection_state::{ConnectionState, TrackedBody};
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;
use worker::ConnectionSource;
pub(crate) use worker::Worker;

use crate::node::Node;
use crate::threads::Threads;
use crate::upstream::Target;

/// Accepted connections on their way to another thread.
const HANDOVER_BACKLOG: usize = 1_024;

/// The first thread accepts, and deals connections out in turn: the kernel's own dealing is uneven.
pub(crate) fn start(
    threads: &mut Threads,
    node: &Arc<Node>,
    target: &Arc<Target>,
    listener: std::net::TcpListener,
    tls: Option<TlsAcceptor>,
    count: usize,
) -> Result<()> {
    let (other_workers, inboxes): (Vec<_>, Vec<_>) = (1..count).map(|_| mpsc::channel(HANDOVER_BACKLOG)).unzip();
    for source in [ConnectionSource::Accept(listener, other_workers)]
        .into_iter()
        .chain(inboxes.into_iter().map(ConnectionSource::Receive))
    {
        let (node, target, tls) = (node.clone(), target.clone(), tls.clone());
        threads.spawn("paceline-worker", async |finishing| {
            Worker::new(node, target, tls).serve(source, finishing).await
        })?;
    }
    Ok(())
}
