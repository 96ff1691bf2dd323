//! The way to one server or to a Cluster.

use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClientBuilder;
use redis::cluster_async::ClusterConnection;
use redis::cluster_routing::{Route, RoutingInfo, SingleNodeRoutingInfo, SlotAddr};
use redis::{
    AsyncConnectionConfig, Client, Cmd, ErrorKind, FromRedisValue, RedisResult, ServerErrorKind, TlsCertificates, Value,
};

/// How long connecting may take. No request waits for it.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// A script's text, and the digest that the server knows it by.
pub(super) struct Script(&'static str, String);

impl Script {
    pub fn new(text: &'static str) -> Self {
        Self(text, redis::Script::new(text).get_hash().into())
    }
}

#[derive(Clone)]
pub(super) enum Connection {
    Single(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Connection {
    /// The server says whether it is part of a Cluster.
    pub async fn open(url: &str, authorities: Option<&[u8]>) -> RedisResult<Self> {
        let certificates = authorities.map(|pem| TlsCertificates { client_tls: None, root_cert: Some(pem.into()) });
        let client = certificates.clone().map_or_else(|| Client::open(url), |own| Client::build_with_tls(url, own))?;
        let config = AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
        let connect = async {
            let mut single = client.get_multiplexed_async_connection_with_config(&config).await?;
            let about: String = redis::cmd("INFO").arg("cluster").query_async(&mut single).await?;
            if !about.contains("cluster_enabled:1") {
                return Ok(Self::Single(single));
            }
            // The client would send a script again after a lost connection, and so might charge twice.
            let builder = ClusterClientBuilder::new([url]).retries(0).connection_timeout(CONNECT_TIMEOUT);
            let builder = certificates.into_iter().fold(builder, ClusterClientBuilder::certs);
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

    /// Runs a script once at most: it is sent again only when the server says that it has not run it.
    pub async fn run<T: FromRedisValue>(&self, script: &Script, keys: &[String], argument: &str) -> RedisResult<T> {
        let mut how = ("EVALSHA", script.1.as_str());
        loop {
            let answer = self.query(redis::cmd(how.0).arg(how.1).arg(keys.len()).arg(keys).arg(argument)).await;
            match answer.as_ref().map_err(redis::RedisError::kind) {
                Err(ErrorKind::Server(ServerErrorKind::NoScript)) => how = ("EVAL", script.0),
                Err(ErrorKind::Server(ServerErrorKind::Moved | ServerErrorKind::Ask | ServerErrorKind::TryAgain)) => {
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
                _ => return answer,
            }
        }
    }

    /// The keys that match `pattern`, on every shard.
    pub async fn scan(&self, pattern: &str) -> RedisResult<Vec<String>> {
        let mut found = Vec::new();
        for slot in self.a_slot_of_each_shard().await? {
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

    async fn a_slot_of_each_shard(&self) -> RedisResult<Vec<u16>> {
        if !self.is_cluster() {
            return Ok(vec![0]);
        }
        // Each is the first slot, the last, the master and its replicas.
        let ranges: Vec<Vec<Value>> = self.query(redis::cmd("CLUSTER").arg("SLOTS")).await?;
        let is_first =
            |&(index, range): &(usize, &Vec<Value>)| ranges[..index].iter().all(|r| r.get(2) != range.get(2));
        let firsts = ranges.iter().enumerate().filter(is_first).filter_map(|(_, range)| range.first());
        firsts.map(|slot| Ok(redis::from_redis_value_ref(slot)?)).collect()
    }
}

pub(super) async fn with_timeout<T>(timeout: Duration, work: impl Future<Output = RedisResult<T>>) -> RedisResult<T> {
    let silent = || std::io::Error::new(std::io::ErrorKind::TimedOut, format!("no answer within {timeout:?}"));
    tokio::time::timeout(timeout, work).await.map_err(|_| silent())?
}
