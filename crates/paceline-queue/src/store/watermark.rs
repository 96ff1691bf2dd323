//! A small file, outside the store, that records the store's latest commit.
//!
//! A store that has lost its log, or has been restored, looks whole from inside: messages that were sent are simply
//! `waiting` again. It shows only as a store that is behind this file. The file is written after each commit and
//! before anything is done on that commit's word, so it is never ahead of a healthy store.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use super::{Result, newer_format};

const VERSION: i64 = 1;

/// Why a store that is behind its watermark is paused.
pub(super) const IS_BEHIND: &str = "the queue is older than paceline last knew it, so messages that it shows as \
                                    waiting may have been sent, and later ones may be missing";

/// A commit. The file has the format version and then these fields, each as eight little-endian bytes.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Commit {
    /// The node that made it, in a store that has several.
    pub node: i64,
    /// Later commits of one node have higher numbers.
    pub number: i64,
    /// When it was made.
    pub at: i64,
}

pub(super) struct Watermark {
    file: File,
    is_synced: bool,
}

impl Watermark {
    /// Also returns the commit that the file names, unless the file is new.
    pub fn open(path: &Path) -> Result<(Self, Option<Commit>)> {
        let file = File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
        let mut fields = [[0; 8]; 4];
        let is_whole = file.read_exact_at(fields.as_flattened_mut(), 0).is_ok();
        let [version, node, number, at] = fields.map(i64::from_le_bytes);
        if is_whole && version > VERSION {
            return Err(newer_format(version as i32, VERSION as i32));
        }
        Ok((Self { file, is_synced: true }, is_whole.then_some(Commit { node, number, at })))
    }

    /// A write that fails leaves an older commit in the file, which raises no false alarm.
    pub fn advance(&mut self, Commit { node, number, at }: Commit) {
        _ = self.file.write_all_at([VERSION, node, number, at].map(i64::to_le_bytes).as_flattened(), 0);
        self.is_synced = false;
    }

    /// Syncing at each commit would double its cost. So after a power cut, the file may be about a second behind.
    pub fn sync(&mut self) {
        if !self.is_synced {
            self.is_synced = self.file.sync_data().is_ok();
        }
    }
}
