//! The embedded store: one SQLite file in WAL mode with `synchronous=FULL`.
//!
//! One thread makes every change, and group commit lets many callers share one fsync (`writer`). A second connection
//! serves long reads. A caller hears that a change has been made only after the change is committed.
//!
//! This file implements the store's traits by handing each call to the writer or the reader.

mod accept;
mod idempotency;
mod index_flush;
mod lane_index;
mod open;
mod pending_writes;
mod read;
mod recovery;
mod rekey;
mod scheduling;
mod settings;
mod space;
mod sql;
mod states;
mod stats;
mod sweep;
mod transaction;
mod webhooks;
mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use accept::NewRow;
use async_trait::async_trait;
use idempotency::IdempotencyKeys;
use index_flush::Alias;
use lane_index::LaneIndex;
use paceline_core::time::{Span, Wall};
use paceline_engine::Clock;
use parking_lot::Mutex;
use pending_writes::Partition;
use rusqlite::Connection;
use settings::SettingsTables;
use space::DiskReserve;
use transaction::Tx;
use writer::Writer;

use super::{
    Accepted, Backlog, Capacity, ClusterMember, Counts, DeliveryStore, Filter, Front, IdempotencyState,
    IdempotencyStore, LaneNotifier, MessageStore, QueueStore, Rekey, RekeyBatch, Result, SettingsStore, StartedAttempt,
    StoreError, StoreMaintenance, to_micros,
};
use crate::message::{Change, Idempotency, Message, NewMessage, Seq, Settlement, State, StoredThrottle};
use crate::reconcile::Event;

/// What a message counts for against [`Capacity::bytes`]. The index `messages_expiry` has the same expression.
const SIZE: &str = "length(routing) + length(sealed) + length(body)";

/// The embedded store. The caller makes sure that no other process has the file open.
pub struct Sqlite {
    /// A connection apart from the writer's, so that a long search stalls no message. It is declared first so that it
    /// closes first, and the writer can then fold the log into the file.
    reader: Arc<Mutex<Connection>>,
    writer: Writer,
    notifier: Arc<LaneNotifier>,
    path: PathBuf,
}

impl Sqlite {
    /// Opens or creates the file. A file that has another secret's `check`, or a newer format, is left untouched.
    pub fn open(path: &Path, check: &[u8], clock: Clock) -> Result<Self> {
        let notifier = Arc::new(LaneNotifier::default());
        let space = DiskReserve::open(path)?;
        let db = open::for_writing(path, check)?;
        let writer = Writer::start(db, path, space, notifier.clone(), clock)?;
        Ok(Self { reader: Arc::new(open::for_reading(path)?.into()), writer, notifier, path: path.into() })
    }

    /// Counts the messages in a file that are still to be sent. This needs no secret, and changes nothing.
    pub fn count_backlog(path: &Path) -> Result<u64> {
        let sql = "SELECT count(*) FROM messages WHERE state < 2";
        Ok(open::for_reading(path)?.query_row(sql, [], |row| row.get::<_, i64>(0))?.unsigned_abs())
    }

    /// Runs `read` against one snapshot of the committed data, on a thread that may block.
    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let reader = self.reader.clone();
        let in_one_snapshot = move || read(&*reader.lock().transaction()?);
        Ok(tokio::task::spawn_blocking(in_one_snapshot).await.map_err(StoreError::wrap)??)
    }
}

impl QueueStore for Sqlite {}

impl ClusterMember for Sqlite {}

#[async_trait]
impl MessageStore for Sqlite {
    async fn accept(&self, message: NewMessage, capacity: Capacity) -> Result<Accepted> {
        let row = NewRow::new(message);
        self.writer.write_once(move |tx| tx.accept(row, capacity)).await
    }

    async fn get(&self, seqs: Vec<Seq>) -> Result<Vec<Message>> {
        self.read(move |db| read::messages(db, seqs)).await
    }

    async fn list(&self, filter: Filter) -> Result<Vec<Message>> {
        if let Some(external_id) = &filter.external_id {
            let partition = Partition::of_alias(Alias::External(external_id).fingerprint());
            // If the flush fails on a full disk, the list may lack the last half minute's messages. That is better
            // than no list.
            _ = self.writer.write(move |tx| tx.flush(partition)).await;
        }
        self.read(move |db| read::list(db, &filter)).await
    }

    async fn sealed_headers(&self, seqs: Vec<Seq>) -> Result<Vec<(Seq, Vec<u8>)>> {
        self.writer.peek(move |tx| read::sealed_headers(&tx.db, seqs)).await
    }

    async fn counts(&self) -> Result<Counts> {
        self.writer.peek(|tx| tx.counts()).await
    }

    async fn backlogs(&self) -> Result<Vec<Backlog>> {
        self.writer.peek(|tx| Ok(tx.stats.backlogs())).await
    }

    async fn change_all(&self, seqs: Vec<Seq>, change: Change) -> Result<Vec<Option<State>>> {
        self.writer.write(move |tx| seqs.into_iter().map(|seq| tx.change(seq, &change)).collect()).await
    }

