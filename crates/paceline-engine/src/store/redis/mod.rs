//! Counters that several nodes share, in Redis or Valkey: one server or a Cluster, with a password and TLS.
//!
//! A round trip for each request would be too slow, so claims are batched. One worker thread talks to Redis, and the
//! claims that arrive during a round trip share the next call of `counters.lua`, which takes each claim atomically.
//!
//! During an outage each node decides from its replica in memory, unless it was set up to deny. Afterwards the node
//! resyncs: it raises the counters in Redis to its own before it sends another claim.

mod amendments;
mod batch;
mod batch_worker;
mod call;
mod change_feed;
mod claim_shape;
mod clock_pair;
mod connection;
mod enforcing;
mod fairness;
mod inbox;
mod inspect;
mod leases;
mod names;
mod owned_claim;
mod pacing;
mod recovery;
mod refusal_cache;
mod reply;
mod resync;
mod shared_turn;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

pub(super) use amendments::RedisReceipt;
use connection::Connection;
pub(crate) use fairness::Denials;
use inbox::Inbox;
use names::KeyNames;
use paceline_core::claim::is_name;
use paceline_core::policy::CounterSettings;
use paceline_core::time::Span;
pub(crate) use pacing::Confirmation;
use parking_lot::Mutex;
pub(crate) use shared_turn::SharedTurn;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::Clock;
use crate::pacing::WeakTurns;

/// A connection to the store. Clones share the connection, which closes when the last clone is dropped.
#[derive(Clone)]
pub struct RedisStore(Arc<CloseOnDrop>);

/// Stops the worker thread when the last [`RedisStore`] is dropped. The worker and the leases hold the state too, so the
/// state's own reference count cannot serve.
struct CloseOnDrop(Arc<StoreState>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.inbox.shut_down();
    }
}

/// The state that callers share with the worker thread.
struct StoreState {
    settings: StoreBuilder,
    /// This node's random id. It has 48 bits, so that Lua's doubles hold it exactly.
    node: u64,
    names: KeyNames,
    /// The worker thread's runtime.
    runtime: Handle,
    connection: Mutex<Connection>,
    inbox: Inbox,
    /// The amendments that have yet to be sent. Unlike the jobs in the inbox, they are kept through an outage.
    amendments: Mutex<Vec<amendments::Amendment>>,
    resync: Mutex<resync::ResyncState>,
    leases: leases::Leases,
    refusal_cache: refusal_cache::RefusalCache,
    subscribers: Mutex<change_feed::Subscribers>,
}

impl StoreState {
    /// Sleeps on the worker's runtime, because the caller may not be running on Tokio.
    async fn sleep(&self, time: Span) {
        _ = self.runtime.spawn(async move { tokio::time::sleep(time.into()).await }).await;
    }
}

impl RedisStore {
    /// Starts to set up a connection to `url`, which is `redis://[:PASSWORD@]HOST[:PORT][/DB]`, or `rediss://` for TLS.
    /// For a Cluster, the URL names any one node. Limiters share their counts if they use the same `name`.
    pub fn builder(url: impl Into<String>, name: impl Into<String>) -> StoreBuilder {
        StoreBuilder {
            url: url.into(),
            name: name.into(),
            timeout: CounterSettings::default().timeout.into(),
            deny_on_failure: false,
            ca_file: None,
            clock: None,
        }
    }

    /// Returns whether `text` has the form that [`RedisStore::builder`] takes.
    pub fn is_url(text: &str) -> bool {
        redis::Client::open(text).is_ok()
    }

    /// Returns false during an outage.
    pub fn is_reachable(&self) -> bool {
        self.state().inbox.is_open()
    }

    /// Returns whether the store is a Redis Cluster.
    pub fn is_cluster(&self) -> bool {
        self.state().names.is_cluster
    }

    /// Registers a pacer, so that its usage and pauses are resynced after each outage.
    pub(crate) fn register_pacer(&self, turns: WeakTurns) {
        self.state().resync.lock().note_paced(turns);
    }

