//! [`MessageStore`] for PostgreSQL. New messages go through the writer's batches, and the rest uses the pool.

use async_trait::async_trait;
use tokio_postgres::Row;

use super::batch::Job;
use super::rows::{self, MESSAGES, NewMessageRow};
use super::{Postgres, Values, values};
use crate::message::{Change, Message, NewMessage, Seq, State};
use crate::reconcile::Event;
use crate::store::{Accepted, Backlog, Capacity, Counts, Filter, MessageStore, Rekey, RekeyBatch, Result, to_micros};

impl Postgres {
    async fn query_messages(&self, sql: String, values: Values) -> Result<Vec<Message>> {
        self.query(sql, values).await?.iter().map(rows::message).collect()
    }
}

#[async_trait]
impl MessageStore for Postgres {
    async fn accept(&self, message: NewMessage, capacity: Capacity) -> Result<Accepted> {
        let row = Box::new(NewMessageRow::new(message, capacity));
        self.node.submit(|reply| Job::Accept(row, reply)).await
    }

    async fn get(&self, seqs: Vec<Seq>) -> Result<Vec<Message>> {
        let sql = format!(
            "{MESSAGES} JOIN unnest($1::bigint[]) WITH ORDINALITY AS asked(seq) USING (seq) ORDER BY ordinality"
        );
        self.query_messages(sql, values![seqs]).await
    }

    async fn list(&self, Filter { state, lanes, route, external_id, before, limit }: Filter) -> Result<Vec<Message>> {
        // Each case asks for an order that only one index has, which forces the planner to use that index.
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
        let external_id_hash = external_id.as_deref().map(rows::external_id_hash);
        let values = values![
            before.unwrap_or(Seq::MAX),
            limit as i64,
            state.map(|state| state as i16),
            lanes.account.map(String::into_bytes),
            lanes.sender.map(String::into_bytes),
            external_id.map(String::into_bytes),
            external_id_hash,
            route.map(String::into_bytes)
        ];
        self.query_messages(sql, values).await
    }

    async fn sealed_headers(&self, seqs: Vec<Seq>) -> Result<Vec<(Seq, Vec<u8>)>> {
        let sql = "SELECT seq, sealed FROM paceline.messages WHERE seq = ANY ($1) AND sealed IS NOT NULL";
        Ok(self.query(sql, values![seqs]).await?.iter().map(|row| (row.get(0), row.get(1))).collect())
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
        let backlog = |row: &Row| Backlog { lane: rows::lane(row), messages: row.get::<_, i64>(0).unsigned_abs() };
        Ok(rows.iter().map(backlog).collect())
    }

    async fn change_all(&self, seqs: Vec<Seq>, change: Change) -> Result<Vec<Option<State>>> {
        let targets = State::ALL.map(|from| change.target_state(from).map(|to| to as i16));
        let expires = if let Change::Retry(expires) = change { Some(to_micros(expires)) } else { None };
        let annotation = change.annotation();
        let provider_id = annotation.and_then(|annotation| annotation.provider_id).map(Vec::<u8>::from);
        let note = annotation.map(|annotation| Vec::<u8>::from(annotation.note));
        let values = values![self.node.id, self.now(), seqs, targets, expires, provider_id, note];
        let sql = "SELECT paceline.change($1, $2, seq, $4, $5, $6, $7) FROM unnest($3::bigint[]) AS seq";
        let previous_state = |row: &Row| row.get::<_, Option<i16>>(0).map(rows::state).transpose();
        self.query(sql, values).await?.iter().map(previous_state).collect()
    }

    async fn apply_webhook(&self, event: Event) -> Result<()> {
        self.apply_or_store_webhook(&event).await
    }

    async fn rekey(&self, rekey: Rekey, state: State, after: Seq) -> Result<RekeyBatch> {
        self.rekey_batch(&rekey, state, after).await
    }
}
