//! Copies the log into the file on a thread of its own.
//!
//! SQLite would do it inside a commit, and stall every message for as long as tens of megabytes take to write. The
//! writer's own checkpoint still comes, because only it can start the log afresh, but it finds little left to do.

use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;
use std::time::Duration;

use rusqlite::Connection;

use crate::store::{Result, StoreError};

const EVERY: Duration = Duration::from_millis(250);

pub(super) struct Checkpoints(Option<(SyncSender<()>, JoinHandle<()>)>);

impl Checkpoints {
    pub fn start(db: Connection) -> Result<Self> {
        let (nudge, nudges) = mpsc::sync_channel(1);
        let copy = move || {
            while nudges.recv().is_ok() && nudges.try_recv() != Err(mpsc::TryRecvError::Disconnected) {
                // If it fails, so will the writer's, which says so.
                _ = db.execute_batch("PRAGMA wal_checkpoint(PASSIVE)");
                std::thread::park_timeout(EVERY);
            }
        };
        let thread = std::thread::Builder::new().name("paceline-log".into()).spawn(copy);
        Ok(Self(Some((nudge, thread.map_err(|error| StoreError(error.to_string()))?))))
    }

    /// Says that something has been written.
    pub fn nudge(&self) {
        self.0.iter().for_each(|(nudge, _)| _ = nudge.try_send(()));
    }
}

impl Drop for Checkpoints {
    fn drop(&mut self) {
        if let Some((nudge, thread)) = self.0.take() {
            drop(nudge);
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}
