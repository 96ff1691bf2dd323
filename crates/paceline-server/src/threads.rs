//! Threads that each run one task on a runtime of their own, and that stop together.

use std::thread::JoinHandle;

use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// How many tasks run between two looks for new events. Each look is a system call, and splits a batch of the outbox.
const EVENT_INTERVAL: u32 = 512;

#[derive(Default)]
pub(crate) struct Threads {
    handles: Vec<JoinHandle<()>>,
    finishing: CancellationToken,
    stopping: CancellationToken,
    running: TaskTracker,
}

impl Threads {
    /// The task is given a token that tells it to finish what it has begun, and take on nothing new.
    pub fn spawn<F: Future>(
        &mut self,
        name: &str,
        task: impl FnOnce(CancellationToken) -> F + Send + 'static,
    ) -> Result<()> {
        let (finishing, stopping, running) = (self.finishing.clone(), self.stopping.clone(), self.running.token());
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .event_interval(EVENT_INTERVAL)
                .build_local(Default::default());
            let runtime = runtime.expect("a thread can have a runtime");
            runtime.spawn_local(crate::write_batch::run());
            runtime.block_on(stopping.run_until_cancelled(async { task(finishing).await }));
            drop(running);
            // A name look-up that hangs must not hold up the exit.
            runtime.shutdown_background();
        });
        self.handles.push(thread.context("cannot start a thread")?);
        Ok(())
    }

    pub async fn finish(&self) {
        self.finishing.cancel();
        self.running.close();
        self.running.wait().await;
    }

    /// Cuts off whatever is left.
    pub fn stop(self) {
        self.stopping.cancel();
        self.handles.into_iter().for_each(|thread| _ = thread.join());
    }
}
