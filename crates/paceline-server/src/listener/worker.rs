//! One serving thread.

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

/// Where a thread's connections come from.
pub(super) enum ConnectionSource {
    Accept(std::net::TcpListener, Vec<mpsc::Sender<AcceptedConnection>>),
    Receive(mpsc::Receiver<AcceptedConnection>),
}

/// Requests count references to this, and not to the `Arc` that every thread would write to.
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

    /// The policy in force.
    pub fn policy(&self) -> Rc<LocalPolicy> {
        let (current, mut local) = (self.node.policy.load(), self.policy.borrow_mut());
        if !Arc::ptr_eq(&current, &local) {
            *local = LocalPolicy::new(current.clone());
        }
        local.clone()
    }

    /// Serves until `draining`, and then until the last connection has finished.
    pub(super) async fn serve(self: &Rc<Self>, source: ConnectionSource, draining: CancellationToken) {
        spawn_local(self.clone().close_stalled_connections());
        match source {
            ConnectionSource::Accept(listener, other_workers) => {
                _ = draining.run_until_cancelled(self.accept(listener, other_workers)).await
            }
            ConnectionSource::Receive(mut inbox) => {
                while let Some((stream, peer)) = inbox.recv().await {
                    _ = TcpStream::from_std(stream).map(|stream| self.spawn_connection(stream, peer));
                }
            }
        }
        self.connections
            .borrow()
            .iter()
            .filter_map(Weak::upgrade)
            .for_each(|connection_state| connection_state.shut_down_gracefully());
        while self.connections.borrow().iter().any(|connection_state| connection_state.strong_count() > 0) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    }

    async fn accept(
        self: &Rc<Self>,
        listener: std::net::TcpListener,
        other_workers: Vec<mpsc::Sender<AcceptedConnection>>,
    ) {
        let listener = TcpListener::from_std(listener).expect("it was a tokio listener before");
        let mut turns = other_workers.iter().map(Some).chain([None]).cycle();
        loop {
            match listener.accept().await {
                Ok(_) if self.node.connections.load(Relaxed) >= self.policy().server.max_connections => {}
                Ok((stream, peer)) => match turns.next().flatten().and_then(|other| other.try_reserve().ok()) {
                    Some(permit) => _ = stream.into_std().map(|stream| permit.send((stream, peer))),
                    None => self.spawn_connection(stream, peer),
                },
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    // Usually out of descriptors: trying again at once would only spin.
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

    /// One timer for all connections, in place of one for each request.
    async fn close_stalled_connections(self: Rc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            let timeout = self.policy().server.client_timeout.ceil_secs();
            self.connections.borrow_mut().retain(|connection_state| {
                connection_state.upgrade().map(|connection_state| connection_state.tick(timeout)).is_some()
            });
        }
    }
}
