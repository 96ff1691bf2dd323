//! A worker is one serving thread, with the state that its connections share.
//!
//! Only the worker's thread touches that state, so the state needs no locks and no atomic reference counts.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use paceline_core::policy::Policy;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use super::connection::{self, HttpBuilder};
use super::connection_state::ConnectionState;
use crate::metrics::Recorder;
use crate::node::Node;
use crate::pipeline::RefusalCache;
use crate::upstream::{Pool, Target};
use crate::wake_filter;
use crate::write_batch::BatchedStream;

type AcceptedConnection = (std::net::TcpStream, SocketAddr);

/// Where a worker's connections come from.
pub(super) enum ConnectionSource {
    /// The worker accepts connections, and shares them with the other workers through these channels.
    Accept(std::net::TcpListener, Vec<mpsc::Sender<AcceptedConnection>>),
    /// The worker receives connections from the accepting worker.
    Receive(mpsc::Receiver<AcceptedConnection>),
}

/// One worker's handle on the policy.
///
/// Requests clone an `Rc` of this handle, because cloning the policy's `Arc` would make all threads contend for its
/// count.
pub(crate) struct LocalPolicy {
    policy: Arc<Policy>,
    pub refusal_cache: RefusalCache,
}

impl LocalPolicy {
    fn new(policy: Arc<Policy>) -> Rc<Self> {
        Rc::new(Self { policy, refusal_cache: RefusalCache::default() })
    }
}

impl std::ops::Deref for LocalPolicy {
    type Target = Arc<Policy>;

    fn deref(&self) -> &Arc<Policy> {
        &self.policy
    }
}

pub(crate) struct Worker {
    pub node: Arc<Node>,
    pub pool: Rc<Pool>,
    /// The connections to the service that identifies callers, if the policy has such a look-up.
    pub lookup_pool: Option<Rc<Pool>>,
    pub recorder: Recorder,
    pub(super) tls: Option<TlsAcceptor>,
    pub(super) http: HttpBuilder,
    policy: RefCell<Rc<LocalPolicy>>,
    connections: RefCell<Vec<Weak<ConnectionState>>>,
}

impl Worker {
    pub(super) fn new(node: Arc<Node>, target: Arc<Target>, tls: Option<TlsAcceptor>) -> Rc<Self> {
        let policy = LocalPolicy::new(node.policy.load_full()).into();
        Rc::new(Self {
            lookup_pool: node.lookup_target.clone().map(Pool::new),
            recorder: node.metrics.recorder(),
            node,
            pool: Pool::new(target),
            tls,
            http: connection::http_builder(),
            policy,
            connections: RefCell::default(),
        })
    }

    /// Returns the current policy. The first call after a reload replaces the worker's handle.
    pub fn policy(&self) -> Rc<LocalPolicy> {
        let current = self.node.policy.load();
        let mut local = self.policy.borrow_mut();
        if !Arc::ptr_eq(&current, &local) {
            *local = LocalPolicy::new(current.clone());
        }
        local.clone()
    }

    /// Serves until `draining` is cancelled, and then waits for the open connections to finish.
    ///
    /// A receiving worker stops when the accepting worker does, because its channel then closes.
    pub(super) async fn serve(self: &Rc<Self>, source: ConnectionSource, draining: CancellationToken) {
        spawn_local(self.clone().close_stalled_connections());
        match source {
            ConnectionSource::Accept(listener, other_workers) => {
                draining.run_until_cancelled(self.accept(listener, other_workers)).await;
            }
            ConnectionSource::Receive(mut inbox) => {
                while let Some((stream, peer)) = inbox.recv().await {
                    if let Ok(stream) = TcpStream::from_std(stream) {
                        self.spawn_connection(stream, peer);
                    }
                }
            }
        }
        for connection_state in self.connections.borrow().iter().filter_map(Weak::upgrade) {
            connection_state.shut_down_gracefully();
        }
        while self.connections.borrow().iter().any(|connection_state| connection_state.strong_count() > 0) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    /// Accepts connections and distributes them round-robin. This worker keeps any that another has no capacity for.
    async fn accept(
        self: &Rc<Self>,
        listener: std::net::TcpListener,
        other_workers: Vec<mpsc::Sender<AcceptedConnection>>,
    ) {
        let listener = TcpListener::from_std(listener).expect("it was a tokio listener before");
        // `None` stands for this worker's own turn.
        let mut turns = other_workers.iter().map(Some).chain([None]).cycle();
        loop {
            match listener.accept().await {
                // Over the limit, the new connection is dropped, which closes it.
                Ok(_) if self.node.connections.load(Relaxed) >= self.policy().server.max_connections => {}
                Ok((stream, peer)) => match turns.next().flatten().and_then(|other| other.try_reserve().ok()) {
                    Some(permit) => {
                        if let Ok(stream) = stream.into_std() {
                            permit.send((stream, peer));
                        }
                    }
                    None => self.spawn_connection(stream, peer),
                },
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    // The usual cause is a lack of file descriptors, so an immediate retry would only spin.
                    tracing::warn!(%error, "cannot accept a connection");
                    tokio::time::sleep(Duration::from_millis(250)).await;
                }
            }
        }
    }

    fn spawn_connection(self: &Rc<Self>, stream: TcpStream, peer: SocketAddr) {
        let connection_state = ConnectionState::new(self.clone(), peer.ip());
        self.connections.borrow_mut().push(Rc::downgrade(&connection_state));
        spawn_local(wake_filter::filtered(|| connection::serve(BatchedStream::new(stream), connection_state)));
    }

    /// Ticks every connection's idle timeout once a second, and forgets the connections that have closed.
    async fn close_stalled_connections(self: Rc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let timeout = self.policy().server.client_timeout.ceil_secs();
            self.connections.borrow_mut().retain(|connection_state| {
                let Some(connection_state) = connection_state.upgrade() else { return false };
                connection_state.tick(timeout);
                true
            });
        }
    }
}
