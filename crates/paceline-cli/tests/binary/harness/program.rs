//! Runs the third-party programs that the tests drive, which `./test` installs.

use std::process::Stdio;

use tokio::net::TcpStream;
use tokio::process::{Child, Command};

pub fn spawn(command: &mut Command) -> Child {
    let name = command.as_std().get_program().to_owned();
    command
        .kill_on_drop(true)
        .spawn()
        .unwrap_or_else(|error| panic!("cannot run {name:?}, which ./test installs: {error}"))
}

/// Starts a server, and waits until it listens on `port`.
pub async fn serve_with(command: &mut Command, port: u16) -> Child {
    let child = spawn(command.stdout(Stdio::null()).stderr(Stdio::null()));
    super::until("the server listens", async || TcpStream::connect(("127.0.0.1", port)).await.is_ok()).await;
    child
}

/// A file of the repository.
pub fn project_file(path: &str) -> String {
    format!("{}/../../{path}", env!("CARGO_MANIFEST_DIR"))
}
