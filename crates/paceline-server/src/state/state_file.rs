//! Keeps in-memory state across restarts, as a journal of changes with incremental compaction.
//!
//! Each save appends what has changed. When the journal has outgrown the state, a new journal is built beside it from
//! snapshots, a few batches at each save, and is then renamed over the old journal. Both journals get the changes
//! meanwhile, so saving never pauses for a compaction, and the file on disk is always complete up to its last commit.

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
/// A journal is compacted when it exceeds this many times its length after the last compaction, plus the slack.
const COMPACTION_FACTOR: u64 = 3;
/// Keeps a small journal from being compacted often.
const COMPACTION_SLACK_BYTES: u64 = 8 << 20;

/// State that a [`StateFile`] can keep. The state is read in batches, so that no lock is held for long.
pub(super) trait Persistent {
    /// The format version of the entries.
    const VERSION: u32;
    type Entry: Serialize + DeserializeOwned;

    /// Reads the clock by which the state keeps time.
    fn now(&self) -> Now;

    /// Returns what has changed in one batch since the last call and, with `snapshot`, all that the batch holds at that
    /// same moment. Returns `None` past the last batch.
    fn save(&self, batch: usize, snapshot: bool) -> Option<SaveBatch<Self::Entry>>;

    /// Replays a journal's frames, oldest first. Each frame comes with the time at which it was written.
    fn restore(&self, frames: impl Iterator<Item = Result<(Now, Vec<Self::Entry>)>>, committed_at: Wall) -> Result<()>;
}

/// The entries to save for one batch of the state.
pub(super) struct SaveBatch<E> {
    pub changes: Vec<E>,
    /// All of the batch's entries, if a snapshot was asked for.
    pub snapshot: Vec<E>,
}

/// Keeps one [`Persistent`] state in one file.
pub(super) struct StateFile<S> {
    path: PathBuf,
    state: S,
    /// The current journal, or `None` at first and after a failed write. The file may then lack changes, so the next
    /// save must write a new journal.
    journal: Option<JournalWriter>,
    /// The journal's length at which a compaction begins.
    compact_at: u64,
    compaction: Option<Compaction>,
}

/// A new journal that is being built.
struct Compaction {
    journal: JournalWriter,
    /// How many batches have their snapshot in the new journal.
    copied: usize,
}

impl<S: Persistent> StateFile<S> {
    /// Restores `state` from the file at `path`, if there is one, and then writes a compacted journal in its place.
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
            // The gateway must be able to start on a full disk, because draining the queue is what makes room.
            Err(error) if !matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) => {
                Err(error).with_context(|| format!("cannot write the state file {name}"))
            }
            _ => Ok(file),
        }
    }

    /// Commits all changes. A compaction that is under way copies about `budget` further entries.
    pub fn save(&mut self, mut budget: usize) -> io::Result<()> {
        // Both journals are taken out of `self`, so that a failed write discards both.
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
            self.compact_at = COMPACTION_FACTOR * complete.journal.length() + COMPACTION_SLACK_BYTES;
            journal = Some(complete.journal);
        } else if let Some(journal) = journal.as_mut().filter(|_| has_changes) {
            journal.commit(now)?;
        }
        self.journal = journal;
        self.compaction = compaction;
        Ok(())
    }

    /// Appends entries to a journal, in frames that each carry the current time.
    fn append(&self, journal: &mut JournalWriter, entries: &[S::Entry]) -> io::Result<()> {
        for entries in entries.chunks(ENTRIES_PER_FRAME) {
            let frame = postcard::to_extend(&(self.state.now(), entries), Vec::with_capacity(64 * entries.len()));
            journal.append(&frame.map_err(io::Error::other)?)?;
        }
        Ok(())
    }
}

/// Replays a journal into `state`. The error's text is worded to follow "the file …".
fn load<S: Persistent>(file: File, state: &S) -> Result<()> {
    let mut journal = JournalReader::open(file, S::VERSION)?;
    let committed_at = journal.committed_at;
    let frames = std::iter::from_fn(|| journal.next().transpose());
    let decode = |frame: Vec<u8>| postcard::from_bytes(&frame).map_err(|error| anyhow!("is damaged: {error}"));
    state.restore(frames.map(|frame| frame.and_then(decode)), committed_at)
}

#[cfg(test)]
mod tests;
