//! Real Redis and PostgreSQL servers for tests and benchmarks, and a small disk that a test can fill.
//!
//! Mocks cannot show how paceline behaves when a store freezes, crashes or restarts, so each test starts its own server
//! on a free loopback port. A server is killed when its handle is dropped.

mod disk;
mod postgres;
mod redis;

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub use disk::SmallDisk;
pub use postgres::Postgres;
pub use redis::{Cluster, Redis};

/// Finds an unused port below the ephemeral range, so that no outgoing connection takes the port while its server is
/// down.
pub fn free_port() -> u16 {
    let mut ports = std::iter::repeat_with(|| fastrand::u16(10_000..32_000));
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).expect("the search has no end")
}

/// Sends a signal, such as `STOP`, to a process.
pub fn signal(process: u32, name: &str) {
    let sent = Command::new("sh").args(["-c", &format!("kill -{name} {process}")]).status();
    assert!(sent.is_ok_and(|status| status.success()), "cannot send {name} to {process}");
}

fn cannot_run(command: &Command, error: &std::io::Error) -> ! {
    panic!("cannot run {:?}, which ./test installs: {error}", command.get_program())
}

fn spawn(command: &mut Command) -> Child {
    let child = command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    child.unwrap_or_else(|error| cannot_run(command, &error))
}

/// Runs a program to its end. Returns its standard output, or its standard error if it failed.
fn output(command: &mut Command) -> Result<String, String> {
    let output = command.stdin(Stdio::null()).output().unwrap_or_else(|error| cannot_run(command, &error));
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// Polls `condition`, and panics if it is still false after a minute.
fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
