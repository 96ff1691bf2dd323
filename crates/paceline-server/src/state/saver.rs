//! The thread that saves the enforced usage, the paced usage and the plans: each second, and whenever it is asked to.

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
/// How many keys are copied to a new journal in one round.
const COPY_BUDGET: usize = 500_000;

enum SaverCommand {
    /// Save now, and say how that went.
    Save(oneshot::Sender<io::Result<()>>),
    Stop,
}

/// The way to the thread that saves.
pub(crate) struct SaveRequests(mpsc::Sender<SaverCommand>);

/// The other end of [`SaveRequests`].
pub(crate) struct SaveReceiver(mpsc::Receiver<SaverCommand>);

impl SaveRequests {
    pub fn new() -> (Self, SaveReceiver) {
        let (requests, receiver) = mpsc::channel();
        (Self(requests), SaveReceiver(receiver))
    }

    /// Returns when all that has changed so far is on disk.
    pub async fn save_now(&self) -> io::Result<()> {
        let (reply, saved) = oneshot::channel();
        _ = self.0.send(SaverCommand::Save(reply));
        saved.await.map_err(|_| io::Error::other("paceline is stopping"))?
    }
}

/// The thread that saves.
pub(crate) struct Saver {
    requests: mpsc::Sender<SaverCommand>,
    thread: JoinHandle<io::Result<()>>,
}

impl Saver {
    /// Loads the saved usage, and begins to save it and the plans.
    pub fn start(folder: &StateFolder, node: Arc<Node>, SaveReceiver(receiver): SaveReceiver) -> Result<Self> {
        // The plans come first, because they say under which limits the paced usage is restored.
        let mut plans = GivenPlans::open(folder, node.clone())?;
        let mut paced = StateFile::open(folder.file("paced"), PacedUsage(node.clone()))?;
        let mut counters = StateFile::open(folder.file("counters"), node.engine.counters.clone())?;
        let requests = node.saves.0.clone();
        let thread = std::thread::Builder::new().name("paceline-save".into()).spawn(move || {
            loop {
                let request = receiver.recv_timeout(INTERVAL).ok();
                let budget = if matches!(request, Some(SaverCommand::Stop)) { usize::MAX } else { COPY_BUDGET };
                let saved = counters.save(budget).and(paced.save(budget)).and(plans.save(budget));
                match (&saved, node.saving_fails.swap(saved.is_err(), Relaxed)) {
                    (Err(error), false) => {
                        tracing::error!(%error, "cannot save the counters; limits are still enforced")
                    }
                    (Ok(()), true) => tracing::info!("the counters are being saved again"),
                    _ => {}
                }
                match request {
                    Some(SaverCommand::Stop) => return saved,
                    Some(SaverCommand::Save(reply)) => _ = reply.send(saved),
                    None => {}
                }
            }
        })?;
        Ok(Self { requests, thread })
    }

    /// Saves one last time.
    pub fn finish(self) -> Result<()> {
        _ = self.requests.send(SaverCommand::Stop);
        self.thread.join().map_err(|_| anyhow!("the saving thread failed"))?.context("cannot save the counters")
    }
}
