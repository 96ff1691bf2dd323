//! Which rows have been handed to a queue, and what became of them. It never expires.
//!
//! A row is written here, with an `Idempotency-Key` of its own, before the queue sees it. So after any crash the
//! queue can be asked whether it has that row.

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

/// An entry's number. They start at 1.
pub type EntryId = u32;

/// A row on its way into the ledger.
#[derive(serde::Serialize, serde::Deserialize)]
pub struct PreparedRow {
    /// Its place in the plan.
    pub index: u32,
    /// The failed entry that it tries again.
    pub replaces: Option<EntryId>,
    pub body_key: Key,
    pub recipient: u32,
    pub cells: Vec<Key>,
    pub external_id: String,
    pub body: String,
}

/// A row that has been handed to a queue.
pub struct Entry<'e> {
    pub id: EntryId,
    pub state: State,
    pub body_key: Key,
    pub recipient: u32,
    pub cells: &'e [Key],
    /// Whether its keys are those of format version 1.
    pub is_version_1: bool,
}

/// An entry whose fate is not known yet, or may still change.
#[derive(Clone)]
pub struct OpenEntry {
    pub id: EntryId,
    pub idempotency_key: String,
    pub message_id: Option<String>,
    pub queue: String,
    pub age_in_seconds: i64,
    pub recipient: u32,
    /// Whether its message has failed. An operator may since have cancelled that, or sent it again.
    pub has_failed: bool,
}

/// What became of an entry.
#[derive(Clone, Default)]
pub struct EntryOutcome {
    /// `None` if it certainly was not sent, and so is forgotten.
    pub state: Option<State>,
    pub provider_id: Option<String>,
    pub note: Option<String>,
}

pub struct Ledger {
    db: Connection,
    campaign: String,
    pub folder: PathBuf,
}

impl Ledger {
    /// Locks the ledger against a second process. Without `create` nothing is changed, and an absent ledger is an
    /// empty one in memory.
    pub fn open(folder: &Path, campaign: &str, create: bool) -> Result<Self> {
        let path = folder.join(FILE);
        let open = || -> Result<Connection> {
            if create {
                DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
                File::options().create(true).append(true).mode(0o600).open(&path)?;
            }
            let db = if path.exists() { Connection::open(&path) } else { Connection::open_in_memory() }?;
            db.busy_timeout(std::time::Duration::ZERO)?;
            db.execute_batch("PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON")?;
            db.execute_batch("BEGIN EXCLUSIVE")?;
            match db.pragma_query_value(None, "user_version", |row| row.get(0))? {
                0 => db.execute_batch(&format!("{SCHEMA} PRAGMA user_version = {VERSION};"))?,
                1 => db.execute_batch(&format!("{MIGRATE_FROM_1} PRAGMA user_version = {VERSION};"))?,
                VERSION => {}
                newer => {
                    bail!("it has format version {newer}, from a newer paceline; this one reads version {VERSION}")
                }
            }
            if create {
                db.execute_batch("COMMIT")?;
            }
            Ok(db)
        };
        match open() {
            Err(error)
                if error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code)
                    == Some(ErrorCode::DatabaseBusy) =>
            {
                bail!("another `paceline send` is using the state folder {}", folder.display())
            }
            db => Ok(Self {
                db: db.with_context(|| format!("cannot open the ledger {}", path.display()))?,
                campaign: campaign.into(),
                folder: folder.into(),
            }),
        }
    }

    /// Calls `each` with the campaign's entries: the failed ones last.
    pub fn scan(&self, mut each: impl FnMut(Entry) -> Result<()>) -> Result<()> {
        for failed in [false, true] {
            let sql = "SELECT id, state, body_key, recipient, cells, format = 1 FROM entries WHERE (state = 'failed') = ? AND campaign = ?";
            let mut statement = self.db.prepare(sql)?;
            let mut rows = statement.query((failed, &self.campaign))?;
            while let Some(row) = rows.next()? {
                let (state, cells) = (
                    row.get_ref(1)?.as_str()?.parse().map_err(anyhow::Error::msg)?,
                    row.get_ref(4)?.as_blob()?.as_chunks().0,
                );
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

    /// Rows that went to a test server, or by another route, must not pass for sent.
    pub fn bind_to(&self, destination: &str, has_moved: bool) -> Result<()> {
        let sql = "SELECT destination FROM campaigns WHERE name = ?1 AND destination != ?2 AND EXISTS (SELECT 1 FROM entries WHERE campaign = ?1)";
        let earlier: Option<String> =
            self.db.query_row(sql, (&self.campaign, destination), |row| row.get(0)).optional()?;
        if let Some(earlier) = earlier.filter(|_| !has_moved) {
            bail!(
                "this campaign's rows have gone to {earlier}, and now they would go to {destination}.\n\
                 To send them there too, start afresh with --campaign NAME. To leave them as sent, add --upstream-moved"
            );
        }
        Ok(self
            .db
            .execute("INSERT OR REPLACE INTO campaigns VALUES (?, ?)", (&self.campaign, destination))
            .map(drop)?)
    }

    /// The open entries of every campaign.
    pub fn open_entries(&self) -> Result<Vec<OpenEntry>> {
        let read = |row: &rusqlite::Row| {
            let (id, idempotency_key, message_id, queue, age_in_seconds, recipient, has_failed) = row.try_into()?;
            Ok(OpenEntry { id, idempotency_key, message_id, queue, age_in_seconds, recipient, has_failed })
        };
        let sql = "SELECT id, idempotency_key, message_id, queue, unixepoch() - since, recipient, state = 'failed'
                   FROM open CROSS JOIN entries USING (id) ORDER BY id";
        Ok(self.db.prepare(sql)?.query_map([], read)?.collect::<Result<_, _>>()?)
    }

    pub fn insert(&mut self, rows: &[PreparedRow], queue: &str) -> Result<Vec<OpenEntry>> {
        let (tx, batch) = (self.db.transaction()?, paceline_queue::Secret::generate());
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
            let idempotency_key = format!("{}-{id}", &batch[..32]);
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

    /// Notes the ids that the queue gave, and closes entries.
    pub fn update(&mut self, queued: &[OpenEntry], closed: &[(EntryId, EntryOutcome)]) -> Result<()> {
        let tx = self.db.transaction()?;
        for open in queued {
            tx.prepare_cached("UPDATE open SET message_id = ? WHERE id = ?")?.execute((&open.message_id, open.id))?;
        }
        for (id, EntryOutcome { state, provider_id, note }) in closed {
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

    /// An entry's provider id, `externalId` and note.
    pub fn entry_details(&self, id: EntryId) -> Result<[String; 3]> {
        let sql = "SELECT ifnull(provider_id, ''), external_id, ifnull(note, '') FROM entries WHERE id = ?";
        Ok(self
            .db
            .prepare_cached(sql)?
            .query_row([id], |row| Ok([row.get(0)?, row.get(1)?, row.get(2)?]))
            .optional()?
            .unwrap_or_default())
    }
}
