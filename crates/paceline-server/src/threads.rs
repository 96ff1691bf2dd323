//! Runs the workers and the drain, each on a thread with a single-threaded runtime of its own.
//!
//! In this thread-per-core design a task never moves between threads, so it can share its connections and buffers
//! without locks. The threads shut down together in two steps: `finish` lets them end their work, and `stop` cuts off
//! the rest.

use std::thread::JoinHandle;

use anyhow::{Context, Result};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// How many tasks run between two polls for I/O events. Each poll is a system call, and splits a write batch.
const EVENT_INTERVAL: u32 = 512;

/// A group of threads that shut down together.
#[derive(Default)]
pub(crate) struct Threads {
    handles: Vec<JoinHandle<()>>,
    /// Asks each thread's task to finish its work.
    finishing: CancellationToken,
    /// Drops each thread's task, finished or not.
    stopping: CancellationToken,
    running: TaskTracker,
}

impl Threads {
    /// Runs `task` on a new thread. The task's token is cancelled when the task should finish its work and take no
    /// more.
    pub fn spawn<F: Future>(
        &mut self,
        name: &str,
        task: impl FnOnce(CancellationToken) -> F + Send + 'static,
    ) -> Result<()> {
        let finishing = self.finishing.clone();
        let stopping = self.stopping.clone();
        let running = self.running.token();
        let thread = std::thread::Builder::new().name(name.into()).spawn(move || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .event_interval(EVENT_INTERVAL)
                .build_local(Default::default());
            let runtime = runtime.expect("a thread can have a runtime");
            runtime.spawn_local(crate::write_batch::run());
            runtime.block_on(stopping.run_until_cancelled(async { task(finishing).await }));
            drop(running);
            // A DNS look-up that hangs must not hold up the exit.
            runtime.shutdown_background();
        });
        self.handles.push(thread.context("cannot start a thread")?);
        Ok(())
    }

    /// Asks all tasks to finish, and waits until they have.
    pub async fn finish(&self) {
        self.finishing.cancel();
        self.running.close();
        self.running.wait().await;
    }

    /// Cancels the tasks that are still running, and joins the threads.
    pub fn stop(self) {
        self.stopping.cancel();
        for thread in self.handles {
            // A thread that panicked has already reported its panic.
            _ = thread.join();
        }
    }
}
