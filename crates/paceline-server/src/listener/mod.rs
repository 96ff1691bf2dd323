//! The main listener, and the threads that serve it.
//!
//! Each thread has a runtime, an upstream pool and connections of its own, so a request never crosses threads and
//! shares nothing with other threads but the counters.

mod connection;
mod link;
mod worker;

use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result};
pub(crate) use link::{Link, Watched};
use tokio::sync::mpsc;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use worker::Intake;
pub(crate) use worker::Worker;

use crate::node::Node;
use crate::upstream::Target;

/// Accepted connections on their way to another thread.
const HANDOVER_BACKLOG: usize = 1_024;

pub(crate) struct Workers {
    threads: Vec<JoinHandle<()>>,
    draining: CancellationToken,
    stopping: CancellationToken,
    /// Closes when the last thread has no connection left.
    busy: mpsc::Receiver<()>,
}

impl Workers {
    /// The first thread accepts, and deals connections out in turn: the kernel's own dealing is uneven.
    pub fn start(
        node: &Arc<Node>,
        target: &Arc<Target>,
        listener: std::net::TcpListener,
        tls: Option<TlsAcceptor>,
        count: usize,
    ) -> Result<Self> {
        let (others, inboxes): (Vec<_>, Vec<_>) = (1..count).map(|_| mpsc::channel(HANDOVER_BACKLOG)).unzip();
        let intakes = [Intake::Accept(listener, others)].into_iter().chain(inboxes.into_iter().map(Intake::Receive));
        let (still_busy, busy) = mpsc::channel(1);
        let (draining, stopping) = (CancellationToken::new(), CancellationToken::new());
        let spawn = |intake| {
            let (node, target, tls, still_busy) = (node.clone(), target.clone(), tls.clone(), still_busy.clone());
            let (draining, stopping) = (draining.clone(), stopping.clone());
            std::thread::Builder::new().name("paceline-worker".into()).spawn(move || {
                let runtime =
                    tokio::runtime::Builder::new_current_thread().enable_all().build_local(Default::default());
                let runtime = runtime.expect("a thread can have a runtime");
                runtime.block_on(async {
                    let worker = Worker::new(node, target, tls);
                    stopping.run_until_cancelled(worker.serve(intake, draining)).await;
                    drop(still_busy);
                });
                // A name look-up that hangs must not hold up the exit.
                runtime.shutdown_background();
            })
        };
        let threads = intakes.map(spawn).collect::<Result<_, _>>().context("cannot start a thread")?;
        Ok(Self { threads, draining, stopping, busy })
    }

    /// Stops accepting, and waits for the connections to finish.
    pub async fn drain(&mut self) {
        self.draining.cancel();
        self.busy.recv().await;
    }

    /// Cuts off whatever is left.
    pub fn stop(self) {
        self.stopping.cancel();
        self.threads.into_iter().for_each(|thread| _ = thread.join());
    }
}
