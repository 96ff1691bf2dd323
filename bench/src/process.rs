//! Starts the programs that a benchmark measures, and reads their CPU time and memory use from Linux's `/proc`.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
pub use paceline_test_support::free_port;

/// The path of the release binary, which `bench/run` builds in the same folder as the benchmark.
pub fn paceline() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("paceline"))
}

/// A command that is pinned to the listed cores.
pub fn on_cores(cores: &str, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", cores]).arg(program.as_ref());
    command
}

/// A child process, which is killed when this handle is dropped.
pub struct Server(Child);

impl Server {
    /// Starts the command, and waits until `port` accepts connections.
    pub fn start(command: &mut Command, port: u16) -> Result<Self> {
        let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
        let server = Self(child.with_context(|| format!("cannot run {command:?}"))?);
        for _ in 0..3_000 {
            if TcpStream::connect(("127.0.0.1", port)).is_ok() {
                return Ok(server);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        bail!("{command:?} did not start listening")
    }

    pub fn id(&self) -> u32 {
        self.0.id()
    }

    pub fn cpu(&self) -> Result<Duration> {
        cpu(self.id())
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// The CPU time of a process's current threads. Threads that have exited are not counted.
pub fn cpu(process: u32) -> Result<Duration> {
    let tasks = fs::read_dir(format!("/proc/{process}/task"))?.flatten();
    let stats = tasks.filter_map(|task| fs::read_to_string(task.path().join("schedstat")).ok());
    Ok(Duration::from_nanos(stats.filter_map(|stats| stats.split(' ').next()?.parse::<u64>().ok()).sum()))
}

pub fn resident_bytes(process: u32) -> Result<u64> {
    status_bytes(process, "VmRSS:")
}

pub fn peak_bytes(process: u32) -> Result<u64> {
    status_bytes(process, "VmHWM:")
}

fn status_bytes(process: u32, field: &str) -> Result<u64> {
    let status = fs::read_to_string(format!("/proc/{process}/status"))?;
    let line = status.lines().find_map(|line| line.strip_prefix(field)).context("the field is missing")?;
    Ok(line.trim_end_matches("kB").trim().parse::<u64>()? << 10)
}
