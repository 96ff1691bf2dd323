//! Compares the library's interfaces with their nearest alternatives: each algorithm with `governor`, the tower layer
//! with `tower_governor`, and the reqwest middleware with a bare client.

use std::convert::Infallible;
use std::hint::black_box;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use axum::body::Body;
use hyper::{Request, Response};
use paceline::reqwest::Pace;
use paceline::tower::LimitLayer;
use paceline::{Limit, Limiter, Pacer};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::KeyExtractor;
use tower_governor::{GovernorError, GovernorLayer};

use crate::limiter::key;
use crate::{median_of, proxies, table_head};

const UNREACHABLE_LIMIT: u32 = 1_000_000_000;
const SECOND: Duration = Duration::from_secs(1);

#[tokio::main(flavor = "current_thread")]
pub async fn run() -> Result<()> {
    table_head(&["Interface", "Keys", "paceline, ns", "Beside", "Its ns", "Ratio"]);
    let row = |name: &str, keys: usize, other: &str, rounds: Vec<(f64, f64)>| {
        let ours = median_of(&rounds, |&(ours, _)| ours);
        let theirs = median_of(&rounds, |&(_, theirs)| theirs);
        println!("| {name} | {keys} | {ours:.0} | {other} | {theirs:.0} | {:.2} |", theirs / ours);
    };
    for keys in [100, 1_000_000] {
        let trace: Vec<String> = (0..1_000_000).map(|_| key(fastrand::usize(..keys))).collect();
        let limits = [Limit::token_bucket, Limit::fixed_window, Limit::sliding_window]
            .map(|limit| limit(UNREACHABLE_LIMIT, 60 * SECOND));
        for limit in limits.into_iter().chain([Limit::in_flight(UNREACHABLE_LIMIT)]) {
            let ours = Limiter::builder().limit(limit).build()?;
            let theirs = governor::RateLimiter::keyed(governor::Quota::per_minute(UNREACHABLE_LIMIT.try_into()?));
            let round = |_| {
                (time(&trace, |key| ours.check(key).is_admitted()), time(&trace, |key| theirs.check_key(key).is_ok()))
            };
            row(&format!("`Limiter`, {}", limit.algorithm().name()), keys, "governor", (0..5).map(round).collect());
        }

        let inner = service_fn(async |_: Request<Body>| Ok::<_, Infallible>(Response::new(Body::empty())));
        let limiter = Limiter::builder().limit(limits[0]).build()?;
        let mut ours = LimitLayer::new(limiter, |head| tenant(&head.headers)).layer(inner);
        let config = GovernorConfigBuilder::default()
            .per_nanosecond(60)
            .burst_size(UNREACHABLE_LIMIT)
            .key_extractor(Tenant)
            .use_headers()
            .finish();
        let mut theirs = GovernorLayer::new(config.context("it is valid")?).layer(inner);
        let mut rounds = Vec::new();
        for _ in 0..5 {
            rounds.push((call_all(&mut ours, &trace).await?, call_all(&mut theirs, &trace).await?));
        }
        row("`LimitLayer`", keys, "tower_governor", rounds);
    }

    let upstream = proxies::upstream("1")?;
    let url = format!("http://127.0.0.1:{}/", upstream.port);
    let builder = || reqwest::Client::builder().no_proxy();
    for keys in [100, 10_000] {
        let pacer = Pacer::builder().limit(Limit::token_bucket(1_000_000, SECOND)).build()?;
        let ours = Pace::new(pacer, move |_| key(fastrand::usize(..keys))).client(builder())?;
        let bare = builder().build()?;
        let mut rounds = Vec::new();
        for _ in 0..5 {
            let paced = cpu_of(async || Ok(ours.get(&url).send().await?.bytes().await?)).await?;
            let unpaced = cpu_of(async || Ok(bare.get(&url).send().await?.bytes().await?)).await?;
            rounds.push((paced, unpaced));
        }
        row("`reqwest::Pace`", keys, "bare reqwest", rounds);
    }
    Ok(())
}

fn tenant(headers: &hyper::HeaderMap) -> Option<String> {
    Some(headers.get("x-tenant")?.to_str().ok()?.into())
}

#[derive(Clone)]
struct Tenant;

impl KeyExtractor for Tenant {
    type Key = String;

    fn extract<T>(&self, request: &Request<T>) -> Result<String, GovernorError> {
        tenant(request.headers()).ok_or(GovernorError::UnableToExtractKey)
    }
}

/// Returns the mean time of a decision in nanoseconds.
fn time(trace: &[String], decide: impl Fn(&String) -> bool) -> f64 {
    let began = Instant::now();
    for key in trace {
        assert!(decide(black_box(key)));
    }
    began.elapsed().as_nanos() as f64 / trace.len() as f64
}

/// Returns the mean time of a call in nanoseconds. The time includes building the request, which is the same for both
/// layers.
async fn call_all<B>(
    service: &mut impl Service<Request<Body>, Response = Response<B>, Error = Infallible>,
    trace: &[String],
) -> Result<f64> {
    let began = Instant::now();
    for key in trace {
        let request = Request::builder().header("x-tenant", key).body(Body::empty())?;
        ensure!(black_box(service.ready().await?.call(request).await?).status() == 200);
    }
    Ok(began.elapsed().as_nanos() as f64 / trace.len() as f64)
}

/// Returns this process's CPU time for one call in nanoseconds, with 32 calls in flight.
async fn cpu_of<T>(call: impl AsyncFn() -> Result<T>) -> Result<f64> {
    const CALLERS: u32 = 32;
    const CALLS_EACH: u32 = 1_000;
    let before = crate::process::cpu(std::process::id())?;
    let caller = async |_| {
        for _ in 0..CALLS_EACH {
            call().await?;
        }
        anyhow::Ok(())
    };
    futures_util::future::try_join_all((0..CALLERS).map(caller)).await?;
    Ok((crate::process::cpu(std::process::id())? - before).as_nanos() as f64 / f64::from(CALLERS * CALLS_EACH))
}
