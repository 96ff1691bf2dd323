//! Compares the gateway with HAProxy and with nginx and Lua, and measures the gateway's less common code paths.
//!
//! Each proxy has one core to itself. The main figure is CPU time for each request, which stays meaningful even if the
//! load generator is the bottleneck.

use std::fmt::Write as _;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use crate::http::{self, Connection};
use crate::proxies::{self, DEFAULT_JOB, Job, Measurement, Proxy, SERVE, compare};
use crate::{process, table_head};

/// Compares the three proxies on requests that are forwarded, and on requests that are refused.
pub fn run() -> Result<()> {
    let upstream = proxies::upstream("1")?;
    table_head(&["Job", "Gateway", "CPU, µs a request", "Requests a second", "p99, ms", "Its CPU over paceline's"]);
    for (name, job) in [("proxied", DEFAULT_JOB), ("refused", Job { hourly: 1, ..DEFAULT_JOB })] {
        let figures = compare(&[SERVE, Proxy::Haproxy, Proxy::Nginx].map(|proxy| (proxy, job)), upstream.port, 11)?;
        for (proxy, Measurement { cpu_micros, requests_per_second, p99_millis }) in
            ["paceline", "HAProxy", "nginx"].iter().zip(&figures)
        {
            let ratio = cpu_micros / figures[0].cpu_micros;
            println!(
                "| {name} | {proxy} | {cpu_micros:.1} | {requests_per_second:.0} | {p99_millis:.2} | {ratio:.2} |"
            );
        }
    }
    let idle = proxies::start(SERVE, DEFAULT_JOB, upstream.port)?;
    std::thread::sleep(Duration::from_secs(2));
    println!("\nIdle, paceline is {:.1} MB resident.", process::resident_bytes(idle.server.id())? as f64 / 1e6);
    Ok(())
}

/// One row of the `paths` table: a code path, and the baseline that it is compared with.
struct Comparison<'c> {
    name: &'c str,
    subject: (Proxy<'c>, Job<'c>),
    baseline_name: &'c str,
    baseline: (Proxy<'c>, Job<'c>),
}

/// Measures each of the gateway's other code paths against a baseline.
pub fn paths() -> Result<()> {
    rlimit::increase_nofile_limit(u64::MAX)?;
    let beside_haproxy = |name, job| Comparison {
        name,
        subject: (SERVE, job),
        baseline_name: "HAProxy",
        baseline: (Proxy::Haproxy, job),
    };
    let with_keys = Job { senders: 5_000, header: Some("X-API-Key"), ..DEFAULT_JOB };
    let direct = Job { path: "/v2/whatsapp/messages/sendDirectly", ..with_keys };
    let routed = Job { path: "/r0/send", ..with_keys };
    let preset = format!("preset = 'ycloud'\n{}", accounts(5_000));
    let large = large_policy(1_000, 100_000);
    let small = large_policy(1, 5_000);
    let pace = Proxy::Paceline("pace", None);
    let serve = |policy| Proxy::Paceline("serve", Some(policy));
    let paths = [
        beside_haproxy("1 connection", Job { connections: 1, ..DEFAULT_JOB }),
        beside_haproxy("5,000 connections", Job { connections: 5_000, ..DEFAULT_JOB }),
        beside_haproxy("A connection for each request", Job { header: Some("Connection"), ..DEFAULT_JOB }),
        beside_haproxy("TLS", Job { tls: true, ..DEFAULT_JOB }),
        beside_haproxy(
            "TLS, a connection for each request",
            Job { tls: true, header: Some("Connection"), ..DEFAULT_JOB },
        ),
        beside_haproxy("HTTP/2", Job { http2: true, ..DEFAULT_JOB }),
        beside_haproxy(
            "100 KiB of JSON, key last",
            Job { text_bytes: 100 << 10, senders: 400, connections: 8, ..DEFAULT_JOB },
        ),
        beside_haproxy(
            "1 MiB of JSON, key last",
            Job { text_bytes: 1 << 20, senders: 50, connections: 8, ..DEFAULT_JOB },
        ),
        Comparison {
            name: "The preset's `sendDirectly`, 5,000 accounts",
            subject: (serve(&preset), direct),
            baseline_name: "the usual job",
            baseline: (SERVE, DEFAULT_JOB),
        },
        Comparison {
            name: "`pace` with room to spare",
            subject: (pace, DEFAULT_JOB),
            baseline_name: "`serve`",
            baseline: (SERVE, DEFAULT_JOB),
        },
        Comparison {
            name: "`pace` with room to spare",
            subject: (pace, DEFAULT_JOB),
            baseline_name: "no policy at all",
            baseline: (serve(""), DEFAULT_JOB),
        },
        Comparison {
            name: "Two threads",
            subject: (SERVE, Job { threads: 2, ..DEFAULT_JOB }),
            baseline_name: "one thread",
            baseline: (SERVE, DEFAULT_JOB),
        },
        Comparison {
            name: "1,000 routes, 100,000 accounts",
            subject: (serve(&large), routed),
            baseline_name: "1 route, 5,000 accounts",
            baseline: (serve(&small), routed),
        },
    ];
    let upstream = proxies::upstream("1")?;
    table_head(&["Path", "CPU, µs a request", "Beside", "Its CPU", "Ratio"]);
    for Comparison { name, subject, baseline_name, baseline } in paths {
        let figures = compare(&[subject, baseline], upstream.port, 3)?;
        let ours = figures[0].cpu_micros;
        let theirs = figures[1].cpu_micros;
        println!("| {name} | {ours:.1} | {baseline_name} | {theirs:.1} | {:.2} |", theirs / ours);
    }
    Ok(())
}

