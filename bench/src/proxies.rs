//! Starting a gateway or its peer on one job, and loading it.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use crate::process::{self, Server, free_port, on_cores};
use crate::{PEERS, avoid_hour_boundary, median};

/// Who does a job.
#[derive(Clone, Copy)]
pub enum Proxy<'p> {
    /// `serve` or `pace`, with the job's own policy or another.
    Paceline(&'p str, Option<&'p str>),
    Haproxy,
    Nginx,
}

pub const SERVE: Proxy = Proxy::Paceline("serve", None);

/// A key from the JSON body, two limits, and the headers.
#[derive(Clone, Copy)]
pub struct Job<'j> {
    pub path: &'j str,
    pub hourly: u32,
    pub senders: u32,
    pub connections: u32,
    pub text_bytes: u32,
    /// See `load.lua`.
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

pub struct Running {
    pub server: Server,
    pub port: u16,
    pub admin: u16,
    pub folder: TempDir,
}

/// nginx, answering everything with 200.
pub fn upstream(cores: &str) -> Result<Running> {
    let (folder, port) = (tempfile::tempdir()?, free_port());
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

pub fn start(proxy: Proxy, job: Job, upstream: u16) -> Result<Running> {
    let (folder, port, admin, cores) =
        (tempfile::tempdir()?, free_port(), free_port(), if job.threads > 1 { "0,1" } else { "0" });
    let (template, tls, mut command) = match proxy {
        Proxy::Paceline(_, policy) => (
            policy.unwrap_or(include_str!("../peers/paceline.toml")),
            "tls = { cert = 'tls.pem', key = 'tls.pem' }",
            on_cores(cores, process::paceline()?),
        ),
        Proxy::Haproxy => (include_str!("../peers/haproxy.cfg"), "ssl crt tls.pem", on_cores(cores, "haproxy")),
        Proxy::Nginx => (include_str!("../peers/nginx.conf"), "", on_cores(cores, "nginx")),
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

    match proxy {
        Proxy::Paceline(side, _) => command
            .args([side, "config", &format!("--upstream=http://127.0.0.1:{upstream}")])
            .args([format!("--threads={}", job.threads), format!("--listen={port}"), format!("--admin={admin}")]),
        Proxy::Haproxy => command.args(["-db", "-f", "config"]),
        Proxy::Nginx => command.args(["-e", "stderr", "-p", ".", "-c", "config"]),
    };
    Ok(Running { server: Server::start(command.current_dir(&folder), port)?, port, admin, folder })
}

/// For each entrant, the medians of: microseconds of CPU for a request, requests a second, and p99 in milliseconds.
pub fn compare(candidates: &[(Proxy, Job)], upstream: u16, rounds: usize) -> Result<Vec<[f64; 3]>> {
    let round = |_| candidates.iter().map(|&(proxy, job)| measure(proxy, job, upstream)).collect::<Result<Vec<_>>>();
    let rounds = (0..rounds).map(round).collect::<Result<Vec<_>>>()?;
    let medians = |who: usize| [0, 1, 2].map(|column| median(rounds.iter().map(|round| round[who][column]).collect()));
    Ok((0..candidates.len()).map(medians).collect())
}

fn measure(proxy: Proxy, job: Job, upstream: u16) -> Result<[f64; 3]> {
    avoid_hour_boundary()?;
    let running = start(proxy, job, upstream)?;
    let load = |seconds| if job.http2 { h2load(&running, job, seconds) } else { wrk(running.port, job, seconds) };
    load(1)?;
    let (before, [requests, refused, broken, p99]) = (running.server.cpu()?, load(2)?);
    let cpu = (running.server.cpu()? - before).as_secs_f64();
    let expected = if job.hourly == 1 { requests } else { 0.0 };
    ensure!(
        broken + (refused - expected).abs() < requests / 100.0,
        "of {requests}, {refused} were refused and {broken} broke"
    );
    Ok([cpu * 1e6 / requests, requests / 2.0, p99 / 1e3])
}

fn stdout_of(command: &mut Command) -> Result<String> {
    Ok(String::from_utf8(command.output().with_context(|| format!("cannot run {command:?}"))?.stdout)?)
}

/// Requests, those refused, those that broke, and p99 in microseconds.
fn wrk(port: u16, job: Job, seconds: u32) -> Result<[f64; 4]> {
    let mut wrk = on_cores("1", "wrk");
    wrk.args(["-t1", &format!("-c{}", job.connections), &format!("-d{seconds}s"), "-s", &format!("{PEERS}/load.lua")]);
    wrk.args([&format!("http{}://127.0.0.1:{port}", if job.tls { "s" } else { "" }), "--", job.path]);
    let output = stdout_of(wrk.args([job.senders, job.text_bytes].map(|number| number.to_string())).args(job.header))?;
    let figures = output.lines().last().unwrap_or_default().split(' ').map(str::parse).collect::<Result<Vec<f64>, _>>();
    figures.ok().and_then(|figures| figures.try_into().ok()).with_context(|| format!("wrk printed: {output}"))
}

/// The same, for one sender and without the p99.
fn h2load(running: &Running, job: Job, seconds: u32) -> Result<[f64; 4]> {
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
    Ok([count("done,")?, count("4xx,")?, count("errored,")?, f64::NAN])
}
