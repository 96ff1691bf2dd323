//! One connection type for both a single Redis server and a Cluster.
//!
//! Scripts charge counters, so they are not idempotent. The client's automatic retries are therefore off, and a script
//! runs at most once.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ErrorKind, FromRedisValue, RedisResult, ServerErrorKind, TlsCertificates, Value,
};

/// The timeout for connecting. It can be generous, because no request waits for a connection.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A Lua script.
pub(super) struct Script {
    text: &'static str,
    /// The SHA-1 digest under which the server caches the script.
    digest: String,
}

impl Script {
    pub fn new(text: &'static str) -> Self {
        Self { text, digest: redis::Script::new(text).get_hash().into() }
    }
}

/// A multiplexed connection. Clones share the same sockets.
#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    /// Connects to `url`, and asks the server whether it is part of a Cluster. `authorities` are PEM certificates to
    /// trust.
    pub async fn open(url: &str, authorities: Option<&[u8]>) -> RedisResult<Self> {
        let certificates = authorities.map(|pem| TlsCertificates { client_tls: None, root_cert: Some(pem.into()) });
        let client = match certificates.clone() {
            Some(certificates) => Client::build_with_tls(url, certificates)?,
            None => Client::open(url)?,
        };
        let config = AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
        let connect = async {
            let mut single = client.get_multiplexed_async_connection_with_config(&config).await?;
            let info: String = redis::cmd("INFO").arg("cluster").query_async(&mut single).await?;
            if !info.contains("cluster_enabled:1") {
                return Ok(Self::Single(single));
            }
            // With retries, the client would resend a script after a lost connection, and so might charge twice.
            let mut builder = ClusterClientBuilder::new([url]).retries(0).connection_timeout(CONNECT_TIMEOUT);
            if let Some(certificates) = certificates {
                builder = builder.certs(certificates);
            }
            builder.build()?.get_async_connection().await.map(Self::Cluster)
        };
        with_timeout(CONNECT_TIMEOUT, connect).await
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }

    pub async fn query<T: FromRedisValue>(&self, command: &Cmd) -> RedisResult<T> {
        match self.clone() {
            Self::Single(mut connection) => command.query_async(&mut connection).await,
            Self::Cluster(mut connection) => command.query_async(&mut connection).await,
        }
    }

    /// Runs a script at most once. The call is resent only if the server replies that the script did not run.
    pub async fn run<T: FromRedisValue>(&self, script: &Script, keys: &[String], argument: &str) -> RedisResult<T> {
        let mut is_cached = true;
        loop {
            let command = if is_cached { "EVALSHA" } else { "EVAL" };
            let digest_or_text = if is_cached { script.digest.as_str() } else { script.text };
            let reply =
                self.query(redis::cmd(command).arg(digest_or_text).arg(keys.len()).arg(keys).arg(argument)).await;
            match reply.as_ref().map_err(redis::RedisError::kind) {
                Err(ErrorKind::Server(ServerErrorKind::NoScript)) => is_cached = false,
                Err(ErrorKind::Server(ServerErrorKind::Moved | ServerErrorKind::Ask | ServerErrorKind::TryAgain)) => {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                _ => return reply,
            }
        }
    }

    /// Returns the keys that match `pattern`, from every shard, sorted and without duplicates.
    pub async fn scan(&self, pattern: &str) -> RedisResult<Vec<String>> {
        let mut found = Vec::new();
        for slot in self.one_slot_per_master().await? {
            let mut cursor = Some(0_u64);
            while let Some(from) = cursor {
                let command = redis::cmd("SCAN").arg(from).arg("MATCH").arg(pattern).arg("COUNT").arg(2_000).clone();
                let (next, keys): (u64, Vec<String>) = match self.clone() {
                    Self::Single(_) => self.query(&command).await?,
                    Self::Cluster(mut cluster) => {
                        let shard = SingleNodeRoutingInfo::SpecificNode(Route::new(slot, SlotAddr::Master));
                        redis::from_redis_value(cluster.route_command(command, RoutingInfo::SingleNode(shard)).await?)?
                    }
                };
                found.extend(keys);
                cursor = (next != 0).then_some(next);
            }
        }
        found.sort_unstable();
        found.dedup();
        Ok(found)
    }

    /// Returns one slot for each master, by which a command can be routed to that master.
    async fn one_slot_per_master(&self) -> RedisResult<Vec<u16>> {
        if !self.is_cluster() {
            return Ok(vec![0]);
        }
        // Each range lists its first slot, its last slot, its master and then the master's replicas.
        let ranges: Vec<Vec<Value>> = self.query(redis::cmd("CLUSTER").arg("SLOTS")).await?;
        let mut slots = Vec::new();
        for (index, range) in ranges.iter().enumerate() {
            let is_new_master = ranges[..index].iter().all(|earlier| earlier.get(2) != range.get(2));
            if is_new_master && let Some(first_slot) = range.first() {
                slots.push(redis::from_redis_value_ref(first_slot)?);
            }
        }
        Ok(slots)
    }
}

/// Awaits `work`, and reports a timeout as an I/O error.
pub(super) async fn with_timeout<T>(timeout: Duration, work: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    let timed_out = || std::io::Error::new(std::io::ErrorKind::TimedOut, format!("no answer within {timeout:?}"));
    tokio::time::timeout(timeout, work).await.map_err(|_| timed_out())?
}
