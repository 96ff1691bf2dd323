//! Starting and stopping.
//!
//! The thread that calls this runs the admin listener, the sandbox and the signals. Requests have threads of their own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use http::Uri;
use paceline::Policy;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::listener::Workers;
use crate::node::Node;
use crate::options::{Destination, Options};
use crate::state::{Folder, Saver};
use crate::upstream::Target;
use crate::{admin, sandbox, tls};

/// A running gateway.
pub struct Gateway {
    /// Where it can be reached.
    pub started: Started,
    node: Arc<Node>,
    workers: Workers,
    saver: Saver,
    signals: [Signal; 2],
    drain_delay: Duration,
    /// Held, and so locked, to the end.
    _folder: Folder,
}

/// The addresses of a gateway, with the ports that the system chose.
#[derive(Debug)]
pub struct Started {
    /// The main listener's URL.
    pub url: String,
    /// The admin listener's address.
    pub admin: SocketAddr,
    /// The upstream's URL.
    pub upstream: Uri,
}

impl Gateway {
    /// Opens the state folder and the ports, and begins to serve.
    pub async fn start(policy: Policy, options: Options) -> Result<Self> {
        // Each proxied request holds two descriptors, and the usual soft limit is 1,024.
        _ = rlimit::increase_nofile_limit(u64::MAX);
        let signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        let acceptor = policy.tls.as_ref().map(tls::acceptor).transpose()?;
        let folder = Folder::lock(&options.state)?;
        let (main, admin) = (bind(options.listen, "--listen")?, bind(options.admin, "--admin")?);

        let node = Node::new(policy);
        let saver = Saver::start(&folder, node.enforcer.counters.clone())?;
        let upstream = match options.destination {
            Destination::Url(url) => url,
            Destination::Sandbox => sandbox::start(node.clone()).await?,
        };
        let target = Arc::new(Target::new(&upstream, &node.policy.load().upstream)?);
        let scheme = if acceptor.is_some() { "https" } else { "http" };
        let started =
            Started { url: format!("{scheme}://{}", main.local_addr()?), admin: admin.local_addr()?, upstream };

        let workers = Workers::start(&node, &target, main.into_std()?, acceptor, options.threads)?;
        tokio::spawn(admin::serve(admin, node.clone()));
        node.ready.store(true, Relaxed);
        Ok(Self { started, node, workers, saver, signals, drain_delay: options.drain_delay, _folder: folder })
    }

    /// Serves until SIGTERM or SIGINT, then finishes what is in flight and saves. A second signal skips the waiting.
    pub async fn run(mut self) -> Result<()> {
        stop_signal(&mut self.signals).await;
        tracing::info!("stopping: finishing the requests in flight");
        self.node.ready.store(false, Relaxed);
        let drain = async {
            tokio::time::sleep(self.drain_delay).await;
            let deadline = self.node.policy.load().server.shutdown_timeout.into();
            if tokio::time::timeout(deadline, self.workers.drain()).await.is_err() {
                tracing::warn!("some requests outlasted [server] shutdown_timeout, and are cut off");
            }
        };
        tokio::select! {
            () = drain => {}
            () = stop_signal(&mut self.signals) => {}
        }
        self.workers.stop();
        self.saver.finish()
    }
}

async fn stop_signal([terminate, interrupt]: &mut [Signal; 2]) {
    tokio::select! {
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
}

fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(4_096)
    };
    listen().with_context(|| format!("cannot listen on {address} (choose another address with {flag})"))
}
