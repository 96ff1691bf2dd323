//! The ledger is a SQLite database that records which rows have been submitted to a queue, and the outcome of each. Its
//! entries never expire, so running a campaign again never repeats a row.
//!
//! The ledger acts as a write-ahead log: a row is committed here, with its own `Idempotency-Key`, before the queue sees
//! it. After a crash, the next run can therefore ask the queue whether the row arrived.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use paceline_queue::message::State;
use rusqlite::{Connection, ErrorCode, OptionalExtension, params};

use super::keys::Key;

const VERSION: i32 = 2;
const FILE: &str = "campaigns.db";
const SCHEMA: &str = "
    CREATE TABLE campaigns (name TEXT PRIMARY KEY, destination TEXT NOT NULL);
    CREATE TABLE entries (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        campaign TEXT NOT NULL,
        state TEXT NOT NULL,     -- waiting, sent, failed, cancelled or unknown
        body_key BLOB NOT NULL,
        recipient INTEGER NOT NULL,
        cells BLOB NOT NULL,     -- 16 bytes for each cell
        external_id TEXT NOT NULL,
        provider_id TEXT,
        note TEXT,
        format INTEGER NOT NULL  -- the version of the format that it was entered under
    );
    -- What it takes to find the message of a waiting or failed entry again.
    CREATE TABLE open (
        id INTEGER PRIMARY KEY,
        queue TEXT NOT NULL,
        idempotency_key TEXT NOT NULL,
        since INTEGER NOT NULL DEFAULT (unixepoch()),
        message_id TEXT
    );";
const MIGRATE_FROM_1: &str = "ALTER TABLE entries ADD COLUMN format INTEGER NOT NULL DEFAULT 1;";

/// The id of a ledger entry. Ids start at 1, so zero can stand for no entry.
pub type EntryId = u32;

/// A row that is ready to be written to the ledger and submitted.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct PreparedRow {
    /// The row's index in the plan.
    pub index: u32,
    /// The failed entry that this row retries.
    pub replaces: Option<EntryId>,
    pub body_key: Key,
    pub recipient: u32,
    pub cells: Vec<Key>,
    pub external_id: String,
    pub body: String,
}

/// The record of a row that has been submitted to a queue.
pub struct Entry<'e> {
    pub id: EntryId,
    pub state: State,
    pub body_key: Key,
    pub recipient: u32,
    pub cells: &'e [Key],
    /// Whether the entry's keys were computed under format version 1.
    pub is_version_1: bool,
}

/// An entry whose outcome is not known yet, or may still change.
#[derive(Clone)]
pub struct OpenEntry {
    pub id: EntryId,
    pub idempotency_key: String,
    pub message_id: Option<String>,
    pub queue: String,
    pub age_in_seconds: i64,
    pub recipient: u32,
    /// Whether the entry's message has failed. An operator may since have cancelled or retried the message.
    pub has_failed: bool,
}

/// The outcome with which an entry is closed.
#[derive(Clone, Default)]
pub struct EntryOutcome {
    /// The final state. `None` means that the row was certainly not sent, and its entry is deleted.
    pub state: Option<State>,
    pub provider_id: Option<String>,
    pub note: Option<String>,
}

/// The fields of an entry that reports show. A missing value is an empty string.
#[derive(Default)]
pub struct EntryDetails {
    pub provider_id: String,
    pub external_id: String,
    pub note: String,
}

/// An exclusively locked ledger, opened for one campaign.
pub struct Ledger {
    db: Connection,
    campaign: String,
    pub folder: PathBuf,
}

impl Ledger {
    /// Opens the ledger and locks it against other processes. Without `create`, nothing on disk is changed, and a
    /// missing ledger is treated as empty.
    pub fn open(folder: &Path, campaign: &str, create: bool) -> Result<Self> {
        let path = folder.join(FILE);
        let db = match Self::connect(folder, &path, create) {
            Err(error) if is_locked(&error) => {
                bail!("another `paceline send` is using the state folder {}", folder.display())
            }
            result => result.with_context(|| format!("cannot open the ledger {}", path.display()))?,
        };
        Ok(Self { db, campaign: campaign.into(), folder: folder.into() })
    }

