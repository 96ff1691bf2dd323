//! Reserves disk space, so that the queue can go on draining when the disk is full.
//!
//! Delivering, cancelling and deleting are all writes, so a queue that took the last byte could never make room. A
//! reserve file holds some space back: a fixed amount, plus as much as the next checkpoint will add to the database. A
//! message is accepted only if the reserve can grow to cover the message. When the reserve cannot grow, or a write
//! fails for lack of space, the store is *short of space*: it refuses new messages, and spends the reserve on the rest
//! of its work.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rusqlite::Connection;
use rustix::fs::{FallocateFlags, fallocate, fstatvfs};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

const MIB: u64 = 1 << 20;
/// The fixed part of the reserve. On a small disk, the fixed part is an eighth of the disk instead.
const BASE: u64 = 8 * MIB;
/// What a message takes beside its own bytes: its other columns, and its entries in the indexes.
const OVERHEAD: u64 = 512;

/// The reserve file, and what is known of the disk's free space.
pub(super) struct DiskReserve {
    database: PathBuf,
    reserve: File,
    /// The fixed part of the reserve on this disk.
    base: u64,
    /// The reserve's length.
    reserved: u64,
    /// How many more bytes can be stored before the reserve must grow again.
    covered: u64,
    is_short: bool,
    /// Whether a checkpoint should follow this transaction.
    wants_checkpoint: bool,
}

/// Sizes the write-ahead log. With a long log, one checkpoint writes a page once for many commits. A short log needs
/// little of the disk.
pub(super) fn configure_wal(db: &Connection, is_short: bool) -> rusqlite::Result<()> {
    let (pages, kept_bytes) = if is_short { (128, 2 * MIB) } else { (10_000, 64 * MIB) };
    db.execute_batch(&format!("PRAGMA wal_autocheckpoint = {pages}; PRAGMA journal_size_limit = {kept_bytes}"))
}

pub(super) fn checkpoint(db: &Connection, mode: &str) -> rusqlite::Result<()> {
    db.query_row(&format!("PRAGMA wal_checkpoint({mode})"), [], |_| Ok(()))
}

/// Reads a numeric pragma. An error reads as zero.
pub(super) fn pragma(db: &Connection, name: &str) -> u64 {
    db.pragma_query_value(None, name, |row| row.get::<_, i64>(0)).map_or(0, i64::unsigned_abs)
}

fn database_size(db: &Connection) -> u64 {
    pragma(db, "page_count") * pragma(db, "page_size")
}

impl DiskReserve {
    /// Opens the reserve file. On a disk that is already full, frees enough of the reserve to open the database.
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

    /// Returns how many bytes of messages one transaction may rewrite. All of those bytes pass through the log.
    pub fn batch_bytes(&self) -> i64 {
        if self.is_short { 256 << 10 } else { 16 << 20 }
    }

    /// Makes the reserve cover `bytes` more in the database. Returns false if the store is short of space.
    pub fn claim(&mut self, db: &Connection, bytes: u64) -> bool {
        // The extra quarter allows for pages that are only partly filled.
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

    /// Frees a part of the reserve after a failed write, so that the next write has room.
    pub fn release_after_failure(&mut self) {
        self.release(self.base / 4);
        self.mark_short();
    }

    pub fn checkpoint_soon(&mut self) {
        self.wants_checkpoint = true;
    }

    /// Runs a requested checkpoint, which cannot run inside a transaction, and finds out whether the disk has room
    /// again.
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

        // The shortage ends only when twice the base fits, so that the next message does not start another shortage.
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

    /// Returns how many bytes a checkpoint will add to the database's file.
    fn checkpoint_growth(&self, db: &Connection) -> u64 {
        database_size(db).saturating_sub(self.database.metadata().map_or(0, |file| file.len()))
    }

    fn available(&self) -> u64 {
        fstatvfs(&self.reserve).map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
    }

    /// Grows the reserve to `length` bytes. Returns false if the disk has no room for that.
    fn grow_to(&mut self, db: &Connection, length: u64) -> bool {
        // A limit on the size of files acts as a full disk, but no reserve can hold space back against such a limit.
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
        // The free space is checked first, because an allocation that fails may briefly take all that is left.
        if more > self.available() {
            return false;
        }
        if more == 0 {
            return true;
        }
        match fallocate(&self.reserve, FallocateFlags::empty(), self.reserved, more) {
            Ok(()) => {
                self.reserved += more;
                true
            }
            // A file system without `fallocate` must rely on its free space, though other programs may take that space.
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
