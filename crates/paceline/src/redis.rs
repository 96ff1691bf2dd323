//! This module shares limits between nodes through Redis or Valkey. It supports a single server or a Cluster, with a
//! password and TLS.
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
//! One thread talks to the store, and the claims that arrive during a round trip are batched into the next script call.
//! While the store is unreachable, each node decides from the usage that the node last saw. After the outage, each node
//! resyncs its usage to the store.

use std::path::PathBuf;
use std::time::Duration;

use paceline_engine::store::redis;
pub use paceline_engine::store::redis::{ConnectError, ConnectErrorKind, Unreachable};

use crate::Clock;

/// A connection to the store. Clones share the connection, which closes when the last clone is dropped.
#[derive(Clone)]
pub struct Store(pub(crate) redis::RedisStore);

impl Store {
    /// Starts to set up a connection to `url`, which is `redis://[:PASSWORD@]HOST[:PORT][/DB]`, or `rediss://` for TLS.
    /// For a Cluster, the URL names any one node. `name` is a namespace: stores with different names share nothing.
    pub fn builder(url: impl Into<String>, name: impl Into<String>) -> StoreBuilder {
        StoreBuilder(redis::RedisStore::builder(url, name))
    }

    /// Whether `text` has the form that [`Store::builder`] takes.
    pub fn is_url(text: &str) -> bool {
        redis::RedisStore::is_url(text)
    }

    /// Whether the store is reachable, which is false during an outage.
    pub fn is_reachable(&self) -> bool {
        self.0.is_reachable()
    }

    /// Whether the store is a Cluster.
    pub fn is_cluster(&self) -> bool {
        self.0.is_cluster()
    }
}

/// Sets up a [`Store`].
#[derive(Clone)]
#[must_use]
pub struct StoreBuilder(redis::StoreBuilder);

impl StoreBuilder {
    /// Sets how long to wait for a reply before the store counts as unreachable, 250 ms by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self(self.0.timeout(timeout))
    }

    /// Sets whether to fail closed while the store is unreachable. By default each node decides alone during an outage.
    pub fn deny_on_failure(self, deny_on_failure: bool) -> Self {
        Self(self.0.deny_on_failure(deny_on_failure))
    }

    /// Sets a PEM file of the certificate authorities to trust instead of the system's authorities.
    pub fn ca_file(self, path: impl Into<PathBuf>) -> Self {
        Self(self.0.ca_file(path))
    }

    /// Sets a [manual clock](Clock::manual) to count by instead of the store's clock, for tests.
    pub fn clock(self, clock: Clock) -> Self {
        Self(self.0.clock(clock.0))
    }

    /// Connects, and starts the store's thread.
    pub async fn connect(self) -> Result<Store, ConnectError> {
        self.0.connect().await.map(Store)
    }
}
