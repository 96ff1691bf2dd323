//! This module is one thread's pool of connections to the upstream.
//!
//! hyper-util's pooled client locks, hashes and clones for each request, and resends requests on its own. This pool
//! needs no lock, and moves a request to another connection only if none of the request was written.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use http::header::UPGRADE;
use http::{HeaderMap, HeaderName, Method, Request, Response};
use hyper::client::conn::{http1, http2};
use paceline_core::policy::Upstream;
use paceline_core::time::{Mono, Span};
use paceline_engine::Clock;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};
use tokio_util::either::Either;

use super::coarse_timeout::{CoarseTimeout, TICK, precise_timeout};
use super::target::RequestSender;
use super::{Body, SendError, Target};
use crate::listener::{ConnectionState, TrackedBody};

/// The most concurrent requests on one HTTP/2 connection.
///
/// RFC 9113 asks servers to allow 100. Requests over a server's limit would queue inside the connection, unseen by the
/// pacer.
const MAX_STREAMS: usize = 90;

pub(crate) struct Pool {
    pub target: Arc<Target>,
    /// The idle HTTP/1 connections, with the most recently used last.
    idle: RefCell<Vec<IdleConnection>>,
    /// The HTTP/2 connections. A request holds a reference to its connection, so the reference count measures the load.
    multiplexed: RefCell<Vec<Rc<MultiplexedConnection>>>,
    coarse_timeout: CoarseTimeout,
    clock: Clock,
}

/// An HTTP/1 connection that is waiting for its next request.
struct IdleConnection {
    sender: http1::SendRequest<Body>,
    retire_at: Mono,
}

/// An HTTP/2 connection, which concurrent requests share.
struct MultiplexedConnection {
    sender: http2::SendRequest<Body>,
    retire_at: Cell<Mono>,
}

/// A connection that is ready for one request.
pub(crate) struct Connection {
    sender: RequestSender,
    /// The pool's entry for the connection, if the connection is HTTP/2.
    multiplexed: Option<Rc<MultiplexedConnection>>,
    is_new: bool,
}

impl Pool {
    pub fn new(target: Arc<Target>) -> Rc<Self> {
        let pool = Rc::new(Self {
            target,
            idle: RefCell::default(),
            multiplexed: RefCell::default(),
            coarse_timeout: CoarseTimeout::default(),
            clock: Clock::default(),
        });
        spawn_local(run_maintenance(Rc::downgrade(&pool)));
        pool
    }

    /// Sends a request once, and returns when the head of the response has arrived.
    ///
    /// If a reused connection fails before any of the request is written, the request moves to another connection.
    /// `may_write` is called just before the request is handed to a connection, and cancels the request by returning
    /// false.
    pub async fn send(
        self: &Rc<Self>,
        mut request: Request<Body>,
        settings: &Upstream,
        connection_state: Option<&Rc<ConnectionState>>,
        mut may_write: impl FnMut() -> bool,
    ) -> Result<Response<Body>, SendError> {
        let is_upgrade = request.method() == Method::GET && request.headers().contains_key(UPGRADE);
        let upload = request.body_mut().rest().map(TrackedBody::count_frames);
        loop {
            let Connection { mut sender, multiplexed, is_new } = match self.checkout(is_upgrade, settings.idle_timeout)
            {
                Some(connection) => connection,
                None => Box::pin(self.connect(is_upgrade, settings)).await?,
            };
            self.target.set_destination(&mut request, &sender);
            if !may_write() {
                return Err(SendError::cancelled());
            }
            let answer = {
                let mut answer = pin!(match &mut sender {
                    RequestSender::Http1(sender) => Either::Left(sender.try_send_request(request)),
                    RequestSender::Http2(sender) => Either::Right(Box::pin(sender.try_send_request(request))),
                });
                let started_at = self.clock.now().mono;
                let early_answer = if settings.timeout > TICK.into() {
                    self.coarse_timeout.until_next_tick(answer.as_mut()).await
                } else {
                    None
                };
                match early_answer {
                    None => {
                        let spent = self.clock.now().mono - started_at;
                        Box::pin(precise_timeout(answer, settings.timeout, spent, upload.as_deref())).await
                    }
                    answered => answered,
                }
            };
            let error = match answer {
                Some(Ok(response)) => {
                    if let RequestSender::Http1(sender) = sender {
                        let closed_at =
                            announced_idle_time(response.headers()).map(|idle| self.clock.now().mono + idle);
                        self.release(sender, settings.idle_timeout, closed_at.unwrap_or(Mono(u64::MAX)));
                    }
                    let version = response.version();
                    return Ok(response.map(|body| Body::streaming(TrackedBody::new(body, version, connection_state))));
                }
                Some(Err(error)) => Some(error),
                None => None,
            };
            // An HTTP/2 connection that failed or went silent gets no more requests.
            if let Some(failed) = &multiplexed {
                self.multiplexed.borrow_mut().retain(|other| !Rc::ptr_eq(other, failed));
            }
            let Some(mut error) = error else { return Err(SendError::timed_out(true)) };
            // hyper gives the request back only if it has written none of the request.
            match error.take_message() {
                Some(unwritten) if !is_new => request = unwritten,
                Some(_) => return Err(SendError::not_sent(&error.into_error())),
                None => return Err(SendError::in_flight(&error.into_error())),
            }
        }
    }

