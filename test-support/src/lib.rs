//! Real servers on free loopback ports, which a test may freeze, kill and restart, and a small disk to fill.
//! Each ends when it is dropped.

mod disk;
mod postgres;
mod redis;

use std::net::TcpListener;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub use disk::SmallDisk;
pub use postgres::Postgres;
pub use redis::{Cluster, Redis};

/// Below the ports that the system hands out, so that no connection takes it while its server is down.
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

/// What a program printed, on its standard error if it failed.
fn output(command: &mut Command) -> Result<String, String> {
    let output = command.stdin(Stdio::null()).output().unwrap_or_else(|error| cannot_run(command, &error));
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(60), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
