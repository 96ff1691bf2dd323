//! The programs that a benchmark starts, all on loopback, and what Linux says they use.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
pub use paceline_test_support::free_port;

/// The release binary, which `bench/run` builds beside this one.
pub fn paceline() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.with_file_name("paceline"))
}

/// A command that runs on the listed cores.
pub fn on_cores(cores: &str, program: impl AsRef<Path>) -> Command {
    let mut command = Command::new("taskset");
    command.args(["-c", cores]).arg(program.as_ref());
    command
}

/// A server that is killed when this is dropped.
pub struct Server(Child);

impl Server {
    pub fn start(command: &mut Command, port: u16) -> Result<Self> {
        let server = Self(
            command
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .with_context(|| format!("cannot run {command:?}"))?,
        );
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

/// The time that a process's living threads have spent on a processor.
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