    /// Takes an idle HTTP/1 connection, or else a stream of an HTTP/2 connection. An upgrade can use only HTTP/1.
    fn checkout(&self, is_upgrade: bool, idle_timeout: Span) -> Option<Connection> {
        let now = self.clock.now().mono;
        while let Some(IdleConnection { sender, retire_at }) = self.idle.borrow_mut().pop() {
            if now < retire_at && sender.is_ready() {
                return Some(Connection { sender: RequestSender::Http1(sender), multiplexed: None, is_new: false });
            }
        }
        let multiplexed = self.multiplexed.borrow();
        let has_free_stream = |multiplexed: &&Rc<MultiplexedConnection>| {
            multiplexed.is_usable(now) && Rc::strong_count(multiplexed) <= MAX_STREAMS
        };
        let multiplexed = multiplexed.iter().find(has_free_stream).filter(|_| !is_upgrade)?;
        multiplexed.retire_at.set(now + idle_timeout);
        Some(Connection {
            sender: RequestSender::Http2(multiplexed.sender.clone()),
            multiplexed: Some(multiplexed.clone()),
            is_new: false,
        })
    }

    async fn connect(&self, is_upgrade: bool, settings: &Upstream) -> Result<Connection, SendError> {
        let connecting = timeout(settings.connect_timeout.into(), self.target.connect(is_upgrade));
        let sender =
            connecting.await.map_err(|_| SendError::timed_out(false))?.map_err(|e| SendError::not_sent(&*e))?;
        let retire_at = Cell::new(self.clock.now().mono + settings.idle_timeout);
        let multiplexed = match &sender {
            RequestSender::Http1(_) => None,
            RequestSender::Http2(sender) => Some(Rc::new(MultiplexedConnection { sender: sender.clone(), retire_at })),
        };
        if let Some(multiplexed) = &multiplexed {
            self.multiplexed.borrow_mut().push(multiplexed.clone());
        }
        Ok(Connection { sender, multiplexed, is_new: true })
    }

    /// Returns an HTTP/1 connection to the pool, to be reused until `latest` at most.
    ///
    /// A small response has been read whole by the time its head is seen, so its connection is ready at once. For a
    /// larger response, a task waits until the connection is ready.
    fn release(self: &Rc<Self>, mut sender: http1::SendRequest<Body>, idle_timeout: Span, latest: Mono) {
        if sender.is_ready() {
            self.push_idle(sender, idle_timeout, latest);
            return;
        }
        let pool = self.clone();
        spawn_local(async move {
            if sender.ready().await.is_ok() {
                pool.push_idle(sender, idle_timeout, latest);
            }
        });
    }

    fn push_idle(&self, sender: http1::SendRequest<Body>, idle_timeout: Span, latest: Mono) {
        let retire_at = latest.min(self.clock.now().mono + idle_timeout);
        self.idle.borrow_mut().push(IdleConnection { sender, retire_at });
    }
}

impl MultiplexedConnection {
    fn is_usable(&self, now: Mono) -> bool {
        now < self.retire_at.get() && !self.sender.is_closed()
    }
}

/// Returns how long a connection may stay idle, according to the upstream's `Keep-Alive: timeout`.
///
/// A request that is written just as the upstream closes has an unknown outcome. So the result leaves a margin of up to
/// a second, for the response's transit and the next request's.
fn announced_idle_time(headers: &HeaderMap) -> Option<Span> {
    static KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");
    let mut parameters =
        headers.get(&KEEP_ALIVE)?.to_str().ok()?.split([',', ';']).filter_map(|pair| pair.split_once('='));
    let (_, seconds) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))?;
    let timeout = Span::secs(seconds.trim().trim_matches('"').parse().ok()?);
    Some(timeout - Span::SECOND.min(Span(timeout.0 / 2)))
}

/// Ticks the coarse timeout and drops expired connections, until the pool itself is dropped.
async fn run_maintenance(pool: Weak<Pool>) {
    loop {
        sleep(TICK).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.coarse_timeout.tick();
        let now = pool.clock.now().mono;
        pool.idle.borrow_mut().retain(|idle| now < idle.retire_at && !idle.sender.is_closed());
        pool.multiplexed.borrow_mut().retain(|multiplexed| multiplexed.is_usable(now));
    }
}
