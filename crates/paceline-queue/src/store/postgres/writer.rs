//! This node's one writer, with group commit.
//!
//! All the jobs that arrive during one commit share the next, and each commit also renews the node's lease. Batches are
//! numbered, and the database remembers each node's last result. A batch whose reply was lost can therefore be sent
//! again, and is never applied twice.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ahash::HashMap;
use paceline_core::time::Wall;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Node;
use super::batch::Batch;
use super::session::{CommitError, Session};
use crate::message::{Lane, Seq};
use crate::store::notifier::LaneWakeup;
use crate::store::watermark::{Commit, Watermark};
use crate::store::{Result, StartedAttempt, StoreError, to_micros};

/// How long a commit keeps this node's lanes. A dead node's lanes wait for this plus about [`RENEW_EVERY`].
pub(super) const LEASE: Duration = Duration::from_secs(6);
const RENEW_EVERY: Duration = Duration::from_secs(1);
/// How long before the lease ends this node stops sending. It allows for clock drift, and for the write itself.
const LEASE_MARGIN: Duration = Duration::from_millis(500);
const RETRY_EVERY: Duration = Duration::from_millis(250);
/// How long an accept waits to hear whether a commit that lost its connection went through.
const IN_DOUBT_AFTER: Duration = Duration::from_secs(5);
/// After a batch with at least this many accepts, the writer waits up to [`LINGER`] for as many jobs again. A lone
/// message therefore never waits.
const LINGER_THRESHOLD: usize = 8;
const LINGER: Duration = Duration::from_millis(1);
/// The size at which the cache of lanes is emptied.
const MAX_CACHED_LANES: usize = 100_000;

pub(super) struct Writer {
    node: Arc<Node>,
    session: Session,
    batch_number: i64,
    /// When the last committed batch was sent. The lease is counted from then.
    renewed_at: Instant,
    /// A cache of the lanes' names, because a notification carries only a lane's id.
    lanes: HashMap<i64, Lane>,
    watermark: Watermark,
    /// The last batch that changed a message, from this process or the previous one.
    last_known: Option<Commit>,
}

impl Writer {
    /// Connects, and commits an empty batch, which registers the node and takes its lease.
    pub async fn start(node: Arc<Node>, watermark: &Path) -> Result<Self> {
        let (watermark, last_known) = Watermark::open(watermark)?;
        let session = Session::open(&node, last_known).await?;
        let lanes = HashMap::default();
        let mut writer =
            Self { node, session, batch_number: 0, renewed_at: Instant::now(), lanes, watermark, last_known };
        writer.commit(&mut Batch::default()).await?;
        Ok(writer)
    }

    pub async fn run(mut self) {
        let mut last_accepts = 0;
        loop {
            _ = timeout_at(self.renewed_at + RENEW_EVERY, self.node.wakeup.notified()).await;
            // Callers that got their replies together tend to come back together. A commit costs as much as ten
            // messages, so a short wait for those callers pays.
            if last_accepts >= LINGER_THRESHOLD {
                _ = timeout(LINGER, self.node.wait_for_jobs(last_accepts)).await;
            }
            let mut batch = self.node.take_batch();
            last_accepts = batch.accepts.len();
            let Err(error) = self.serve(&mut batch).await else { continue };
            batch.fail(&error);
            self.node.mark_unavailable(error);
            while self.commit(&mut Batch::default()).await.is_err() {
                sleep(RETRY_EVERY).await;
            }
            self.node.mark_available();
        }
    }

    /// Commits a batch if there is any need to, replies to its jobs, and passes notifications on to the drain.
    async fn serve(&mut self, batch: &mut Batch) -> Result<()> {
        if !batch.changes_nothing() || self.renewed_at.elapsed() >= RENEW_EVERY || self.session.is_closed() {
            let results = self.commit(batch).await?;
            let begun = batch.reply_committed(&results);
            self.reply_to_begins(batch, begun).await;
        }
        if !batch.fronts.is_empty() {
            let fronts = self.session.fronts(self.node.id, self.node.clock.now().wall, &batch.fronts).await?;
            for (request, front) in batch.fronts.drain(..).zip(fronts) {
                _ = request.reply.send(Ok(front));
            }
        }
        self.wake_notified_lanes().await
    }

