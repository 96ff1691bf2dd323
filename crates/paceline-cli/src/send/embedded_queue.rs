//! The embedded queue of a run without `--via`. It is an in-process `pace` gateway on a loopback port, with its data in
//! the state folder, so that `send` paces and retries exactly as `pace` does.

use std::collections::HashSet;
use std::future::pending;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use paceline_server::{Destination, Gateway, Options};

use super::Args;
use super::client::QueueClient;
use super::feeder::Feeder;
use super::ledger::Ledger;
use crate::exit::{Outcome, note};
use crate::secrets;

/// Starts the queue and reconciles the ledger with it. The queue sends nothing until the caller starts draining it.
pub async fn open(
    args: &Args,
    destination: Destination,
    ledger: &mut Ledger,
    client: &mut QueueClient,
) -> Outcome<Gateway> {
    let folder = ledger.folder.join("queue");
    let is_new = !folder.exists();
    let gateway = start(args, &destination, folder.clone(), client).await?;

    // The key may have been rotated since a run was interrupted.
    let entries = ledger.open_entries()?;
    let others = entries.iter().filter(|entry| !entry.has_failed && entry.queue != client.name);
    let old_accounts: HashSet<&str> = others.filter_map(|entry| QueueClient::embedded_account(&entry.queue)).collect();
    if let Some(key) = client.credential.values().next().and_then(|key| key.to_str().ok()) {
        for account in old_accounts {
            gateway.rekey(account, key).await?;
        }
    }
    let is_restored = client.is_restored().await?;
    Feeder::resume(ledger, client, is_new || is_restored).await?;
    if !is_restored {
        return Ok(gateway);
    }
    // A restored queue may have sent the messages that it shows as waiting. The ledger has recorded them as unknown,
    // so the queue can be discarded.
    note(format_args!("The queue in {} is older than the ledger, so it is replaced.", folder.display()));
    gateway.shut_down(pending::<()>()).await?;
    std::fs::remove_dir_all(&folder).with_context(|| format!("cannot remove {}", folder.display()))?;
    start(args, &destination, folder, client).await
}

/// Starts the gateway, and points `client` at it.
async fn start(args: &Args, destination: &Destination, state: PathBuf, client: &mut QueueClient) -> Outcome<Gateway> {
    let options = Options {
        source: args.policy_source(),
        watch: false,
        counters: None,
        queue: None,
        paused: false,
        mode: Default::default(),
        state,
        destination: destination.clone(),
        listen: (Ipv4Addr::LOCALHOST, 0).into(),
        admin: None,
        admin_token: None,
        secret: secrets::queue_secret()?,
        webhook_secret: None,
        threads: 1,
        drain_delay: Duration::ZERO,
    };
    let mut policy = args.policy()?;
    policy.tls = None;
    // Without `auth.verify` the gateway cannot verify a key, so the user's own key is trusted.
    let cannot_verify_key = policy.auth.verify.is_none();
    let gateway = Gateway::start(policy, options).await?;
    if cannot_verify_key && let Some(account) = QueueClient::embedded_account(&client.name) {
        gateway.vouch_for(account);
    }
    client.url = gateway.started.url.clone();
    Ok(gateway)
}
