//! Starts a gateway, and shuts it down gracefully.
//!
//! All saved state is restored before the first request is served. At shutdown the order is reversed: the threads stop
//! first, so that the last save includes every request.
//!
//! The calling thread runs the admin listener and the sandbox. Requests and the drain have threads of their own.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use http::Uri;
use paceline_core::policy::{Policy, Upstream};
use paceline_engine::{Clock, Engine};
use tokio::net::{TcpListener, TcpSocket};

use crate::node::Node;
use crate::options::{Destination, Options, PolicySource};
use crate::state::{SaveRequests, Saver, StateFolder};
use crate::threads::Threads;
use crate::upstream::Target;
use crate::{admin, listener, reload, sandbox, shared_stores, tls, transport};

/// A running gateway.
pub struct Gateway {
    /// The addresses at which the gateway can be reached.
    pub started: Started,
    node: Arc<Node>,
    target: Arc<Target>,
    threads: Threads,
    saver: Saver,
    drain_delay: Duration,
    /// The state folder, which stays locked until the gateway is dropped.
    _folder: StateFolder,
}

/// The addresses of a gateway, with the ports that the system chose.
#[derive(Debug)]
pub struct Started {
    /// The main listener's URL.
    pub url: String,
    /// The admin listener's address.
    pub admin: Option<SocketAddr>,
    /// The upstream's URL.
    pub upstream: Uri,
}

impl Gateway {
    /// Opens the state folder and the ports, and begins to serve. The queue accepts messages, but delivers none until
    /// [`Gateway::start_draining`] is called.
    pub async fn start(policy: Policy, options: Options) -> Result<Self> {
        // Each proxied request holds two descriptors, and the usual soft limit is 1,024.
        _ = rlimit::increase_nofile_limit(u64::MAX);
        let acceptor = policy.tls.as_ref().map(tls::acceptor).transpose()?;
        let folder = StateFolder::lock(&options.state)?;
        let main = bind(options.listen, "--listen")?;
        let admin = options.admin.map(|address| bind(address, "--admin")).transpose()?;

        let scheme = if acceptor.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}", main.local_addr()?);

        let counters = match &options.counters {
            Some(url) => Some(shared_stores::connect_counters(url, &policy).await?),
            None => None,
        };
        let queue = match options.queue {
            Some(url) => {
                let secret = options.secret.context("--queue needs a secret")?;
                shared_stores::open_queue(url, secret, &policy, &folder).await?
            }
            None => folder.open_queue(options.secret).await?,
        };
        if options.paused {
            queue.mark_restored().await?;
        }
        let (saves, save_receiver) = SaveRequests::new();
        let engine = Engine::new(&policy, Clock::default());
        let lookup_settings = Upstream { http2: false, ..policy.upstream.clone() };
        let lookup_target = match &policy.auth.lookup {
            Some(url) => Some(Arc::new(Target::new(url, &lookup_settings)?)),
            None => None,
        };
        let node = Arc::new(Node {
            lookup_target,
            policy: ArcSwap::from_pointee(policy),
            source: options.source,
            mode: options.mode,
            destination: options.destination.clone(),
            url: url.clone(),
            target: Default::default(),
            state_folder: options.state,
            engine,
            saves,
            queue,
            webhook_secret: options.webhook_secret,
            verifications: Default::default(),
            metrics: Default::default(),
            history: Default::default(),
            connections: 0.into(),
            buffered_bytes: 0.into(),
            ready: false.into(),
            saving_fails: false.into(),
            reloading: Default::default(),
            reload_failed: false.into(),
        });
        let saver = Saver::start(&folder, node.clone(), save_receiver)?;
        if let Some(store) = counters {
            shared_stores::share_counters(&node, store).await?;
        }
        node.clamp_stored_pauses().await?;
        let now = node.engine.now().wall;
        let renames = node.queue.plan_renames(&node.policy.load_full(), now).await?;
        // A full disk must not keep the queue from starting, and the next start or reload tries again.
        if let Err(error) = renames.apply(now).await {
            tracing::warn!(%error, "the names of the policy's accounts could not be stored");
        }
        for warning in node.check_lost_routes().await? {
            tracing::warn!("{warning}");
        }
        paceline_queue::drain::restore(&node.queue, &node.policy.load(), &node.engine).await?;
        let upstream = match options.destination {
            Destination::Url(url) => url,
            Destination::Sandbox => sandbox::start(node.clone()).await?,
            // Nothing can listen on port 0, and nothing is ever sent there.
            Destination::Nowhere => Uri::from_static("http://127.0.0.1:0"),
        };
        let target = Arc::new(Target::new(&upstream, &node.policy.load().upstream)?);
        _ = node.target.set(target.clone());
        let started = Started { url, admin: admin.as_ref().map(TcpListener::local_addr).transpose()?, upstream };
        if options.watch
            && let PolicySource::File(path) = &node.source
        {
            tokio::spawn(reload::watch(node.clone(), path.clone()));
        }

        let mut threads = Threads::default();
        listener::start(&mut threads, &node, &target, main.into_std()?, acceptor, options.threads)?;
        if let Some(listener) = admin {
            tokio::spawn(admin::serve(listener, node.clone(), options.admin_token));
        }
        node.ready.store(true, Relaxed);
        Ok(Self { started, node, target, threads, saver, drain_delay: options.drain_delay, _folder: folder })
    }

    /// Lets the queue store messages for an account whose credential the upstream has not seen.
    pub fn vouch_for(&self, account: &str) {
        self.node.engine.mark_proven(account);
    }

    /// Moves the stored messages of `account` to the account of `key`.
    pub async fn rekey(&self, account: &str, key: &str) -> Result<()> {
        let queue = &self.node.queue;
        let policy = self.node.policy.load_full();
        let replacement = queue.replacement(&policy, account, key).await?;
        queue.rekey(&policy, replacement, self.node.engine.now().wall).await?;
        Ok(())
    }

    /// Reloads the policy, and logs the result.
    pub async fn reload(&self) {
        _ = self.node.reload().await;
    }

    /// Begins to deliver the queue's messages.
    pub fn start_draining(&mut self) -> Result<()> {
        let node = self.node.clone();
        let target = self.target.clone();
        self.threads.spawn("paceline-drain", |finishing| transport::drain(node, target, finishing))
    }

    /// Lets the requests in flight finish, unless `hurry` completes first. Then stops the threads, and saves the state.
    pub async fn shut_down(self, hurry: impl Future) -> Result<()> {
        self.node.ready.store(false, Relaxed);
        let finish = async {
            tokio::time::sleep(self.drain_delay).await;
            let deadline = self.node.policy.load().server.shutdown_timeout.into();
            if tokio::time::timeout(deadline, self.threads.finish()).await.is_err() {
                tracing::warn!("some requests outlasted [server] shutdown_timeout, and are cut off");
            }
        };
        tokio::select! {
            () = finish => {}
            _ = hurry => {}
        }
        self.threads.stop();
        self.node.queue.store.close().await;
        if let Some(store) = self.node.engine.store.get() {
            // The other nodes should learn of this node's last pauses, plans and finished requests.
            _ = store.publish().await;
        }
        self.saver.finish()
    }
}

/// Listens on `address`. The error names `flag`, the option that sets the address.
fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // Accepted connections inherit `TCP_NODELAY` from the listener.
        socket.set_nodelay(true)?;
        socket.bind(address)?;
        socket.listen(4_096)
    };
    listen().with_context(|| format!("cannot listen on {address} (choose another address with {flag})"))
}
