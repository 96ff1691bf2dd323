//! Benchmarks paceline against comparable tools, and prints the results as Markdown tables. The candidates alternate
//! within one run, so that noise on the machine affects them equally.
//!
//! `paceline-bench [NAME…]` runs the named benchmarks, or all of them, and `paceline-bench soak [MINUTES]` runs the
//! soak test. `bench/run` first builds the programs that they need.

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

/// The folder with the configurations and scripts of the other tools.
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
    if let [mode, library, keys] = &names[..]
        && mode == limiter::MEMORY_CHILD
    {
        return limiter::print_bytes_per_key(library, keys.parse()?);
    }
    if let [mode, minutes @ ..] = &names[..]
        && mode == "soak"
    {
        return soak::run(minutes.first().map_or(Ok(20), |minutes| minutes.parse())?);
    }
    if let Some(unknown) = names.iter().find(|name| BENCHMARKS.iter().all(|(known, _)| known != name)) {
        let known: Vec<_> = BENCHMARKS.iter().map(|(name, _)| name).collect();
        bail!("unknown benchmark {unknown}; there are {known:?}");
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

/// The median of one figure over several rounds.
fn median_of<T>(rounds: &[T], figure: impl Fn(&T) -> f64) -> f64 {
    median(rounds.iter().map(figure).collect())
}

/// Sleeps past the end of the hour if that is near, so that no hourly window resets during a measurement.
fn avoid_hour_boundary() -> Result<()> {
    let left = 3_600 - std::time::UNIX_EPOCH.elapsed()?.as_secs() % 3_600;
    if left < 8 {
        std::thread::sleep(std::time::Duration::from_secs(left));
    }
    Ok(())
}

/// Prints the header of a Markdown table.
fn table_head(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
