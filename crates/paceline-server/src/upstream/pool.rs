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

use super::coarse_timeout::{CoarseTimeout, TICK, patiently};
use super::target::Sender;
use super::{Body, Failure, Target};
use crate::listener::{ConnectionState, Watched};

/// Under the 100 that RFC 9113 asks servers to allow. More would queue inside the connection, out of the pacer's sight.
const MAX_STREAMS: usize = 90;

pub(crate) struct Pool {
    pub target: Arc<Target>,
    /// Each with the time to retire it; the most recently used is last.
    idle: RefCell<Vec<(http1::SendRequest<Body>, Mono)>>,
    /// Each request on one holds a reference to it.
    shared: RefCell<Vec<Rc<MultiplexedConnection>>>,
    coarse_timeout: CoarseTimeout,
    clock: Clock,
}

struct MultiplexedConnection {
    sender: http2::SendRequest<Body>,
    retire_at: Cell<Mono>,
}

/// A connection that is ready for one request.
pub(crate) struct Connection {
    sender: Sender,
    shared: Option<Rc<MultiplexedConnection>>,
    is_new: bool,
}

impl Pool {
    pub fn new(target: Arc<Target>) -> Rc<Self> {
        let pool = Rc::new(Self {
            target,
            idle: RefCell::default(),
            shared: RefCell::default(),
            coarse_timeout: CoarseTimeout::default(),
            clock: Clock::default(),
        });
        spawn_local(keep_house(Rc::downgrade(&pool)));
        pool
    }

    /// Sends a request once. It moves to another connection only if none of it was written to the first.
    pub async fn send(
        self: &Rc<Self>,
        mut request: Request<Body>,
        settings: &Upstream,
        connection_state: Option<&Rc<ConnectionState>>,
        mut may_write: impl FnMut() -> bool,
    ) -> Result<Response<Body>, Failure> {
        let is_upgrade = request.method() == Method::GET && request.headers().contains_key(UPGRADE);
        let upload = request.body_mut().rest().map(Watched::count_frames);
        loop {
            let Connection { mut sender, shared, is_new } = match self.reuse(is_upgrade, settings.idle_timeout) {
                Some(connection) => connection,
                None => Box::pin(self.connect(is_upgrade, settings)).await?,
            };
            self.target.address(&mut request, &sender);
            if !may_write() {
                return Err(Failure::held_back());
            }
            let answer = {
                let mut answer = pin!(match &mut sender {
                    Sender::Http1(sender) => Either::Left(sender.try_send_request(request)),
                    Sender::Http2(sender) => Either::Right(Box::pin(sender.try_send_request(request))),
                });
                let began = self.clock.now().mono;
                match if settings.timeout > TICK.into() {
                    self.coarse_timeout.briefly(answer.as_mut()).await
                } else {
                    None
                } {
                    None => {
                        Box::pin(patiently(answer, settings.timeout, self.clock.now().mono - began, upload.as_deref()))
                            .await
                    }
                    answered => answered,
                }
            };
            let mut error = match answer {
                Some(Ok(response)) => {
                    if let Sender::Http1(sender) = sender {
                        let closed_at =
                            announced_idle_time(response.headers()).map(|idle| self.clock.now().mono + idle);
                        self.give_back(sender, settings.idle_timeout, closed_at.unwrap_or(Mono(u64::MAX)));
                    }
                    let version = response.version();
                    return Ok(response.map(|body| Body::streaming(Watched::new(body, version, connection_state))));
                }
                Some(Err(error)) => Some(error),
                None => None,
            };
            // An HTTP/2 connection that failed or went silent gets no more requests.
            self.shared.borrow_mut().retain(|other| shared.as_ref().is_none_or(|failed| !Rc::ptr_eq(other, failed)));
            match (error.as_mut().and_then(|error| error.take_message()), error) {
                (Some(unwritten), _) if !is_new => request = unwritten,
                (Some(_), Some(error)) => return Err(Failure::not_sent(&error.into_error())),
                (None, Some(error)) => return Err(Failure::in_flight(&error.into_error())),
                (_, None) => return Err(Failure::timed_out(true)),
            }
        }
    }

    fn reuse(&self, is_upgrade: bool, keep_for: Span) -> Option<Connection> {
        let now = self.clock.now().mono;
        while let Some((sender, retire_at)) = self.idle.borrow_mut().pop() {
            if now < retire_at && sender.is_ready() {
                return Some(Connection { sender: Sender::Http1(sender), shared: None, is_new: false });
            }
        }
        let shared = self.shared.borrow();
        let has_room =
            |shared: &&Rc<MultiplexedConnection>| shared.is_usable(now) && Rc::strong_count(shared) <= MAX_STREAMS;
        let shared = shared.iter().find(has_room).filter(|_| !is_upgrade)?;
        shared.retire_at.set(now + keep_for);
        Some(Connection { sender: Sender::Http2(shared.sender.clone()), shared: Some(shared.clone()), is_new: false })
    }

    async fn connect(&self, is_upgrade: bool, settings: &Upstream) -> Result<Connection, Failure> {
        let connecting = timeout(settings.connect_timeout.into(), self.target.connect(is_upgrade));
        let sender = connecting.await.map_err(|_| Failure::timed_out(false))?.map_err(|e| Failure::not_sent(&*e))?;
        let retire_at = Cell::new(self.clock.now().mono + settings.idle_timeout);
        let shared = match &sender {
            Sender::Http1(_) => None,
            Sender::Http2(sender) => Some(Rc::new(MultiplexedConnection { sender: sender.clone(), retire_at })),
        };
        self.shared.borrow_mut().extend(shared.clone());
        Ok(Connection { sender, shared, is_new: true })
    }

    /// A small response has been read whole by the time its head is seen. A larger one takes a task to wait for.
    fn give_back(self: &Rc<Self>, mut sender: http1::SendRequest<Body>, keep_for: Span, latest: Mono) {
        if sender.is_ready() {
            return self.idle.borrow_mut().push((sender, latest.min(self.clock.now().mono + keep_for)));
        }
        let pool = self.clone();
        spawn_local(async move {
            if sender.ready().await.is_ok() {
                pool.idle.borrow_mut().push((sender, latest.min(pool.clock.now().mono + keep_for)));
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

async fn keep_house(pool: Weak<Pool>) {
    loop {
        sleep(TICK).await;
        let Some(pool) = pool.upgrade() else { return };
        pool.coarse_timeout.tick();
        let now = pool.clock.now().mono;
        pool.idle.borrow_mut().retain(|(sender, retire_at)| now < *retire_at && !sender.is_closed());
        pool.shared.borrow_mut().retain(|shared| shared.is_usable(now));
    }
}
