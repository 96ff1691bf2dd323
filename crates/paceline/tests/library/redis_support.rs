//! This module has the helpers that the tests against a real Redis share.

use std::time::{Duration, Instant};

use paceline::redis::Store;
use paceline_test_support::Redis;

use crate::SECOND;

pub async fn connect(redis: &Redis) -> Store {
    Store::builder(&redis.url, "test").timeout(SECOND).connect().await.unwrap()
}

/// Connects through a proxy that adds 20 ms to each round trip.
pub async fn connect_with_latency(redis: &Redis) -> Store {
    Store::builder(redis.url_from_afar(SECOND / 50), "test").timeout(5 * SECOND).connect().await.unwrap()
}

/// Polls `condition` until it holds. After a minute, the test fails with `what` in its message.
pub async fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) {
    let began = Instant::now();
    while !condition().await {
        assert!(began.elapsed() < 60 * SECOND, "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}
