//! Opening the file, and refusing one that is not ours to write.

use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rusqlite::{Connection, OpenFlags};

use crate::store::{Result, StoreError, newer_format, other_secret};

const VERSION: i32 = 2;

pub(super) fn for_reading(path: &Path) -> Result<Connection> {
    Ok(Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX)?)
}

pub(super) fn for_writing(path: &Path, check: &[u8]) -> Result<Connection> {
    // SQLite gives its log the file's mode.
    let file = std::fs::File::options().create(true).append(true).mode(0o600).open(path);
    drop(file.map_err(|error| StoreError::new(error.to_string()))?);
    // Read-only first: a writer would fold the log into the file just by closing.
    let version = version(&for_reading(path)?, check)?;

    let mut db = Connection::open(path)?;
    db.set_prepared_statement_cache_capacity(64);
    // A long log lets one checkpoint write a page that many commits touched. `secure_delete` zeroes erased headers.
    db.execute_batch(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = FAST;
         PRAGMA wal_autocheckpoint = 10000; PRAGMA journal_size_limit = 67108864; PRAGMA cache_size = -8000;
         PRAGMA temp_store = MEMORY;",
    )?;
    if version < VERSION {
        let upgrade = db.transaction()?;
        upgrade.execute_batch(if version == 0 { include_str!("schema.sql") } else { include_str!("from-1.sql") })?;
        upgrade.execute("INSERT OR IGNORE INTO meta VALUES ('check', ?)", [check])?;
        upgrade.pragma_update(None, "user_version", VERSION)?;
        upgrade.commit()?;
    }
    Ok(db)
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
