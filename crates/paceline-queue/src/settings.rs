//! What steers the whole queue. The store keeps it, and each node follows it from there.

use std::collections::{BTreeMap, BTreeSet};

use compact_str::CompactString;
use paceline_core::policy::Policy;
use paceline_core::time::Wall;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Queue;
use crate::message::Selection;
use crate::store::{RESTORED, Result};

const PAUSED: &str = "paused";
const REKEYED: &str = "rekeyed";
/// The name that the last policy gave each key's account, by the name that the account would otherwise have.
const ACCOUNT_NAMES: &str = "account_names";
/// The migration to format version 3 writes it.
const UNSCOPED_KEYS_UNTIL: &str = "unscoped_keys_until";

/// The store's settings, as this node last read them.
#[derive(Default)]
pub struct Settings {
    paused: Vec<Selection>,
    /// Why the store may be older than what has been sent. It pauses everything, until an operator resumes everything.
    pub restored: Option<String>,
    rekeyed: Vec<Succession>,
    /// When the last idempotency key expires that was stored without the headers that identify its caller.
    pub unscoped_keys_until: Wall,
}

/// An account whose messages and idempotency keys have gone to another.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Succession {
    from: CompactString,
    to: CompactString,
    /// When nothing that `from` stored is left.
    until: Wall,
}

impl Settings {
    fn parse(stored: &BTreeMap<String, String>) -> Self {
        Self {
            paused: from_json(stored.get(PAUSED)),
            restored: stored.get(RESTORED).cloned(),
            rekeyed: from_json(stored.get(REKEYED)),
            unscoped_keys_until: from_json(stored.get(UNSCOPED_KEYS_UNTIL)),
        }
    }

    /// Every pause that is in force.
    pub fn pauses(&self) -> Vec<Selection> {
        if self.restored.is_some() { vec![Selection::default()] } else { self.paused.clone() }
    }

    /// Whether a pause covers all that `account` and `sender` do.
    pub fn is_paused(&self, account: Option<&str>, sender: Option<&str>) -> bool {
        self.restored.is_some() || self.paused.iter().any(|selection| selection.covers(account, sender))
    }

    /// The accounts to which the messages of `account` have gone.
    pub fn successors(&self, account: &str) -> Vec<CompactString> {
        self.rekeyed.iter().filter(|earlier| earlier.from == account).map(|earlier| earlier.to.clone()).collect()
    }

    /// The accounts whose messages have gone to `account`, directly or by way of another.
    pub fn predecessors(&self, account: &str, now: Wall) -> Vec<CompactString> {
        let mut found = Vec::new();
        let mut to_visit = if self.rekeyed.is_empty() { Vec::new() } else { vec![account] };
        while let Some(successor) = to_visit.pop() {
            for Succession { from, to, until } in &self.rekeyed {
                if to == successor && now < *until && from != account && !found.contains(from) {
                    found.push(from.clone());
                    to_visit.push(from);
                }
            }
        }
        found
    }
}

fn from_json<T: DeserializeOwned + Default>(text: Option<&String>) -> T {
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

impl Queue {
    /// Pauses lanes, or resumes all that `selection` covers. Either cuts short the wait for a probe.
    pub async fn set_paused(&self, selection: Selection, paused: bool) -> Result<()> {
        self.update(PAUSED, |all: &mut Vec<Selection>| {
            all.retain(|other| !selection.covers(other.account.as_deref(), other.sender.as_deref()));
            all.extend(paused.then(|| selection.clone()));
        })
        .await?;
        if !paused && selection == Selection::default() {
            let restored = self.store.settings(&[RESTORED]).await?.remove(RESTORED);
            self.store.swap_setting(RESTORED, restored, None).await?;
        }
        self.read_settings().await?;
        self.board.changed.notify_one();
        Ok(())
    }

    /// Pauses everything, because an operator says that the store has been restored.
    pub async fn mark_restored(&self) -> Result<()> {
        self.store.swap_setting(RESTORED, None, Some("paceline was started with --paused".into())).await?;
        self.read_settings().await
    }

    /// Gives `to` the idempotency keys, the finished messages and the pauses of `from`.
    pub async fn record_succession(&self, from: &str, to: &str, now: Wall, until: Wall) -> Result<()> {
        self.update(REKEYED, |all: &mut Vec<Succession>| {
            all.retain(|earlier| now < earlier.until && !(earlier.from == from && earlier.to == to));
            all.push(Succession { from: from.into(), to: to.into(), until });
        })
        .await?;
        self.update(PAUSED, |all: &mut Vec<Selection>| {
            let own = all.iter().filter(|pause| pause.account.as_deref() == Some(from));
            let inherited = own.map(|pause| Selection { account: Some(to.into()), sender: pause.sender.clone() });
            let new: Vec<Selection> = inherited.filter(|pause| !all.contains(pause)).collect();
            all.extend(new);
        })
        .await?;
        self.read_settings().await
    }

    /// Lets each account that `policy` has renamed keep its idempotency keys, and see its messages. The names are
    /// stored, so that it makes no difference whether the policy came with a reload or a restart.
    pub async fn follow_renamed_accounts(&self, policy: &Policy, now: Wall) -> Result<()> {
        let stored = self.store.settings(&[ACCOUNT_NAMES]).await?.remove(ACCOUNT_NAMES);
        let old: BTreeMap<CompactString, CompactString> = from_json(stored.as_ref());
        let new: BTreeMap<CompactString, CompactString> = policy.auth.given_names().collect();
        if old == new {
            return Ok(());
        }
        let names_in_use: BTreeSet<&CompactString> = new.values().collect();
        let mut renamed = BTreeSet::new();
        for (default_name, old_name) in old.iter().filter(|(_, name)| !names_in_use.contains(name)) {
            let new_name = if policy.auth.names_accounts() { new.get(default_name) } else { Some(default_name) };
            renamed.extend(new_name.map(|new_name| (old_name, new_name)));
        }
        for (from, to) in renamed {
            self.record_succession(from, to, now, now + policy.queue.ttl + policy.queue.retention).await?;
        }
        // If another node has changed them meanwhile, its policy is at least as recent as this one.
        self.store.swap_setting(ACCOUNT_NAMES, stored, Some(serde_json::json!(new).to_string())).await.map(drop)
    }

    /// Changes one setting, again if another node has changed it meanwhile.
    async fn update<T>(&self, name: &'static str, change: impl Fn(&mut Vec<T>)) -> Result<()>
    where
        T: Serialize + DeserializeOwned,
    {
        loop {
            let before = self.store.settings(&[name]).await?.remove(name);
            let mut value = from_json(before.as_ref());
            change(&mut value);
            let after = serde_json::json!(value).to_string();
            if self.store.swap_setting(name, before, Some(after)).await? {
                return Ok(());
            }
        }
    }

    pub(crate) async fn read_settings(&self) -> Result<()> {
        // Otherwise an earlier reading could replace a later one.
        let _one_at_a_time = self.board.changing.lock().await;
        let new = Settings::parse(&self.store.settings(&[PAUSED, RESTORED, REKEYED, UNSCOPED_KEYS_UNTIL]).await?);
        let mut known = self.board.settings.write();
        if let Some(reason) = new.restored.as_ref().filter(|_| known.restored.is_none()) {
            tracing::error!("the queue is paused: {reason}. Cancel what must not go, then run `paceline queue resume`");
        }
        if new.pauses() != known.pauses() {
            self.board.changed.notify_one();
        }
        *known = new;
        Ok(())
    }
}