    /// Takes the lock, and creates or migrates the schema. Without `create`, the transaction is never committed.
    fn connect(folder: &Path, path: &Path, create: bool) -> Result<Connection> {
        if create {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            File::options().create(true).append(true).mode(0o600).open(path)?;
        }
        let db = if path.exists() { Connection::open(path) } else { Connection::open_in_memory() }?;
        db.busy_timeout(std::time::Duration::ZERO)?;
        db.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")?;
        db.execute_batch("BEGIN EXCLUSIVE")?;
        match db.pragma_query_value(None, "user_version", |row| row.get(0))? {
            0 => db.execute_batch(&format!("{SCHEMA} PRAGMA user_version = {VERSION};"))?,
            1 => db.execute_batch(&format!("{MIGRATE_FROM_1} PRAGMA user_version = {VERSION};"))?,
            VERSION => {}
            newer => bail!("it has format version {newer}, from a newer paceline; this one reads version {VERSION}"),
        }
        if create {
            db.execute_batch("COMMIT")?;
        }
        Ok(db)
    }

    /// Calls `each` for every entry of the campaign. Failed entries come last, so that the others match rows first.
    pub fn scan(&self, mut each: impl FnMut(Entry) -> Result<()>) -> Result<()> {
        for failed in [false, true] {
            let sql = "SELECT id, state, body_key, recipient, cells, format = 1 FROM entries WHERE (state = 'failed') = ? AND campaign = ?";
            let mut statement = self.db.prepare(sql)?;
            let mut rows = statement.query((failed, &self.campaign))?;
            while let Some(row) = rows.next()? {
                let state = row.get_ref(1)?.as_str()?.parse().map_err(anyhow::Error::msg)?;
                let cells = row.get_ref(4)?.as_blob()?.as_chunks().0;
                each(Entry {
                    id: row.get(0)?,
                    state,
                    body_key: row.get(2)?,
                    recipient: row.get(3)?,
                    cells,
                    is_version_1: row.get(5)?,
                })?;
            }
        }
        Ok(())
    }

    /// Whether some of the campaign's entries have the keys of format version 1.
    pub fn has_version_1_entries(&self) -> Result<bool> {
        let sql = "SELECT EXISTS (SELECT 1 FROM entries WHERE campaign = ? AND format = 1)";
        Ok(self.db.query_row(sql, [&self.campaign], |row| row.get(0))?)
    }

    /// Records the campaign's destination, and refuses a different one unless `has_moved` is set. Otherwise, rows that
    /// went to a test server or by another route would count as sent.
    pub fn bind_to(&self, destination: &str, has_moved: bool) -> Result<()> {
        let sql = "SELECT destination FROM campaigns WHERE name = ?1 AND destination != ?2 AND EXISTS (SELECT 1 FROM entries WHERE campaign = ?1)";
        let earlier: Option<String> =
            self.db.query_row(sql, (&self.campaign, destination), |row| row.get(0)).optional()?;
        if !has_moved && let Some(earlier) = earlier {
            bail!(
                "this campaign's rows have gone to {earlier}, and now they would go to {destination}.\n\
                 To send them there too, start afresh with --campaign NAME. To leave them as sent, add --upstream-moved"
            );
        }
        self.db.execute("INSERT OR REPLACE INTO campaigns VALUES (?, ?)", (&self.campaign, destination))?;
        Ok(())
    }

