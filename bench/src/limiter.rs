//! Compares one paceline decision on two limits with two keyed `governor` limiters, in time and in memory. The keys are
//! phone numbers in random order.

use std::hint::black_box;
use std::num::NonZero;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use governor::{DefaultKeyedRateLimiter, Quota};
use paceline::{Limit, Limiter};

use crate::{median_of, process, table_head};

/// The argument with which the benchmark runs itself as a child process to measure memory.
pub const MEMORY_CHILD: &str = "--bytes-a-key";

/// The limits are so high that every decision admits, which is the more expensive path in both libraries.
const SECONDLY: u32 = 1_000_000_000;
const DAILY: u32 = 4_000_000_000;
const DAY: Duration = Duration::from_secs(86_400);
const DECISIONS: usize = 2_000_000;

fn ours() -> impl Fn(&String) -> bool + Sync {
    let limits = Limiter::builder().limit(Limit::token_bucket(SECONDLY, Duration::from_secs(1)));
    let limiter = limits.limit(Limit::fixed_window(DAILY, DAY)).build().expect("valid limits");
    move |key| limiter.check(key).is_admitted()
}

fn theirs() -> impl Fn(&String) -> bool + Sync {
    let keyed = |quota| DefaultKeyedRateLimiter::<String>::keyed(quota);
    let secondly = keyed(Quota::per_second(NonZero::new(SECONDLY).expect("not zero")));
    let daily =
        keyed(Quota::with_period(DAY / DAILY).expect("not zero").allow_burst(NonZero::new(DAILY).expect("not zero")));
    move |key| secondly.check_key(key).is_ok() && daily.check_key(key).is_ok()
}

pub fn key(number: usize) -> String {
    format!("+1555{number:07}")
}

pub fn run() -> Result<()> {
    table_head(&["Keys", "Threads", "paceline, ns", "governor, ns", "Times as fast"]);
    for (keys, threads) in [(1, 1), (1, 2), (10_000, 1), (10_000, 2), (1_000_000, 1), (1_000_000, 2)] {
        let ours = ours();
        let theirs = theirs();
        for key in (0..keys).map(key) {
            assert!(ours(&key));
            assert!(theirs(&key));
        }
        // The keys are allocated in the order of their use, because a real request's key is already in the CPU cache.
        let trace = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            (0..DECISIONS).map(|_| key(random.usize(..keys))).collect()
        };
        let traces: Vec<Vec<String>> = (0..threads).map(trace).collect();
        let rounds: Vec<(f64, f64)> = (0..7).map(|_| (time(&ours, &traces), time(&theirs, &traces))).collect();
        let our_nanos = median_of(&rounds, |&(ours, _)| ours);
        let their_nanos = median_of(&rounds, |&(_, theirs)| theirs);
        println!("| {keys} | {threads} | {our_nanos:.0} | {their_nanos:.0} | {:.2} |", their_nanos / our_nanos);
    }

    let ours = bytes_a_key("paceline", 1_000_000)?;
    let theirs = bytes_a_key("governor", 1_000_000)?;
    println!("\nResident bytes a key at 1,000,000 keys: paceline {ours}, governor {theirs}.");
    Ok(())
}

/// Measures the resident memory that `library` uses for each key, in a child process.
pub fn bytes_a_key(library: &str, keys: usize) -> Result<usize> {
    let output = Command::new(std::env::current_exe()?).args([MEMORY_CHILD, library, &keys.to_string()]).output()?;
    Ok(String::from_utf8(output.stdout)?.parse()?)
}

/// Runs each trace on its own thread, and returns the nanoseconds that a thread takes for one decision.
fn time(decide: &(impl Fn(&String) -> bool + Sync), traces: &[Vec<String>]) -> f64 {
    let began = Instant::now();
    std::thread::scope(|scope| {
        for trace in traces {
            scope.spawn(move || {
                for key in trace {
                    assert!(decide(black_box(key)));
                }
            });
        }
    });
    began.elapsed().as_nanos() as f64 / DECISIONS as f64
}

/// The child's side of [`bytes_a_key`]. A fresh process has no freed memory whose reuse would hide allocations.
pub fn print_bytes_per_key(library: &str, keys: usize) -> Result<()> {
    let before = process::resident_bytes(std::process::id())?;
    let decide: Box<dyn Fn(&String) -> bool> =
        if library == "paceline" { Box::new(ours()) } else { Box::new(theirs()) };
    for number in 0..keys {
        assert!(decide(&key(number)));
    }
    print!("{}", (process::resident_bytes(std::process::id())? - before) / keys as u64);
    Ok(())
}
