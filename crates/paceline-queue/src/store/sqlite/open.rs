//! Opening the file, and refusing one that is not ours to write.

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, OpenFlags};

use super::space;
use crate::store::{RESTORED, Result, newer_format, other_secret};

const VERSION: i32 = 3;
/// The first takes a file of version 1 to version 2, and so on.
const MIGRATIONS: [&str; 2] = [include_str!("from-1.sql"), include_str!("from-2.sql")];
/// The value of `PRAGMA auto_vacuum` with which free pages can be given back to the disk a few at a time.
const INCREMENTAL_VACUUM: i32 = 2;

pub(super) fn for_reading(path: &Path) -> Result<Connection> {
    Ok(Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX)?)
}

pub(super) fn for_writing(path: &Path, check: &[u8]) -> Result<Connection> {
    // SQLite gives its log the file's mode.
    create_privately(path)?;
    // Read-only first: a writer would fold the log into the file just by closing.
    let version = version(&for_reading(path)?, check)?;

    let mut db = Connection::open(path)?;
    db.set_prepared_statement_cache_capacity(64);
    // Only a checkpoint ever waits, for a reader, and messages must not wait with it.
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
        steps.iter().try_for_each(|step| upgrade.execute_batch(step))?;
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

fn create_privately(path: &Path) -> Result<()> {
    Ok(std::fs::File::options().create(true).append(true).mode(0o600).open(path).map(drop)?)
}

/// Copies one snapshot of a running store, on a connection of its own, so that neither messages nor searches wait.
pub(super) fn back_up(from: &Path, to: &Path) -> Result<()> {
    create_privately(to)?;
    for_reading(from)?.execute("VACUUM INTO ?", [to.to_string_lossy()])?;
    let reason = "the queue is a backup, so messages that it shows as waiting may have been sent since";
    Connection::open(to)?.execute("INSERT OR REPLACE INTO settings VALUES (?, ?)", (RESTORED, reason))?;
    Ok(())
}

/// Zero for a new file.
fn version(db: &Connection, check: &[u8]) -> Result<i32> {
    let stored_check =
        || db.query_row("SELECT value FROM meta WHERE name = 'check'", [], |row| row.get::<_, Vec<u8>>(0));
    match db.pragma_query_value(None, "user_version", |row| row.get(0))? {
        0 => Ok(0),
        known @ 1..=VERSION if stored_check()? == check => Ok(known),
        1..=VERSION => Err(other_secret()),
        newer => Err(newer_format(newer, VERSION)),
    }
}
