use paceline_servers::{Postgres, Redis};

use super::Setup;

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
