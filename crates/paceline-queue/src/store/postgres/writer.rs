//! This node's one writer. Whatever arrives during one commit shares the next, and each commit renews the lease.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use ahash::HashMap;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Node;
use super::batch::Batch;
use super::session::Session;
use crate::message::{Lane, Seq};
use crate::store::watermark::{Commit, Watermark};
use crate::store::{Result, StartedAttempt, StoreError, to_micros};

/// With [`RENEW_EVERY`], how long a dead node's senders wait for another.
pub(super) const LEASE: Duration = Duration::from_secs(6);
const RENEW_EVERY: Duration = Duration::from_secs(1);
/// Room for two clocks that run at different speeds, and for the write itself.
const LEASE_MARGIN: Duration = Duration::from_millis(500);
const RETRY_EVERY: Duration = Duration::from_millis(250);
/// How long an accept waits to hear whether a commit that lost its connection went through.
const IN_DOUBT_AFTER: Duration = Duration::from_secs(5);
/// After a round with this many accepts, the next waits this long for as many. A lone message waits for nothing.
const LINGER_THRESHOLD: usize = 8;
const LINGER: Duration = Duration::from_millis(1);
const MAX_KNOWN_LANES: usize = 100_000;

pub(super) struct Writer {
    node: Arc<Node>,
    session: Session,
    batch_number: i64,
    /// When the last round that was committed began.
    renewed_at: Instant,
    lanes: HashMap<i64, Lane>,
    watermark: Watermark,
    /// The last round that changed a message, of this process or of the one before it.
    last_known: Option<Commit>,
}

impl Writer {
    pub async fn start(node: Arc<Node>, watermark: &Path) -> Result<Self> {
        let (watermark, last_known) = Watermark::open(watermark)?;
        let session = Session::open(&node, last_known).await?;
        let lanes = HashMap::default();
        let mut writer =
            Self { node, session, batch_number: 0, renewed_at: Instant::now(), lanes, watermark, last_known };
        writer.commit(&mut Batch::default()).await.map(|_| writer)
    }

    pub async fn run(mut self) {
        let mut last_accepts = 0;
        loop {
            _ = timeout_at(self.renewed_at + RENEW_EVERY, self.node.wakeup.notified()).await;
            // Those who were answered together come back together, and a round costs as much as ten messages.
            if last_accepts >= LINGER_THRESHOLD {
                _ = timeout(LINGER, self.node.until_waiting(last_accepts)).await;
            }
            let mut batch = self.node.take_batch();
            last_accepts = batch.accepts.len();
            let Err(error) = self.serve(&mut batch).await else { continue };
            batch.fail(&error);
            self.node.set_failing(Some(error));
            while self.commit(&mut Batch::default()).await.is_err() {
                sleep(RETRY_EVERY).await;
            }
            self.node.set_failing(None);
        }
    }

    async fn serve(&mut self, batch: &mut Batch) -> Result<()> {
        if !batch.changes_nothing() || self.renewed_at.elapsed() >= RENEW_EVERY || self.session.is_closed() {
            let results = self.commit(batch).await?;
            let begun = batch.committed(&results);
            self.reply_to_begins(batch, begun).await;
        }
        if !batch.fronts.is_empty() {
            let fronts = self.session.fronts(self.node.id, self.node.clock.now().wall, &batch.fronts).await?;
            batch.fronts.drain(..).zip(fronts).for_each(|((_, _, reply), front)| _ = reply.send(Ok(front)));
        }
        self.notify().await
    }

    /// After an error the round has certainly not been committed.
    async fn commit(&mut self, batch: &mut Batch) -> Result<Vec<i64>> {
        if self.session.is_closed() {
            self.session = Session::open(&self.node, self.last_known).await?;
        }
        self.batch_number += 1;
        let (began, node, now) = (Instant::now(), self.node.id, self.node.clock.now().wall);
        let mut outcome = self.session.work(node, self.batch_number, now, batch).await;
        if let Err(error) = outcome.clone() {
            // The same round again is harmless, and is the only way to find out.
            self.node.set_failing(Some(error.clone()));
            let doubted_at = Instant::now();
            while !matches!(outcome, Ok(Ok(_))) {
                if doubted_at.elapsed() > IN_DOUBT_AFTER {
                    batch.leave_in_doubt(&error);
                }
                outcome = match self.reconnect().await {
                    // A refusal now says nothing about the first try, unless that is known to have ended.
                    Ok(()) => match self.session.work(node, self.batch_number, now, batch).await {
                        Ok(Err(db_error)) if self.confirm_not_committed().await => return Err(db_error),
                        outcome => outcome,
                    },
                    Err(error) => Err(error),
                };
            }
            self.node.set_failing(None);
        }
        let results = outcome??;
        self.renewed_at = began;
        // The first round replaces the earlier process's commit, which has been checked and must not raise a second alarm.
        if !batch.changes_nothing() || self.batch_number == 1 {
            let commit = *self.last_known.insert(Commit { node, number: self.batch_number, at: to_micros(now) });
            self.watermark.advance(commit);
        } else {
            self.watermark.sync();
        }
        Ok(results)
    }

    /// Uses up the round's number with an empty round. Returns whether that shows that the round was not committed.
    async fn confirm_not_committed(&self) -> bool {
        let (node, now) = (self.node.id, self.node.clock.now().wall);
        matches!(self.session.work(node, self.batch_number, now, &Batch::default()).await, Ok(Ok(results)) if results.is_empty())
    }

    async fn reconnect(&mut self) -> Result<()> {
        sleep(RETRY_EVERY).await;
        self.session = Session::open(&self.node, self.last_known).await?;
        Ok(())
    }

    /// These are `sending` now, so their callers must get them, however long that takes.
    async fn reply_to_begins(&mut self, batch: &mut Batch, begun: &[Seq]) {
        let mut payloads = HashMap::default();
        while !begun.is_empty() {
            match self.session.payloads(self.node.id, begun).await {
                Ok(found) => {
                    payloads = found;
                    break;
                }
                Err(error) => self.node.set_failing(Some(error)),
            }
            _ = self.reconnect().await;
        }
        self.node.set_failing(None);
        let send_by = Some((self.renewed_at + LEASE - LEASE_MARGIN).into());
        for (seq, reply) in batch.begins.iter().zip(batch.begin_replies.drain(..)) {
            _ = reply.send(Ok(payloads.remove(seq).map(|(payload, lane)| StartedAttempt { payload, lane, send_by })));
        }
    }

    async fn notify(&mut self) -> std::result::Result<(), StoreError> {
        let notified_lanes = std::mem::take(&mut *self.node.notified_lanes.lock());
        if self.lanes.len() > MAX_KNOWN_LANES {
            self.lanes = HashMap::default();
        }
        let unknown: Vec<i64> = notified_lanes.keys().copied().filter(|id| !self.lanes.contains_key(id)).collect();
        if !unknown.is_empty() {
            let found = self.session.lanes(&unknown).await;
            self.lanes.extend(found.inspect_err(|_| self.node.notified_lanes.lock().extend(&notified_lanes))?);
        }
        self.node.notifier.notify(
            notified_lanes.into_iter().filter_map(|(id, urgency)| Some((id, self.lanes.get(&id)?.clone(), urgency))),
        );
        Ok(())
    }
}
