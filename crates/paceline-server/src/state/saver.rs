//! Keeps the counters on disk: each second, the keys that changed are added to a journal.
//!
//! When the journal has outgrown its keys, a new one is built beside it, a few shards a second. Both get the changes
//! meanwhile, so saving never pauses for it.

use std::fs::File;
use std::io;
use std::io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use paceline_core::time::Now;
use paceline_engine::store::{Counters, SHARDS, Saved};
use tokio::sync::oneshot;

use super::journal::{Reader, Writer, outgrown_at};
use super::paced::PacedFile;
use super::{Folder, rename_durably};
use crate::node::Node;

const VERSION: u32 = 1;
const INTERVAL: Duration = Duration::from_secs(1);
/// How many keys are copied to a new journal in one round.
const COPY_BUDGET: usize = 500_000;

enum Request {
    /// Save now, and say how that went.
    Save(oneshot::Sender<io::Result<()>>),
    Stop,
}

/// The way to the thread that saves.
pub(crate) struct SaveRequests(mpsc::Sender<Request>);

/// The other end of [`SaveRequests`].
pub(crate) struct Inbox(mpsc::Receiver<Request>);

impl SaveRequests {
    pub fn new() -> (Self, Inbox) {
        let (requests, inbox) = mpsc::channel();
        (Self(requests), Inbox(inbox))
    }

    /// Returns when all that has changed so far is on disk.
    pub async fn save_now(&self) -> io::Result<()> {
        let (reply, saved) = oneshot::channel();
        _ = self.0.send(Request::Save(reply));
        saved.await.map_err(|_| io::Error::other("paceline is stopping"))?
    }
}

/// The thread that saves.
pub(crate) struct Saver {
    requests: mpsc::Sender<Request>,
    thread: JoinHandle<io::Result<()>>,
}

impl Saver {
    /// Loads the saved usage, and begins to save it and the plans.
    pub fn start(folder: &Folder, node: Arc<Node>, Inbox(inbox): Inbox) -> Result<Self> {
        let mut paced = PacedFile::open(folder, &node)?;
        let mut store = Store::open(folder.file("counters"), node.engine.counters.clone())?;
        let requests = node.saves.0.clone();
        let thread = std::thread::Builder::new().name("paceline-save".into()).spawn(move || {
            loop {
                let request = inbox.recv_timeout(INTERVAL).ok();
                let budget = if matches!(request, Some(Request::Stop)) { usize::MAX } else { COPY_BUDGET };
                let saved = store.save(budget).and(paced.save(&node)).and(node.save_plans());
                match (&saved, node.saving_fails.swap(saved.is_err(), Relaxed)) {
                    (Err(error), false) => {
                        tracing::error!(%error, "cannot save the counters; limits are still enforced")
                    }
                    (Ok(()), true) => tracing::info!("the counters are being saved again"),
                    _ => {}
                }
                match request {
                    Some(Request::Stop) => return saved,
                    Some(Request::Save(reply)) => _ = reply.send(saved),
                    None => {}
                }
            }
        })?;
        Ok(Self { requests, thread })
    }

    /// Saves one last time.
    pub fn finish(self) -> Result<()> {
        _ = self.requests.send(Request::Stop);
        self.thread.join().map_err(|_| anyhow!("the saving thread failed"))?.context("cannot save the counters")
    }
}

struct Store {
    path: PathBuf,
    counters: Counters,
    /// `None` after a failed write: it may lack changes, so only a new journal can follow.
    journal: Option<Writer>,
    rebuild_at: u64,
    /// The new journal, and how many shards it has.
    next: Option<(Writer, usize)>,
}

impl Store {
    fn open(path: PathBuf, counters: Counters) -> Result<Self> {
        let name = path.display().to_string();
        match File::open(&path) {
            Ok(file) => load(file, &counters).map_err(|fault| super::untouched(&path, &fault))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error).with_context(|| format!("cannot read the state file {name}")),
        }
        let mut store = Self { path, counters, journal: None, rebuild_at: 0, next: None };
        match store.save(usize::MAX) {
            // The queue must be able to start on a full disk, since draining it is what makes room.
            Err(error) if !matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) => {
                Err(error).with_context(|| format!("cannot write the state file {name}"))
            }
            _ => Ok(store),
        }
    }

    fn save(&mut self, mut budget: usize) -> io::Result<()> {
        let (mut journal, mut next) = (self.journal.take(), self.next.take());
        let new_path = self.path.with_extension("new");
        if next.is_none() && journal.as_ref().is_none_or(|journal| journal.length() > self.rebuild_at) {
            next = Some((Writer::create(&new_path, VERSION)?, 0));
        }
        let mut changed = false;
        for shard in 0..SHARDS {
            let copies = budget > 0 && next.as_ref().is_some_and(|(_, copied)| *copied == shard);
            let (changes, everything) = self.counters.save(shard, copies);
            changed |= !changes.is_empty();
            journal.as_mut().map(|journal| self.append(journal, &changes)).transpose()?;
            match &mut next {
                Some((next, copied)) if copies => {
                    self.append(next, &everything)?;
                    (*copied, budget) = (shard + 1, budget.saturating_sub(everything.len()));
                }
                Some((next, copied)) if shard < *copied => self.append(next, &changes)?,
                _ => {}
            }
        }

        let now = self.counters.clock().now().wall;
        if let Some((mut complete, _)) = next.take_if(|(_, copied)| *copied == SHARDS) {
            complete.commit(now)?;
            rename_durably(&new_path, &self.path)?;
            self.rebuild_at = outgrown_at(complete.length());
            journal = Some(complete);
        } else if let Some(journal) = journal.as_mut().filter(|_| changed) {
            journal.commit(now)?;
        }
        (self.journal, self.next) = (journal, next);
        Ok(())
    }

    fn append(&self, journal: &mut Writer, keys: &[Saved]) -> io::Result<()> {
        for keys in keys.chunks(4_096) {
            let frame = postcard::to_extend(&(self.counters.clock().now(), keys), Vec::with_capacity(64 * keys.len()));
            journal.append(&frame.map_err(io::Error::other)?)?;
        }
        Ok(())
    }
}

fn load(file: File, counters: &Counters) -> Result<()> {
    let (mut journal, now) = (Reader::open(file, VERSION)?, counters.clock().now());
    while let Some(frame) = journal.next()? {
        let (then, keys): (Now, Vec<Saved>) = postcard::from_bytes(&frame).map_err(|e| anyhow!("is damaged: {e}"))?;
        keys.into_iter().for_each(|key| counters.restore(key, then, journal.committed_at - now.wall, now));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
