//! The embedded store: one SQLite file in WAL mode with `synchronous=FULL`, one writer, and group commit.

mod idempotency;
mod index_flush;
mod lane_index;
mod open;
mod pending_writes;
mod read;
mod space;
mod states;
mod stats;
mod sweep;
mod writer;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use async_trait::async_trait;
use index_flush::Alias;
use paceline::Clock;
use paceline_core::time::{Span, Wall};
use parking_lot::Mutex;
use pending_writes::Partition;
use rusqlite::{Connection, ffi};
use space::DiskReserve;
use writer::{Tx, Writer};

use super::{
    Accepted, Backlog, Capacity, Counts, Filter, Front, IdempotencyState, LaneNotifier, QueueStore, Rekey, RekeyBatch,
    Result, StartedAttempt, StoreError, to_micros,
};
use crate::message::{Change, Idempotency, Message, NewMessage, Routing, Seq, Settlement, State, StoredThrottle};
use crate::reconcile::Event;

/// What a message counts for against [`Capacity::bytes`]. The index `messages_expiry` has the same expression.
const SIZE: &str = "length(routing) + length(sealed) + length(body)";

/// The embedded store. The caller makes sure that no other process has the file.
pub struct Sqlite {
    /// Apart from the writer, so that a long search stalls no message. It closes first.
    reader: Arc<Mutex<Connection>>,
    writer: Writer,
    notifier: Arc<LaneNotifier>,
    path: PathBuf,
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        // A quota, or a limit on the size of files, shows as a failed write and not as a full disk.
        let of_space = [ffi::SQLITE_FULL, ffi::SQLITE_IOERR_WRITE, ffi::SQLITE_IOERR_SHMSIZE];
        let may_lack_space = error.sqlite_error().is_some_and(|error| of_space.contains(&error.extended_code.get()));
        Self { may_lack_space, ..Self::new(error.to_string()) }
    }
}

impl Sqlite {
    /// Opens or creates the file. One that has another secret's `check`, or a newer format, is left untouched.
    pub fn open(path: &Path, check: &[u8], clock: Clock) -> Result<Self> {
        let notifier = Arc::new(LaneNotifier::default());
        let space = DiskReserve::open(path)?;
        let db = open::for_writing(path, check)?;
        let writer = Writer::start(db, path, space, notifier.clone(), clock)?;
        Ok(Self { reader: Arc::new(open::for_reading(path)?.into()), writer, notifier, path: path.into() })
    }

    /// How many messages in the file are still to be sent. It takes no secret, and changes nothing.
    pub fn count_backlog(path: &Path) -> Result<u64> {
        let sql = "SELECT count(*) FROM messages WHERE state < 2";
        Ok(open::for_reading(path)?.query_row(sql, [], |row| row.get::<_, i64>(0))?.unsigned_abs())
    }

    async fn read<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let reader = self.reader.clone();
        let in_one_snapshot = move || read(&*reader.lock().transaction()?);
        Ok(tokio::task::spawn_blocking(in_one_snapshot).await.map_err(|error| StoreError::new(error.to_string()))??)
    }
}

#[async_trait]
impl QueueStore for Sqlite {
    fn notifier(&self) -> &LaneNotifier {
        &self.notifier
    }

    async fn accept(&self, message: NewMessage, capacity: Capacity) -> Result<Accepted> {
        let row = states::NewRow::new(message);
        self.writer.write_once(move |tx| tx.accept(row, capacity)).await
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
        self.writer.write(move |tx| lanes.into_iter().try_for_each(|lane| tx.shorten_waits(lane, until))).await
    }

    async fn park(&self, seqs: Vec<Seq>) -> Result<()> {
        self.writer.write(move |tx| seqs.into_iter().try_for_each(|seq| tx.park(seq))).await
    }

    async fn unpark(&self, lane: i64) -> Result<bool> {
        // Each lane does this when it starts, and should not wait for a commit to learn that it has nothing parked.
        if !self.writer.peek(move |tx| tx.has_parked(lane)).await? {
            return Ok(false);
        }
        self.writer.write(move |tx| tx.unpark(lane)).await
    }

    async fn sealed_headers(&self, seqs: Vec<Seq>) -> Result<Vec<(Seq, Vec<u8>)>> {
        let sql = "SELECT seq, sealed FROM messages WHERE seq = ? AND sealed NOT NULL";
        let find = move |tx: &Tx, seq| tx.query_opt(sql, [seq], |row| row.try_into()).transpose();
        self.writer.peek(move |tx| seqs.into_iter().filter_map(|seq| find(tx, seq)).collect()).await
    }

    async fn rekey(&self, rekey: Rekey, state: State, after: Seq) -> Result<RekeyBatch> {
        self.writer.write(move |tx| tx.rekey(&rekey, state, after)).await
    }

    async fn change_all(&self, seqs: Vec<Seq>, change: Change) -> Result<Vec<Option<State>>> {
        self.writer.write(move |tx| seqs.into_iter().map(|seq| tx.change(seq, &change)).collect()).await
    }

    async fn apply_webhook(&self, event: Event) -> Result<()> {
        self.writer.write(move |tx| tx.apply_webhook(&event)).await
    }

    async fn sweep(&self, retention: Span) -> Result<bool> {
        self.writer.write(move |tx| tx.sweep(retention)).await
    }

    async fn get(&self, seqs: Vec<Seq>) -> Result<Vec<Message>> {
        self.read(move |db| read::messages(db, seqs)).await
    }

