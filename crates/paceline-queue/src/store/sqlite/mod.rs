//! The embedded store: one SQLite file in WAL mode with `synchronous=FULL`, one writer, and group commit.

mod books;
mod filing;
mod keys;
mod line;
mod open;
mod piles;
mod read;
mod states;
mod writer;

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use filing::Alias;
use paceline::Clock;
use paceline_core::time::{Span, Wall};
use parking_lot::Mutex;
use piles::Drawer;
use rusqlite::Connection;
use writer::{Tx, Writer};

use super::{Accepted, Backlog, Begun, Bell, Counts, Filter, Front, Recalled, Result, Store, StoreError, time};
use crate::message::{Change, Idempotency, Message, NewMessage, Selection, Seq, Settlement, State, StoredThrottle};
use crate::reconcile::Event;

/// The embedded store. The caller makes sure that no other process has the file.
pub struct Sqlite {
    /// Apart from the writer, so that a long search stalls no message. It closes first.
    reader: Arc<Mutex<Connection>>,
    writer: Writer,
    bell: Arc<Bell>,
}

impl From<rusqlite::Error> for StoreError {
    fn from(error: rusqlite::Error) -> Self {
        Self::new(error.to_string())
    }
}

impl Sqlite {
    /// Opens or creates the file. One that has another secret's `check`, or a newer format, is left untouched.
    pub fn open(path: &Path, check: &[u8], clock: Clock) -> Result<Self> {
        let bell = Arc::new(Bell::default());
        let db = open::for_writing(path, check)?;
        let writer = Writer::start(db, bell.clone(), clock)?;
        Ok(Self { reader: Arc::new(open::for_reading(path)?.into()), writer, bell })
    }

    /// How many messages in the file are still to be sent. It takes no secret, and changes nothing.
    pub fn count_in_line(path: &Path) -> Result<u64> {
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
impl Store for Sqlite {
    fn bell(&self) -> &Bell {
        &self.bell
    }

    async fn accept(&self, message: NewMessage, max_waiting: u64) -> Result<Accepted> {
        let row = states::NewRow::of(message);
        self.writer.write(move |tx| tx.accept(row, max_waiting)).await
    }

    async fn front(&self, lane: i64, limit: usize) -> Result<Front> {
        self.writer.write_early(move |tx| tx.front(lane, limit)).await
    }

    async fn begin(&self, seq: Seq) -> Result<Option<Begun>> {
        Ok(self.writer.write(move |tx| tx.begin(seq)).await?.map(|payload| Begun { payload, send_by: None }))
    }

    async fn settle(&self, seq: Seq, settlement: Settlement) -> Result<()> {
        self.writer.write(move |tx| tx.settle(seq, &settlement)).await
    }

    async fn defer(&self, seq: Seq, not_before: Wall) -> Result<()> {
        self.writer.write(move |tx| tx.defer(seq, not_before)).await
    }

    async fn sealed(&self, seq: Seq) -> Result<Option<Vec<u8>>> {
        self.writer
            .peek(move |tx| Ok(tx.one("SELECT sealed FROM messages WHERE seq = ?", [seq], |row| row.get(0))?.flatten()))
            .await
    }

    async fn change_all(&self, seqs: Vec<Seq>, change: Change) -> Result<Vec<Option<State>>> {
        self.writer.write(move |tx| seqs.into_iter().map(|seq| tx.change(seq, &change)).collect()).await
    }

    async fn witness(&self, event: Event) -> Result<()> {
        self.writer.write(move |tx| tx.witness(&event)).await
    }

    async fn tidy(&self, retention: Span) -> Result<bool> {
        self.writer.write(move |tx| tx.tidy(retention)).await
    }

    async fn get(&self, seqs: Vec<Seq>) -> Result<Vec<Message>> {
        self.read(move |db| read::messages(db, seqs)).await
    }

    async fn list(&self, filter: Filter) -> Result<Vec<Message>> {
        if let Some(drawer) = filter.external_id.as_ref().map(|id| Drawer::of_alias(Alias::External(id).fingerprint()))
        {
            // On a full disk the last half minute's may be missing, which is better than no list.
            _ = self.writer.write(move |tx| tx.file(drawer)).await;
        }
        self.read(move |db| read::list(db, &filter)).await
    }

    async fn counts(&self) -> Result<Counts> {
        self.writer.peek(|tx| tx.counts()).await
    }

    async fn backlogs(&self) -> Result<Vec<Backlog>> {
        self.writer.peek(|tx| Ok(tx.books.backlogs())).await
    }

    async fn throttles(&self) -> Result<Vec<StoredThrottle>> {
        self.writer.peek(|tx| tx.throttles()).await
    }

    async fn proven(&self) -> Result<Vec<String>> {
        self.writer.peek(|tx| tx.all("SELECT account FROM proven", [], |row| row.get(0))).await
    }

    async fn accepted_with(&self, keys: Vec<[u8; 32]>) -> Result<Vec<Option<Seq>>> {
        let find =
            |tx: &Tx, key| Ok(tx.one("SELECT seq FROM idempotency WHERE key = ?", [key], |row| row.get(0))?.flatten());
        // As a write, so that it tells of nothing that is not committed.
        self.writer.write(move |tx| keys.into_iter().map(|key| find(tx, key)).collect()).await
    }

    async fn paused(&self) -> Result<Vec<Selection>> {
        let text = self.writer.peek(|tx| tx.meta::<String>("paused")).await?;
        serde_json::from_str(text.as_deref().unwrap_or("[]")).map_err(|error| StoreError::new(error.to_string()))
    }

    async fn set_paused(&self, before: &[Selection], after: &[Selection]) -> Result<bool> {
        let [before, after] = [before, after].map(|all| serde_json::json!(all).to_string());
        let swap = move |tx: &mut Tx| {
            let is_unchanged = tx.meta::<String>("paused")?.as_deref().unwrap_or("[]") == before;
            is_unchanged.then(|| tx.set_meta("paused", after)).transpose().map(|_| is_unchanged)
        };
        self.writer.write(swap).await
    }

    async fn recall(&self, idempotency: Idempotency, record: bool) -> Result<Option<Recalled>> {
        self.writer.write(move |tx| tx.recall(&idempotency, record)).await
    }

    async fn conclude(&self, key: [u8; 32], answer: Option<Vec<u8>>) -> Result<()> {
        self.writer.write(move |tx| tx.conclude(key, answer)).await
    }

    async fn leave(&self) {
        // If this fails, the next start does it.
        _ = self.writer.write(Tx::file_everything).await;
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

fn decoded<T: serde::de::DeserializeOwned>(row: &rusqlite::Row, column: usize) -> rusqlite::Result<T> {
    postcard::from_bytes(row.get_ref(column)?.as_blob()?)
        .map_err(|error| rusqlite::Error::FromSqlConversionFailure(column, rusqlite::types::Type::Blob, error.into()))
}
