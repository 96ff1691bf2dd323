//! Runs one gateway of the soak test, and operates it through its admin API as an operator would.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use paceline_test_support::SmallDisk;
use reqwest::Client;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::process::{self, Server, free_port};

/// The resources that a node's process holds at one moment.
pub struct Footprint {
    /// The resident memory.
    pub megabytes: u64,
    pub descriptors: u64,
}

pub struct Node {
    pub port: u16,
    admin: String,
    command: Command,
    server: Option<Server>,
    /// The disk that holds the node's state folder.
    pub disk: Arc<SmallDisk>,
    _folder: TempDir,
}

impl Node {
    pub fn start(side: &str, policy: &str, upstream: u16) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let port = free_port();
        let admin = free_port();
        std::fs::write(folder.path().join("policy.toml"), format!("preset = 'ycloud'\n{policy}"))?;
        let disk = Arc::new(SmallDisk::mount(256));
        let mut command = disk.command(folder.path(), process::paceline()?);
        command.args([side, "policy.toml", &format!("--upstream=http://127.0.0.1:{upstream}")]);
        command
            .args([format!("--listen={port}"), format!("--admin={admin}")])
            .arg("--state")
            .arg(disk.path().join("state"));
        let server = Some(Server::start(&mut command, port)?);
        Ok(Self { port, admin: format!("http://127.0.0.1:{admin}/api"), command, server, disk, _folder: folder })
    }

    pub fn kill_and_restart(&mut self) -> Result<()> {
        self.server = None;
        self.server = Some(Server::start(&mut self.command, self.port)?);
        Ok(())
    }

    pub async fn reload(&self, client: &Client) -> Result<()> {
        ensure!(client.post(format!("{}/reload", self.admin)).send().await?.status() == 200, "a reload failed");
        Ok(())
    }

    /// Gives `key` to every account that is halted because its credential was refused, as an operator would after a
    /// rotation.
    pub async fn rekey(&self, client: &Client, key: &str) -> Result<()> {
        let page = self.get(client, "/queue/senders").await?;
        let senders = page["senders"].as_array().into_iter().flatten();
        let held = senders.filter(|sender| sender["heldBy"]["state"] == "halted");
        for account in held.filter_map(|sender| sender["account"].as_str()).collect::<BTreeSet<_>>() {
            let request = client.post(format!("{}/queue/rekey", self.admin)).header("content-type", "application/json");
            let answer = request.body(json!({ "account": account, "credential": key }).to_string()).send().await?;
            ensure!(answer.status() == 200, "a rekey failed: {}", answer.text().await?);
        }
        Ok(())
    }

    pub fn footprint(&self) -> Result<Footprint> {
        let id = self.server.as_ref().context("it is not running")?.id();
        Ok(Footprint {
            megabytes: process::resident_bytes(id)? / 1_000_000,
            descriptors: std::fs::read_dir(format!("/proc/{id}/fd"))?.count() as u64,
        })
    }

    async fn get(&self, client: &Client, path: &str) -> Result<Value> {
        Ok(serde_json::from_slice(&client.get(format!("{}{path}", self.admin)).send().await?.bytes().await?)?)
    }

    /// Waits for the queue to drain, and returns the ids of the messages whose outcome is unknown.
    pub async fn unknown_once_drained(&self, client: &Client, key: &str) -> Result<Vec<u64>> {
        for _ in 0..600 {
            let counts = self.get(client, "/queue").await?;
            if counts["waiting"] == 0 && counts["sending"] == 0 {
                let failed = self.get(client, "/queue/messages?state=failed&limit=5").await?;
                ensure!(counts["failed"] == 0, "the upstream refuses no message, but some have failed: {failed}");
                return self.unknown(client).await;
            }
            self.rekey(client, key).await?;
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        bail!("the queue did not drain")
    }

    async fn unknown(&self, client: &Client) -> Result<Vec<u64>> {
        let mut all = Vec::new();
        let mut before = String::new();
        loop {
            let page = self.get(client, &format!("/queue/messages?state=unknown&limit=1000{before}")).await?;
            let messages = page["messages"].as_array().into_iter().flatten();
            all.extend(messages.filter_map(|message| message["externalId"].as_str()?.parse::<u64>().ok()));
            let Some(next) = page["next"].as_str() else { return Ok(all) };
            before = format!("&before={next}");
        }
    }
}
