//! Keeping enough of the disk for the queue to go on when the disk is full.
//!
//! Delivering, cancelling and deleting are all writes, so a queue that took the last byte could never make room. A
//! reserve file holds some space back: a fixed amount, and as much again as the next checkpoint will add to the
//! database. A message is accepted only if the reserve can grow to cover it. When that or any write fails, the store is
//! *short of space*: it refuses new messages, and spends the reserve on the rest of its work.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::Connection;
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

const MIB: u64 = 1 << 20;
/// The fixed part of the reserve. A small disk gives an eighth of itself.
const BASE: u64 = 8 * MIB;
/// What a message takes beside its own bytes: its other columns, and its entries in the indexes.
const OVERHEAD: u64 = 512;

pub(super) struct DiskReserve {
    database: PathBuf,
    reserve: File,
    base: u64,
    /// The reserve's length.
    reserved: u64,
    /// How many more bytes can be stored before the reserve must be looked at again.
    covered: u64,
    is_short: bool,
    /// Whether the log should be folded into the database, and cut, after this transaction.
    wants_checkpoint: bool,
}

/// A long log lets one checkpoint write a page that many commits touched. A short one needs little of the disk.
pub(super) fn configure_wal(db: &Connection, is_short: bool) -> rusqlite::Result<()> {
    let (pages, kept_bytes) = if is_short { (128, 2 * MIB) } else { (10_000, 64 * MIB) };
    db.execute_batch(&format!("PRAGMA wal_autocheckpoint = {pages}; PRAGMA journal_size_limit = {kept_bytes}"))
}

pub(super) fn checkpoint(db: &Connection, mode: &str) -> rusqlite::Result<()> {
    db.query_row(&format!("PRAGMA wal_checkpoint({mode})"), [], |_| Ok(()))
}

pub(super) fn pragma(db: &Connection, name: &str) -> u64 {
    db.pragma_query_value(None, name, |row| row.get::<_, i64>(0)).map_or(0, i64::unsigned_abs)
}

fn database_size(db: &Connection) -> u64 {
    pragma(db, "page_count") * pragma(db, "page_size")
}

impl DiskReserve {
    /// On a disk that is full already, it frees what opening the database takes.
    pub fn open(database: &Path) -> std::io::Result<Self> {
        let path = database.with_extension("reserve");
        let reserve = File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
        let disk = fstatvfs(&reserve)?;
        let mut space = Self {
            database: database.into(),
            base: BASE.min(disk.f_blocks.saturating_mul(disk.f_frsize) / 8),
            reserved: reserve.metadata()?.len(),
            reserve,
            covered: 0,
            is_short: false,
            wants_checkpoint: false,
        };
        if space.available() < MIB {
            space.release(MIB);
        }
        Ok(space)
    }

    pub fn is_short(&self) -> bool {
        self.is_short
    }

    /// Makes the reserve cover `bytes` more in the database. Returns false if it cannot.
    pub fn claim(&mut self, db: &Connection, bytes: u64) -> bool {
        // Pages are not filled to the brim.
        let needed = bytes + bytes / 4 + OVERHEAD;
        if !self.is_short && self.covered < needed {
            let step = needed + self.base / 8;
            if self.grow_to(db, self.base + self.checkpoint_growth(db) + step) {
                self.covered = step;
            } else {
                self.mark_short();
            }
        }
        self.covered = self.covered.saturating_sub(needed);
        !self.is_short
    }

    /// After a write has failed, frees some more of the reserve for the next one.
    pub fn release_after_failure(&mut self) {
        self.release(self.base / 4);
        self.mark_short();
    }

    pub fn checkpoint_soon(&mut self) {
        self.wants_checkpoint = true;
    }

    /// Does what cannot be done inside a transaction.
    pub fn between_transactions(&mut self, db: &Connection) {
        if !std::mem::take(&mut self.wants_checkpoint) {
            return;
        }
        if self.is_short {
            _ = configure_wal(db, true);
            self.release(self.checkpoint_growth(db).saturating_sub(self.available()));
        }
        // On a full disk a small log keeps its blocks, which another program might take if they were freed.
        let log = self.database.with_extension("db-wal").metadata().map_or(0, |log| log.len());
        _ = checkpoint(db, if self.is_short && log <= self.base / 2 { "RESTART" } else { "TRUNCATE" });

        // Twice the base, so that the store does not run short again with its next message.
        let needed = self.base + self.checkpoint_growth(db);
        if self.is_short && self.grow_to(db, needed + self.base) {
            self.is_short = false;
            _ = configure_wal(db, false);
        }
        self.release(self.reserved.saturating_sub(needed));
    }

    fn mark_short(&mut self) {
        self.is_short = true;
        self.wants_checkpoint = true;
    }

    /// What a checkpoint will add to the database's file.
    fn checkpoint_growth(&self, db: &Connection) -> u64 {
        database_size(db).saturating_sub(self.database.metadata().map_or(0, |file| file.len()))
    }

    fn available(&self) -> u64 {
        fstatvfs(&self.reserve).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    fn grow_to(&mut self, db: &Connection, length: u64) -> bool {
        // A limit on the size of files is a full disk too, but one on which no space can be held back.
        if let Some(limit) = getrlimit(Resource::Fsize).current {
            let headroom = self.base.min(limit / 4);
            let growth = length.saturating_sub(self.base + self.checkpoint_growth(db)).min(headroom);
            if database_size(db) + growth + headroom > limit {
                return false;
            }
            if length > limit {
                return true;
            }
        }
        let more = length.saturating_sub(self.reserved);
        // Asked first, because an allocation that fails may take all that is left for a moment.
        if more > self.available() {
            return false;
        }
        match if more == 0 { Ok(()) } else { fallocate(&self.reserve, FallocateFlags::empty(), self.reserved, more) } {
            Ok(()) => {
                self.reserved += more;
                true
            }
            // On such a file system the free space has to do, though other programs may take it.
            Err(Errno::OPNOTSUPP) => true,
            Err(_) => {
                self.release(0);
                false
            }
        }
    }

    fn release(&mut self, bytes: u64) {
        self.reserved = self.reserved.saturating_sub(bytes);
        self.covered = 0;
        _ = self.reserve.set_len(self.reserved);
    }
}
