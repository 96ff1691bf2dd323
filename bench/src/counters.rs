//! Compares paceline's shared counters with the usual design, which calls a Redis script once for each request. Both
//! enforce the same two limits. The main figure is the CPU time that Redis spends on a decision.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use paceline::redis::Store;
use paceline::{Limit, Limiter, SharedLimiter};
use paceline_test_support::Redis;
use redis::aio::MultiplexedConnection;
use tokio::task::JoinSet;

use crate::{avoid_hour_boundary, median_of, process, table_head};

const RUN_TIME: Duration = Duration::from_millis(1_500);
const UNREACHABLE_LIMIT: u32 = 1_000_000_000;

#[derive(Clone, Copy)]
struct Job {
    keys: u32,
    callers: usize,
    secondly: u32,
    hourly: u32,
}

#[derive(Clone, Copy)]
enum Design {
    Paceline,
    ScriptPerRequest,
}

/// The results of one measurement. The CPU times are for one decision.
struct Measurement {
    redis_cpu_micros: f64,
    caller_cpu_micros: f64,
    decisions_per_second: f64,
}

#[derive(Default)]
struct Counts {
    decisions: u32,
    admitted: u32,
}

#[derive(Clone)]
enum Caller {
    Paceline(SharedLimiter),
    Script(MultiplexedConnection, Arc<redis::Script>),
}

impl Caller {
    async fn is_admitted(&mut self, key: &str) -> Result<bool> {
        Ok(match self {
            Self::Paceline(limiter) => limiter.check(key).await?.is_admitted(),
            Self::Script(connection, script) => script.key(key).invoke_async::<(bool, i64)>(connection).await?.0,
        })
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn run() -> Result<()> {
    let usual = Job { keys: 10_000, callers: 64, secondly: 200, hourly: 10_000 };
    let jobs = [
        ("10,000 keys", usual),
        ("One hot key", Job { keys: 1, secondly: UNREACHABLE_LIMIT, hourly: UNREACHABLE_LIMIT, ..usual }),
        ("Refusals over 10,000 keys", Job { hourly: 1, ..usual }),
        ("10,000 keys, 1,000 callers", Job { callers: 1_000, ..usual }),
        ("10,000 keys, a lone caller", Job { callers: 1, ..usual }),
    ];
    table_head(&[
        "Job",
        "Redis CPU, µs",
        "With one call each",
        "Ratio",
        "Decisions a second",
        "With one call each",
        "Caller's CPU, µs",
    ]);
    for (name, job) in jobs {
        let mut ours = Vec::new();
        let mut theirs = Vec::new();
        for _ in 0..3 {
            ours.push(measure(job, Design::Paceline).await?);
            theirs.push(measure(job, Design::ScriptPerRequest).await?);
        }
        let cpu = median_of(&ours, |round| round.redis_cpu_micros);
        let rate = median_of(&ours, |round| round.decisions_per_second);
        let caller_cpu = median_of(&ours, |round| round.caller_cpu_micros);
        let their_cpu = median_of(&theirs, |round| round.redis_cpu_micros);
        let their_rate = median_of(&theirs, |round| round.decisions_per_second);
        println!(
            "| {name} | {cpu:.2} | {their_cpu:.2} | {:.1} | {rate:.0} | {their_rate:.0} | {caller_cpu:.1} |",
            their_cpu / cpu
        );
    }
    Ok(())
}

/// Measures one design against a fresh Redis server, after a warm-up.
async fn measure(job: Job, design: Design) -> Result<Measurement> {
    avoid_hour_boundary()?;
    let server = Redis::start(&[]);
    let second = Duration::from_secs(1);
    let store = Store::builder(&server.url, "bench").deny_on_failure(true).timeout(second).connect().await?;
    let limits = Limiter::builder().limit(Limit::token_bucket(job.secondly, second));
    let limiter = limits.limit(Limit::fixed_window(job.hourly, 3_600 * second)).build()?.shared(store);
    let script =
        include_str!("../peers/one-call.lua").replace("200, 10000", &format!("{}, {}", job.secondly, job.hourly));
    let client = redis::Client::open(&*server.url)?;
    let script = Arc::new(redis::Script::new(&script));
    let mut callers = Vec::new();
    for _ in 0..job.callers {
        callers.push(match design {
            Design::Paceline => Caller::Paceline(limiter.clone()),
            Design::ScriptPerRequest => {
                Caller::Script(client.get_multiplexed_async_connection().await?, script.clone())
            }
        });
    }

    let warm_up = call_for(RUN_TIME / 3, &callers, job).await?;
    let redis_cpu_before = process::cpu(server.id())?;
    let caller_cpu_before = process::cpu(std::process::id())?;
    let Counts { decisions, admitted } = call_for(RUN_TIME, &callers, job).await?;
    let redis_cpu = process::cpu(server.id())? - redis_cpu_before;
    let caller_cpu = process::cpu(std::process::id())? - caller_cpu_before;
    let is_as_expected = if job.hourly == 1 { warm_up.admitted + admitted <= job.keys } else { admitted == decisions };
    ensure!(is_as_expected, "{admitted} of {decisions} were admitted");
    let micros_per_decision = |cpu: Duration| cpu.as_secs_f64() * 1e6 / f64::from(decisions);
    Ok(Measurement {
        redis_cpu_micros: micros_per_decision(redis_cpu),
        caller_cpu_micros: micros_per_decision(caller_cpu),
        decisions_per_second: f64::from(decisions) / RUN_TIME.as_secs_f64(),
    })
}

/// Runs all callers concurrently for `time`, each making one decision after another.
async fn call_for(time: Duration, callers: &[Caller], job: Job) -> Result<Counts> {
    let until = Instant::now() + time;
    let call = async move |mut caller: Caller| {
        let mut counts = Counts::default();
        while Instant::now() < until {
            let key = format!("+1555{:07}", fastrand::u32(..job.keys));
            counts.admitted += u32::from(caller.is_admitted(&key).await?);
            counts.decisions += 1;
            tokio::task::coop::consume_budget().await;
        }
        anyhow::Ok(counts)
    };
    let tasks: JoinSet<_> = callers.iter().cloned().map(|caller| async move { call(caller).await }).collect();
    let mut total = Counts::default();
    for counts in tasks.join_all().await {
        let counts = counts?;
        total.decisions += counts.decisions;
        total.admitted += counts.admitted;
    }
    Ok(total)
}
