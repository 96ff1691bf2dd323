//! Redis, or whichever server `PACELINE_TEST_REDIS` names, such as `valkey-server`.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::process::{Child, Command};
use std::thread;
use std::time::Duration;

use tempfile::TempDir;

use crate::{free_port, output, spawn, wait_until};

/// One server.
pub struct Redis {
    /// Its URL, without a password.
    pub url: String,
    /// Its port for plain connections.
    pub port: u16,
    command: Command,
    child: Child,
    _folder: TempDir,
}

impl Redis {
    /// Starts a server that saves nothing, unless `args` say so.
    pub fn start(args: &[&str]) -> Self {
        let (port, folder) = (free_port(), tempfile::tempdir().expect("a temporary folder"));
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

    /// Another URL for it, by which each round trip takes `delay` longer.
    pub fn url_from_afar(&self, delay: Duration) -> String {
        let (listener, port) = (TcpListener::bind("127.0.0.1:0").expect("a free port"), self.port);
        let url = format!("redis://{}", listener.local_addr().expect("it is bound"));
        let join = move |client: TcpStream| -> std::io::Result<()> {
            let server = TcpStream::connect(("127.0.0.1", port))?;
            for (from, to, delay) in
                [(client.try_clone()?, server.try_clone()?, Duration::ZERO), (server, client, delay)]
            {
                thread::spawn(move || (relay(from, &to, delay), to.shutdown(Shutdown::Both)));
            }
            Ok(())
        };
        thread::spawn(move || listener.incoming().flatten().for_each(|client| _ = join(client)));
        url
    }

    /// Its process.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// What `redis-cli` prints.
    pub fn cli(&self, args: &[&str]) -> String {
        output(Command::new("redis-cli").args(["-p", &self.port.to_string()]).args(args)).expect("redis-cli works")
    }

    /// As `kill -9`.
    pub fn kill(&mut self) {
        _ = self.child.kill().and_then(|()| self.child.wait());
    }

    /// Kills it if it runs, and starts it on the same port.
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

/// A Cluster of three shards.
pub struct Cluster(pub [Redis; 3]);

impl Cluster {
    /// Returns when all slots are served.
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

fn relay(mut from: TcpStream, mut to: &TcpStream, delay: Duration) -> std::io::Result<()> {
    let mut bytes = vec![0; 1 << 16];
    to.set_nodelay(true)?;
    while let length @ 1.. = from.read(&mut bytes)? {
        thread::sleep(delay);
        to.write_all(&bytes[..length])?;
    }
    Ok(())
}
