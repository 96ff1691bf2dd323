//! The one way in which state outlasts a restart: a journal of changes, which is compacted as it grows.
//!
//! Each save appends what has changed. When the journal has outgrown the state, a new one is built beside it from snapshots,
//! a few batches at each save. Both journals get the changes meanwhile, so saving never pauses for a compaction.

use std::fs::File;
use std::io;
use std::io::ErrorKind::{FileTooLarge, NotFound, QuotaExceeded, StorageFull};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use paceline_core::time::{Now, Wall};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::journal::{JournalReader, JournalWriter};
use super::rename_durably;

const ENTRIES_PER_FRAME: usize = 4_096;

/// State that a [`StateFile`] can keep. It is read in batches, so that no lock is held for long.
pub(super) trait Persistent {
    /// The format version of its entries.
    const VERSION: u32;
    type Entry: Serialize + DeserializeOwned;

    fn now(&self) -> Now;

    /// What has changed in one batch since the last call, and with `snapshot` all that the batch holds at that same moment.
    /// `None` past the last batch.
    fn save(&self, batch: usize, snapshot: bool) -> Option<SaveBatch<Self::Entry>>;

    /// Replays a journal's frames, oldest first. Each has the time at which it was written.
    fn restore(&self, frames: impl Iterator<Item = Result<(Now, Vec<Self::Entry>)>>, committed_at: Wall) -> Result<()>;
}

pub(super) struct SaveBatch<E> {
    pub changes: Vec<E>,
    pub snapshot: Vec<E>,
}

/// Keeps one [`Persistent`] state in one file.
pub(super) struct StateFile<S> {
    path: PathBuf,
    state: S,
    /// `None` after a failed write. The file may then lack changes, so only a new journal can follow.
    journal: Option<JournalWriter>,
    /// The journal's length at which a compaction begins.
    compact_at: u64,
    compaction: Option<Compaction>,
}

/// A new journal that is being built.
struct Compaction {
    journal: JournalWriter,
    /// How many batches it has the snapshot of.
    copied: usize,
}

impl<S: Persistent> StateFile<S> {
    /// Restores `state` from the file at `path`, if there is one, and writes that afresh.
    pub fn open(path: PathBuf, state: S) -> Result<Self> {
        let name = path.display().to_string();
        match File::open(&path) {
            Ok(file) => load(file, &state).map_err(|fault| {
                anyhow!("the state file {name} {fault}. It is untouched; move it away to start without what it holds")
            })?,
            Err(error) if error.kind() == NotFound => {}
            Err(error) => return Err(error).with_context(|| format!("cannot read the state file {name}")),
        }
        let mut file = Self { path, state, journal: None, compact_at: 0, compaction: None };
        match file.save(usize::MAX) {
            // The queue must be able to start on a full disk, since draining it is what makes room.
            Err(error) if !matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) => {
                Err(error).with_context(|| format!("cannot write the state file {name}"))
            }
            _ => Ok(file),
        }
    }

    /// Commits all changes. A compaction that is under way copies about `budget` further entries.
    pub fn save(&mut self, mut budget: usize) -> io::Result<()> {
        // Both are taken, so that any failure leaves neither.
        let mut journal = self.journal.take();
        let mut compaction = self.compaction.take();
        let new_path = self.path.with_extension("new");
        if compaction.is_none() && journal.as_ref().is_none_or(|journal| journal.length() > self.compact_at) {
            compaction = Some(Compaction { journal: JournalWriter::create(&new_path, S::VERSION)?, copied: 0 });
        }
        if journal.is_none() {
            // Nothing is on disk until the new journal is complete.
            budget = usize::MAX;
        }

        let mut has_changes = false;
        let mut batch = 0;
        loop {
            let copies = budget > 0 && compaction.as_ref().is_some_and(|compaction| compaction.copied == batch);
            let Some(SaveBatch { changes, snapshot }) = self.state.save(batch, copies) else { break };
            has_changes |= !changes.is_empty();
            if let Some(journal) = &mut journal {
                self.append(journal, &changes)?;
            }
            match &mut compaction {
                Some(compaction) if copies => {
                    self.append(&mut compaction.journal, &snapshot)?;
                    compaction.copied += 1;
                    budget = budget.saturating_sub(snapshot.len());
                }
                Some(compaction) if batch < compaction.copied => self.append(&mut compaction.journal, &changes)?,
                _ => {}
            }
            batch += 1;
        }

        let now = self.state.now().wall;
        if let Some(mut complete) = compaction.take_if(|compaction| compaction.copied >= batch) {
            complete.journal.commit(now)?;
            rename_durably(&new_path, &self.path)?;
            self.compact_at = 3 * complete.journal.length() + (8 << 20);
            journal = Some(complete.journal);
        } else if let Some(journal) = journal.as_mut().filter(|_| has_changes) {
            journal.commit(now)?;
        }
        self.journal = journal;
        self.compaction = compaction;
        Ok(())
    }

    fn append(&self, journal: &mut JournalWriter, entries: &[S::Entry]) -> io::Result<()> {
        for entries in entries.chunks(ENTRIES_PER_FRAME) {
            let frame = postcard::to_extend(&(self.state.now(), entries), Vec::with_capacity(64 * entries.len()));
            journal.append(&frame.map_err(io::Error::other)?)?;
        }
        Ok(())
    }
}

/// The error completes "the file …".
fn load<S: Persistent>(file: File, state: &S) -> Result<()> {
    let mut journal = JournalReader::open(file, S::VERSION)?;
    let committed_at = journal.committed_at;
    let frames = std::iter::from_fn(|| journal.next().transpose());
    let decode = |frame: Vec<u8>| postcard::from_bytes(&frame).map_err(|error| anyhow!("is damaged: {error}"));
    state.restore(frames.map(|frame| frame.and_then(decode)), committed_at)
}

#[cfg(test)]
mod tests;