    async fn list(&self, filter: Filter) -> Result<Vec<Message>> {
        if let Some(partition) =
            filter.external_id.as_ref().map(|id| Partition::of_alias(Alias::External(id).fingerprint()))
        {
            // On a full disk the last half minute's may be missing, which is better than no list.
            _ = self.writer.write(move |tx| tx.flush(partition)).await;
        }
        self.read(move |db| read::list(db, &filter)).await
    }

    async fn counts(&self) -> Result<Counts> {
        self.writer.peek(|tx| tx.counts()).await
    }

    async fn backlogs(&self) -> Result<Vec<Backlog>> {
        self.writer.peek(|tx| Ok(tx.stats.backlogs())).await
    }

    async fn throttles(&self) -> Result<Vec<StoredThrottle>> {
        self.writer.peek(|tx| tx.throttles()).await
    }

    async fn shorten_throttles(&self, throttles: Vec<StoredThrottle>) -> Result<()> {
        let shorten = |tx: &Tx, StoredThrottle { quota, key, until }| {
            let sql = "UPDATE throttles SET until = min(until, ?) WHERE quota = ? AND key = ?";
            tx.execute_cached(sql, (to_micros(until), quota.0, key.as_str())).map(drop)
        };
        self.writer.write(move |tx| throttles.into_iter().try_for_each(|throttle| shorten(tx, throttle))).await
    }

    async fn proven_accounts(&self) -> Result<Vec<String>> {
        self.writer.peek(|tx| tx.query_all("SELECT account FROM proven", [], |row| row.get(0))).await
    }

    async fn accepted_with(&self, keys: Vec<[u8; 32]>) -> Result<Vec<Option<Seq>>> {
        let find = |tx: &Tx, key| {
            Ok(tx.query_opt("SELECT seq FROM idempotency WHERE key = ?", [key], |row| row.get(0))?.flatten())
        };
        // As a write, so that it tells of nothing that is not committed.
        self.writer.write(move |tx| keys.into_iter().map(|key| find(tx, key)).collect()).await
    }

    async fn free_key(&self, key: [u8; 32], seq: Seq) -> Result<()> {
        self.writer
            .write(move |tx| {
                tx.execute_cached("DELETE FROM idempotency WHERE key = ? AND seq = ?", (key, seq)).map(drop)
            })
            .await
    }

    async fn settings(&self, names: &[&'static str]) -> Result<BTreeMap<String, String>> {
        let names = names.to_vec();
        let find = |tx: &Tx, name| {
            tx.query_opt("SELECT name, value FROM settings WHERE name = ?", [name], |row| row.try_into())
        };
        self.writer.peek(move |tx| names.into_iter().filter_map(|name| find(tx, name).transpose()).collect()).await
    }

    async fn swap_setting(&self, name: &'static str, before: Option<String>, after: Option<String>) -> Result<bool> {
        let swap = move |tx: &mut Tx| {
            if tx.query_opt("SELECT value FROM settings WHERE name = ?", [name], |row| row.get(0))? != before {
                return Ok(false);
            }
            match after {
                Some(value) => tx.execute_cached("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, value))?,
                None => tx.execute_cached("DELETE FROM settings WHERE name = ?", [name])?,
            };
            Ok(true)
        };
        self.writer.write(swap).await
    }

    async fn set_business(&self, sender: i64, business: String) -> Result<()> {
        let sql = "INSERT OR REPLACE INTO businesses VALUES (?, ?, ?)";
        self.writer.write(move |tx| tx.execute_cached(sql, (sender, business, to_micros(tx.now))).map(drop)).await
    }

    async fn businesses(&self, since: Wall) -> Result<Vec<(i64, String)>> {
        let sql = "SELECT sender, business FROM businesses WHERE updated >= ?";
        self.writer.peek(move |tx| tx.query_all(sql, [to_micros(since)], |row| row.try_into())).await
    }

    async fn back_up(&self, to: PathBuf) -> Result<bool> {
        let from = self.path.clone();
        let copy = tokio::task::spawn_blocking(move || open::back_up(&from, &to));
        copy.await.map_err(|error| StoreError::new(error.to_string()))?.map(|()| true)
    }

    async fn begin_idempotent(&self, idempotency: Idempotency, record: bool) -> Result<Option<IdempotencyState>> {
        self.writer.write(move |tx| tx.begin_idempotent(&idempotency, record)).await
    }

    async fn finish_idempotent(&self, key: [u8; 32], answer: Option<Vec<u8>>) -> Result<()> {
        self.writer.write(move |tx| tx.finish_idempotent(key, answer)).await
    }

    async fn close(&self) {
        // If this fails, the next start does it.
        _ = self.writer.write(Tx::flush_all).await;
    }
}

fn wall(row: &rusqlite::Row, column: usize) -> rusqlite::Result<Wall> {
    row.get::<_, i64>(column).map(|micros| Wall(micros.unsigned_abs()))
}

fn state(row: &rusqlite::Row, column: usize) -> rusqlite::Result<State> {
    let number: u8 = row.get(column)?;
    State::ALL.get(usize::from(number)).copied().ok_or(rusqlite::Error::IntegralValueOutOfRange(column, number.into()))
}

fn text<T: for<'a> From<&'a str>>(row: &rusqlite::Row, column: usize) -> rusqlite::Result<T> {
    Ok(row.get_ref(column)?.as_str()?.into())
}

fn routing(row: &rusqlite::Row, column: usize) -> rusqlite::Result<Routing> {
    Routing::decode(row.get_ref(column)?.as_blob()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(column, rusqlite::types::Type::Blob, error.into()))
}
