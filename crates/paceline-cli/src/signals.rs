//! The signals that ask a command to stop.

use anyhow::{Context, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct StopSignals([Signal; 2]);

impl StopSignals {
    /// From here on, SIGTERM and SIGINT no longer end the process by themselves.
    pub fn catch() -> Result<Self> {
        let catch = |kind| signal(kind).context("cannot catch signals");
        // SIGXFSZ, so that a limit on file size is an error like any full disk.
        drop(catch(SignalKind::from_raw(25))?);
        Ok(Self([catch(SignalKind::terminate())?, catch(SignalKind::interrupt())?]))
    }

    pub async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
