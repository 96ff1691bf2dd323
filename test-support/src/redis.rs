//! Runs disposable Redis servers and clusters. Set `PACELINE_TEST_REDIS` to test against a compatible program, such as
//! `valkey-server`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command};
use std::thread;
use std::time::Duration;

use tempfile::TempDir;

use crate::{free_port, output, spawn, wait_until};

/// A Redis server.
pub struct Redis {
    /// The connection URL, without a password.
    pub url: String,
    /// The port for connections without TLS.
    pub port: u16,
    command: Command,
    child: Child,
    _folder: TempDir,
}

impl Redis {
    /// Starts a server. Persistence is off unless `args` turn it on.
    pub fn start(args: &[&str]) -> Self {
        let port = free_port();
        let folder = tempfile::tempdir().expect("a temporary folder");
        let mut command = Command::new(std::env::var("PACELINE_TEST_REDIS").unwrap_or("redis-server".into()));
        command
            .current_dir(&folder)
            .args(["--bind", "127.0.0.1", "--save", "", "--port", &port.to_string()])
            .args(args);
        let server = Self {
            url: format!("redis://127.0.0.1:{port}"),
            port,
            child: spawn(&mut command),
            command,
            _folder: folder,
        };
        server.wait();
        server
    }

    fn wait(&self) {
        wait_until("Redis listens", || TcpStream::connect(("127.0.0.1", self.port)).is_ok());
    }

    /// Starts a TCP proxy to the server that adds `delay` to each round trip, and returns the proxy's URL.
    pub fn url_from_afar(&self, delay: Duration) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
        let port = self.port;
        let url = format!("redis://{}", listener.local_addr().expect("it is bound"));
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                // If the server is down, the client's connection is closed.
                _ = proxy_connection(client, port, delay);
            }
        });
        url
    }

    /// The server's process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Runs `redis-cli` against the server, and returns its output.
    pub fn cli(&self, args: &[&str]) -> String {
        output(Command::new("redis-cli").args(["-p", &self.port.to_string()]).args(args)).expect("redis-cli works")
    }

    /// Kills the server with SIGKILL.
    pub fn kill(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }

    /// Kills the server if it is running, and starts it on the same port.
    pub fn restart(&mut self) {
        self.kill();
        self.child = spawn(&mut self.command);
        self.wait();
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        self.kill();
    }
}

/// A Redis Cluster of three shards.
pub struct Cluster(pub [Redis; 3]);

impl Cluster {
    /// Starts the shards, and waits until all hash slots are served.
    pub fn start() -> Self {
        let shard = |_| Redis::start(&["--cluster-enabled", "yes", "--cluster-port", &free_port().to_string()]);
        let shards = std::array::from_fn(shard);
        let addresses = shards.each_ref().map(|shard| format!("127.0.0.1:{}", shard.port));
        output(Command::new("redis-cli").args(["--cluster", "create"]).args(addresses).arg("--cluster-yes"))
            .expect("the Cluster is made");
        let is_up = |shard: &Redis| shard.cli(&["cluster", "info"]).contains("cluster_state:ok");
        wait_until("the Cluster is up", || shards.iter().all(is_up));
        Self(shards)
    }
}

/// Connects a client to the server at `port`, and delays the server's replies.
fn proxy_connection(client: TcpStream, port: u16, delay: Duration) -> std::io::Result<()> {
    let server = TcpStream::connect(("127.0.0.1", port))?;
    spawn_relay(client.try_clone()?, server.try_clone()?, Duration::ZERO);
    spawn_relay(server, client, delay);
    Ok(())
}

/// Copies bytes in one direction on a new thread, and closes `to` when the copy ends for any reason.
fn spawn_relay(from: TcpStream, to: TcpStream, delay: Duration) {
    thread::spawn(move || {
        _ = relay(from, &to, delay);
        _ = to.shutdown(Shutdown::Both);
    });
}

fn relay(mut from: TcpStream, mut to: &TcpStream, delay: Duration) -> std::io::Result<()> {
    let mut bytes = vec![0; 1 << 16];
    to.set_nodelay(true)?;
    while let length @ 1.. = from.read(&mut bytes)? {
        thread::sleep(delay);
        to.write_all(&bytes[..length])?;
    }
    Ok(())
}
