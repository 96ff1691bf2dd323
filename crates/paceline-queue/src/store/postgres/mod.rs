//! The queue in PostgreSQL, for several nodes. Any node accepts, and each lane is drained by the node that owns it.
//!
//! `functions.sql` changes the states. Accepting, beginning and settling go through one writer for each node, in
//! rounds; everything else takes a connection from a small pool.

mod batch;
mod connect;
mod node;
mod rekey;
mod rows;
mod session;
mod url;
mod webhooks;
mod writer;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use batch::Job;
use connect::Database;
use node::Node;
use paceline::Clock;
use paceline_core::claim::QuotaId;
use paceline_core::time::{Span, Wall};
use rows::{MESSAGES, NewMessageRow, SettlementRow};
use tokio::runtime::Runtime;
use tokio_postgres::Row;
use tokio_postgres::types::ToSql;
pub use url::Url;
use writer::Writer;

use super::{
    Accepted, Backlog, Capacity, Counts, Filter, Front, IdempotencyState, LaneNotifier, QueueStore, Rekey, RekeyBatch,
    Result, SWEEP_BATCH, StartedAttempt, StoreError, to_micros,
};
use crate::message::{Change, Idempotency, Message, NewMessage, Seq, Settlement, State, StoredThrottle};
use crate::reconcile::Event;

/// A statement's parameters.
type Values = Vec<Box<dyn ToSql + Send + Sync>>;

macro_rules! values {
    ($($value:expr),*) => { vec![$(Box::new($value) as _),*] };
}
use values;

/// The shared store.
pub struct Postgres {
    node: Arc<Node>,
    /// Its connections belong to no caller's runtime.
    runtime: Option<Runtime>,
    writer: tokio::task::AbortHandle,
}

