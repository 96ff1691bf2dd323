//! Catches SIGTERM and SIGINT, so that a command can finish its requests in flight before it exits.

use anyhow::{Context, Result};
use tokio::signal::unix::{Signal, SignalKind, signal};

const SIGXFSZ: i32 = 25;

/// The signals that ask a command to stop.
pub struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
}

impl StopSignals {
    /// Installs the handlers. After this call, SIGTERM and SIGINT no longer end the process by themselves.
    pub fn catch() -> Result<Self> {
        let catch = |kind| signal(kind).context("cannot catch signals");
        // With SIGXFSZ caught, exceeding the file size limit is a write error, as a full disk is.
        drop(catch(SignalKind::from_raw(SIGXFSZ))?);
        Ok(Self { terminate: catch(SignalKind::terminate())?, interrupt: catch(SignalKind::interrupt())? })
    }

    /// Waits for either signal.
    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
    }
}
