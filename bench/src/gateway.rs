//! The gateway beside HAProxy and nginx with Lua, and then on each of its other paths.
//!
//! The gateway has one core to itself, and the figure is its processor time for each request, so that a saturated
//! load generator hides nothing.

use std::fmt::Write as _;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sha2::{Digest, Sha256};

use crate::http::{self, Connection};
use crate::proxies::{self, DEFAULT_JOB, Job, Proxy, SERVE, compare};
use crate::{process, table_head};

pub fn run() -> Result<()> {
    let upstream = proxies::upstream("1")?;
    table_head(&["Job", "Gateway", "CPU, µs a request", "Requests a second", "p99, ms", "Its CPU over paceline's"]);
    for (name, job) in [("proxied", DEFAULT_JOB), ("refused", Job { hourly: 1, ..DEFAULT_JOB })] {
        let figures = compare(&[SERVE, Proxy::Haproxy, Proxy::Nginx].map(|proxy| (proxy, job)), upstream.port, 11)?;
        for (who, [cpu, rate, p99]) in ["paceline", "HAProxy", "nginx"].iter().zip(&figures) {
            println!("| {name} | {who} | {cpu:.1} | {rate:.0} | {p99:.2} | {:.2} |", cpu / figures[0][0]);
        }
    }
    let idle = proxies::start(SERVE, DEFAULT_JOB, upstream.port)?;
    std::thread::sleep(Duration::from_secs(2));
    println!("\nIdle, paceline is {:.1} MB resident.", process::resident_bytes(idle.server.id())? as f64 / 1e6);
    Ok(())
}

pub fn paths() -> Result<()> {
    rlimit::increase_nofile_limit(u64::MAX)?;
    let beside_haproxy = |name, job| (name, (SERVE, job), "HAProxy", (Proxy::Haproxy, job));
    let with_keys = Job { senders: 5_000, header: Some("X-API-Key"), ..DEFAULT_JOB };
    let direct = Job { path: "/v2/whatsapp/messages/sendDirectly", ..with_keys };
    let (preset, large) = (format!("preset = 'ycloud'\n{}", accounts(5_000)), large_policy(1_000, 100_000));
    let (small, routed) = (large_policy(1, 5_000), Job { path: "/r0/send", ..with_keys });
    let (pace, serve) = (Proxy::Paceline("pace", None), |policy| Proxy::Paceline("serve", Some(policy)));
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
        (
            "The preset's `sendDirectly`, 5,000 accounts",
            (serve(&preset), direct),
            "the usual job",
            (SERVE, DEFAULT_JOB),
        ),
        ("`pace` with room to spare", (pace, DEFAULT_JOB), "`serve`", (SERVE, DEFAULT_JOB)),
        ("`pace` with room to spare", (pace, DEFAULT_JOB), "no policy at all", (serve(""), DEFAULT_JOB)),
        ("Two threads", (SERVE, Job { threads: 2, ..DEFAULT_JOB }), "one thread", (SERVE, DEFAULT_JOB)),
        ("1,000 routes, 100,000 accounts", (serve(&large), routed), "1 route, 5,000 accounts", (serve(&small), routed)),
    ];
    let upstream = proxies::upstream("1")?;
    table_head(&["Path", "CPU, µs a request", "Beside", "Its CPU", "Ratio"]);
    for (name, ours, other, theirs) in paths {
        let figures = compare(&[ours, theirs], upstream.port, 3)?;
        let (ours, theirs) = (figures[0][0], figures[1][0]);
        println!("| {name} | {ours:.1} | {other} | {theirs:.1} | {:.2} |", theirs / ours);
    }
    Ok(())
}

fn accounts(count: u32) -> String {
    (0..count).fold("[accounts]\n".into(), |mut text, number| {
        _ = writeln!(
            text,
            "a{number}.keys = [{{ sha256 = '{}' }}]",
            hex::encode(Sha256::digest(format!("key-{number}")))
        );
        text
    })
}

/// Each route has a quota of its own, and every tenth account a plan.
fn large_policy(routes: u32, count: u32) -> String {
    let mut text = String::from("auth.header = 'X-API-Key'\nplans.gold.q0 = [{ rate = '2000/s' }]\n");
    for number in 0..routes {
        _ = writeln!(text, "quotas.q{number} = {{ per = ['account'], limits = [{{ rate = '200/s' }}] }}");
        _ = writeln!(text, "routes.'POST /r{number}/{{what}}'.enforce = ['q{number}']");
    }
    (0..count).step_by(10).for_each(|number| _ = writeln!(text, "assign.account.a{number} = 'gold'"));
    text + &accounts(count)
}

#[tokio::main(flavor = "current_thread")]
pub async fn policy() -> Result<()> {
    table_head(&["Routes", "Accounts", "Start, s", "Reload, s", "Resident, MB"]);
    for (routes, count) in [(100, 10_000), (1_000, 100_000), (10_000, 500_000)] {
        let (policy, began) = (large_policy(routes, count), Instant::now());
        let running = proxies::start(Proxy::Paceline("serve", Some(&policy)), DEFAULT_JOB, 1)?;
        let (start, began) = (began.elapsed().as_secs_f64(), Instant::now());
        ensure!(Connection::open(running.admin).await?.post("/api/reload", "".into()).await? == 200);
        let reload = began.elapsed().as_secs_f64();
        tokio::time::sleep(Duration::from_secs(3)).await;
        let resident = process::resident_bytes(running.server.id())? as f64 / 1e6;
        println!("| {routes} | {count} | {start:.2} | {reload:.2} | {resident:.0} |");
    }
    Ok(())
}

pub fn stream() -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (upstream, serving) = runtime.block_on(http::serve(Duration::ZERO, || 200))?;
    std::thread::spawn(move || runtime.block_on(serving));
    table_head(&["Body", "Gateway", "Seconds", "CPU, s", "Peak resident, MB"]);
    for (mebibytes, (who, proxy)) in
        [100, 1_024].into_iter().flat_map(|size| [(size, ("paceline", SERVE)), (size, ("HAProxy", Proxy::Haproxy))])
    {
        let running = proxies::start(proxy, DEFAULT_JOB, upstream)?;
        let (mut stream, began, before) =
            (TcpStream::connect(("127.0.0.1", running.port))?, Instant::now(), running.server.cpu()?);
        write!(stream, "PUT /file HTTP/1.1\r\nhost: localhost\r\ncontent-length: {}\r\n\r\n", mebibytes << 20)?;
        let (chunk, mut status) = (vec![b'x'; 1 << 20], [0; 12]);
        (0..mebibytes).try_for_each(|_| stream.write_all(&chunk))?;
        stream.read_exact(&mut status)?;
        ensure!(status.ends_with(b"200"));
        let (seconds, cpu) = (began.elapsed().as_secs_f64(), (running.server.cpu()? - before).as_secs_f64());
        println!(
            "| {mebibytes} MiB | {who} | {seconds:.2} | {cpu:.2} | {:.0} |",
            process::peak_bytes(running.server.id())? as f64 / 1e6
        );
    }
    Ok(())
}