impl Postgres {
    /// Connects, creates or migrates the schema `paceline`, and joins the nodes. All of them have the same `fleet` and
    /// the same `check` of their secret. Without `tls`, it trusts no server. The file `watermark` tells this
    /// node whether the database has gone back in time.
    pub async fn open(
        url: Url,
        tls: Option<rustls::ClientConfig>,
        (fleet, check): (&str, &[u8]),
        watermark: PathBuf,
        clock: Clock,
    ) -> Result<Self> {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).thread_name("paceline-store").enable_all().build();
        let runtime = runtime.map_err(|error| StoreError::new(error.to_string()))?;
        let (node, fleet, check) =
            (Arc::new(Node::new(Database::new(url, tls), clock)), fleet.to_owned(), check.to_vec());
        let mut store =
            Self { node: node.clone(), writer: runtime.spawn(async {}).abort_handle(), runtime: Some(runtime) };
        let start = async move {
            node.database.migrate(&fleet, &check).await?;
            Ok(tokio::spawn(Writer::start(node, &watermark).await?.run()).abort_handle())
        };
        store.writer = store.spawn(start).await?;
        store.retry_webhooks().await.map(|()| store)
    }

    fn spawn<T: Send + 'static, W>(&self, work: W) -> impl Future<Output = Result<T>> + use<T, W>
    where
        W: Future<Output = Result<T>> + Send + 'static,
    {
        let task = self.runtime.as_ref().expect("it is taken only when dropped").spawn(work);
        async { task.await.map_err(|_| StoreError::new("the store has stopped"))? }
    }

    async fn query(&self, sql: impl Into<String>, values: Values) -> Result<Vec<Row>> {
        let (node, sql) = (self.node.clone(), sql.into());
        node.ensure_available()?;
        self.spawn(async move { node.database.query(&sql, &values).await }).await
    }

    async fn messages(&self, sql: String, values: Values) -> Result<Vec<Message>> {
        self.query(sql, values).await?.iter().map(rows::message).collect()
    }

    fn now(&self) -> i64 {
        to_micros(self.node.clock.now().wall)
    }

    /// After a failure the key may have been recorded all the same, and would stay in progress for good.
    async fn insert_key(&self, Idempotency { key, request, expires }: Idempotency) -> Result<bool> {
        let (node, token) = (self.node.clone(), fastrand::i64(..));
        node.ensure_available()?;
        let sql =
            "INSERT INTO paceline.idempotency VALUES ($1, $2, $3, NULL, $4, $5) ON CONFLICT DO NOTHING RETURNING true";
        let inserted = self.query(sql, values![key, request, to_micros(expires), node.id, token]).await;
        if inserted.is_err() {
            drop(self.spawn(async move {
                let undo = "DELETE FROM paceline.idempotency WHERE key = $1 AND token = $2";
                while node.database.query(undo, &values![key, token]).await.is_err() {
                    tokio::time::sleep(Duration::from_secs(1)).await;
                }
                Ok(())
            }));
        }
        Ok(!inserted?.is_empty())
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

#[async_trait]
impl QueueStore for Postgres {
    fn notifier(&self) -> &LaneNotifier {
        &self.node.notifier
    }

    async fn accept(&self, message: NewMessage, capacity: Capacity) -> Result<Accepted> {
        let row = Box::new(NewMessageRow::new(message, capacity));
        self.node.submit(|reply| Job::Accept(row, reply)).await
    }

    async fn front(&self, lane: i64, limit: usize) -> Result<Front> {
        self.node.submit(|reply| Job::Front(lane, limit, reply)).await
    }

    async fn begin(&self, seq: Seq) -> Result<Option<StartedAttempt>> {
        self.node.submit(|reply| Job::Begin(seq, reply)).await
    }

    async fn settle(&self, seq: Seq, settlement: Settlement) -> Result<()> {
        let (settlement_row, throttles) = SettlementRow::new(seq, settlement);
        self.node.submit(|reply| Job::Settle(settlement_row, throttles, reply)).await
    }

    async fn defer(&self, seq: Seq, not_before: Wall) -> Result<()> {
        self.query("SELECT paceline.defer($1, $2)", values![seq, to_micros(not_before)]).await.map(drop)
    }

    async fn shorten_waits(&self, lanes: Vec<i64>, until: Wall) -> Result<()> {
        self.query("SELECT paceline.shorten_waits($1, $2)", values![lanes, to_micros(until)]).await.map(drop)
    }

    async fn park(&self, seqs: Vec<Seq>) -> Result<()> {
        self.query("SELECT paceline.park($1)", values![seqs]).await.map(drop)
    }

    async fn unpark(&self, lane: i64) -> Result<bool> {
        Ok(self.query("SELECT paceline.unpark($1, $2)", values![lane, SWEEP_BATCH as i32]).await?[0].get(0))
    }

    async fn sealed_headers(&self, seqs: Vec<Seq>) -> Result<Vec<(Seq, Vec<u8>)>> {
        let sql = "SELECT seq, sealed FROM paceline.messages WHERE seq = ANY ($1) AND sealed IS NOT NULL";
        Ok(self.query(sql, values![seqs]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    async fn rekey(&self, rekey: Rekey, state: State, after: Seq) -> Result<RekeyBatch> {
        self.rekey_batch(&rekey, state, after).await
    }

    async fn change_all(&self, seqs: Vec<Seq>, change: Change) -> Result<Vec<Option<State>>> {
        let targets = State::ALL.map(|from| change.target_state(from).map(|to| to as i16));
        let expires = if let Change::Retry(expires) = change { Some(to_micros(expires)) } else { None };
        let (provider_id, note) = change.annotation().unzip();
        let [provider_id, note] = [provider_id.flatten(), note].map(|text| text.map(Vec::<u8>::from));
        let values = values![self.node.id, self.now(), seqs, targets, expires, provider_id, note];
        let sql = "SELECT paceline.change($1, $2, seq, $4, $5, $6, $7) FROM unnest($3::bigint[]) AS seq";
        let was_in = |row: &Row| row.get::<_, Option<i16>>(0).map(rows::state).transpose();
        self.query(sql, values).await?.iter().map(was_in).collect()
    }

    async fn apply_webhook(&self, event: Event) -> Result<()> {
        self.match_webhook(&event).await
    }

    async fn sweep(&self, retention: Span) -> Result<bool> {
        self.retry_webhooks().await?;
        let values =
            values![self.node.id, self.now(), to_micros(self.node.clock.now().wall - retention), SWEEP_BATCH as i32];
        Ok(self.query("SELECT paceline.tidy($1, $2, $3, $4)", values).await?[0].get(0))
    }

    async fn get(&self, seqs: Vec<Seq>) -> Result<Vec<Message>> {
        self.messages(
            format!(
                "{MESSAGES} JOIN unnest($1::bigint[]) WITH ORDINALITY AS asked(seq) USING (seq) ORDER BY ordinality"
            ),
            values![seqs],
        )
        .await
    }

    async fn list(&self, Filter { state, lanes, route, external_id, before, limit }: Filter) -> Result<Vec<Message>> {
        // Each index is asked for by the order that only it has.
        let (range, order) = match (&external_id, state) {
            (Some(_), _) => ("namesake = $7 AND seq + 0 < $1", "namesake DESC, seq DESC"),
            (None, Some(_)) => ("(state, seq) >= ($3, 0) AND (state, seq) < ($3, $1)", "state DESC, seq DESC"),
            (None, None) => ("seq < $1", "seq DESC"),
        };
        let sql = format!(
            "{MESSAGES} WHERE coalesce(state = $3, true) AND coalesce(account = $4, true) AND coalesce(sender = $5, true)
             AND coalesce(route = $8, true)
             AND ($6::bytea IS NULL OR external_id = $6 AND namesake + 0 = $7::bigint) AND {range} ORDER BY {order} LIMIT $2"
        );
        let namesake = external_id.as_deref().map(rows::external_id_hash);
        let [account, sender, route, external_id] =
            [lanes.account, lanes.sender, route, external_id].map(|text| text.map(String::into_bytes));
        let (before, state) = (before.unwrap_or(Seq::MAX), state.map(|state| state as i16));
        self.messages(sql, values![before, limit as i64, state, account, sender, external_id, namesake, route]).await
    }

    async fn counts(&self) -> Result<Counts> {
        let sql = "SELECT messages, CASE WHEN state < 2 AND messages > 0 THEN (
                       SELECT seq FROM paceline.messages WHERE (state, seq) >= (counts.state, 0) ORDER BY state, seq LIMIT 1
                   ) END FROM paceline.counts ORDER BY state";
        let rows = self.query(sql, values![]).await?;
        let by_state =
            std::array::from_fn(|state| rows.get(state).map_or(0, |row| row.get::<_, i64>(0).unsigned_abs()));
        let oldest = rows.iter().filter_map(|row| row.get::<_, Option<i64>>(1)).min().map(rows::wall);
        Ok(Counts { by_state, oldest, is_failing: false })
    }

    async fn backlogs(&self) -> Result<Vec<Backlog>> {
        let rows = self.query("SELECT in_line, account, route, sender FROM paceline.lanes", values![]).await?;
        Ok(rows
            .iter()
            .map(|row| Backlog { lane: rows::lane(row), messages: row.get::<_, i64>(0).unsigned_abs() })
            .collect())
    }

    async fn throttles(&self) -> Result<Vec<StoredThrottle>> {
        let rows = self.query("SELECT quota, key, until FROM paceline.throttles WHERE until > $1", values![self.now()]);
        let throttle = |row: &Row| StoredThrottle {
            quota: QuotaId(row.get::<_, i64>(0) as u32),
            key: rows::text(row.get(1)),
            until: rows::wall(row.get(2)),
        };
        Ok(rows.await?.iter().map(throttle).collect())
    }

    async fn shorten_throttles(&self, throttles: Vec<StoredThrottle>) -> Result<()> {
        for StoredThrottle { quota, key, until } in throttles {
            let sql = "UPDATE paceline.throttles SET until = least(until, $3) WHERE quota = $1 AND key = $2";
            self.query(sql, values![i64::from(quota.0), Vec::from(key.as_bytes()), to_micros(until)]).await?;
        }
        Ok(())
    }

    async fn proven_accounts(&self) -> Result<Vec<String>> {
        let rows = self.query("SELECT account FROM paceline.accounts WHERE is_proven", values![]).await?;
        Ok(rows.iter().map(|row| rows::text(row.get(0))).collect())
    }

    async fn accepted_with(&self, keys: Vec<[u8; 32]>) -> Result<Vec<Option<Seq>>> {
        let sql = "SELECT (SELECT seq FROM paceline.idempotency WHERE key = asked) FROM unnest($1::bytea[]) AS asked";
        Ok(self.query(sql, values![keys]).await?.iter().map(|row| row.get(0)).collect())
    }

    async fn free_key(&self, key: [u8; 32], seq: Seq) -> Result<()> {
        self.query("DELETE FROM paceline.idempotency WHERE key = $1 AND seq = $2", values![key, seq]).await.map(drop)
    }

    async fn settings(&self, names: &[&'static str]) -> Result<BTreeMap<String, String>> {
        let rows = self
            .query("SELECT name, value FROM paceline.settings WHERE name = ANY ($1)", values![names.to_vec()])
            .await?;
        Ok(rows.iter().map(|row| (row.get(0), row.get(1))).collect())
    }

    async fn swap_setting(&self, name: &'static str, before: Option<String>, after: Option<String>) -> Result<bool> {
        let (sql, values): (_, Values) = match (before, after) {
            (None, None) => return Ok(!self.settings(&[name]).await?.contains_key(name)),
            (None, Some(after)) => {
                ("INSERT INTO paceline.settings VALUES ($1, $2) ON CONFLICT DO NOTHING", values![name, after])
            }
            (Some(before), None) => {
                ("DELETE FROM paceline.settings WHERE name = $1 AND value = $2", values![name, before])
            }
            (Some(before), Some(after)) => {
                ("UPDATE paceline.settings SET value = $3 WHERE name = $1 AND value = $2", values![name, before, after])
            }
        };
        Ok(!self.query(format!("{sql} RETURNING true"), values).await?.is_empty())
    }

    async fn set_business(&self, sender: i64, business: String) -> Result<()> {
        let sql = "INSERT INTO paceline.businesses VALUES ($1, $2, $3)
                   ON CONFLICT (sender) DO UPDATE SET business = $2, updated = $3";
        self.query(sql, values![sender, business.into_bytes(), self.now()]).await.map(drop)
    }

    async fn businesses(&self, since: Wall) -> Result<Vec<(i64, String)>> {
        let sql = "SELECT sender, business FROM paceline.businesses WHERE updated >= $1";
        let rows = self.query(sql, values![to_micros(since)]).await?;
        Ok(rows.iter().map(|row| (row.get(0), rows::text(row.get(1)))).collect())
    }

    async fn begin_idempotent(&self, idempotency: Idempotency, record: bool) -> Result<Option<IdempotencyState>> {
        let sql = "SELECT request = $2, seq, answer FROM paceline.idempotency WHERE key = $1";
        loop {
            if record && self.insert_key(idempotency).await? {
                return Ok(None);
            }
            let rows = self.query(sql, values![idempotency.key, idempotency.request]).await?;
            let known = rows.first().map(|row| IdempotencyState::new((row.get(0), row.get(1), row.get(2))));
            // Otherwise it was freed between the two statements.
            if known.is_some() || !record {
                return Ok(known);
            }
        }
    }

    async fn finish_idempotent(&self, key: [u8; 32], answer: Option<Vec<u8>>) -> Result<()> {
        let (own, node) = ("key = $1 AND node = $2 AND seq IS NULL", self.node.id);
        match answer {
            Some(answer) => {
                self.query(
                    format!("UPDATE paceline.idempotency SET answer = $3 WHERE {own}"),
                    values![key, node, answer],
                )
                .await
            }
            None => self.query(format!("DELETE FROM paceline.idempotency WHERE {own}"), values![key, node]).await,
        }
        .map(drop)
    }

    async fn exchange_holds(&self, own: String) -> Result<Vec<String>> {
        let sql = "WITH told AS (UPDATE paceline.nodes SET holds = $2 WHERE id = $1 AND holds IS DISTINCT FROM $2)
                   SELECT holds FROM paceline.nodes WHERE id <> $1 AND holds IS NOT NULL";
        Ok(self.query(sql, values![self.node.id, own]).await?.iter().map(|row| row.get(0)).collect())
    }

    async fn hand_over_lanes(&self) {
        _ = self.query("UPDATE paceline.nodes SET is_draining = false WHERE id = $1", values![self.node.id]).await;
    }

    async fn close(&self) {
        self.writer.abort();
        // No round that is still on its way may renew the lease.
        let sql = "UPDATE paceline.nodes SET expires = now(), round = round + 2 WHERE id = $1";
        _ = self.query(sql, values![self.node.id]).await;
    }
}
