//! A Redis and a PostgreSQL of a test's own, for nodes that share their counters and their queue.

use paceline_test_support::{Postgres, Redis};

use super::{Setup, Upstream};

pub const SECRET: &str = "a-secret-of-thirty-two-characters";

/// What several nodes share.
pub struct Stores {
    pub redis: Redis,
    pub postgres: Postgres,
}

impl Stores {
    pub fn start() -> Self {
        Self { redis: Redis::start(&[]), postgres: Postgres::start(&[], &[]) }
    }

    pub fn share(&self, setup: Setup) -> Setup {
        let setup = setup.arg("--counters").arg(&self.redis.url);
        setup.env("PACELINE_QUEUE", &self.postgres.url).env("PACELINE_SECRET", SECRET)
    }
}

/// Runs a test on SQLite and then on PostgreSQL, each time with an upstream of its own.
pub async fn on_both_stores(subcommand: &str, policy: &str, test: impl AsyncFn(Setup, Upstream)) {
    let upstream = Upstream::start().await;
    test(Setup::new(subcommand, policy, &upstream.url), upstream).await;
    println!("The test has passed on SQLite, and now runs on PostgreSQL.");
    let stores = Stores::start();
    let upstream = Upstream::start().await;
    test(stores.share(Setup::new(subcommand, policy, &upstream.url)), upstream).await;
}