    /// The open entries of every campaign.
    pub fn open_entries(&self) -> Result<Vec<OpenEntry>> {
        let read = |row: &rusqlite::Row| {
            Ok(OpenEntry {
                id: row.get(0)?,
                idempotency_key: row.get(1)?,
                message_id: row.get(2)?,
                queue: row.get(3)?,
                age_in_seconds: row.get(4)?,
                recipient: row.get(5)?,
                has_failed: row.get(6)?,
            })
        };
        let sql = "SELECT id, idempotency_key, message_id, queue, unixepoch() - since, recipient, state = 'failed'
                   FROM open CROSS JOIN entries USING (id) ORDER BY id";
        Ok(self.db.prepare(sql)?.query_map([], read)?.collect::<Result<_, _>>()?)
    }

    /// Writes an open entry for each row, in one transaction. The caller may submit the rows once this has returned.
    pub fn insert(&mut self, rows: &[PreparedRow], queue: &str) -> Result<Vec<OpenEntry>> {
        let tx = self.db.transaction()?;
        // The random prefix keeps idempotency keys unique among ledgers that use the same queue.
        let random_prefix = paceline_queue::Secret::generate();
        let insert = |row: &PreparedRow| {
            tx.prepare_cached("DELETE FROM entries WHERE id = ?")?.execute([row.replaces])?;
            tx.prepare_cached("DELETE FROM open WHERE id = ?")?.execute([row.replaces])?;
            let sql = "INSERT INTO entries (campaign, state, body_key, recipient, cells, external_id, format)
                       VALUES (?, 'waiting', ?, ?, ?, ?, ?)";
            let id = tx.prepare_cached(sql)?.insert(params![
                self.campaign,
                row.body_key,
                row.recipient,
                row.cells.as_flattened(),
                row.external_id,
                VERSION
            ])?;
            let idempotency_key = format!("{}-{id}", &random_prefix[..32]);
            tx.prepare_cached("INSERT INTO open (id, queue, idempotency_key) VALUES (?, ?, ?)")?.execute((
                id,
                queue,
                &idempotency_key,
            ))?;
            Ok(OpenEntry {
                id: id.try_into()?,
                idempotency_key,
                message_id: None,
                queue: queue.into(),
                age_in_seconds: 0,
                recipient: row.recipient,
                has_failed: false,
            })
        };
        let entered = rows.iter().map(insert).collect::<Result<_>>()?;
        tx.commit().context("cannot write to the ledger")?;
        Ok(entered)
    }

    /// Stores the message ids of the `queued` entries and the outcomes of the `closed` entries, in one transaction.
    pub fn update(&mut self, queued: &[OpenEntry], closed: &[(EntryId, EntryOutcome)]) -> Result<()> {
        let tx = self.db.transaction()?;
        for open in queued {
            tx.prepare_cached("UPDATE open SET message_id = ? WHERE id = ?")?.execute((&open.message_id, open.id))?;
        }
        for (id, EntryOutcome { state, provider_id, note }) in closed {
            // A failed entry stays open, because an operator may still retry its message in the queue.
            if *state != Some(State::Failed) {
                tx.prepare_cached("DELETE FROM open WHERE id = ?")?.execute([id])?;
            }
            let sql = "UPDATE entries SET state = ?, provider_id = ?, note = ? WHERE id = ?";
            match state {
                Some(state) => tx.prepare_cached(sql)?.execute((state.name(), provider_id, note, id))?,
                None => tx.prepare_cached("DELETE FROM entries WHERE id = ?")?.execute([id])?,
            };
        }
        tx.commit().context("cannot write to the ledger")
    }

    /// Reads an entry's details, which are all empty if the entry does not exist.
    pub fn entry_details(&self, id: EntryId) -> Result<EntryDetails> {
        let sql = "SELECT ifnull(provider_id, ''), external_id, ifnull(note, '') FROM entries WHERE id = ?";
        let read = |row: &rusqlite::Row| {
            Ok(EntryDetails { provider_id: row.get(0)?, external_id: row.get(1)?, note: row.get(2)? })
        };
        let entry_details = self.db.prepare_cached(sql)?.query_row([id], read).optional()?;
        Ok(entry_details.unwrap_or_default())
    }
}

fn is_locked(error: &anyhow::Error) -> bool {
    error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) == Some(ErrorCode::DatabaseBusy)
}
