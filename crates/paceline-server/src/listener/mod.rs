//! This module serves the main listener with a thread-per-core design.
//!
//! Each worker thread has its own runtime, upstream pool and connections, so a request never moves between threads. The
//! workers share only the [`Node`], which holds the counters, the scheduler, the queue and the policy.

mod connection;
mod connection_state;
mod tracked_body;
mod worker;

use std::sync::Arc;

use anyhow::Result;
pub(crate) use connection_state::ConnectionState;
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;
pub(crate) use tracked_body::TrackedBody;
use worker::ConnectionSource;
pub(crate) use worker::Worker;

use crate::node::Node;
use crate::threads::Threads;
use crate::upstream::Target;

/// The most accepted connections that may wait for one worker to take them.
const HANDOVER_BACKLOG: usize = 1_024;

/// Starts `count` workers.
///
/// The first worker accepts every connection and distributes them round-robin, because the kernel distributes unevenly.
pub(crate) fn start(
    threads: &mut Threads,
    node: &Arc<Node>,
    target: &Arc<Target>,
    listener: std::net::TcpListener,
    tls: Option<TlsAcceptor>,
    count: usize,
) -> Result<()> {
    let (other_workers, inboxes): (Vec<_>, Vec<_>) = (1..count).map(|_| mpsc::channel(HANDOVER_BACKLOG)).unzip();
    let acceptor = ConnectionSource::Accept(listener, other_workers);
    let receivers = inboxes.into_iter().map(ConnectionSource::Receive);
    for source in [acceptor].into_iter().chain(receivers) {
        let node = node.clone();
        let target = target.clone();
        let tls = tls.clone();
        threads.spawn("paceline-worker", async |finishing| {
            Worker::new(node, target, tls).serve(source, finishing).await
        })?;
    }
    Ok(())
}
