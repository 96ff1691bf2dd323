//! [`DeliveryStore`] for PostgreSQL. The steps of an attempt go through the writer's batches, and the rest uses the pool.

use async_trait::async_trait;
use paceline_core::time::Wall;

use super::batch::{FrontRequest, Job};
use super::rows::{SettlementRow, ThrottleRow};
use super::{Postgres, values};
use crate::message::{Seq, Settlement};
use crate::store::{DeliveryStore, Front, LaneNotifier, Result, SWEEP_BATCH, StartedAttempt, to_micros};

#[async_trait]
impl DeliveryStore for Postgres {
    fn notifier(&self) -> &LaneNotifier {
        &self.node.notifier
    }

    async fn front(&self, lane: i64, limit: usize) -> Result<Front> {
        self.node.submit(|reply| Job::Front(FrontRequest { lane, limit, reply })).await
    }

    async fn begin(&self, seq: Seq) -> Result<Option<StartedAttempt>> {
        self.node.submit(|reply| Job::Begin(seq, reply)).await
    }

    async fn settle(&self, seq: Seq, settlement: Settlement) -> Result<()> {
        let throttles = settlement.throttles.iter().map(ThrottleRow::new).collect();
        let row = SettlementRow::new(seq, settlement);
        self.node.submit(|reply| Job::Settle(row, throttles, reply)).await
    }

    async fn defer(&self, seq: Seq, not_before: Wall) -> Result<()> {
        self.execute("SELECT paceline.defer($1, $2)", values![seq, to_micros(not_before)]).await
    }

    async fn shorten_waits(&self, lanes: Vec<i64>, until: Wall) -> Result<()> {
        self.execute("SELECT paceline.shorten_waits($1, $2)", values![lanes, to_micros(until)]).await
    }

    async fn park(&self, seqs: Vec<Seq>) -> Result<()> {
        self.execute("SELECT paceline.park($1)", values![seqs]).await
    }

    async fn unpark(&self, lane: i64) -> Result<bool> {
        Ok(self.query("SELECT paceline.unpark($1, $2)", values![lane, SWEEP_BATCH as i32]).await?[0].get(0))
    }
}