    fn state(&self) -> &Arc<StoreState> {
        &self.0.0
    }
}

/// Sets up a [`RedisStore`].
#[derive(Clone)]
#[must_use]
pub struct StoreBuilder {
    url: String,
    name: String,
    timeout: Duration,
    deny_on_failure: bool,
    ca_file: Option<PathBuf>,
    clock: Option<Clock>,
}

impl StoreBuilder {
    /// Sets how long to wait for a reply before the store counts as unreachable. The default is 250 ms.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets whether to fail closed while the store is unreachable. By default each node then decides from its own
    /// memory.
    pub fn deny_on_failure(self, deny_on_failure: bool) -> Self {
        Self { deny_on_failure, ..self }
    }

    /// Sets a PEM file of the certificate authorities to trust, in place of the system's.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { ca_file: Some(path.into()), ..self }
    }

    /// Sets a [manual clock](Clock::manual) to use in place of the Redis server's clock. This is meant for tests.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Connects, and starts the worker thread.
    pub async fn connect(self) -> Result<RedisStore, ConnectError> {
        if !is_name(&self.name) {
            let message = "a store's name is a letter, then up to 63 letters, digits, `_` and `-`".into();
            return Err(ConnectError { kind: ConnectErrorKind::InvalidSettings, message, source: None });
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.expect("a thread can have a runtime");
        let (opened, store) = oneshot::channel();
        let run = move || {
            runtime.block_on(async {
                match batch_worker::BatchWorker::start(self).await {
                    Ok(batch_worker) => {
                        _ = opened.send(Ok(RedisStore(Arc::new(CloseOnDrop(batch_worker.state.clone())))));
                        batch_worker.run().await;
                    }
                    Err(error) => {
                        _ = opened.send(Err(ConnectError::from(error)));
                    }
                }
            });
            runtime.shutdown_background();
        };
        std::thread::Builder::new().name("paceline-redis".into()).spawn(run).expect("a thread can be started");
        store.await.expect("the thread always answers")
    }
}

/// The reason why a store cannot be used. The message never shows a password.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ConnectError {
    kind: ConnectErrorKind,
    message: String,
    source: Option<redis::RedisError>,
}

/// The category of a [`ConnectError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectErrorKind {
    /// The name or the URL is malformed. Trying again will not help.
    InvalidSettings,
    /// The store asks for a password, or refuses the one that it was given.
    Authentication,
    /// The store cannot be reached, or cannot be used as it is.
    Unavailable,
}

impl ConnectError {
    /// Returns the category of the error.
    pub fn kind(&self) -> ConnectErrorKind {
        self.kind
    }

    /// Describes the underlying cause for a log line, or returns the message if there is no such cause.
    fn with_cause(&self) -> String {
        self.source.as_ref().map_or_else(|| self.message.clone(), ToString::to_string)
    }
}

impl From<redis::RedisError> for ConnectError {
    fn from(error: redis::RedisError) -> Self {
        let authentication =
            |message: &str| Self { kind: ConnectErrorKind::Authentication, message: message.into(), source: None };
        let (kind, message) = match (error.kind(), error.code()) {
            (redis::ErrorKind::AuthenticationFailed, _) => {
                return authentication("it does not accept the user name or password");
            }
            (_, Some("NOAUTH")) => {
                return authentication("it asks for a password; write the URL as redis://:PASSWORD@HOST");
            }
            (redis::ErrorKind::InvalidClientConfig, _) => (ConnectErrorKind::InvalidSettings, "its URL is not valid"),
            (redis::ErrorKind::Io, _) => (ConnectErrorKind::Unavailable, "it cannot be reached"),
            _ => return Self { kind: ConnectErrorKind::Unavailable, message: error.to_string(), source: None },
        };
        Self { kind, message: message.into(), source: Some(error) }
    }
}

/// The store is unreachable. A claim fails with this error only if the store was set up to
/// [deny](StoreBuilder::deny_on_failure) during an outage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the shared counters cannot be reached")]
pub struct Unreachable;
