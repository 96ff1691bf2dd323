//! The state folder, and what is kept in it.

mod journal;
mod queue;
mod saver;

use std::fs::{DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
pub(crate) use saver::Saver;

/// A state folder that this process alone uses. The system drops the lock when the process ends, however it ends.
pub(crate) struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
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

fn rename_durably(from: &Path, to: &Path) -> std::io::Result<()> {
    std::fs::rename(from, to)?;
    File::open(to.with_file_name("."))?.sync_all()
}
