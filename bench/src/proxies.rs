//! Starts paceline, HAProxy or nginx with equivalent configurations, and measures each under load from wrk or h2load.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use crate::process::{self, Server, free_port, on_cores};
use crate::{PEERS, avoid_hour_boundary, median_of};

/// The proxy under test.
#[derive(Clone, Copy)]
pub enum Proxy<'p> {
    /// The subcommand, `serve` or `pace`, and a policy to use instead of `peers/paceline.toml`.
    Paceline(&'p str, Option<&'p str>),
    Haproxy,
    Nginx,
}

pub const SERVE: Proxy = Proxy::Paceline("serve", None);

/// A workload. By default, the proxy reads a key from the JSON body, checks two limits, and adds rate limit headers.
#[derive(Clone, Copy)]
pub struct Job<'j> {
    pub path: &'j str,
    pub hourly: u32,
    pub senders: u32,
    pub connections: u32,
    pub text_bytes: u32,
    /// The name of an extra request header. `peers/load.lua` chooses its value.
    pub header: Option<&'j str>,
    pub tls: bool,
    pub http2: bool,
    pub threads: u32,
}

pub const DEFAULT_JOB: Job = Job {
    path: "/send",
    hourly: 1_000_000_000,
    senders: 10_000,
    connections: 64,
    text_bytes: 130,
    header: None,
    tls: false,
    http2: false,
    threads: 1,
};

/// The results of one job on one proxy.
pub struct Measurement {
    /// The proxy's CPU time for one request.
    pub cpu_micros: f64,
    pub requests_per_second: f64,
    pub p99_millis: f64,
}

/// The figures that a load generator reports.
struct LoadReport {
    requests: f64,
    refused: f64,
    errors: f64,
    p99_micros: f64,
}

/// A running proxy or upstream.
pub struct Running {
    pub server: Server,
    pub port: u16,
    pub admin: u16,
    pub folder: TempDir,
}

/// Starts an nginx that answers every request with 200.
pub fn upstream(cores: &str) -> Result<Running> {
    let folder = tempfile::tempdir()?;
    let port = free_port();
    fs::write(
        folder.path().join("config"),
        include_str!("../peers/upstream.conf").replace("%PORT%", &port.to_string()),
    )?;
    let server = Server::start(
        on_cores(cores, "nginx").current_dir(&folder).args(["-e", "stderr", "-p", ".", "-c", "config"]),
        port,
    )?;
    Ok(Running { server, port, admin: 0, folder })
}

/// Starts a proxy that is configured for `job`.
pub fn start(proxy: Proxy, job: Job, upstream: u16) -> Result<Running> {
    let folder = tempfile::tempdir()?;
    let port = free_port();
    let admin = free_port();
    let template = match proxy {
        Proxy::Paceline(_, policy) => policy.unwrap_or(include_str!("../peers/paceline.toml")),
        Proxy::Haproxy => include_str!("../peers/haproxy.cfg"),
        Proxy::Nginx => include_str!("../peers/nginx.conf"),
    };
    let tls = match proxy {
        Proxy::Paceline(..) => "tls = { cert = 'tls.pem', key = 'tls.pem' }",
        Proxy::Haproxy => "ssl crt tls.pem",
        Proxy::Nginx => "",
    };
    let secondly = if job.http2 { 1_000_000 } else { 200 };
    let numbers = [
        ("%PORT%", port.into()),
        ("%UPSTREAM%", upstream.into()),
        ("%HOURLY%", job.hourly),
        ("%SECONDLY%", secondly),
        ("%BUFFER%", 16_384.max(job.text_bytes + 8_192)),
    ];
    let config =
        numbers.iter().fold(template.to_owned(), |text, (mark, number)| text.replace(mark, &number.to_string()));
    fs::write(folder.path().join("config"), config.replace("%BIND%", if job.tls { tls } else { "" }))?;
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()])?;
    fs::write(folder.path().join("tls.pem"), identity.cert.pem() + &identity.signing_key.serialize_pem())?;

    let cores = if job.threads > 1 { "0,1" } else { "0" };
    let mut command = match proxy {
        Proxy::Paceline(..) => on_cores(cores, process::paceline()?),
        Proxy::Haproxy => on_cores(cores, "haproxy"),
        Proxy::Nginx => on_cores(cores, "nginx"),
    };
    match proxy {
        Proxy::Paceline(side, _) => command
            .args([side, "config", &format!("--upstream=http://127.0.0.1:{upstream}")])
            .args([format!("--threads={}", job.threads), format!("--listen={port}"), format!("--admin={admin}")]),
        Proxy::Haproxy => command.args(["-db", "-f", "config"]),
        Proxy::Nginx => command.args(["-e", "stderr", "-p", ".", "-c", "config"]),
    };
    Ok(Running { server: Server::start(command.current_dir(&folder), port)?, port, admin, folder })
}