    async fn apply_webhook(&self, event: Event) -> Result<()> {
        self.writer.write(move |tx| tx.apply_webhook(&event)).await
    }

    async fn rekey(&self, rekey: Rekey, state: State, after: Seq) -> Result<RekeyBatch> {
        self.writer.write(move |tx| tx.rekey(&rekey, state, after)).await
    }
}

#[async_trait]
impl DeliveryStore for Sqlite {
    fn notifier(&self) -> &LaneNotifier {
        &self.notifier
    }

    async fn front(&self, lane: i64, limit: usize) -> Result<Front> {
        self.writer.write_early(move |tx| tx.front(lane, limit)).await
    }

    async fn begin(&self, seq: Seq) -> Result<Option<StartedAttempt>> {
        self.writer.write(move |tx| tx.begin(seq)).await
    }

    async fn settle(&self, seq: Seq, settlement: Settlement) -> Result<()> {
        self.writer.write(move |tx| tx.settle(seq, &settlement)).await
    }

    async fn defer(&self, seq: Seq, not_before: Wall) -> Result<()> {
        self.writer.write(move |tx| tx.defer(seq, not_before)).await
    }

    async fn shorten_waits(&self, lanes: Vec<i64>, until: Wall) -> Result<()> {
        self.writer.write(move |tx| tx.shorten_waits(&lanes, until)).await
    }

    async fn park(&self, seqs: Vec<Seq>) -> Result<()> {
        self.writer.write(move |tx| tx.park(&seqs)).await
    }

    async fn unpark(&self, lane: i64) -> Result<bool> {
        // Each lane calls this when it starts, and should not wait for a commit to learn that it has nothing parked.
        if !self.writer.peek(move |tx| LaneIndex(&tx.db).has_parked(lane)).await? {
            return Ok(false);
        }
        self.writer.write(move |tx| LaneIndex(&tx.db).unpark(lane)).await
    }
}

#[async_trait]
impl IdempotencyStore for Sqlite {
    async fn begin_idempotent(&self, idempotency: Idempotency, record: bool) -> Result<Option<IdempotencyState>> {
        self.writer.write(move |tx| IdempotencyKeys(&tx.db).begin(&idempotency, record)).await
    }

    async fn finish_idempotent(&self, key: [u8; 32], response: Option<Vec<u8>>) -> Result<()> {
        self.writer.write(move |tx| IdempotencyKeys(&tx.db).finish(key, response)).await
    }

    async fn accepted_with(&self, keys: Vec<[u8; 32]>) -> Result<Vec<Option<Seq>>> {
        // This read goes as a write, so that its reply waits for the commit and reports only durable messages.
        self.writer.write(move |tx| keys.into_iter().map(|key| IdempotencyKeys(&tx.db).message_of(key)).collect()).await
    }

    async fn free_key(&self, key: [u8; 32], seq: Seq) -> Result<()> {
        self.writer.write(move |tx| IdempotencyKeys(&tx.db).free(key, seq)).await
    }
}

#[async_trait]
impl SettingsStore for Sqlite {
    async fn settings(&self, names: &[&'static str]) -> Result<BTreeMap<String, String>> {
        let names = names.to_vec();
        self.writer.peek(move |tx| SettingsTables(&tx.db).get(&names)).await
    }

    async fn swap_setting(&self, name: &'static str, before: Option<String>, after: Option<String>) -> Result<bool> {
        self.writer.write(move |tx| SettingsTables(&tx.db).swap(name, before, after)).await
    }

    async fn throttles(&self) -> Result<Vec<StoredThrottle>> {
        self.writer.peek(|tx| SettingsTables(&tx.db).throttles(tx.now)).await
    }

    async fn shorten_throttles(&self, throttles: Vec<StoredThrottle>) -> Result<()> {
        self.writer.write(move |tx| SettingsTables(&tx.db).shorten_throttles(&throttles)).await
    }

    async fn proven_accounts(&self) -> Result<Vec<String>> {
        self.writer.peek(|tx| SettingsTables(&tx.db).proven_accounts()).await
    }

    async fn set_business(&self, sender: i64, business: String) -> Result<()> {
        self.writer.write(move |tx| SettingsTables(&tx.db).set_business(sender, &business, tx.now)).await
    }

    async fn businesses(&self, since: Wall) -> Result<Vec<(i64, String)>> {
        self.writer.peek(move |tx| SettingsTables(&tx.db).businesses(since)).await
    }
}

#[async_trait]
impl StoreMaintenance for Sqlite {
    async fn sweep(&self, retention: Span) -> Result<bool> {
        self.writer.write(move |tx| tx.sweep(retention)).await
    }

    async fn back_up(&self, to: PathBuf) -> Result<bool> {
        let from = self.path.clone();
        tokio::task::spawn_blocking(move || open::back_up(&from, &to)).await.map_err(StoreError::wrap)??;
        Ok(true)
    }

    async fn close(&self) {
        // If the flush fails, recovery at the next start rebuilds the same writes.
        _ = self.writer.write(Tx::flush_all).await;
    }
}
