//! The shared store: the queue in PostgreSQL, for several nodes.
//!
//! Any node accepts messages, but each lane is drained only by the node that owns it. Ownership rests on a lease, and
//! the database fences off a node that has lost its lanes, so no message is sent by two nodes.
//!
//! The functions in `functions.sql` make every change of state. The frequent operations (`accept`, `front`, `begin` and
//! `settle`) go through one writer for each node, with group commit. Everything else uses a small connection pool.

mod batch;
mod connect;
mod delivery;
mod idempotency;
mod messages;
mod node;
mod rekey;
mod rows;
mod session;
mod settings;
mod url;
mod webhooks;
mod writer;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use connect::Database;
use node::Node;
use paceline_core::time::Span;
use paceline_engine::Clock;
use tokio::runtime::Runtime;
use tokio_postgres::Row;
use tokio_postgres::types::ToSql;
pub use url::Url;
use writer::Writer;

use super::{ClusterMember, QueueStore, Result, SWEEP_BATCH, StoreError, StoreMaintenance, to_micros};

/// A statement's parameters. They are owned, so that they can move to the store's runtime.
type Values = Vec<Box<dyn ToSql + Send + Sync>>;

macro_rules! values {
    ($($value:expr),*) => { vec![$(Box::new($value) as _),*] };
}
use values;

/// The shared store.
pub struct Postgres {
    node: Arc<Node>,
    /// The store's own runtime, so that no connection depends on a caller's runtime.
    runtime: Option<Runtime>,
    writer: tokio::task::AbortHandle,
}

impl Postgres {
    /// Connects, creates or migrates the schema `paceline`, and registers this node.
    ///
    /// All nodes must have the same `fleet` and the same `check` of their secret. Without `tls`, no server's certificate
    /// is trusted. The file `watermark` tells this node whether the database has gone back in time.
    pub async fn open(
        url: Url,
        tls: Option<rustls::ClientConfig>,
        (fleet, check): (&str, &[u8]),
        watermark: PathBuf,
        clock: Clock,
    ) -> Result<Self> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).thread_name("paceline-store").enable_all().build()?;
        let node = Arc::new(Node::new(Database::new(url, tls), clock));
        // The store is built before its writer starts, so that `Drop` shuts the runtime down if the start fails.
        let placeholder = runtime.spawn(async {}).abort_handle();
        let mut store = Self { node: node.clone(), writer: placeholder, runtime: Some(runtime) };

        let fleet = fleet.to_owned();
        let check = check.to_vec();
        let start = async move {
            node.database.migrate(&fleet, &check).await?;
            let writer = Writer::start(node, &watermark).await?;
            Ok(tokio::spawn(writer.run()).abort_handle())
        };
        store.writer = store.spawn(start).await?;
        store.retry_webhooks().await?;
        Ok(store)
    }

    /// Starts `work` on the store's runtime. The work goes on even if the returned future is dropped.
    fn spawn<T: Send + 'static, W>(&self, work: W) -> impl Future<Output = Result<T>> + use<T, W>
    where
        W: Future<Output = Result<T>> + Send + 'static,
    {
        let task = self.runtime.as_ref().expect("it is taken only when dropped").spawn(work);
        async { task.await.map_err(|_| StoreError::new("the store has stopped"))? }
    }

    /// Runs one statement on the pool, and returns its rows.
    async fn query(&self, sql: impl Into<String>, values: Values) -> Result<Vec<Row>> {
        self.node.ensure_available()?;
        let node = self.node.clone();
        let sql = sql.into();
        self.spawn(async move { node.database.query(&sql, &values).await }).await
    }

    /// Runs one statement on the pool, for its effect alone.
    async fn execute(&self, sql: &str, values: Values) -> Result<()> {
        self.query(sql, values).await?;
        Ok(())
    }

    fn now(&self) -> i64 {
        to_micros(self.node.clock.now().wall)
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

impl QueueStore for Postgres {}

#[async_trait]
impl StoreMaintenance for Postgres {
    async fn sweep(&self, retention: Span) -> Result<bool> {
        self.retry_webhooks().await?;
        let cutoff = to_micros(self.node.clock.now().wall - retention);
        let values = values![self.node.id, self.now(), cutoff, SWEEP_BATCH as i32];
        Ok(self.query("SELECT paceline.tidy($1, $2, $3, $4)", values).await?[0].get(0))
    }

    async fn close(&self) {
        self.writer.abort();
        // Skipping a round's number makes the database ignore a batch that is still in flight, which would otherwise
        // renew the lease. If the statement fails, the lease runs out by itself.
        let sql = "UPDATE paceline.nodes SET expires = now(), round = round + 2 WHERE id = $1";
        _ = self.execute(sql, values![self.node.id]).await;
    }
}

#[async_trait]
impl ClusterMember for Postgres {
    async fn exchange_holds(&self, own: String) -> Result<Vec<String>> {
        let sql = "WITH told AS (UPDATE paceline.nodes SET holds = $2 WHERE id = $1 AND holds IS DISTINCT FROM $2)
                   SELECT holds FROM paceline.nodes WHERE id <> $1 AND holds IS NOT NULL";
        Ok(self.query(sql, values![self.node.id, own]).await?.iter().map(|row| row.get(0)).collect())
    }

    async fn hand_over_lanes(&self) {
        // If the statement fails, the other nodes take the lanes over when the lease ends.
        _ = self.execute("UPDATE paceline.nodes SET is_draining = false WHERE id = $1", values![self.node.id]).await;
    }
}
