//! Shared counters beside one script call for each request: the same two limits, and the processor time that Redis
//! spends on a decision.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use paceline::redis::Store;
use paceline::{Limit, Limiter, SharedLimiter};
use paceline_test_support::Redis;
use redis::aio::MultiplexedConnection;
use tokio::task::JoinSet;

use crate::{avoid_hour_boundary, median, process, table_head};

const RUN_TIME: Duration = Duration::from_millis(1_500);
const UNREACHABLE_LIMIT: u32 = 1_000_000_000;

#[derive(Clone, Copy)]
struct Job {
    keys: u32,
    callers: usize,
    secondly: u32,
    hourly: u32,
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
        let mut rounds = Vec::new();
        for _ in 0..3 {
            rounds.push([measure(job, true).await?, measure(job, false).await?]);
        }
        let [[cpu, rate, own], [their_cpu, their_rate, _]] =
            [0, 1].map(|who| [0, 1, 2].map(|column| median(rounds.iter().map(|round| round[who][column]).collect())));
        println!(
            "| {name} | {cpu:.2} | {their_cpu:.2} | {:.1} | {rate:.0} | {their_rate:.0} | {own:.1} |",
            their_cpu / cpu
        );
    }
    Ok(())
}

/// Microseconds of Redis's CPU for a decision, decisions a second, and microseconds of this process's CPU.
async fn measure(job: Job, is_ours: bool) -> Result<[f64; 3]> {
    avoid_hour_boundary()?;
    let (server, second) = (Redis::start(&[]), Duration::from_secs(1));
    let store = Store::builder(&server.url, "bench").deny_on_failure(true).timeout(second).connect().await?;
    let limits = Limiter::builder().limit(Limit::token_bucket(job.secondly, second));
    let limiter = limits.limit(Limit::fixed_window(job.hourly, 3_600 * second)).build()?.shared(store);
    let script =
        include_str!("../peers/one-call.lua").replace("200, 10000", &format!("{}, {}", job.secondly, job.hourly));
    let (client, script) = (redis::Client::open(&*server.url)?, Arc::new(redis::Script::new(&script)));
    let mut callers = Vec::new();
    for _ in 0..job.callers {
        callers.push(match is_ours {
            true => Caller::Paceline(limiter.clone()),
            false => Caller::Script(client.get_multiplexed_async_connection().await?, script.clone()),
        });
    }

    let (_, warmed) = call_for(RUN_TIME / 3, &callers, job).await?;
    let cpu = || anyhow::Ok([process::cpu(server.id())?, process::cpu(std::process::id())?]);
    let (before, (decisions, admitted), after) = (cpu()?, call_for(RUN_TIME, &callers, job).await?, cpu()?);
    let expected = if job.hourly == 1 { warmed + admitted <= job.keys } else { admitted == decisions };
    ensure!(expected, "{admitted} of {decisions} were admitted");
    let [theirs, own] = [0, 1].map(|who| (after[who] - before[who]).as_secs_f64() * 1e6 / f64::from(decisions));
    Ok([theirs, f64::from(decisions) / RUN_TIME.as_secs_f64(), own])
}

/// How many decisions were made, and how many of them admitted.
async fn call_for(time: Duration, callers: &[Caller], job: Job) -> Result<(u32, u32)> {
    let until = Instant::now() + time;
    let call = async move |mut caller: Caller| {
        let (mut decisions, mut admitted) = (0, 0);
        while Instant::now() < until {
            admitted += u32::from(caller.is_admitted(&format!("+1555{:07}", fastrand::u32(..job.keys))).await?);
            decisions += 1;
            tokio::task::coop::consume_budget().await;
        }
        anyhow::Ok((decisions, admitted))
    };
    let tasks: JoinSet<_> = callers.iter().cloned().map(|caller| async move { call(caller).await }).collect();
    tasks.join_all().await.into_iter().try_fold((0, 0), |sum, one| one.map(|one| (sum.0 + one.0, sum.1 + one.1)))
}
