//! Connects to the stores that several nodes share: Redis for the counters, and PostgreSQL for the queue.
//!
//! With these stores, several gateways enforce one set of limits and drain one queue.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use paceline_core::policy::{Policy, Side};
use paceline_engine::Clock;
use paceline_engine::store::redis::RedisStore;
use paceline_queue::store::postgres::{Postgres, Url};
use paceline_queue::{Queue, Secret};

use crate::node::Node;
use crate::state::StateFolder;
use crate::subject::Subject;
use crate::tls;

/// Returns the subcommand that runs this policy, which keeps the shared state of `serve` and `pace` apart.
fn command(policy: &Policy) -> &'static str {
    if policy.side == Side::Owner { "serve" } else { "pace" }
}

/// Connects to the Redis at `url`, with the policy's `[counters]` settings.
pub(crate) async fn connect_counters(url: &str, policy: &Policy) -> Result<RedisStore> {
    let settings = &policy.counters;
    let name = settings.name.as_deref().unwrap_or(command(policy));
    let mut builder =
        RedisStore::builder(url, name).timeout(settings.timeout.into()).deny_on_failure(settings.deny_on_failure);
    if let Some(path) = &settings.ca_file {
        builder = builder.ca_file(path);
    }
    builder.connect().await.context("cannot use the store in --counters")
}

/// Makes the node count in `store`, and follow other nodes' resets and revoked credentials. Returns when the node has
/// the other nodes' plans.
pub(crate) async fn share_counters(node: &Arc<Node>, store: RedisStore) -> Result<()> {
    let weak = Arc::downgrade(node);
    store.on_reset(move |key, value| {
        let Some(node) = weak.upgrade() else { return };
        if key == RedisStore::PROOF {
            node.engine.revoke_locally(value);
            return;
        }
        let policy = node.policy.load_full();
        let Some(key) = policy.key(key) else { return };
        let subject = Subject::new(policy, key, value.into());
        node.reset_subject(&subject);
        // This node may have deferred a message again before it heard of the reset.
        tokio::spawn(async move { node.release_messages(&subject).await });
    });
    node.engine.share(store.clone());
    store.publish().await.context("cannot use the store in --counters")
}

/// Opens the queue in PostgreSQL. Fails if that would strand messages in the state folder's embedded queue.
pub(crate) async fn open_queue(url: Url, secret: Secret, policy: &Policy, folder: &StateFolder) -> Result<Queue> {
    let left_behind = folder.queue_backlog().context("cannot read the queue in the state folder")?;
    ensure!(
        left_behind == 0,
        "the state folder's own queue has {left_behind} messages still to send, which --queue would leave behind; \
         let it drain without --queue first, or choose another folder with --state"
    );
    let location = url.to_string();
    let tls = if url.uses_tls() { Some(tls::client(url.ca_file.as_deref())?) } else { None };
    let name = policy.counters.name.as_ref().map(|name| format!(" under the name {name}")).unwrap_or_default();
    let fleet = format!("paceline {}{name}", command(policy));
    let store =
        Postgres::open(url, tls, (&fleet, &secret.check()), folder.file("postgres.mark"), Clock::default()).await;
    let store = store.with_context(|| format!("cannot use the database in --queue, at {location}"))?;
    Ok(Queue::new(Box::new(store), secret).await?)
}