/// Measures the candidates in turn for several rounds, and returns each candidate's medians.
pub fn compare(candidates: &[(Proxy, Job)], upstream: u16, rounds: usize) -> Result<Vec<Measurement>> {
    let round = |_| candidates.iter().map(|&(proxy, job)| measure(proxy, job, upstream)).collect::<Result<Vec<_>>>();
    let rounds = (0..rounds).map(round).collect::<Result<Vec<_>>>()?;
    let medians = |index: usize| Measurement {
        cpu_micros: median_of(&rounds, |round| round[index].cpu_micros),
        requests_per_second: median_of(&rounds, |round| round[index].requests_per_second),
        p99_millis: median_of(&rounds, |round| round[index].p99_millis),
    };
    Ok((0..candidates.len()).map(medians).collect())
}

/// Measures a fresh proxy for two seconds, after a warm-up of one second.
fn measure(proxy: Proxy, job: Job, upstream: u16) -> Result<Measurement> {
    avoid_hour_boundary()?;
    let running = start(proxy, job, upstream)?;
    let load = |seconds| if job.http2 { h2load(&running, job, seconds) } else { wrk(running.port, job, seconds) };
    load(1)?;
    let before = running.server.cpu()?;
    let LoadReport { requests, refused, errors, p99_micros } = load(2)?;
    let cpu = (running.server.cpu()? - before).as_secs_f64();
    let expected = if job.hourly == 1 { requests } else { 0.0 };
    ensure!(
        errors + (refused - expected).abs() < requests / 100.0,
        "of {requests}, {refused} were refused and {errors} broke"
    );
    Ok(Measurement {
        cpu_micros: cpu * 1e6 / requests,
        requests_per_second: requests / 2.0,
        p99_millis: p99_micros / 1e3,
    })
}

fn stdout_of(command: &mut Command) -> Result<String> {
    Ok(String::from_utf8(command.output().with_context(|| format!("cannot run {command:?}"))?.stdout)?)
}

/// Generates HTTP/1.1 load with wrk.
fn wrk(port: u16, job: Job, seconds: u32) -> Result<LoadReport> {
    let mut wrk = on_cores("1", "wrk");
    wrk.args(["-t1", &format!("-c{}", job.connections), &format!("-d{seconds}s"), "-s", &format!("{PEERS}/load.lua")]);
    wrk.args([&format!("http{}://127.0.0.1:{port}", if job.tls { "s" } else { "" }), "--", job.path]);
    let output = stdout_of(wrk.args([job.senders, job.text_bytes].map(|number| number.to_string())).args(job.header))?;
    let figures = output.lines().last().unwrap_or_default().split(' ').map(str::parse).collect::<Result<Vec<f64>, _>>();
    let Ok(&[requests, refused, errors, p99_micros]) = figures.as_deref() else { bail!("wrk printed: {output}") };
    Ok(LoadReport { requests, refused, errors, p99_micros })
}

/// Generates HTTP/2 load with h2load. All requests have the same sender, and no p99 is reported.
fn h2load(running: &Running, job: Job, seconds: u32) -> Result<LoadReport> {
    let body = running.folder.path().join("body");
    fs::write(
        &body,
        format!(r#"{{"text":{{"body":"{}"}},"from":"+15550000001"}}"#, "x".repeat(job.text_bytes as usize)),
    )?;
    let mut h2load = on_cores("1", "h2load");
    h2load.args(["-c8", &format!("-m{}", job.connections / 8), &format!("-D{seconds}"), "-d"]).arg(body);
    let output = stdout_of(h2load.arg(format!("http://127.0.0.1:{}{}", running.port, job.path)))?;
    let words: Vec<&str> = output.split_whitespace().collect();
    let count = |label: &str| {
        let found = words.windows(2).find(|pair| pair[1] == label).and_then(|pair| pair[0].parse().ok());
        found.with_context(|| format!("h2load printed: {output}"))
    };
    Ok(LoadReport {
        requests: count("done,")?,
        refused: count("4xx,")?,
        errors: count("errored,")?,
        p99_micros: f64::NAN,
    })
}
