//! Measures paceline beside its peers, in turns within one run, and prints Markdown tables.
//!
//! `paceline-bench [NAME…]` runs the named benchmarks, or all. `bench/run` builds what they need first.

mod gateway;
mod http;
mod limiter;
mod pacing;
mod process;
mod queue;
mod send;
mod turns;

use anyhow::{Result, bail};

type Benchmark = (&'static str, fn() -> Result<()>);

const BENCHMARKS: &[Benchmark] = &[
    ("limiter", limiter::run),
    ("gateway", gateway::run),
    ("pacing", pacing::run),
    ("turns", turns::run),
    ("queue", queue::run),
    ("admin", queue::admin),
    ("send", send::run),
];

fn main() -> Result<()> {
    let names: Vec<String> = std::env::args().skip(1).collect();
    if let [mode, who] = &names[..]
        && mode == limiter::MEMORY_CHILD
    {
        return limiter::print_bytes_a_key(who);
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

fn table_head(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