    /// Returns the results of `paceline.work`. After an error, the batch has certainly not been committed.
    async fn commit(&mut self, batch: &mut Batch) -> Result<Vec<i64>> {
        if self.session.is_closed() {
            self.session = Session::open(&self.node, self.last_known).await?;
        }
        self.batch_number += 1;
        let sent_at = Instant::now();
        let now = self.node.clock.now().wall;
        let results = match self.session.commit(self.node.id, self.batch_number, now, batch).await {
            Ok(results) => results,
            Err(CommitError::RolledBack(error)) => return Err(error),
            Err(CommitError::InDoubt(error)) => self.resolve_doubt(batch, now, error).await?,
        };
        self.renewed_at = sent_at;
        // The first batch replaces the previous process's commit, which has been checked and must not raise a second
        // alarm.
        if !batch.changes_nothing() || self.batch_number == 1 {
            let commit = Commit { node: self.node.id, number: self.batch_number, at: to_micros(now) };
            self.last_known = Some(commit);
            self.watermark.advance(commit);
        } else {
            self.watermark.sync();
        }
        Ok(results)
    }

    /// Sends a batch again until its outcome is known. That is harmless, and is the only way to find the outcome out.
    async fn resolve_doubt(&mut self, batch: &mut Batch, now: Wall, cause: StoreError) -> Result<Vec<i64>> {
        self.node.mark_unavailable(cause.clone());
        let doubted_at = Instant::now();
        loop {
            if doubted_at.elapsed() > IN_DOUBT_AFTER {
                batch.reply_in_doubt(&cause);
            }
            if self.reconnect().await.is_err() {
                continue;
            }
            match self.session.commit(self.node.id, self.batch_number, now, batch).await {
                Ok(results) => {
                    self.node.mark_available();
                    return Ok(results);
                }
                // A rollback of this try says nothing about the first try, which may still be running.
                Err(CommitError::RolledBack(error)) if self.confirm_not_committed().await => return Err(error),
                Err(_) => {}
            }
        }
    }

    /// Uses up the batch's number with an empty batch, so that no earlier try can still commit. Returns true if the
    /// database has no results under that number.
    async fn confirm_not_committed(&self) -> bool {
        let now = self.node.clock.now().wall;
        let outcome = self.session.commit(self.node.id, self.batch_number, now, &Batch::default()).await;
        outcome.is_ok_and(|results| results.is_empty())
    }

    async fn reconnect(&mut self) -> Result<()> {
        sleep(RETRY_EVERY).await;
        self.session = Session::open(&self.node, self.last_known).await?;
        Ok(())
    }

    /// Fetches the payloads of the `begun` messages, and replies to every begin. Those messages are already `sending`,
    /// so the fetch is retried for as long as it takes.
    async fn reply_to_begins(&mut self, batch: &mut Batch, begun: &[Seq]) {
        let mut payloads = HashMap::default();
        while !begun.is_empty() {
            match self.session.payloads(self.node.id, begun).await {
                Ok(found) => {
                    payloads = found;
                    break;
                }
                Err(error) => self.node.mark_unavailable(error),
            }
            _ = self.reconnect().await;
        }
        self.node.mark_available();
        let send_by = Some((self.renewed_at + LEASE - LEASE_MARGIN).into());
        for (seq, reply) in batch.begins.iter().zip(batch.begin_replies.drain(..)) {
            _ = reply.send(Ok(payloads.remove(seq).map(|(payload, lane)| StartedAttempt { payload, lane, send_by })));
        }
    }

    /// Passes the database's notifications on to the drain, with each lane's names.
    async fn wake_notified_lanes(&mut self) -> Result<()> {
        let notified = std::mem::take(&mut *self.node.notified_lanes.lock());
        if self.lanes.len() > MAX_CACHED_LANES {
            self.lanes = HashMap::default();
        }
        let uncached: Vec<i64> = notified.keys().copied().filter(|id| !self.lanes.contains_key(id)).collect();
        if !uncached.is_empty() {
            match self.session.lanes(&uncached).await {
                Ok(found) => self.lanes.extend(found),
                Err(error) => {
                    // The notifications are put back for the next try.
                    self.node.notified_lanes.lock().extend(notified);
                    return Err(error);
                }
            }
        }
        let wakeup = |(id, urgency)| Some(LaneWakeup { id, lane: self.lanes.get(&id)?.clone(), urgency });
        self.node.notifier.notify(notified.into_iter().filter_map(wakeup));
        Ok(())
    }
}
