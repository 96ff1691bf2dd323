//! Opens, creates, migrates and copies the database file.
//!
//! A file that was made with another secret, or by a newer paceline, is refused before anything is written to it.

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, OpenFlags};

use super::space;
use crate::store::{RESTORED, Result, StoreError};

const VERSION: i32 = 3;
/// The migrations, in order. The first takes a file from version 1 to version 2.
const MIGRATIONS: [&str; 2] = [include_str!("from-1.sql"), include_str!("from-2.sql")];
/// The value of `PRAGMA auto_vacuum` with which free pages can be given back to the disk a few at a time.
const INCREMENTAL_VACUUM: i32 = 2;

pub(super) fn for_reading(path: &Path) -> Result<Connection> {
    Ok(Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX)?)
}

/// Opens the writer's connection, and brings the schema up to date.
pub(super) fn for_writing(path: &Path, check: &[u8]) -> Result<Connection> {
    // SQLite gives its log the file's mode.
    create_privately(path)?;
    // The checks use a read-only connection, because a writable connection would checkpoint the file just by closing.
    let version = version(&for_reading(path)?, check)?;

    let mut db = Connection::open(path)?;
    db.set_prepared_statement_cache_capacity(64);
    // Only a checkpoint ever waits for a lock, which a reader holds. The wait is short, because every message waits
    // too.
    db.busy_timeout(Duration::from_millis(100))?;
    if version == 0 {
        db.pragma_update(None, "auto_vacuum", INCREMENTAL_VACUUM)?;
    }
    // `secure_delete` zeroes erased headers.
    db.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = FAST;
         PRAGMA cache_size = -8000;",
    )?;
    space::configure_wal(&db, false)?;
    if version < VERSION {
        let upgrade = db.transaction()?;
        let steps = if version == 0 { &[include_str!("schema.sql")] } else { &MIGRATIONS[version as usize - 1..] };
        for step in steps {
            upgrade.execute_batch(step)?;
        }
        upgrade.execute("INSERT OR IGNORE INTO meta VALUES ('check', ?)", [check])?;
        upgrade.pragma_update(None, "user_version", VERSION)?;
        upgrade.commit()?;
    }
    if db.pragma_query_value(None, "auto_vacuum", |row| row.get::<_, i32>(0))? != INCREMENTAL_VACUUM {
        // A file from an earlier format has to be rewritten once, which takes room for two copies of it.
        if let Err(error) = db.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; VACUUM") {
            tracing::warn!(%error, "the queue's file cannot shrink until a later start has room to rewrite it");
        }
        _ = space::checkpoint(&db, "TRUNCATE");
    }
    db.pragma_update(None, "temp_store", "MEMORY")?;
    Ok(db)
}

/// Creates the file, if it is missing, so that only its owner can read it.
fn create_privately(path: &Path) -> Result<()> {
    std::fs::File::options().create(true).append(true).mode(0o600).open(path)?;
    Ok(())
}

/// Copies one snapshot of a running store, on a connection of its own, so that neither messages nor searches wait.
pub(super) fn back_up(from: &Path, to: &Path) -> Result<()> {
    create_privately(to)?;
    for_reading(from)?.execute("VACUUM INTO ?", [to.to_string_lossy()])?;
    let reason = "the queue is a backup, so messages that it shows as waiting may have been sent since";
    Connection::open(to)?.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", (RESTORED, reason))?;
    Ok(())
}

/// Returns the file's format version, which is zero for a new file. Fails if the secret or the format does not match.
fn version(db: &Connection, check: &[u8]) -> Result<i32> {
    let stored_check =
        || db.query_row("SELECT value FROM meta WHERE name = 'check'", [], |row| row.get::<_, Vec<u8>>(0));
    match db.pragma_query_value(None, "user_version", |row| row.get(0))? {
        0 => Ok(0),
        known @ 1..=VERSION if stored_check()? == check => Ok(known),
        1..=VERSION => Err(StoreError::other_secret()),
        newer => Err(StoreError::newer_format(newer, VERSION)),
    }
}
