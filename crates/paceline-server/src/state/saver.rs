//! The thread that saves the enforced usage, the paced usage and the plans, each second and on request.
//!
//! This is write-behind persistence: proxied requests never wait for the disk, and a crash loses only the changes since
//! the last save. A failed save is logged and retried, and the limits are still enforced from memory.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::sync::oneshot;

use super::StateFolder;
use super::paced::PacedUsage;
use super::plans::GivenPlans;
use super::state_file::StateFile;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_secs(1);
/// About how many entries a compaction copies to a new journal in one save.
const COPY_BUDGET: usize = 500_000;

enum SaverCommand {
    /// Saves now, and replies with the result.
    Save(oneshot::Sender<io::Result<()>>),
    /// Saves one last time, and ends the thread.
    Stop,
}

/// A handle for asking the saver thread to save at once.
pub(crate) struct SaveRequests(mpsc::Sender<SaverCommand>);

/// The saver thread's end of [`SaveRequests`].
pub(crate) struct SaveReceiver(mpsc::Receiver<SaverCommand>);

impl SaveRequests {
    pub fn new() -> (Self, SaveReceiver) {
        let (requests, receiver) = mpsc::channel();
        (Self(requests), SaveReceiver(receiver))
    }

    /// Returns when all that has changed so far is on disk.
    pub async fn save_now(&self) -> io::Result<()> {
        let (reply, saved) = oneshot::channel();
        // If the thread has ended, `reply` is dropped, and the next line reports that.
        _ = self.0.send(SaverCommand::Save(reply));
        saved.await.map_err(|_| io::Error::other("paceline is stopping"))?
    }
}

/// The owner of the saver thread.
pub(crate) struct Saver {
    requests: mpsc::Sender<SaverCommand>,
    thread: JoinHandle<io::Result<()>>,
}

impl Saver {
    /// Restores the saved plans and usage into `node`, and starts the thread.
    pub fn start(folder: &StateFolder, node: Arc<Node>, SaveReceiver(receiver): SaveReceiver) -> Result<Self> {
        // The plans are restored first, because they decide under which limits the paced usage is restored.
        let mut plans = GivenPlans::open(folder, node.clone())?;
        let mut paced = StateFile::open(folder.file("paced"), PacedUsage(node.clone()))?;
        let mut counters = StateFile::open(folder.file("counters"), node.engine.counters.clone())?;
        let requests = node.saves.0.clone();
        let thread = std::thread::Builder::new().name("paceline-save".into()).spawn(move || {
            loop {
                let request = receiver.recv_timeout(INTERVAL).ok();
                let budget = if matches!(request, Some(SaverCommand::Stop)) { usize::MAX } else { COPY_BUDGET };
                // Each file is saved even if another has failed.
                let counters_saved = counters.save(budget);
                let paced_saved = paced.save(budget);
                let plans_saved = plans.save(budget);
                let saved = counters_saved.and(paced_saved).and(plans_saved);

                let was_failing = node.saving_fails.swap(saved.is_err(), Relaxed);
                match &saved {
                    Err(error) if !was_failing => {
                        tracing::error!(%error, "cannot save the counters; limits are still enforced")
                    }
                    Ok(()) if was_failing => tracing::info!("the counters are being saved again"),
                    _ => {}
                }
                match request {
                    Some(SaverCommand::Stop) => return saved,
                    Some(SaverCommand::Save(reply)) => {
                        // The caller may have stopped waiting.
                        _ = reply.send(saved);
                    }
                    None => {}
                }
            }
        })?;
        Ok(Self { requests, thread })
    }

    /// Saves one last time, and waits for the thread to end.
    pub fn finish(self) -> Result<()> {
        _ = self.requests.send(SaverCommand::Stop);
        self.thread.join().map_err(|_| anyhow!("the saving thread failed"))?.context("cannot save the counters")
    }
}
