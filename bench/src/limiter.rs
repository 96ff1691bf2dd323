//! One decision on two limits, beside two keyed `governor` limiters. Keys are phone numbers, in random order.

use std::hint::black_box;
use std::num::NonZero;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use governor::{DefaultKeyedRateLimiter, Quota};
use paceline::{Limit, Limiter};

use crate::{median, process, table_head};

pub const MEMORY_CHILD: &str = "--bytes-a-key";

/// High enough that every decision admits, which is the dearer path for both.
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
        let (ours, theirs) = (ours(), theirs());
        (0..keys).map(key).for_each(|key| assert!(ours(&key) && theirs(&key)));
        // Laid out in the order of use, as a key that has just arrived in a request is already in the cache.
        let trace = |seed| {
            let mut random = fastrand::Rng::with_seed(seed);
            (0..DECISIONS).map(|_| key(random.usize(..keys))).collect()
        };
        let traces: Vec<Vec<String>> = (0..threads).map(trace).collect();
        let (a, b): (Vec<f64>, Vec<f64>) = (0..7).map(|_| (time(&ours, &traces), time(&theirs, &traces))).unzip();
        let (a, b) = (median(a), median(b));
        println!("| {keys} | {threads} | {a:.0} | {b:.0} | {:.2} |", b / a);
    }

    let (ours, theirs) = (bytes_a_key("paceline", 1_000_000)?, bytes_a_key("governor", 1_000_000)?);
    println!("\nResident bytes a key at 1,000,000 keys: paceline {ours}, governor {theirs}.");
    Ok(())
}

pub fn bytes_a_key(who: &str, keys: usize) -> Result<usize> {
    let output = Command::new(std::env::current_exe()?).args([MEMORY_CHILD, who, &keys.to_string()]).output()?;
    Ok(String::from_utf8(output.stdout)?.parse()?)
}

/// Nanoseconds for one decision on each thread.
fn time(decide: &(impl Fn(&String) -> bool + Sync), traces: &[Vec<String>]) -> f64 {
    let began = Instant::now();
    std::thread::scope(|scope| {
        for trace in traces {
            scope.spawn(move || trace.iter().for_each(|key| assert!(decide(black_box(key)))));
        }
    });
    began.elapsed().as_nanos() as f64 / DECISIONS as f64
}

/// Runs in a process of its own, so that no freed memory is reused.
pub fn print_bytes_per_key(who: &str, keys: usize) -> Result<()> {
    let before = process::resident_bytes(std::process::id())?;
    let decide: Box<dyn Fn(&String) -> bool> = if who == "paceline" { Box::new(ours()) } else { Box::new(theirs()) };
    (0..keys).for_each(|number| assert!(decide(&key(number))));
    print!("{}", (process::resident_bytes(std::process::id())? - before) / keys as u64);
    Ok(())
}
