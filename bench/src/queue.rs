//! Compares the durable queue with BullMQ on Redis with `appendfsync always`, so that both sync a message before they
//! acknowledge it. Each has 64 producers, 500-byte messages and both cores.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use paceline_test_support::{Postgres, Redis};
use serde_json::Value;

use crate::http::Connection;
use crate::process::{self, Server, free_port};
use crate::{PEERS, median, median_of, proxies, table_head};

const MESSAGES: u64 = 100_000;
/// The store may defer indexing for about this many messages, so timing starts after them.
const WARM_UP_MESSAGES: u64 = 150_000;

/// The preset's queued route, with limits so high that they never apply.
const POLICY: &str = "preset = 'ycloud'\nqueue.max_waiting = 10000000\n[quotas]\n\
    whatsapp_queued = { per = ['account', 'sender'], limits = [{ rate = '100000/s' }] }\n";

/// A queue's rates, in messages a second.
pub struct Throughput {
    pub accepts: f64,
    pub deliveries: f64,
}

pub fn run() -> Result<()> {
    let nginx = proxies::upstream("0,1")?;
    let upstream = nginx.port;
    let mut our_rounds = Vec::new();
    let mut their_rounds = Vec::new();
    for _ in 0..3 {
        let store = tempfile::tempdir()?;
        // The node is dropped at the end of this statement, so it has stopped before BullMQ starts.
        our_rounds.push(Node::start(store.path(), upstream, POLICY)?.accept_and_drain(1_000)?);
        their_rounds.push(bullmq(upstream)?);
    }
    table_head(&["1,000 senders, a second", "paceline", "BullMQ", "Times as fast"]);
    let print_row = |job: &str, figure: fn(&Throughput) -> f64| {
        let ours = median_of(&our_rounds, figure);
        let theirs = median_of(&their_rounds, figure);
        println!("| {job} | {ours:.0} | {theirs:.0} | {:.2} |", ours / theirs);
    };
    print_row("Durable accepts", |round| round.accepts);
    print_row("Deliveries", |round| round.deliveries);

    println!();
    table_head(&["10,000 senders", "Accepts a second", "Deliveries a second", "Ready after, s", "Peak resident, MB"]);
    for backlog in [0, 1_000_000] {
        let folder = tempfile::tempdir()?;
        Node::start(folder.path(), upstream, POLICY)?.accept(10_000, backlog)?;
        let began = Instant::now();
        let node = Node::start(folder.path(), upstream, POLICY)?;
        let ready = began.elapsed().as_secs_f64();
        let Throughput { accepts, deliveries } = node.accept_and_drain(10_000)?;
        println!(
            "| {backlog} waiting at the start | {accepts:.0} | {deliveries:.0} | {ready:.2} | {:.0} |",
            process::peak_bytes(node.server.id())? as f64 / 1e6
        );
    }
    Ok(())
}

/// Measures a gateway whose counters are in Redis and whose queue is in PostgreSQL.
pub fn on_shared_stores() -> Result<Throughput> {
    let folder = tempfile::tempdir()?;
    let nginx = proxies::upstream("0,1")?;
    let upstream = nginx.port;
    let redis = Redis::start(&[]);
    let postgres = Postgres::start(&[], &[]);
    let secret = "s".repeat(32);
    let stores = [("PACELINE_COUNTERS", &redis.url), ("PACELINE_QUEUE", &postgres.url), ("PACELINE_SECRET", &secret)];
    Node::start_with(folder.path(), upstream, POLICY, &stores)?.accept_and_drain(1_000)
}

/// Times the admin API, with a million messages waiting and a counter for each of their recipients.
pub fn admin() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let nginx = proxies::upstream("0,1")?;
    let upstream = nginx.port;
    let policy = POLICY
        .replace("'sender'], limits = [{ rate = '100000/s'", "'sender', 'recipient'], limits = [{ rate = '9/day'");
    let node = Node::start(folder.path(), upstream, &policy)?;
    node.accept(10_000, 1_000_000)?;
    table_head(&["Call", "ms"]);
    for path in [
        "/metrics",
        "/api/overview",
        "/api/usage/sender/15550000007",
        "/api/queue/messages",
        "/api/queue/messages?externalId=m0000007",
        "/api/queue/messages?sender=15559999999",
    ] {
        let time = |_| {
            let began = Instant::now();
            node.admin("GET", path).map(|_| began.elapsed().as_secs_f64() * 1e3)
        };
        println!("| `{path}` | {:.0} |", median((0..7).map(time).collect::<Result<_>>()?));
    }
    Ok(())
}

