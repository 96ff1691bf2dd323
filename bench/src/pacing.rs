//! Callers of a limited upstream, over HTTP on loopback: through `paceline pace`, with `governor`, and with backoff.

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
    configured: u32,
    real: Limit,
    latency: Duration,
    seconds: u32,
    /// How many nodes of `paceline pace` share the rate through Redis, if more than one.
    nodes: usize,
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
    let (bucket, sliding) = (|rate| Limit::token_bucket(rate, SECOND), |rate| Limit::sliding_window(rate, SECOND));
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
            let (share, throttles, lost) = measure(job, client).await?;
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

/// Several nodes, in front of an upstream that allows no burst at all.
#[tokio::main(flavor = "current_thread")]
pub async fn together() -> Result<()> {
    table_head(&["Shared rate", "Nodes", "Share of it", "429s"]);
    for (configured, nodes) in [(80, 2), (1_000, 2), (1_000, 5)] {
        let (real, latency) = (Limit::sliding_window(configured, SECOND), Duration::from_millis(50));
        let (share, throttles, _) = measure(Job { configured, real, latency, seconds: 8, nodes }, "paceline").await?;
        println!("| {configured}/s | {nodes} | {:.1}% | {throttles} |", share * 100.0);
    }
    Ok(())
}

async fn measure(job: Job, client: &'static str) -> Result<(f64, usize, usize)> {
    let (limiter, seen) = (Limiter::builder().limit(job.real).build()?, Arc::new(Mutex::new((Vec::new(), 0))));
    let (port, upstream) = serve(job.latency, {
        let seen = seen.clone();
        move || {
            let (admitted, (times, throttles)) =
                (limiter.check("all").is_admitted(), &mut *seen.lock().expect("no panic"));
            if admitted {
                times.push(Instant::now())
            } else {
                *throttles += 1
            }
            if admitted { 200 } else { 429 }
        }
    })
    .await?;
    let redis = (job.nodes > 1).then(|| Redis::start(&[]));
    let proxies =
        (0..job.nodes).filter(|_| client == "paceline").map(|_| start_proxy(job.configured, port, redis.as_ref()));
    let proxies = proxies.collect::<Result<Vec<_>>>()?;

    // Told the same limit as paceline, with the burst that a careful user would choose.
    let [rate, burst] = [job.configured, job.configured / 50 + 1].map(|number| NonZero::new(number).expect("not zero"));
    let governor = Arc::new(DefaultDirectRateLimiter::direct(Quota::per_second(rate).allow_burst(burst)));
    let (total, taken) = ((job.real.quantity() * job.seconds) as usize, Arc::new(AtomicUsize::new(0)));
    let mut workers = JoinSet::new();
    for worker in 0..(f64::from(job.configured) * job.latency.as_secs_f64() * 1.2) as usize + 128 {
        let port = proxies.get(worker % job.nodes).map_or(port, |(_, port, _)| *port);
        let (mut connection, governor, taken) = (Connection::open(port).await?, governor.clone(), taken.clone());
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

    // To the last delivery, and without the first second, in which a bucket gives away its burst.
    let (times, throttles) = &*seen.lock().expect("no panic");
    let steady = &times[times.partition_point(|&at| at < times[0] + SECOND)..];
    let rate = (steady.len() - 1) as f64 / (steady[steady.len() - 1] - steady[0]).as_secs_f64();
    Ok((rate / f64::from(job.real.quantity()), *throttles, total - times.len()))
}

/// `paceline pace`, its port and its folder.
fn start_proxy(rate: u32, upstream: u16, redis: Option<&Redis>) -> Result<(Server, u16, TempDir)> {
    let (folder, port) = (tempfile::tempdir()?, free_port());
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
    Ok((Server::start(command.args(["--listen", &port.to_string()]), port)?, port, folder))
}
