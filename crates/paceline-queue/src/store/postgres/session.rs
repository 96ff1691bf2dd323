//! The writer's connection, with its prepared statements.
//!
//! The connection is not from the pool, because it also listens for this node's notifications. The writer replaces the
//! whole session when the connection is lost.

use std::sync::Arc;

use ahash::HashMap;
use paceline_core::time::{Span, Wall};
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Statement};

use super::batch::{Batch, FrontRequest};
use super::connect::with_timeout;
use super::writer::LEASE;
use super::{Node, rows};
use crate::message::{Lane, Payload, Ready, Seq};
use crate::store::watermark::{Commit, IS_BEHIND};
use crate::store::{Front, Result, StoreError, to_micros};

/// How long a stopped node's row can be relied on. `paceline.reap` keeps the row a day longer, in case the clocks
/// differ.
const NODE_RETENTION: Span = Span::secs(6 * 86_400);

const WORK: &str = "SELECT paceline.work($1, $2, $3, $4, $5, $6, $7, $8)";
const PAYLOADS: &str =
    "SELECT seq, sealed, body, lane FROM paceline.messages WHERE seq = ANY ($2) AND state + 0 = 1 AND node = $1";
const LANES: &str = "SELECT id, account, route, sender FROM paceline.lanes WHERE id = ANY ($1)";
/// Selects a row for each message that may go. A lane with too few such messages gets one more row, with no `seq`,
/// which describes its deferred and parked messages.
const FRONTS: &str = "
    SELECT place, seq, urgency, attempts, routing, not_before, has_parked
    FROM unnest($3::bigint[], $4::bigint[]) WITH ORDINALITY AS asked(id, wanted, place), LATERAL (
        (SELECT seq, urgency, attempts, routing, NULL::bigint AS not_before, false AS has_parked FROM paceline.messages
         WHERE lane = id AND state = 0 AND NOT held AND NOT parked AND not_before <= $2
         ORDER BY lane, urgency, seq LIMIT wanted)
        UNION ALL
        (SELECT NULL, NULL, NULL, NULL, min(not_before), EXISTS (SELECT FROM paceline.messages WHERE lane = id AND parked)
         FROM (
            SELECT not_before FROM paceline.messages
            WHERE lane = id AND state = 0 AND NOT held AND NOT parked AND not_before > $2 ORDER BY lane, urgency, seq
        ) AS later)
        LIMIT wanted
    ) AS front
    WHERE $1 = (SELECT owner FROM paceline.lanes WHERE id = asked.id)";

/// Why a batch has no results.
pub(super) enum CommitError {
    /// The database rolled this try back.
    RolledBack(StoreError),
    /// The reply was lost, so the batch may have been committed.
    InDoubt(StoreError),
}

pub(super) struct Session {
    client: Client,
    work: Statement,
    payloads: Statement,
    lanes: Statement,
    fronts: Statement,
}

impl Session {
    /// Connects and listens. Notifications are lost with a connection, so every lane that this node owns is marked as
    /// notified.
    ///
    /// A database can only have gone back in time while no connection was open, so this is where the database is
    /// checked for the commit `last_known`.
    pub async fn open(node: &Arc<Node>, last_known: Option<Commit>) -> Result<Self> {
        let listener = Arc::downgrade(node);
        let on_notification = move |payload: Option<&str>| {
            if let Some(node) = listener.upgrade() {
                node.on_notification(payload);
            }
        };
        with_timeout(async {
            let client = node.database.connect(on_notification).await?;
            client.batch_execute(&format!("LISTEN paceline_{}", node.id)).await?;
            let oldest_remembered = to_micros(node.clock.now().wall - NODE_RETENTION);
            if let Some(Commit { node: writer, number, .. }) = last_known.filter(|commit| commit.at > oldest_remembered)
            {
                client.execute("SELECT paceline.check_watermark($1, $2, $3)", &[&writer, &number, &IS_BEHIND]).await?;
            }
            let owned = client.query("SELECT id FROM paceline.lanes WHERE owner = $1", &[&node.id]).await?;
            node.notified_lanes.lock().extend(owned.iter().map(|row| (row.get::<_, i64>(0), 0)));
            let prepare = |sql| client.prepare(sql);
            let (work, payloads, lanes, fronts) =
                tokio::try_join!(prepare(WORK), prepare(PAYLOADS), prepare(LANES), prepare(FRONTS))?;
            Ok(Self { client, work, payloads, lanes, fronts })
        })
        .await
    }

