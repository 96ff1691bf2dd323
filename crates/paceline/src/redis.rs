//! Limits that hold across nodes, in Redis or Valkey: one server or a Cluster, with a password and TLS.
//!
//! ```no_run
//! # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! use paceline::{Limiter, redis::Store};
//!
//! let store = Store::builder("redis://127.0.0.1:6379", "shop").connect().await?;
//! let limiter = Limiter::builder().name("logins").limit("5/min".parse()?).build()?.shared(store);
//! assert!(limiter.check("alice").await?.is_admitted());
//! # Ok(()) }
//! ```
//!
//! One thread talks to the store, and the claims that arrive during a round trip share the next script call. While the
//! store is away, each node decides from the usage that it last saw, and hands that back afterwards.

use std::path::PathBuf;
use std::time::Duration;

use paceline_engine::store::redis;
pub use paceline_engine::store::redis::{ConnectError, ConnectErrorKind, Unreachable};

use crate::Clock;

/// A connection to the store. Clones share it, and it closes with the last of them.
#[derive(Clone)]
pub struct Store(pub(crate) redis::Store);

impl Store {
    /// Starts to set up a connection to `url`, which is `redis://[:PASSWORD@]HOST[:PORT][/DB]`, or `rediss://` for TLS.
    /// For a Cluster it names any one node. Nothing is shared between stores that differ in their `name`.
    pub fn builder(url: impl Into<String>, name: impl Into<String>) -> StoreBuilder {
        StoreBuilder(redis::Store::builder(url, name))
    }

    /// Whether `text` has the form that [`Store::builder`] takes.
    pub fn is_url(text: &str) -> bool {
        redis::Store::is_url(text)
    }

    /// False during an outage.
    pub fn is_reachable(&self) -> bool {
        self.0.is_reachable()
    }

    /// Whether it is a Cluster.
    pub fn is_cluster(&self) -> bool {
        self.0.is_cluster()
    }
}

/// Sets up a [`Store`].
#[derive(Clone)]
#[must_use]
pub struct StoreBuilder(redis::StoreBuilder);

impl StoreBuilder {
    /// How long to wait for an answer before the store counts as away; 250 ms by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(self.0.timeout(timeout))
    }

    /// Whether to fail while the store is away. By default each node then decides alone.
    pub fn deny_on_failure(self, deny_on_failure: bool) -> Self {
        Self(self.0.deny_on_failure(deny_on_failure))
    }

    /// A PEM file of the certificate authorities to trust, in place of the system's.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self(self.0.ca_file(path))
    }

    /// For tests: a [manual clock](Clock::manual) to count by, in place of the store's.
    pub fn clock(self, clock: Clock) -> Self {
        Self(self.0.clock(clock.0))
    }

    /// Connects, and starts the store's thread.
    pub async fn connect(self) -> Result<Store, ConnectError> {
        self.0.connect().await.map(Store)
    }
}
