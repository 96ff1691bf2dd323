//! This benchmark measures the scheduler's time per turn as its wait queues grow, and the CPU use of an idle
//! `paceline pace`.

use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use paceline::Limit;
use paceline_core::claim::{Claim, LimitSet, Owner, Part};
use paceline_core::policy::Policy;
use paceline_core::schedule::{Arrival, Bounds, Scheduler, Ticket};
use paceline_core::time::{Mono, Now};

use crate::process::{self, Server, free_port};
use crate::table_head;

const TURNS: u64 = 500_000;

pub fn run() -> Result<()> {
    table_head(&["Waiters", "Keys", "ns a turn"]);
    for (waiters, keys) in [(10, 10), (100, 100), (1_000, 1_000), (10_000, 10_000), (10_000, 1)] {
        println!("| {waiters} | {keys} | {:.0} |", nanos_per_turn(waiters, keys)?);
    }

    let folder = tempfile::tempdir()?;
    let port = free_port();
    let mut command = Command::new(process::paceline()?);
    command.current_dir(&folder).args([
        "pace",
        "--preset",
        "ycloud",
        "--sandbox",
        "--admin",
        "0",
        "--listen",
        &port.to_string(),
    ]);
    let idle = Server::start(&mut command, port)?;
    std::thread::sleep(Duration::from_secs(1));
    let before = idle.cpu()?;
    std::thread::sleep(Duration::from_secs(5));
    let percent_of_core = (idle.cpu()? - before).as_secs_f64() / 5.0 * 100.0;
    println!("\nAn idle `paceline pace` uses {percent_of_core:.3}% of a core.");
    Ok(())
}

/// Measures the scheduler alone, on a virtual clock. Each waiter that gets a turn asks again, so the wait queues keep
/// their length.
fn nanos_per_turn(waiters: u64, keys: u64) -> Result<f64> {
    let limits = vec![Limit::sliding_window(80, Duration::from_secs(1))];
    let limit_set = &Arc::new(LimitSet::new("api", &["key"], limits)?);
    let claim = |key: u64| Claim::single(Owner::named("", true), Part::new(limit_set, key.to_string().into(), 1));
    let claims: Vec<Claim> = (0..keys).map(claim).collect();
    let mut scheduler = Scheduler::new(Bounds { max_in_flight: u32::MAX, ..Bounds::of(&Policy::learning()) });
    let mut now = Now::at(1 << 50);
    let mut asked = 0;
    let mut to_ask: Vec<usize> = (0..waiters).map(|waiter| (waiter % keys) as usize).collect();

    let began = Instant::now();
    while asked < TURNS {
        let mut granted = Vec::new();
        for key in to_ask.drain(..) {
            asked += 1;
            let arrival = Arrival {
                ticket: Ticket::new(3, asked),
                not_before: Mono(0),
                deadline: Mono(1 << 60),
                bytes: Some(500),
                was_denied: false,
            };
            if let Some(answer) = scheduler.arrive(&claims[key], arrival, || key, now) {
                granted.push((key, answer));
            }
        }
        if granted.is_empty() {
            now = now.not_before(scheduler.next_deadline().expect("somebody waits"));
            scheduler.advance(now);
        }
        for (key, answer) in granted.into_iter().chain(scheduler.answers()) {
            let mut grant = answer.expect("nobody is refused");
            scheduler.depart(&mut grant, now);
            scheduler.release(grant, now);
            to_ask.push(key);
        }
    }
    Ok(began.elapsed().as_nanos() as f64 / asked as f64)
}
