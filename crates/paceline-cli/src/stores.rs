//! `--counters` and `--queue`. Their errors never repeat a URL, which may hold a password.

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
    pub fn counters(&self) -> Outcome<Option<String>> {
        // An empty variable is more likely a secret that failed to arrive than a wish for limits that multiply.
        let is_valid = |url: &&str| paceline::redis::Store::is_url(url);
        let form = "--counters must be a URL such as redis://:PASSWORD@HOST:6379, or rediss:// for TLS, with any \
                    special characters percent-encoded";
        let read = |url: &str| Some(url.trim()).filter(is_valid).map(String::from).ok_or_else(|| Failure::usage(form));
        self.counters.as_deref().map(read).transpose()
    }

    pub fn queue(&self, decide: bool) -> Outcome<Option<QueueUrl>> {
        let Some(url) = &self.queue else { return Ok(None) };
        let url: QueueUrl = url.parse().map_err(|form| Failure::usage(format!("--queue must be {form}")))?;
        let fault = match () {
            () if decide => "--decide queues nothing, so it takes no --queue",
            () if self.counters.is_none() => "--queue needs --counters, so that the nodes share their pace too",
            () if secrets::queue_secret()?.is_none() => "--queue needs PACELINE_SECRET, the same on every node",
            () => return Ok(Some(url.or_password(std::env::var("PGPASSWORD").ok()))),
        };
        Err(Failure::usage(fault))
    }
}
