//! Limits that hold across nodes, in Redis or Valkey: one server or a Cluster, with a password and TLS.
//!
//! One thread talks to the store, and the claims that arrive during a round trip share the next script call. While the
//! store is away, each node decides from the usage that it last saw, and hands that back afterwards.

mod amendments;
mod batch;
mod batch_worker;
mod call;
mod change_feed;
mod connection;
mod enforcing;
mod fairness;
mod inbox;
mod inspect;
mod leases;
mod names;
mod pacing;
mod recovery;
mod resync;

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
pub(crate) use pacing::{Confirmed, SharedTurn};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use crate::Clock;
use crate::pacing::WeakTurns;

/// A connection to the store. Clones share it, and it closes with the last of them.
#[derive(Clone)]
pub struct Store(Arc<CloseOnDrop>);

struct CloseOnDrop(Arc<StoreState>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.inbox.close();
    }
}

/// What callers and the store's thread both use.
struct StoreState {
    settings: StoreBuilder,
    /// Tells this node from the others. It is small enough for Lua's numbers.
    node: u64,
    names: KeyNames,
    runtime: Handle,
    connection: Mutex<Connection>,
    inbox: Inbox,
    /// The amendments that the store has not been sent. They wait through an outage.
    amendments: Mutex<Vec<amendments::Amendment>>,
    resync: Mutex<resync::ResyncState>,
    leases: leases::Leases,
    refusal_cache: enforcing::RefusalCache,
    subscribers: Mutex<change_feed::Subscribers>,
}

impl StoreState {
    /// On the store's runtime, because a caller need not have one.
    async fn sleep(&self, time: Span) {
        _ = self.runtime.spawn(async move { tokio::time::sleep(time.into()).await }).await;
    }
}

impl Store {
    /// Starts to set up a connection to `url`, which is `redis://[:PASSWORD@]HOST[:PORT][/DB]`, or `rediss://` for TLS.
    /// For a Cluster it names any one node. Limiters share their counts if they use the same `name`.
    pub fn builder(url: impl Into<String>, name: impl Into<String>) -> StoreBuilder {
        let (timeout, clock) = (CounterSettings::default().timeout.into(), None);
        StoreBuilder { url: url.into(), name: name.into(), timeout, deny_on_failure: false, ca_file: None, clock }
    }

    /// Whether `text` has the form that [`Store::builder`] takes.
    pub fn is_url(text: &str) -> bool {
        redis::Client::open(text).is_ok()
    }

    /// False during an outage.
    pub fn is_reachable(&self) -> bool {
        self.state().inbox.is_open()
    }

    /// Whether it is a Cluster.
    pub fn is_cluster(&self) -> bool {
        self.state().names.is_cluster
    }

    /// Has a pacer's usage and pauses handed back after each outage.
    pub(crate) fn follow(&self, turns: WeakTurns) {
        self.state().resync.lock().note_paced(turns);
    }

    fn state(&self) -> &Arc<StoreState> {
        &self.0.0
    }
}

/// Sets up a [`Store`].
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
    /// How long to wait for an answer before the store counts as away; 250 ms by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Whether to fail while the store is away. By default each node then decides alone.
    pub fn deny_on_failure(self, deny_on_failure: bool) -> Self {
        Self { deny_on_failure, ..self }
    }

    /// A PEM file of the certificate authorities to trust, in place of the system's.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self { ca_file: Some(path.into()), ..self }
    }

    /// For tests: a [manual clock](Clock::manual) to count by, in place of the store's.
    pub fn clock(self, clock: Clock) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Connects, and starts the store's thread.
    pub async fn connect(self) -> Result<Store, ConnectError> {
        if !is_name(&self.name) {
            let message = "a store's name is a letter, then up to 63 letters, digits, `_` and `-`".into();
            return Err(ConnectError { kind: ConnectErrorKind::InvalidSettings, message, source: None });
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let (runtime, (opened, store)) = (runtime.expect("a thread can have a runtime"), oneshot::channel());
        let run = move || {
            runtime.block_on(async {
                match batch_worker::BatchWorker::start(self).await {
                    Ok(batch_worker) => {
                        _ = opened.send(Ok(Store(Arc::new(CloseOnDrop(batch_worker.state.clone())))));
                        batch_worker.run().await;
                    }
                    Err(error) => _ = opened.send(Err(ConnectError::from(error))),
                }
            });
            runtime.shutdown_background();
        };
        std::thread::Builder::new().name("paceline-redis".into()).spawn(run).expect("a thread can be started");
        store.await.expect("the thread always answers")
    }
}

/// Why a store cannot be used. It never shows a password.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ConnectError {
    kind: ConnectErrorKind,
    message: String,
    source: Option<redis::RedisError>,
}

/// What kind of fault a [`ConnectError`] is.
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
    /// What kind of fault it is.
    pub fn kind(&self) -> ConnectErrorKind {
        self.kind
    }

    /// A description that shows its cause, for a log line.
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

/// The store is away, and was set up to [deny](StoreBuilder::deny_on_failure) meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the shared counters cannot be reached")]
pub struct Unreachable;
