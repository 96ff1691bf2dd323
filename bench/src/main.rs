//! Measures paceline beside its peers, in turns within one run, and prints Markdown tables.
//!
//! `paceline-bench [NAME…]` runs the named benchmarks, or all, and `paceline-bench soak [MINUTES]` runs the soak.
//! `bench/run` builds what they need first.

mod counters;
mod gateway;
mod http;
mod library;
mod limiter;
mod pacing;
mod postgres;
mod process;
mod proxies;
mod queue;
mod send;
mod soak;
mod table;
mod turns;

use anyhow::{Result, bail};

const PEERS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/peers");

type Benchmark = (&'static str, fn() -> Result<()>);

const BENCHMARKS: &[Benchmark] = &[
    ("limiter", limiter::run),
    ("library", library::run),
    ("table", table::run),
    ("gateway", gateway::run),
    ("paths", gateway::paths),
    ("stream", gateway::stream),
    ("policy", gateway::policy),
    ("pacing", pacing::run),
    ("turns", turns::run),
    ("queue", queue::run),
    ("admin", queue::admin),
    ("send", send::run),
    ("counters", counters::run),
    ("together", pacing::together),
    ("postgres", postgres::run),
];

fn main() -> Result<()> {
    let names: Vec<String> = std::env::args().skip(1).collect();
    if let [mode, who, keys] = &names[..]
        && mode == limiter::MEMORY_CHILD
    {
        return limiter::print_bytes_per_key(who, keys.parse()?);
    }
    if let [mode, minutes @ ..] = &names[..]
        && mode == "soak"
    {
        return soak::run(minutes.first().map_or(Ok(20), |minutes| minutes.parse())?);
    }
    if let Some(unknown) = names.iter().find(|name| BENCHMARKS.iter().all(|(known, _)| known != name)) {
        bail!("unknown benchmark {unknown}; there are {:?}", BENCHMARKS.iter().map(|b| b.0).collect::<Vec<_>>());
    }
    for (name, run) in BENCHMARKS.iter().filter(|(name, _)| names.is_empty() || names.iter().any(|n| n == name)) {
        println!("\n## {name}\n");
        run()?;
    }
    Ok(())
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// An hourly window must not turn during a run.
fn avoid_hour_boundary() -> Result<()> {
    let left = 3_600 - std::time::UNIX_EPOCH.elapsed()?.as_secs() % 3_600;
    std::thread::sleep(std::time::Duration::from_secs(if left < 8 { left } else { 0 }));
    Ok(())
}

fn table_head(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