    pub fn is_closed(&self) -> bool {
        self.client.is_closed()
    }

    /// Runs a batch through `paceline.work`, and returns that function's results.
    pub async fn commit(
        &self,
        node: i64,
        number: i64,
        now: Wall,
        batch: &Batch,
    ) -> std::result::Result<Vec<i64>, CommitError> {
        let Batch { accepts, begins, settlements, throttles, .. } = batch;
        let lease = LEASE.as_secs_f64();
        let now = to_micros(now);
        let params: [&(dyn ToSql + Sync); 8] = [&node, &number, &lease, &now, accepts, begins, settlements, throttles];
        let reply = with_timeout(async { Ok(self.client.query_one(&self.work, &params).await) }).await;
        match reply.map_err(CommitError::InDoubt)? {
            Ok(row) => Ok(row.get(0)),
            Err(error) if error.as_db_error().is_some_and(is_rollback) => Err(CommitError::RolledBack(error.into())),
            Err(error) => Err(CommitError::InDoubt(error.into())),
        }
    }

    /// Returns the payload and the lane's id of each of these messages that this node is sending.
    pub async fn payloads(&self, node: i64, seqs: &[Seq]) -> Result<HashMap<Seq, (Payload, i64)>> {
        let rows = with_timeout(async { Ok(self.client.query(&self.payloads, &[&node, &seqs]).await?) }).await?;
        let payload = |row: &tokio_postgres::Row| Payload { sealed: row.get(1), body: row.get::<_, Vec<u8>>(2).into() };
        Ok(rows.iter().map(|row| (row.get(0), (payload(row), row.get("lane")))).collect())
    }

    pub async fn lanes(&self, ids: &[i64]) -> Result<Vec<(i64, Lane)>> {
        let rows = with_timeout(async { Ok(self.client.query(&self.lanes, &[&ids]).await?) }).await?;
        Ok(rows.iter().map(|row| (row.get("id"), rows::lane(row))).collect())
    }

    /// Reads the front of each requested lane. A lane that another node owns has an empty front.
    pub async fn fronts(&self, node: i64, now: Wall, requests: &[FrontRequest]) -> Result<Vec<Front>> {
        let lanes: Vec<i64> = requests.iter().map(|request| request.lane).collect();
        let limits: Vec<i64> = requests.iter().map(|request| request.limit as i64).collect();
        let rows = with_timeout(async {
            Ok(self.client.query(&self.fronts, &[&node, &to_micros(now), &lanes, &limits]).await?)
        });
        let mut fronts: Vec<Front> = requests.iter().map(|_| Front::default()).collect();
        for row in rows.await? {
            let front = &mut fronts[row.get::<_, i64>("place") as usize - 1];
            let Some(seq) = row.get("seq") else {
                front.next_due = row.get::<_, Option<i64>>("not_before").map(rows::wall);
                front.has_parked = row.get("has_parked");
                continue;
            };
            let (urgency, attempts) =
                (row.get::<_, i16>("urgency") as u8, row.get::<_, i32>("attempts").unsigned_abs());
            front.ready.push(Ready { seq, urgency, attempts, routing: rows::routing(&row)? });
        }
        Ok(fronts)
    }
}

/// Returns whether an error proves that the transaction was rolled back. A `FATAL` error does not, because it may come
/// just after the commit.
fn is_rollback(error: &tokio_postgres::error::DbError) -> bool {
    error.parsed_severity() == Some(tokio_postgres::error::Severity::Error)
}
