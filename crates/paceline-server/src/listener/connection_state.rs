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
pub(super) enum Order {
    /// Answer what has been asked, then close.
    Finish,
    Close,
}

pub(crate) struct ConnectionState {
    pub worker: Rc<Worker>,
    pub peer: IpAddr,
    pub peer_header: HeaderValue,
    known: RefCell<(Weak<Policy>, KnownCaller)>,
    /// Seconds without progress.
    stalled_for: Cell<u64>,
    /// Requests being worked on. They have time-outs of their own.
    busy: Cell<u32>,
    order: Cell<Option<Order>>,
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
            known: RefCell::default(),
            stalled_for: 0.into(),
            busy: 0.into(),
            order: None.into(),
            waker: None.into(),
        })
    }

    pub fn is_tls(&self) -> bool {
        self.worker.tls.is_some()
    }

    /// Lends out the connection's last credential, which is forgotten when the policy changes.
    pub fn with_known_caller<R>(&self, policy: &Arc<Policy>, act: impl FnOnce(&mut KnownCaller) -> R) -> R {
        let (under, known) = &mut *self.known.borrow_mut();
        if under.as_ptr() != Arc::as_ptr(policy) {
            (*under, *known) = (Arc::downgrade(policy), KnownCaller::default());
        }
        act(known)
    }

    /// Keeps the connection open for as long as the guard lives.
    pub fn busy(&self) -> Busy<'_> {
        self.busy.update(|busy| busy + 1);
        Busy(self)
    }

    pub(super) fn tick(&self, timeout: u64) {
        self.stalled_for.update(|seconds| if self.busy.get() > 0 { 0 } else { seconds + 1 });
        if self.stalled_for.get() > timeout {
            self.give(Order::Close);
        }
    }

    pub(super) fn finish(&self) {
        self.give(Order::Finish);
    }

    fn give(&self, order: Order) {
        self.order.set(Some(order));
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// Always polled from the connection's one task, so its waker is stored once.
    pub(super) fn poll_order(&self, cx: &Context<'_>) -> Poll<Order> {
        self.waker.set(self.waker.take().or_else(|| Some(cx.waker().clone())));
        self.order.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl Drop for ConnectionState {
    fn drop(&mut self) {
        self.worker.node.connections.fetch_sub(1, Relaxed);
    }
}

pub(crate) struct Busy<'l>(&'l ConnectionState);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.busy.update(|busy| busy - 1);
        self.0.stalled_for.set(0);
    }
}

/// A body whose movement counts as progress on a client's connection.
pub(crate) struct Watched {
    source: Source,
    connection_state: Option<Rc<ConnectionState>>,
    /// How many frames have passed, for an upload whose time-out they put off.
    frames: Option<Rc<Cell<u64>>>,
}

enum Source {
    Http1(Incoming),
    Http2(Incoming),
    /// Another task reads the body, and hands its frames on.
    Relay(mpsc::Receiver<hyper::Result<Frame<Bytes>>>),
}

impl Watched {
    pub fn new(body: Incoming, version: Version, connection_state: Option<&Rc<ConnectionState>>) -> Self {
        let source = if version < Version::HTTP_2 { Source::Http1(body) } else { Source::Http2(body) };
        Self { source, connection_state: connection_state.cloned(), frames: None }
    }

    pub fn relayed(frames: mpsc::Receiver<hyper::Result<Frame<Bytes>>>) -> Self {
        Self { source: Source::Relay(frames), connection_state: None, frames: None }
    }

    fn incoming(&self) -> Option<&Incoming> {
        match &self.source {
            Source::Http1(body) | Source::Http2(body) => Some(body),
            Source::Relay(_) => None,
        }
    }

    pub fn count_frames(&mut self) -> Rc<Cell<u64>> {
        self.frames.get_or_insert_default().clone()
    }
}

impl Body for Watched {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = std::task::ready!(match &mut self.source {
            Source::Http1(body) => wake_filter::poll_frame(body, cx),
            Source::Http2(body) => Pin::new(body).poll_frame(cx),
            Source::Relay(frames) => frames.poll_recv(cx),
        });
        if let Some(connection_state) = &self.connection_state {
            connection_state.stalled_for.set(0);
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
