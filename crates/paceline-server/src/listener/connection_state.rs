//! What a client's connection and the requests on it know about each other.

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use http::{HeaderValue, Version};
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;
use paceline_core::policy::Policy;
use paceline_engine::identity::KnownCaller;
use tokio::sync::mpsc;

use super::Worker;
use crate::wake_filter;

/// What the thread wants of a connection.
#[derive(Clone, Copy)]
pub(super) enum Shutdown {
    /// Answer what has been asked, then close.
    Graceful,
    Immediate,
}

pub(crate) struct ConnectionState {
    pub worker: Rc<Worker>,
    pub peer: IpAddr,
    pub peer_header: HeaderValue,
    known_caller: RefCell<(Weak<Policy>, KnownCaller)>,
    /// Seconds without progress.
    idle_seconds: Cell<u64>,
    /// Requests being worked on. They have time-outs of their own.
    busy: Cell<u32>,
    shutdown: Cell<Option<Shutdown>>,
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
            known_caller: RefCell::default(),
            idle_seconds: 0.into(),
            busy: 0.into(),
            shutdown: None.into(),
            waker: None.into(),
        })
    }

    pub fn is_tls(&self) -> bool {
        self.worker.tls.is_some()
    }

    /// Lends out the connection's last credential, which is forgotten when the policy changes.
    pub fn with_known_caller<R>(&self, policy: &Arc<Policy>, act: impl FnOnce(&mut KnownCaller) -> R) -> R {
        let (cached_policy, known) = &mut *self.known_caller.borrow_mut();
        if cached_policy.as_ptr() != Arc::as_ptr(policy) {
            (*cached_policy, *known) = (Arc::downgrade(policy), KnownCaller::default());
        }
        act(known)
    }

    /// Keeps the connection open for as long as the guard lives.
    pub fn busy(&self) -> BusyGuard<'_> {
        self.busy.update(|busy| busy + 1);
        BusyGuard(self)
    }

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

    /// Always polled from the connection's one task, so its waker is stored once.
    pub(super) fn poll_shutdown(&self, cx: &Context<'_>) -> Poll<Shutdown> {
        self.waker.set(self.waker.take().or_else(|| Some(cx.waker().clone())));
        self.shutdown.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for ConnectionState {
    fn drop(&mut self) {
        self.worker.node.connections.fetch_sub(1, Relaxed);
    }
}

pub(crate) struct BusyGuard<'l>(&'l ConnectionState);

impl Drop for BusyGuard<'_> {
    fn drop(&mut self) {
        self.0.busy.update(|busy| busy - 1);
        self.0.idle_seconds.set(0);
    }
}

/// A body whose movement counts as progress on a client's connection.
pub(crate) struct TrackedBody {
    source: FrameSource,
    connection_state: Option<Rc<ConnectionState>>,
    /// How many frames have passed, for an upload whose time-out they put off.
    frames: Option<Rc<Cell<u64>>>,
}

enum FrameSource {
    Http1(Incoming),
    Http2(Incoming),
    /// Another task reads the body, and hands its frames on.
    Relay(mpsc::Receiver<hyper::Result<Frame<Bytes>>>),
}

impl TrackedBody {
    pub fn new(body: Incoming, version: Version, connection_state: Option<&Rc<ConnectionState>>) -> Self {
        let source = if version < Version::HTTP_2 { FrameSource::Http1(body) } else { FrameSource::Http2(body) };
        Self { source, connection_state: connection_state.cloned(), frames: None }
    }

    pub fn relayed(frames: mpsc::Receiver<hyper::Result<Frame<Bytes>>>) -> Self {
        Self { source: FrameSource::Relay(frames), connection_state: None, frames: None }
    }

    fn incoming(&self) -> Option<&Incoming> {
        match &self.source {
            FrameSource::Http1(body) | FrameSource::Http2(body) => Some(body),
            FrameSource::Relay(_) => None,
        }
    }

    pub fn count_frames(&mut self) -> Rc<Cell<u64>> {
        self.frames.get_or_insert_default().clone()
    }
}

impl Body for TrackedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = std::task::ready!(match &mut self.source {
            FrameSource::Http1(body) => wake_filter::poll_frame(body, cx),
            FrameSource::Http2(body) => Pin::new(body).poll_frame(cx),
            FrameSource::Relay(frames) => frames.poll_recv(cx),
        });
        if let Some(connection_state) = &self.connection_state {
            connection_state.idle_seconds.set(0);
        }
        if let Some(frames) = &self.frames {
            frames.update(|frames| frames + 1);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.incoming().is_some_and(Incoming::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.incoming().map(Incoming::size_hint).unwrap_or_default()
    }
}
