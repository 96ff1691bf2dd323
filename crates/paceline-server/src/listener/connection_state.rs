//! This module holds the state that a client's connection shares with its requests and its worker.
//!
//! The state implements the idle timeout without a timer for each connection. The worker ticks every connection once a
//! second, requests and bodies reset the count, and a connection is never closed as idle while a request is in
//! progress.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use http::HeaderValue;
use paceline_core::policy::Policy;
use paceline_engine::identity::CredentialCache;

use super::Worker;

/// How the worker wants a connection to close.
#[derive(Clone, Copy)]
pub(super) enum Shutdown {
    /// The connection finishes the requests in progress, and then closes.
    Graceful,
    /// The connection closes at once.
    Immediate,
}

/// The state of one client connection, which counts towards `max_connections` for as long as the state lives.
pub(crate) struct ConnectionState {
    pub worker: Rc<Worker>,
    pub peer: IpAddr,
    /// The peer's address, formatted once for `X-Forwarded-For`.
    pub peer_header: HeaderValue,
    /// The connection's latest caller, and the policy under which that caller was identified.
    credential_cache: RefCell<(Weak<Policy>, CredentialCache)>,
    /// The seconds since the connection last made progress.
    idle_seconds: Cell<u64>,
    /// The number of requests in progress, which have timeouts of their own.
    busy: Cell<u32>,
    /// A request to shut down that the connection's task has not yet seen.
    shutdown: Cell<Option<Shutdown>>,
    /// The waker of the connection's task.
    waker: Cell<Option<Waker>>,
}

impl ConnectionState {
    pub(super) fn new(worker: Rc<Worker>, peer: IpAddr) -> Rc<Self> {
        worker.node.connections.fetch_add(1, Relaxed);
        let peer = peer.to_canonical();
        Rc::new(Self {
            worker,
            peer,
            peer_header: peer.to_string().try_into().expect("an address is valid in a header"),
            credential_cache: RefCell::default(),
            idle_seconds: 0.into(),
            busy: 0.into(),
            shutdown: None.into(),
            waker: None.into(),
        })
    }

    pub fn is_tls(&self) -> bool {
        self.worker.tls.is_some()
    }

    /// Gives `act` the connection's cached caller. The cache is cleared when the policy changes.
    pub fn with_credential_cache<R>(&self, policy: &Arc<Policy>, act: impl FnOnce(&mut CredentialCache) -> R) -> R {
        let (cached_policy, known) = &mut *self.credential_cache.borrow_mut();
        if cached_policy.as_ptr() != Arc::as_ptr(policy) {
            *cached_policy = Arc::downgrade(policy);
            *known = CredentialCache::default();
        }
        act(known)
    }

    /// Suspends the idle timeout for as long as the guard lives.
    pub fn busy(&self) -> BusyGuard<'_> {
        self.busy.update(|busy| busy + 1);
        BusyGuard(self)
    }

    /// Restarts the idle timeout.
    pub(super) fn note_progress(&self) {
        self.idle_seconds.set(0);
    }

    /// Counts one second, and closes the connection if it has been idle for more than `timeout` seconds.
    pub(super) fn tick(&self, timeout: u64) {
        self.idle_seconds.update(|seconds| if self.busy.get() > 0 { 0 } else { seconds + 1 });
        if self.idle_seconds.get() > timeout {
            self.request_shutdown(Shutdown::Immediate);
        }
    }

    pub(super) fn shut_down_gracefully(&self) {
        self.request_shutdown(Shutdown::Graceful);
    }

    fn request_shutdown(&self, shutdown: Shutdown) {
        self.shutdown.set(Some(shutdown));
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// Takes a pending request to shut down. Only the connection's task polls this, so a stored waker is never stale.
    pub(super) fn poll_shutdown(&self, cx: &Context<'_>) -> Poll<Shutdown> {
        let waker = self.waker.take().unwrap_or_else(|| cx.waker().clone());
        self.waker.set(Some(waker));
        self.shutdown.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for ConnectionState {
    fn drop(&mut self) {
        self.worker.node.connections.fetch_sub(1, Relaxed);
    }
}

/// Marks a request as in progress on a connection.
pub(crate) struct BusyGuard<'l>(&'l ConnectionState);

impl Drop for BusyGuard<'_> {
    fn drop(&mut self) {
        self.0.busy.update(|busy| busy - 1);
        self.0.note_progress();
    }
}
