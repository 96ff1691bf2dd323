//! The state folder, which holds everything that must outlast a restart: usage, pauses, plans and the embedded queue.
//!
//! A file lock keeps the folder to one process at a time. Usage, pauses and plans each live in a journal
//! (`state_file`), which one thread writes (`saver`). The queue has a database of its own (`queue`).

mod counters;
mod journal;
mod paced;
mod plans;
mod queue;
mod saver;
mod state_file;

use std::fs::{DirBuilder, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
pub(crate) use saver::{SaveRequests, Saver};

/// A state folder that this process has locked. The system releases the lock when the process ends, even in a crash.
pub(crate) struct StateFolder {
    path: PathBuf,
    _lock: File,
}

impl StateFolder {
    /// Creates the folder if necessary, and locks it. Fails at once if another process has the lock.
    pub fn lock(path: &Path) -> Result<Self> {
        let unwritable =
            || format!("cannot write to the state folder {} (choose another with --state)", path.display());
        DirBuilder::new().recursive(true).mode(0o700).create(path).with_context(unwritable)?;
        let lock = File::options().create(true).append(true).open(path.join("lock")).with_context(unwritable)?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { path: path.into(), _lock: lock }),
            Err(TryLockError::WouldBlock) => bail!(
                "another paceline is using the state folder {}; stop it, or give this one its own with --state",
                path.display()
            ),
            Err(TryLockError::Error(error)) => Err(error).with_context(unwritable),
        }
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }
}

/// Renames a file, and syncs its directory so that the new name survives a power failure.
fn rename_durably(from: &Path, to: &Path) -> std::io::Result<()> {
    std::fs::rename(from, to)?;
    File::open(to.with_file_name("."))?.sync_all()
}

/// Replaces a file atomically and durably. Only the file's owner may read the new file.
fn write_durably(path: &Path, bytes: &[u8]) -> std::io::Result<()> {
    let new = path.with_extension("new");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&new)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    rename_durably(&new, path)
}
