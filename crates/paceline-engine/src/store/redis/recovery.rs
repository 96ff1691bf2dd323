//! The way back after an outage.

use std::time::Duration;

use ahash::HashSet;
use paceline_core::time::Mono;
use redis::RedisResult;

use super::batch_worker::{BatchWorker, connect};
use super::calls::Calls;
use super::resync::paced_calls;
use crate::store::memory::{Copied, SHARDS};

/// For handing usage back, of which requests wait only for the last part.
const LONG_TIMEOUT: Duration = Duration::from_secs(5);

impl BatchWorker {
    /// Connects again, and raises the store's counters to this node's: it may have missed calls, or lost everything.
    pub async fn come_back(&mut self) -> RedisResult<()> {
        // A Cluster's client finds its way by itself, also when the node in the URL is the one that died.
        if !self.shared.names.is_cluster || self.poll().await.is_err() {
            *self.shared.connection.lock() = connect(&self.shared.settings).await?;
            self.poll().await?;
        }
        self.shared.resync.lock().missed = Some(HashSet::default());
        let handed_back = self.hand_back().await;
        self.shared.resync.lock().missed = None;
        self.renewed_at = Mono(0);
        handed_back.inspect_err(|_| self.shared.inbox.set_open(false))
    }

    /// Requests are decided alone meanwhile, so each pass leaves a little for the next. They wait for the last.
    async fn hand_back(&self) -> RedisResult<()> {
        // These go first. The usage that follows has them in it, and a store that has lost its data ignores a refund.
        let mut calls = Calls::default();
        self.gather_amendments(&mut calls);
        self.send(calls, LONG_TIMEOUT).await?;
        let (first_began, copies) = (self.clock.now().mono, self.shared.resync.lock().copies.clone());
        for (copy, shard) in copies.iter().flat_map(|copy| (0..SHARDS).map(move |shard| (copy, shard))) {
            self.raise_enforced(copy.shard(shard)).await?;
        }
        self.raise_paced(Mono(0)).await?;
        let second_began = self.clock.now().mono;
        self.catch_up(first_began).await?;
        // The store may have been handed their effect already.
        self.shared.amendments.lock().clear();
        self.shared.inbox.set_open(true);
        self.catch_up(second_began).await
    }

    async fn catch_up(&self, since: Mono) -> RedisResult<()> {
        // First, before turns that wait for the store are among them.
        self.raise_paced(since).await?;
        let (missed, copies) = {
            let mut resync = self.shared.resync.lock();
            (resync.missed.replace(HashSet::default()).unwrap_or_default(), resync.copies.clone())
        };
        for copy in copies {
            self.raise_enforced(missed.iter().filter_map(|(quota, key)| copy.key(*quota, key)).collect()).await?;
        }
        Ok(())
    }

    async fn raise_enforced(&self, keys: Vec<Copied>) -> RedisResult<()> {
        let calls = self.shared.resync.lock().enforced_calls(keys, &self.shared.names, self.clocks);
        self.send(calls, LONG_TIMEOUT).await
    }

    async fn raise_paced(&self, since: Mono) -> RedisResult<()> {
        let pacers = self.shared.resync.lock().pacers.clone();
        for used in pacers.iter().flat_map(|pacer| (0..).map_while(|batch| pacer.used(batch, since))) {
            self.send(paced_calls(used, &self.shared.names, self.clocks), LONG_TIMEOUT).await?;
        }
        Ok(())
    }
}
