//! Reconnects and resyncs after an outage.
//!
//! Redis has missed the usage that this node counted locally, and may have lost all its data. The node therefore raises
//! the counters in Redis to its own before it sends another claim. Raising takes a maximum, so it is safe to repeat.
//!
//! The resync works like a pre-copy migration. A full pass and a catch-up pass run while requests are still decided
//! locally. Then the inbox opens, and requests wait only for a last, short catch-up pass.

use std::time::Duration;

use ahash::HashSet;
use paceline_core::time::Mono;
use redis::RedisResult;

use super::batch::Batch;
use super::batch_worker::{BatchWorker, connect};
use super::resync::paced_batch;
use crate::store::memory::{KeyUsage, SHARDS};

/// The timeout for each batch of the resync. It can be long, because requests wait only for the last pass.
const RESYNC_TIMEOUT: Duration = Duration::from_secs(5);

impl BatchWorker {
    /// Reconnects, raises the counters in Redis to this node's, and opens the inbox. On failure the inbox stays shut.
    pub async fn recover(&mut self) -> RedisResult<()> {
        // A Cluster's client reconnects by itself, even if the node in the URL is the node that died.
        if !self.state.names.is_cluster || self.poll().await.is_err() {
            *self.state.connection.lock() = connect(&self.state.settings).await?;
            self.poll().await?;
        }
        self.state.resync.lock().dirty_keys = Some(HashSet::default());
        let resynced = self.resync().await;
        self.state.resync.lock().dirty_keys = None;
        // The next batch renews every lease.
        self.renewed_at = Mono(0);
        if resynced.is_err() {
            self.state.inbox.set_open(false);
        }
        resynced
    }

    /// Runs the three passes. Each catch-up pass sends the usage that was counted locally during the pass before.
    async fn resync(&self) -> RedisResult<()> {
        // Amendments go first, because the usage that follows already includes them. If Redis has lost its data, it
        // ignores the refunds.
        let mut batch = Batch::default();
        self.add_amendments(&mut batch);
        self.send(batch, RESYNC_TIMEOUT).await?;

        let first_began = self.clock.now().mono;
        let replicas = self.state.resync.lock().replicas.clone();
        for replica in &replicas {
            for shard in 0..SHARDS {
                self.raise_enforced(replica.snapshot_shard(shard)).await?;
            }
        }
        self.raise_paced(Mono(0)).await?;

        let second_began = self.clock.now().mono;
        self.catch_up(first_began).await?;

        // Amendments that were queued meanwhile are dropped, because the passes may have sent their effect already.
        self.state.amendments.lock().clear();
        self.state.inbox.set_open(true);
        self.catch_up(second_began).await
    }

    /// Sends the paced scopes that were used `since` the given time, and the enforced keys that are dirty.
    async fn catch_up(&self, since: Mono) -> RedisResult<()> {
        // Paced usage goes first, before it comes to include turns that are still waiting for Redis to confirm them.
        self.raise_paced(since).await?;
        let dirty_keys;
        let replicas;
        {
            let mut resync = self.state.resync.lock();
            dirty_keys = resync.dirty_keys.replace(HashSet::default()).unwrap_or_default();
            replicas = resync.replicas.clone();
        }
        for replica in replicas {
            let keys = dirty_keys.iter().filter_map(|(quota, key)| replica.snapshot_key(*quota, key)).collect();
            self.raise_enforced(keys).await?;
        }
        Ok(())
    }

    async fn raise_enforced(&self, keys: Vec<KeyUsage>) -> RedisResult<()> {
        let batch = self.state.resync.lock().enforced_batch(keys, &self.state.names, self.clocks);
        self.send(batch, RESYNC_TIMEOUT).await
    }

    async fn raise_paced(&self, since: Mono) -> RedisResult<()> {
        let pacers = self.state.resync.lock().pacers.clone();
        for pacer in &pacers {
            for used in (0..).map_while(|page| pacer.used(page, since)) {
                self.send(paced_batch(used, &self.state.names, self.clocks), RESYNC_TIMEOUT).await?;
            }
        }
        Ok(())
    }
}
