use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use paceline_core::claim::{Claim, LimitSet, Owner, Part};
use paceline_core::limit::Limit;
use paceline_core::time::Span;
use paceline_engine::Clock;
use paceline_engine::meter::Amend;
use paceline_engine::store::{Counters, OpenCharge};

use super::*;

type CounterFile = StateFile<Counters>;

const HOUR: Duration = Duration::from_secs(3_600);
const NOON: u64 = 20_000 * 86_400 + 12 * 3_600;

/// Opens the file with a manual clock that shows `seconds` since the epoch.
fn open_at(path: &Path, seconds: u64) -> Result<CounterFile> {
    CounterFile::open(path.into(), Counters::new(1_000_000, Clock::manual(UNIX_EPOCH + Duration::from_secs(seconds))))
}

#[derive(Debug, PartialEq)]
struct TakeResult {
    is_admitted: bool,
    remaining: u32,
    wait: Span,
}

/// Asks for one unit of `limit` for `key`.
fn take(file: &CounterFile, limit: Limit, key: &str) -> TakeResult {
    let limit_set = &Arc::new(LimitSet::new("api", &["key"], vec![limit]).unwrap());
    let claim = Claim::single(Owner::named(key, true), Part::new(limit_set, key.into(), 1));
    let decision = file.state.take(&claim).decision;
    TakeResult {
        is_admitted: !decision.refused,
        remaining: decision.limit_status.unwrap().remaining,
        wait: decision.wait,
    }
}

/// Saves one use of `limit` by the key `k`, and returns the bytes of the file.
fn save_one_use(path: &Path, limit: Limit) -> Vec<u8> {
    let mut file = open_at(path, NOON).unwrap();
    take(&file, limit, "k");
    file.save(1).unwrap();
    fs::read(path).unwrap()
}

#[test]
fn a_restart_changes_no_decision() {
    let limits = [Limit::token_bucket(9, HOUR), Limit::fixed_window(9, HOUR), Limit::sliding_window(9, HOUR)];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("counters");
    let mut random = fastrand::Rng::with_seed(1);
    let mut seconds = NOON;
    let mut restarted = open_at(&path, NOON).unwrap();
    let steady = open_at(&folder.path().join("other"), NOON).unwrap();
    for _ in 0..3_000 {
        let limit = limits[random.usize(..3)];
        let key = format!("k{}", random.u8(..4));
        assert_eq!(take(&restarted, limit, &key), take(&steady, limit, &key), "at {seconds} s, {key}, {limit}");
        let step = random.u64(..40);
        seconds += step;
        restarted.state.clock().advance(Duration::from_secs(step));
        steady.state.clock().advance(Duration::from_secs(step));
        match random.u8(..100) {
            0 => restarted.compact_at = 0,
            // A budget of one entry spreads a compaction over several saves.
            1..10 => restarted.save(1).unwrap(),
            10..12 => {
                restarted.save(1).unwrap();
                restarted = open_at(&path, seconds).unwrap();
            }
            _ => restarted.state.sweep(),
        }
    }
}

#[test]
fn charges_that_are_amended_between_saves_are_restored_as_amended() {
    let limits = vec![Limit::token_bucket(900, HOUR), Limit::fixed_window(900, HOUR), Limit::sliding_window(900, HOUR)];
    let limit_set = &Arc::new(LimitSet::new("api", &["key"], limits.clone()).unwrap());
    let claim = Claim::single(Owner::named("", true), Part::new(limit_set, "key".into(), 5));
    for seed in 0..200 {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("counters");
        let mut random = fastrand::Rng::with_seed(seed);
        let mut file = open_at(&path, NOON).unwrap();
        let mut open = Vec::new();
        for _ in 0..60 {
            file.state.clock().advance(Duration::from_secs(100));
            open.push(OpenCharge::new(&file.state, &claim, file.state.take(&claim).receipt));
            if random.bool() {
                open.remove(random.usize(..open.len())).amend(0, random.u32(..12));
            }
            if random.u8(..5) == 0 {
                file.save(1).unwrap();
            }
        }
        file.save(1).unwrap();
        let restarted = open_at(&path, NOON + 6_000).unwrap();
        for _ in 0..40 {
            for limit in &limits {
                assert_eq!(take(&restarted, *limit, "key"), take(&file, *limit, "key"), "seed {seed}, {limit}");
            }
            file.state.clock().advance(Duration::from_secs(100));
            restarted.state.clock().advance(Duration::from_secs(100));
        }
    }
}

#[test]
fn setting_the_clock_back_while_stopped_grants_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let hourly = Limit::fixed_window(1, HOUR);
    let path = folder.path().join("counters");
    let mut file = open_at(&path, NOON + 3_000).unwrap();
    assert!(take(&file, hourly, "k").is_admitted);
    file.save(1).unwrap();

    let file = open_at(&path, NOON - 365 * 86_400 + 1_800).unwrap();
    file.state.clock().advance(Duration::from_secs(1_000));
    file.state.sweep();
    assert_eq!(take(&file, hourly, "k"), TakeResult { is_admitted: false, remaining: 0, wait: Span::secs(800) });
}

#[test]
fn any_damage_is_refused_and_left_as_it_is() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("counters");
    let good = save_one_use(&path, Limit::fixed_window(5, HOUR));

    for offset in 0..good.len() {
        let mut flipped = good.clone();
        flipped[offset] ^= 0x10;
        for (damage, bad) in [("flipped", &flipped[..]), ("cut", &good[..offset])] {
            fs::write(&path, bad).unwrap();
            let error = open_at(&path, NOON).err().expect("it is refused").to_string();
            let names_the_fault = error.contains("is damaged") || error.contains("newer paceline");
            assert!(names_the_fault, "{damage} at {offset}: {error}");
            assert_eq!(fs::read(&path).unwrap(), bad, "{damage} at {offset}");
        }
    }
}

#[test]
fn a_torn_tail_is_no_damage() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("counters");
    let hourly = Limit::fixed_window(5, HOUR);
    let good = save_one_use(&path, hourly);

    fs::write(&path, [&good[..], b"half a frame"].concat()).unwrap();
    assert_eq!(take(&open_at(&path, NOON).unwrap(), hourly, "k").remaining, 3);
}
