//! The gateway beside HAProxy and nginx with Lua: a key from the JSON body, two limits, and the headers.
//!
//! The gateway has one core to itself, and the figure is its processor time for each request, so that a saturated
//! load generator hides nothing.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::process::{self, Server, free_port, on_cores};
use crate::{median, table_head, wait_out_the_hour};

const ROUNDS: usize = 5;
const GATEWAYS: [&str; 3] = ["paceline", "haproxy", "nginx"];

pub fn run() -> Result<()> {
    let (folder, upstream) = (tempfile::tempdir()?, free_port());
    let _upstream = start("upstream", "1", folder.path(), upstream, 0, 0)?;
    table_head(&["Job", "Gateway", "CPU, µs a request", "Requests a second", "p99, ms", "Its CPU over paceline's"]);
    for (job, hourly) in [("proxied", 1_000_000), ("refused", 1)] {
        let mut rounds = Vec::new();
        for _ in 0..ROUNDS {
            rounds.push(GATEWAYS.iter().map(|name| measure(name, upstream, hourly)).collect::<Result<Vec<_>>>()?);
        }
        let figure =
            |gateway: usize, column: usize| median(rounds.iter().map(|round| round[gateway][column]).collect());
        for (index, name) in GATEWAYS.iter().enumerate() {
            let [cpu, rate, p99] = [0, 1, 2].map(|column| figure(index, column));
            println!("| {job} | {name} | {cpu:.1} | {rate:.0} | {p99:.2} | {:.2} |", cpu / figure(0, 0));
        }
    }
    let idle = start("paceline", "0", folder.path(), free_port(), upstream, 1)?;
    std::thread::sleep(Duration::from_secs(2));
    println!("\nIdle, paceline is {:.1} MB resident.", process::resident_bytes(idle.id())? as f64 / 1e6);
    Ok(())
}

pub fn start(name: &str, cores: &str, folder: &Path, port: u16, upstream: u16, hourly: u32) -> Result<Server> {
    let template = match name {
        "paceline" => include_str!("../peers/paceline.toml"),
        "haproxy" => include_str!("../peers/haproxy.cfg"),
        "nginx" => include_str!("../peers/nginx.conf"),
        _ => include_str!("../peers/upstream.conf"),
    };
    let values = [("%PORT%", port.into()), ("%UPSTREAM%", upstream.into()), ("%HOURLY%", hourly)];
    let config = folder.join(name);
    fs::write(&config, values.iter().fold(template.to_owned(), |text, (mark, n)| text.replace(mark, &n.to_string())))?;

    let mut command;
    match name {
        "paceline" => {
            command = on_cores(cores, process::paceline()?);
            command.arg("serve").arg(config).arg("--state").arg(folder.join("state"));
            command.args(["--threads", "1", "--admin", "0", "--listen", &port.to_string()])
        }
        "haproxy" => {
            command = on_cores(cores, "haproxy");
            command.args(["-db", "-f"]).arg(config)
        }
        _ => {
            command = on_cores(cores, "nginx");
            command.args(["-e", "stderr", "-p"]).arg(folder).arg("-c").arg(config)
        }
    };
    Server::start(&mut command, port)
}

/// Microseconds of CPU for each request, requests a second, and p99 in milliseconds.
fn measure(name: &str, upstream: u16, hourly: u32) -> Result<[f64; 3]> {
    wait_out_the_hour()?;
    let (folder, port) = (tempfile::tempdir()?, free_port());
    let gateway = start(name, "0", folder.path(), port, upstream, hourly)?;
    load(folder.path(), port, 1)?;
    let before = gateway.cpu()?;
    let [requests, refused, broken, p99] = load(folder.path(), port, 3)?;
    let cpu = (gateway.cpu()? - before).as_secs_f64();
    let expected = if hourly == 1 { requests } else { 0.0 };
    ensure!(broken == 0.0 && (refused - expected).abs() < requests / 100.0, "{name} refused {refused} of {requests}");
    Ok([cpu * 1e6 / requests, requests / 3.0, p99 / 1e3])
}

fn load(folder: &Path, port: u16, seconds: u32) -> Result<[f64; 4]> {
    let script = folder.join("load.lua");
    fs::write(&script, include_str!("../peers/load.lua"))?;
    let mut wrk = on_cores("1", "wrk");
    wrk.args(["-t1", "-c64", &format!("-d{seconds}s"), "-s"]).arg(script).arg(format!("http://127.0.0.1:{port}"));
    let output = String::from_utf8(wrk.output()?.stdout)?;
    let figures = output.lines().last().unwrap_or_default().split(' ').map(str::parse).collect::<Result<Vec<f64>, _>>();
    figures.ok().and_then(|figures| figures.try_into().ok()).with_context(|| format!("wrk printed: {output}"))
}
