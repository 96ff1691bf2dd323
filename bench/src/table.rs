//! The table of counters at its bound: its memory, and the longest that growing, saving or sweeping holds a request up.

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
        let growing = (0..keys).map(take).max().unwrap_or_default();
        let resident = (limiter::bytes_a_key("paceline", keys)? * keys) as f64 / 1e6;
        let longest_during = |work: &(dyn Fn() + Sync)| {
            let is_done = AtomicBool::new(false);
            std::thread::scope(|scope| {
                scope.spawn(|| (work(), is_done.store(true, Relaxed)));
                (0..)
                    .take_while(|_| !is_done.load(Relaxed))
                    .map(|number| take(number % 10_000))
                    .max()
                    .unwrap_or_default()
            })
        };
        let saving = longest_during(&|| (0..SHARDS).for_each(|shard| drop(counters.save(shard, true))));
        let quiet = longest_during(&|| std::thread::sleep(Duration::from_secs(1)));
        (0..SHARDS).for_each(|shard| drop(counters.save(shard, false)));
        clock.advance(2 * HOUR);
        let sweeping = longest_during(&|| (0..20).for_each(|_| counters.sweep()));
        let [growing, saving, sweeping, quiet] =
            [growing, saving, sweeping, quiet].map(|time| time.as_secs_f64() * 1e3);
        println!("| {keys} | {resident:.0} | {growing:.1} | {saving:.1} | {sweeping:.1} | {quiet:.1} |");
    }
    Ok(())
}
