//! The way back after an outage.

use std::time::Duration;

use ahash::HashSet;
use paceline_core::time::Mono;
use redis::RedisResult;

use super::batch::Batch;
use super::batch_worker::{BatchWorker, connect};
use super::resync::paced_batch;
use crate::store::memory::{KeyUsage, SHARDS};

/// For handing usage back, of which requests wait only for the last part.
const RESYNC_TIMEOUT: Duration = Duration::from_secs(5);

impl BatchWorker {
    /// Connects again, and raises the store's counters to this node's: it may have missed calls, or lost everything.
    pub async fn recover(&mut self) -> RedisResult<()> {
        // A Cluster's client finds its way by itself, also when the node in the URL is the one that died.
        if !self.state.names.is_cluster || self.poll().await.is_err() {
            *self.state.connection.lock() = connect(&self.state.settings).await?;
            self.poll().await?;
        }
        self.state.resync.lock().dirty_keys = Some(HashSet::default());
        let resynced = self.resync().await;
        self.state.resync.lock().dirty_keys = None;
        self.renewed_at = Mono(0);
        resynced.inspect_err(|_| self.state.inbox.set_open(false))
    }

    /// Requests are decided alone meanwhile, so each pass leaves a little for the next. They wait for the last.
    async fn resync(&self) -> RedisResult<()> {
        // These go first. The usage that follows has them in it, and a store that has lost its data ignores a refund.
        let mut batch = Batch::default();
        self.add_amendments(&mut batch);
        self.send(batch, RESYNC_TIMEOUT).await?;
        let (first_began, replicas) = (self.clock.now().mono, self.state.resync.lock().replicas.clone());
        for (replica, shard) in replicas.iter().flat_map(|replica| (0..SHARDS).map(move |shard| (replica, shard))) {
            self.raise_enforced(replica.snapshot_shard(shard)).await?;
        }
        self.raise_paced(Mono(0)).await?;
        let second_began = self.clock.now().mono;
        self.catch_up(first_began).await?;
        // The store may have been handed their effect already.
        self.state.amendments.lock().clear();
        self.state.inbox.set_open(true);
        self.catch_up(second_began).await
    }

    async fn catch_up(&self, since: Mono) -> RedisResult<()> {
        // First, before turns that wait for the store are among them.
        self.raise_paced(since).await?;
        let (dirty_keys, replicas) = {
            let mut resync = self.state.resync.lock();
            (resync.dirty_keys.replace(HashSet::default()).unwrap_or_default(), resync.replicas.clone())
        };
        for replica in replicas {
            self.raise_enforced(
                dirty_keys.iter().filter_map(|(quota, key)| replica.snapshot_key(*quota, key)).collect(),
            )
            .await?;
        }
        Ok(())
    }

    async fn raise_enforced(&self, keys: Vec<KeyUsage>) -> RedisResult<()> {
        let batch = self.state.resync.lock().enforced_batch(keys, &self.state.names, self.clocks);
        self.send(batch, RESYNC_TIMEOUT).await
    }

    async fn raise_paced(&self, since: Mono) -> RedisResult<()> {
        let pacers = self.state.resync.lock().pacers.clone();
        for used in pacers.iter().flat_map(|pacer| (0..).map_while(|batch| pacer.used(batch, since))) {
            self.send(paced_batch(used, &self.state.names, self.clocks), RESYNC_TIMEOUT).await?;
        }
        Ok(())
    }
}
