//! Compares three ways to call a rate-limited upstream: through `paceline pace`, with a `governor` limiter, and with
//! exponential backoff alone. The figures are the share of the upstream's rate that is used, and the number of 429s.

use std::num::NonZero;
use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use governor::{DefaultDirectRateLimiter, Quota};
use paceline::{Limit, Limiter};
use paceline_test_support::Redis;
use tempfile::TempDir;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::http::{Connection, serve};
use crate::process::{self, Server, free_port};
use crate::table_head;

const SECOND: Duration = Duration::from_secs(1);
const CLIENTS: [&str; 3] = ["paceline", "governor", "backoff"];

#[derive(Clone, Copy)]
struct Job {
    /// The rate, for each second, that the client is told to keep to.
    configured: u32,
    /// The limit that the upstream enforces.
    real: Limit,
    latency: Duration,
    seconds: u32,
    /// The number of `paceline pace` nodes. Several nodes share the rate through Redis.
    nodes: usize,
}

struct Measurement {
    /// The achieved rate, as a fraction of the rate that the upstream allows.
    share: f64,
    throttles: usize,
    /// The number of requests that the client gave up on.
    lost: usize,
}

/// What the upstream has seen.
#[derive(Default)]
struct UpstreamLog {
    admitted_at: Vec<Instant>,
    throttles: usize,
}

/// A running `paceline pace`.
struct PaceNode {
    _server: Server,
    port: u16,
    _folder: TempDir,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run() -> Result<()> {
    rlimit::increase_nofile_limit(u64::MAX)?;
    let job = |configured, real, millis, seconds| Job {
        configured,
        real,
        latency: Duration::from_millis(millis),
        seconds,
        nodes: 1,
    };
    let bucket = |rate| Limit::token_bucket(rate, SECOND);
    let sliding = |rate| Limit::sliding_window(rate, SECOND);
    let known =
        [80, 1_000, 10_000].into_iter().flat_map(|rate| [5, 500].map(|millis| job(rate, bucket(rate), millis, 6)));
    let others = [job(80, sliding(80), 50, 6), job(80, bucket(40), 50, 30)];

    table_head(&[
        "Told",
        "The upstream allows",
        "Latency",
        "Client",
        "Share of the real rate",
        "429s",
        "Never delivered",
    ]);
    for job in known.chain(others) {
        for client in CLIENTS {
            let Measurement { share, throttles, lost } = measure(job, client).await?;
            println!(
                "| {}/s | {} | {:?} | {client} | {:.1}% | {throttles} | {lost} |",
                job.configured,
                job.real,
                job.latency,
                share * 100.0
            );
        }
    }
    Ok(())
}

/// Measures several nodes that share one rate, in front of an upstream that allows no burst.
#[tokio::main(flavor = "current_thread")]
pub async fn together() -> Result<()> {
    table_head(&["Shared rate", "Nodes", "Share of it", "429s"]);
    for (configured, nodes) in [(80, 2), (1_000, 2), (1_000, 5)] {
        let real = Limit::sliding_window(configured, SECOND);
        let job = Job { configured, real, latency: Duration::from_millis(50), seconds: 8, nodes };
        let Measurement { share, throttles, .. } = measure(job, "paceline").await?;
        println!("| {configured}/s | {nodes} | {:.1}% | {throttles} |", share * 100.0);
    }
    Ok(())
}

async fn measure(job: Job, client: &'static str) -> Result<Measurement> {
    let limiter = Limiter::builder().limit(job.real).build()?;
    let log = Arc::new(Mutex::new(UpstreamLog::default()));
    let (port, upstream) = serve(job.latency, {
        let log = log.clone();
        move || {
            let is_admitted = limiter.check("all").is_admitted();
            let mut log = log.lock().expect("no panic");
            if is_admitted {
                log.admitted_at.push(Instant::now());
                200
            } else {
                log.throttles += 1;
                429
            }
        }
    })
    .await?;
    let redis = (job.nodes > 1).then(|| Redis::start(&[]));
    let mut proxies = Vec::new();
    if client == "paceline" {
        for _ in 0..job.nodes {
            proxies.push(start_proxy(job.configured, port, redis.as_ref())?);
        }
    }

    // governor gets the same rate as paceline, with the small burst that a careful user would choose.
    let rate = NonZero::new(job.configured).expect("not zero");
    let burst = NonZero::new(job.configured / 50 + 1).expect("not zero");
    let governor = Arc::new(DefaultDirectRateLimiter::direct(Quota::per_second(rate).allow_burst(burst)));
    let total = (job.real.quantity() * job.seconds) as usize;
    let taken = Arc::new(AtomicUsize::new(0));
    // There are enough workers to sustain the configured rate despite the latency.
    let worker_count = (f64::from(job.configured) * job.latency.as_secs_f64() * 1.2) as usize + 128;
    let mut workers = JoinSet::new();
    for worker in 0..worker_count {
        let port = proxies.get(worker % job.nodes).map_or(port, |node| node.port);
        let mut connection = Connection::open(port).await?;
        let governor = governor.clone();
        let taken = taken.clone();
        workers.spawn(async move {
            while taken.fetch_add(1, Relaxed) < total {
                for attempt in 0..5 {
                    if client == "governor" {
                        governor.until_ready().await;
                    }
                    if connection.post("/", "{}".into()).await? == 200 || attempt == 4 || client == "paceline" {
                        break;
                    }
                    sleep(Duration::from_millis(fastrand::u64(50..500 << attempt))).await;
                }
            }
            anyhow::Ok(())
        });
    }
    workers.join_all().await.into_iter().collect::<Result<()>>()?;
    upstream.abort();

    // The rate leaves out the first second, in which a token bucket spends its burst.
    let log = log.lock().expect("no panic");
    let times = &log.admitted_at;
    let steady = &times[times.partition_point(|&at| at < times[0] + SECOND)..];
    let rate = (steady.len() - 1) as f64 / (steady[steady.len() - 1] - steady[0]).as_secs_f64();
    Ok(Measurement {
        share: rate / f64::from(job.real.quantity()),
        throttles: log.throttles,
        lost: total - times.len(),
    })
}

fn start_proxy(rate: u32, upstream: u16, redis: Option<&Redis>) -> Result<PaceNode> {
    let folder = tempfile::tempdir()?;
    let port = free_port();
    let policy = format!(
        "upstream.max_in_flight = 8000\nquotas.api = {{ per = [], limits = [{{ rate = '{rate}/s' }}] }}\nroutes.'/*'.pace = ['api']"
    );
    std::fs::write(folder.path().join("policy.toml"), policy)?;
    let upstream = format!("http://127.0.0.1:{upstream}");
    let mut command = Command::new(process::paceline()?);
    command.envs(redis.map(|redis| ("PACELINE_COUNTERS", &redis.url))).current_dir(&folder).args([
        "pace",
        "policy.toml",
        "--threads",
        "1",
        "--admin",
        "0",
        "--upstream",
        &upstream,
    ]);
    let server = Server::start(command.args(["--listen", &port.to_string()]), port)?;
    Ok(PaceNode { _server: server, port, _folder: folder })
}