/// A running `paceline serve`.
struct Node {
    server: Server,
    port: u16,
    admin: u16,
}

impl Node {
    /// Starts a gateway with its queue paused, so that accepting and delivering can be timed separately.
    fn start(folder: &Path, upstream: u16, policy: &str) -> Result<Self> {
        Self::start_with(folder, upstream, policy, &[])
    }

    fn start_with(folder: &Path, upstream: u16, policy: &str, variables: &[(&str, &String)]) -> Result<Self> {
        let port = free_port();
        let admin = free_port();
        std::fs::write(folder.join("policy.toml"), policy)?;
        let mut command = Command::new(process::paceline()?);
        command.current_dir(folder).envs(variables.iter().copied()).args([
            "serve",
            "policy.toml",
            "--threads",
            "1",
            "--upstream",
            &format!("http://127.0.0.1:{upstream}"),
        ]);
        let server = Server::start(command.args(["--listen", &port.to_string(), "--admin", &admin.to_string()]), port)?;
        let node = Self { server, port, admin };
        node.admin("POST", "/api/queue/pause")?;
        Ok(node)
    }

    #[tokio::main(flavor = "current_thread")]
    async fn admin(&self, method: &str, path: &str) -> Result<bytes::Bytes> {
        let (status, body) = Connection::open(self.admin).await?.call(method, path, "".into()).await?;
        ensure!(status == 200, "{path} answered {status}");
        Ok(body)
    }

    fn count(&self, state: &str) -> Result<u64> {
        serde_json::from_slice::<Value>(&self.admin("GET", "/api/queue")?)?[state]
            .as_u64()
            .context("the admin API gave no count")
    }

    /// Waits until the number of messages in `state` has grown by `more`, and returns the growth for each second.
    fn rate_of(&self, state: &str, more: u64) -> Result<f64> {
        let began = Instant::now();
        let before = self.count(state)?;
        while self.count(state)? < before + more {
            ensure!(began.elapsed() < Duration::from_secs(300), "the count of {state} has stalled");
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok((self.count(state)? - before) as f64 / began.elapsed().as_secs_f64())
    }

    /// Enqueues `messages` with wrk, and returns the rate at which the last [`MESSAGES`] of them were accepted.
    fn accept(&self, senders: u32, messages: u64) -> Result<f64> {
        let mut wrk = Command::new("wrk");
        wrk.args([
            "-t1",
            "-c64",
            "-d300s",
            "-s",
            &format!("{PEERS}/enqueue.lua"),
            &format!("http://127.0.0.1:{}", self.port),
        ]);
        wrk.args(["--", &senders.to_string()]);
        let _producers = if messages > 0 { Some(Server::start(&mut wrk, self.port)?) } else { None };
        self.rate_of("waiting", messages.saturating_sub(MESSAGES))?;
        self.rate_of("waiting", messages.min(MESSAGES))
    }

    fn accept_and_drain(&self, senders: u32) -> Result<Throughput> {
        let accepts = self.accept(senders, WARM_UP_MESSAGES + MESSAGES)?;
        self.admin("POST", "/api/queue/resume")?;
        Ok(Throughput { accepts, deliveries: self.rate_of("sent", MESSAGES)? })
    }
}

fn bullmq(upstream: u16) -> Result<Throughput> {
    let redis = Redis::start(&["--appendonly", "yes", "--appendfsync", "always"]);
    let args = [redis.port.into(), upstream.into(), MESSAGES / 2].map(|number| number.to_string());
    let output = Command::new("node").arg(format!("{PEERS}/bullmq.mjs")).args(args).output()?;
    let figures = String::from_utf8(output.stdout)?
        .split(' ')
        .map(str::parse)
        .collect::<Result<Vec<f64>, _>>()
        .unwrap_or_default();
    let [accepts, deliveries] = figures[..] else {
        bail!("BullMQ failed: {}", String::from_utf8_lossy(&output.stderr))
    };
    Ok(Throughput { accepts, deliveries })
}
