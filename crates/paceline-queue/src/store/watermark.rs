//! Detects a store that has gone back in time, by a high-water mark in a small file outside the store.
//!
//! A store that has lost its log, or has been restored, looks whole from inside: messages that were sent are simply
//! `waiting` again. The only sign is that the store's latest commit is older than the commit in this file. The file is
//! written after each commit and before any caller acts on that commit, so the file is never ahead of a healthy store.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use super::{Result, StoreError};

const VERSION: i64 = 1;

/// Why a store that is behind its watermark is paused.
pub(super) const IS_BEHIND: &str = "the queue is older than paceline last knew it, so messages that it shows as \
                                    waiting may have been sent, and later ones may be missing";

/// A commit. The file has the format version and then these fields, each as eight little-endian bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Commit {
    /// The node that made the commit, in a store that has several nodes.
    pub node: i64,
    /// Later commits of one node have higher numbers.
    pub number: i64,
    /// When the commit was made, in microseconds since the Unix epoch.
    pub at: i64,
}

/// The open watermark file.
pub(super) struct Watermark {
    file: File,
    is_synced: bool,
}

impl Watermark {
    /// Opens or creates the file. Also returns the commit that the file names, unless the file is new.
    pub fn open(path: &Path) -> Result<(Self, Option<Commit>)> {
        let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        let mut fields = [[0; 8]; 4];
        let is_whole = file.read_exact_at(fields.as_flattened_mut(), 0).is_ok();
        let [version, node, number, at] = fields.map(i64::from_le_bytes);
        if is_whole && version > VERSION {
            return Err(StoreError::newer_format(version as i32, VERSION as i32));
        }
        Ok((Self { file, is_synced: true }, is_whole.then_some(Commit { node, number, at })))
    }

    /// Records a commit. A failed write is ignored: it leaves an older commit in the file, which raises no false alarm.
    pub fn advance(&mut self, Commit { node, number, at }: Commit) {
        _ = self.file.write_all_at([VERSION, node, number, at].map(i64::to_le_bytes).as_flattened(), 0);
        self.is_synced = false;
    }

    /// Syncs the file if it has changed. A sync at each commit would double the commit's cost, so the stores call this
    /// about once a second, and after a power cut the file may be that far behind.
    pub fn sync(&mut self) {
        if !self.is_synced {
            self.is_synced = self.file.sync_data().is_ok();
        }
    }
}
