//! The durable queue beside BullMQ on Redis with `appendfsync always`: 64 producers, 500-byte messages, both cores.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use paceline_test_support::{Postgres, Redis};
use serde_json::Value;

use crate::http::Connection;
use crate::process::{self, Server, free_port};
use crate::{PEERS, median, proxies, table_head};

const MESSAGES: u64 = 100_000;
/// The store may put off indexing about this many, so the clock starts after them.
const WARM_UP_MESSAGES: u64 = 150_000;

/// The preset's queued route, with its rates out of the way.
const POLICY: &str = "preset = 'ycloud'\nqueue.max_waiting = 10000000\n[quotas]\n\
    whatsapp_queued = { per = ['account', 'sender'], limits = [{ rate = '100000/s' }] }\n";

pub fn run() -> Result<()> {
    let nginx = proxies::upstream("0,1")?;
    let upstream = nginx.port;
    let mut rounds = Vec::new();
    for _ in 0..3 {
        let store = tempfile::tempdir()?;
        // In a statement of its own, so that the node has stopped before the peer starts.
        let ours = Node::start(store.path(), upstream, POLICY)?.accept_and_drain(1_000)?;
        rounds.push([ours, bullmq(upstream)?]);
    }
    table_head(&["1,000 senders, a second", "paceline", "BullMQ", "Times as fast"]);
    for (column, job) in ["Durable accepts", "Deliveries"].into_iter().enumerate() {
        let [ours, theirs] = [0, 1].map(|who| median(rounds.iter().map(|round| round[who][column]).collect()));
        println!("| {job} | {ours:.0} | {theirs:.0} | {:.2} |", ours / theirs);
    }

    println!();
    table_head(&["10,000 senders", "Accepts a second", "Deliveries a second", "Ready after, s", "Peak resident, MB"]);
    for backlog in [0, 1_000_000] {
        let folder = tempfile::tempdir()?;
        Node::start(folder.path(), upstream, POLICY)?.accept(10_000, backlog)?;
        let began = Instant::now();
        let node = Node::start(folder.path(), upstream, POLICY)?;
        let (ready, [accepts, deliveries]) = (began.elapsed().as_secs_f64(), node.accept_and_drain(10_000)?);
        println!(
            "| {backlog} waiting at the start | {accepts:.0} | {deliveries:.0} | {ready:.2} | {:.0} |",
            process::peak_bytes(node.server.id())? as f64 / 1e6
        );
    }
    Ok(())
}

/// Accepts and deliveries a second, with the counters in Redis and the queue in PostgreSQL.
pub fn on_shared_stores() -> Result<[f64; 2]> {
    let (folder, nginx) = (tempfile::tempdir()?, proxies::upstream("0,1")?);
    let upstream = nginx.port;
    let (redis, postgres, secret) = (Redis::start(&[]), Postgres::start(&[], &[]), "s".repeat(32));
    let stores = [("PACELINE_COUNTERS", &redis.url), ("PACELINE_QUEUE", &postgres.url), ("PACELINE_SECRET", &secret)];
    Node::start_with(folder.path(), upstream, POLICY, &stores)?.accept_and_drain(1_000)
}

/// The admin listener's answers, with a million messages waiting and a counter for each of their recipients.
pub fn admin() -> Result<()> {
    let (folder, nginx) = (tempfile::tempdir()?, proxies::upstream("0,1")?);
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

struct Node {
    server: Server,
    port: u16,
    admin: u16,
}

impl Node {
    /// With its drain paused.
    fn start(folder: &Path, upstream: u16, policy: &str) -> Result<Self> {
        Self::start_with(folder, upstream, policy, &[])
    }

    fn start_with(folder: &Path, upstream: u16, policy: &str, variables: &[(&str, &String)]) -> Result<Self> {
        let (port, admin) = (free_port(), free_port());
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

    /// How fast `state` grows by `more`.
    fn rate_of(&self, state: &str, more: u64) -> Result<f64> {
        let (began, before) = (Instant::now(), self.count(state)?);
        while self.count(state)? < before + more {
            ensure!(began.elapsed() < Duration::from_secs(300), "the count of {state} has stalled");
            std::thread::sleep(Duration::from_millis(20));
        }
        Ok((self.count(state)? - before) as f64 / began.elapsed().as_secs_f64())
    }

    /// The rate is that of the last `MESSAGES`.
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
        let _producers =
            (messages > 0).then(|| Server::start(wrk.args(["--", &senders.to_string()]), self.port)).transpose()?;
        self.rate_of("waiting", messages.saturating_sub(MESSAGES))?;
        self.rate_of("waiting", messages.min(MESSAGES))
    }

    fn accept_and_drain(&self, senders: u32) -> Result<[f64; 2]> {
        let accepts = self.accept(senders, WARM_UP_MESSAGES + MESSAGES)?;
        self.admin("POST", "/api/queue/resume")?;
        Ok([accepts, self.rate_of("sent", MESSAGES)?])
    }
}

fn bullmq(upstream: u16) -> Result<[f64; 2]> {
    let redis = Redis::start(&["--appendonly", "yes", "--appendfsync", "always"]);
    let args = [redis.port.into(), upstream.into(), MESSAGES / 2].map(|number| number.to_string());
    let output = Command::new("node").arg(format!("{PEERS}/bullmq.mjs")).args(args).output()?;
    let figures = String::from_utf8(output.stdout)?
        .split(' ')
        .map(str::parse)
        .collect::<Result<Vec<f64>, _>>()
        .unwrap_or_default();
    figures.try_into().ok().with_context(|| format!("BullMQ failed: {}", String::from_utf8_lossy(&output.stderr)))
}
