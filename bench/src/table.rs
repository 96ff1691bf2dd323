//! This benchmark fills the in-memory counters to their bound. It reports their memory, and the worst latency of a
//! request while the table grows, is saved or is swept. Those tasks take the locks that requests need, and an average
//! would hide the stalls.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, UNIX_EPOCH};

use anyhow::Result;
use paceline::Limit;
use paceline_core::claim::{Claim, LimitSet, Owner, Part};
use paceline_engine::Clock;
use paceline_engine::store::{Counters, SHARDS};

use crate::limiter::{self, key};
use crate::table_head;

const HOUR: Duration = Duration::from_secs(3_600);

pub fn run() -> Result<()> {
    table_head(&[
        "Keys",
        "Resident, MB",
        "Longest request, ms: growing",
        "Saving",
        "Sweeping",
        "With nothing going on",
    ]);
    let limits =
        vec![Limit::token_bucket(1_000_000_000, Duration::from_secs(1)), Limit::fixed_window(1_000_000_000, HOUR)];
    let limit_set = &Arc::new(LimitSet::new("api", &["key"], limits)?);
    for keys in [500_000, 5_000_000] {
        let clock = Clock::manual(UNIX_EPOCH);
        let counters = Counters::new(keys, clock.clone());
        let take = |number| {
            let claim = Claim::single(Owner::named("", true), Part::new(limit_set, key(number).into(), 1));
            let began = Instant::now();
            assert!(!counters.take(&claim).decision.refused);
            began.elapsed()
        };
        let growing = millis((0..keys).map(take).max().unwrap_or_default());
        let resident = (limiter::bytes_a_key("paceline", keys)? * keys) as f64 / 1e6;
        let save_all_shards = |everything| {
            for shard in 0..SHARDS {
                drop(counters.save(shard, everything));
            }
        };
        let saving = millis(longest_request_during(take, || save_all_shards(true)));
        let quiet = millis(longest_request_during(take, || std::thread::sleep(Duration::from_secs(1))));
        save_all_shards(false);
        clock.advance(2 * HOUR);
        let sweeping = millis(longest_request_during(take, || {
            for _ in 0..20 {
                counters.sweep();
            }
        }));
        println!("| {keys} | {resident:.0} | {growing:.1} | {saving:.1} | {sweeping:.1} | {quiet:.1} |");
    }
    Ok(())
}

/// Runs `work` on another thread, and returns the longest that `timed_request` took meanwhile, over 10,000 keys.
fn longest_request_during(timed_request: impl Fn(usize) -> Duration, work: impl FnOnce() + Send) -> Duration {
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            work();
            is_done.store(true, Relaxed);
        });
        let numbers = (0..).take_while(|_| !is_done.load(Relaxed));
        numbers.map(|number| timed_request(number % 10_000)).max().unwrap_or_default()
    })
}

fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}
