//! The flags `--counters` and `--queue`, which let several nodes share their state. Their errors never repeat a URL,
//! because a URL may hold a password.

use paceline_server::QueueUrl;

use crate::exit::{Failure, Outcome};
use crate::secrets;

#[derive(clap::Args)]
pub struct StoreArgs {
    /// Share limits with other nodes in Redis or Valkey: redis://[:PASSWORD@]HOST[:PORT], or rediss:// for TLS
    #[arg(long, env = "PACELINE_COUNTERS", value_name = "URL", hide_env_values = true)]
    counters: Option<String>,
    /// Share the queue with other nodes in PostgreSQL: postgres://USER[:PASSWORD]@HOST/DATABASE
    #[arg(long, env = "PACELINE_QUEUE", value_name = "URL", hide_env_values = true)]
    queue: Option<String>,
}

impl StoreArgs {
    /// The validated URL of the Redis server, if the flag was given.
    pub fn counters(&self) -> Outcome<Option<String>> {
        let Some(url) = self.counters.as_deref().map(str::trim) else { return Ok(None) };
        // An empty value is an error. It is probably a secret that failed to arrive, and falling back to local
        // counters would multiply every limit by the number of nodes.
        if !paceline_engine::store::redis::RedisStore::is_url(url) {
            return Err(Failure::usage(
                "--counters must be a URL such as redis://:PASSWORD@HOST:6379, or rediss:// for TLS, with any \
                 special characters percent-encoded",
            ));
        }
        Ok(Some(url.into()))
    }

    /// The validated URL of the PostgreSQL server, if the flag was given.
    pub fn queue(&self, decide: bool) -> Outcome<Option<QueueUrl>> {
        let Some(url) = &self.queue else { return Ok(None) };
        let url: QueueUrl = url.parse().map_err(|form| Failure::usage(format!("--queue must be {form}")))?;
        if decide {
            return Err(Failure::usage("--decide queues nothing, so it takes no --queue"));
        }
        if self.counters.is_none() {
            return Err(Failure::usage("--queue needs --counters, so that the nodes share their pace too"));
        }
        if secrets::queue_secret()?.is_none() {
            return Err(Failure::usage("--queue needs PACELINE_SECRET, the same on every node"));
        }
        Ok(Some(url.or_password(std::env::var("PGPASSWORD").ok())))
    }
}