/// Generates a policy's `[accounts]` table, with one key for each account.
fn accounts(count: u32) -> String {
    let mut text = String::from("[accounts]\n");
    for number in 0..count {
        let digest = hex::encode(Sha256::digest(format!("key-{number}")));
        _ = writeln!(text, "a{number}.keys = [{{ sha256 = '{digest}' }}]");
    }
    text
}

/// Generates a policy in which each route has its own quota, and every tenth account has a plan.
fn large_policy(routes: u32, account_count: u32) -> String {
    let mut text = String::from("auth.header = 'X-API-Key'\nplans.gold.q0 = [{ rate = '2000/s' }]\n");
    for number in 0..routes {
        _ = writeln!(text, "quotas.q{number} = {{ per = ['account'], limits = [{{ rate = '200/s' }}] }}");
        _ = writeln!(text, "routes.'POST /r{number}/{{what}}'.enforce = ['q{number}']");
    }
    for number in (0..account_count).step_by(10) {
        _ = writeln!(text, "assign.account.a{number} = 'gold'");
    }
    text + &accounts(account_count)
}

/// Measures the start time, reload time and memory of a gateway with a large policy.
#[tokio::main(flavor = "current_thread")]
pub async fn policy() -> Result<()> {
    table_head(&["Routes", "Accounts", "Start, s", "Reload, s", "Resident, MB"]);
    for (routes, count) in [(100, 10_000), (1_000, 100_000), (10_000, 500_000)] {
        let policy = large_policy(routes, count);
        let began = Instant::now();
        let running = proxies::start(Proxy::Paceline("serve", Some(&policy)), DEFAULT_JOB, 1)?;
        let start = began.elapsed().as_secs_f64();
        let began = Instant::now();
        ensure!(Connection::open(running.admin).await?.post("/api/reload", "".into()).await? == 200);
        let reload = began.elapsed().as_secs_f64();
        tokio::time::sleep(Duration::from_secs(3)).await;
        let resident = process::resident_bytes(running.server.id())? as f64 / 1e6;
        println!("| {routes} | {count} | {start:.2} | {reload:.2} | {resident:.0} |");
    }
    Ok(())
}

/// Measures the time and memory that it takes to stream a very large request body.
pub fn stream() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (upstream, serving) = runtime.block_on(http::serve(Duration::ZERO, || 200))?;
    std::thread::spawn(move || runtime.block_on(serving));
    table_head(&["Body", "Gateway", "Seconds", "CPU, s", "Peak resident, MB"]);
    for mebibytes in [100, 1_024] {
        upload("paceline", SERVE, mebibytes, upstream)?;
        upload("HAProxy", Proxy::Haproxy, mebibytes, upstream)?;
    }
    Ok(())
}

/// Uploads one body through a fresh proxy, and prints a row of the table.
fn upload(name: &str, proxy: Proxy, mebibytes: u32, upstream: u16) -> Result<()> {
    let running = proxies::start(proxy, DEFAULT_JOB, upstream)?;
    let mut stream = TcpStream::connect(("127.0.0.1", running.port))?;
    let began = Instant::now();
    let cpu_before = running.server.cpu()?;
    write!(stream, "PUT /file HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n", mebibytes << 20)?;
    let chunk = vec![b'x'; 1 << 20];
    for _ in 0..mebibytes {
        stream.write_all(&chunk)?;
    }
    let mut status = [0; 12];
    stream.read_exact(&mut status)?;
    ensure!(status.ends_with(b"200"));
    let seconds = began.elapsed().as_secs_f64();
    let cpu = (running.server.cpu()? - cpu_before).as_secs_f64();
    let peak = process::peak_bytes(running.server.id())? as f64 / 1e6;
    println!("| {mebibytes} MiB | {name} | {seconds:.2} | {cpu:.2} | {peak:.0} |");
    Ok(())
}
