//! One thread's connections to the upstream.
//!
//! hyper-util's pooled client would do, but it locks, hashes and clones for each request, and resends on its own.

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

/// Under the 100 that RFC 9113 asks servers to allow. More would queue inside the connection, out of the pacer's sight.
const MAX_STREAMS: usize = 90;

pub(crate) struct Pool {
    pub target: Arc<Target>,
    /// Each with the time to retire it; the most recently used is last.
    idle: RefCell<Vec<(http1::SendRequest<Body>, Mono)>>,
    /// Each request on one holds a reference to it.
    multiplexed: RefCell<Vec<Rc<MultiplexedConnection>>>,
    coarse_timeout: CoarseTimeout,
    clock: Clock,
}

struct MultiplexedConnection {
    sender: http2::SendRequest<Body>,
    retire_at: Cell<Mono>,
}

/// A connection that is ready for one request.
pub(crate) struct Connection {
    sender: RequestSender,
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

    /// Sends a request once. It moves to another connection only if none of it was written to the first.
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
                match if settings.timeout > TICK.into() {
                    self.coarse_timeout.until_next_tick(answer.as_mut()).await
                } else {
                    None
                } {
                    None => {
                        Box::pin(precise_timeout(
                            answer,
                            settings.timeout,
                            self.clock.now().mono - started_at,
                            upload.as_deref(),
                        ))
                        .await
                    }
                    answered => answered,
                }
            };
            let mut error = match answer {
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
            self.multiplexed
                .borrow_mut()
                .retain(|other| multiplexed.as_ref().is_none_or(|failed| !Rc::ptr_eq(other, failed)));
            match (error.as_mut().and_then(|error| error.take_message()), error) {
                (Some(unwritten), _) if !is_new => request = unwritten,
                (Some(_), Some(error)) => return Err(SendError::not_sent(&error.into_error())),
                (None, Some(error)) => return Err(SendError::in_flight(&error.into_error())),
                (_, None) => return Err(SendError::timed_out(true)),
            }
        }
    }

    fn checkout(&self, is_upgrade: bool, idle_timeout: Span) -> Option<Connection> {
        let now = self.clock.now().mono;
        while let Some((sender, retire_at)) = self.idle.borrow_mut().pop() {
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
        self.multiplexed.borrow_mut().extend(multiplexed.clone());
        Ok(Connection { sender, multiplexed, is_new: true })
    }

    /// A small response has been read whole by the time its head is seen. A larger one takes a task to wait for.
    fn release(self: &Rc<Self>, mut sender: http1::SendRequest<Body>, idle_timeout: Span, latest: Mono) {
        if sender.is_ready() {
            return self.idle.borrow_mut().push((sender, latest.min(self.clock.now().mono + idle_timeout)));
        }
        let pool = self.clone();
        spawn_local(async move {
            if sender.ready().await.is_ok() {
                pool.idle.borrow_mut().push((sender, latest.min(pool.clock.now().mono + idle_timeout)));
            }
        });
    }
}

impl MultiplexedConnection {
    fn is_usable(&self, now: Mono) -> bool {
        now < self.retire_at.get() && !self.sender.is_closed()
    }
}

/// How long a connection may be reused, by the upstream's `Keep-Alive: timeout`. A request that is written just as the
/// upstream closes has an unknown outcome, so up to a second is left for the answer's way here and the request's way back.
fn announced_idle_time(headers: &HeaderMap) -> Option<Span> {
    static KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");
    let mut parameters =
        headers.get(&KEEP_ALIVE)?.to_str().ok()?.split([',', ';']).filter_map(|pair| pair.split_once('='));
    let (_, seconds) = parameters.find(|(name, _)| name.trim().eq_ignore_ascii_case("timeout"))?;
    let timeout = Span::secs(seconds.trim().trim_matches('"').parse().ok()?);
    Some(timeout - Span::SECOND.min(Span(timeout.0 / 2)))
}

async fn run_maintenance(pool: Weak<Pool>) {
    loop {
        sleep(TICK).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.coarse_timeout.tick();
        let now = pool.clock.now().mono;
        pool.idle.borrow_mut().retain(|(sender, retire_at)| now < *retire_at && !sender.is_closed());
        pool.multiplexed.borrow_mut().retain(|multiplexed| multiplexed.is_usable(now));
    }
}
