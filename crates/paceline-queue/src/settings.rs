//! The settings that steer the whole queue: operators' pauses, the mark of a restored store, and renamed accounts.
//!
//! The store is the source of truth, so the settings outlast a restart and reach every node. Each node keeps a copy in
//! memory, which the [drain](crate::drain) refreshes twice a second. Changes are made by compare-and-swap, so that no
//! node overwrites another node's change.

use std::collections::{BTreeMap, BTreeSet};

use compact_str::CompactString;
use paceline_core::time::Wall;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Queue;
use crate::message::Selection;
use crate::store::{RESTORED, Result};

/// The setting that lists the paused [`Selection`]s.
const PAUSED: &str = "paused";
/// The setting that lists each [`Succession`].
const SUCCESSIONS: &str = "rekeyed";
/// The setting behind [`Settings::unscoped_keys_until`]. Only the migration to format version 3 writes this setting.
const UNSCOPED_KEYS_UNTIL: &str = "unscoped_keys_until";

/// The store's settings, as this node last read them.
#[derive(Default)]
pub struct Settings {
    paused: Vec<Selection>,
    /// Why the store seems to have been restored from a backup, in which case its waiting messages may have been sent
    /// already. While this is set everything is paused, until an operator resumes the whole queue.
    pub restored: Option<String>,
    successions: Vec<Succession>,
    /// Format version 2 stored idempotency keys without the headers that identify a caller. Until this time, when the
    /// last of those keys expires, a key is also looked up in that form.
    pub unscoped_keys_until: Wall,
}

/// A record that an account's messages and idempotency keys have gone to another account.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Succession {
    from: CompactString,
    to: CompactString,
    /// When everything that `from` stored will have been deleted.
    until: Wall,
}

impl Settings {
    fn parse(stored: &BTreeMap<String, String>) -> Self {
        Self {
            paused: from_json(stored.get(PAUSED)),
            restored: stored.get(RESTORED).cloned(),
            successions: from_json(stored.get(SUCCESSIONS)),
            unscoped_keys_until: from_json(stored.get(UNSCOPED_KEYS_UNTIL)),
        }
    }

    /// Every pause that is in force. The default selection covers all lanes.
    pub fn pauses(&self) -> Vec<Selection> {
        if self.restored.is_some() { vec![Selection::default()] } else { self.paused.clone() }
    }

    /// Whether a single pause covers every lane that `account` and `sender` select, where `None` selects any value.
    pub fn is_paused(&self, account: Option<&str>, sender: Option<&str>) -> bool {
        self.restored.is_some() || self.paused.iter().any(|selection| selection.covers(account, sender))
    }

    /// The accounts to which the messages of `account` have gone in one step. This is only a hint for an operator, so
    /// a record that has expired is still listed.
    pub fn direct_successors(&self, account: &str) -> Vec<CompactString> {
        self.successions
            .iter()
            .filter(|succession| succession.from == account)
            .map(|succession| succession.to.clone())
            .collect()
    }

    /// The accounts whose data has gone to another account, and may still be stored.
    pub(crate) fn former_names(&self, now: Wall) -> impl Iterator<Item = &CompactString> {
        self.successions.iter().filter(move |succession| now < succession.until).map(|succession| &succession.from)
    }

    /// The accounts whose messages have gone to `account`, directly or by way of other accounts.
    pub fn predecessors(&self, account: &str, now: Wall) -> Vec<CompactString> {
        let mut found = Vec::new();
        // Every request with an idempotency key comes here, so the usual case allocates nothing.
        let mut to_visit = if self.successions.is_empty() { Vec::new() } else { vec![account] };
        while let Some(successor) = to_visit.pop() {
            for Succession { from, to, until } in &self.successions {
                if to == successor && now < *until && from != account && !found.contains(from) {
                    found.push(from.clone());
                    to_visit.push(from);
                }
            }
        }
        found
    }
}

/// Parses a setting, or returns its default value if it is absent. Only this crate and its migrations write the JSON,
/// and a store of a newer format is never opened, so the text is always valid.
pub(crate) fn from_json<T: DeserializeOwned + Default>(text: Option<&String>) -> T {
    text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
}

impl Queue {
    /// Pauses the lanes in `selection`, or lifts every pause that `selection` covers. A wider pause stays in force, and
    /// only resuming all lanes clears [`Settings::restored`].
    ///
    /// The drain is woken, and so an open circuit breaker makes its next trial send at once.
    pub async fn set_paused(&self, selection: Selection, paused: bool) -> Result<()> {
        self.update(PAUSED, |all: &mut Vec<Selection>| {
            all.retain(|other| !selection.covers(other.account.as_deref(), other.sender.as_deref()));
            if paused {
                all.push(selection.clone());
            }
        })
        .await?;
        if !paused && selection == Selection::default() {
            let restored = self.store.settings(&[RESTORED]).await?.remove(RESTORED);
            // If the swap fails, the mark has just been cleared or set anew, and either is right.
            self.store.swap_setting(RESTORED, restored, None).await?;
        }
        self.read_settings().await?;
        self.lane_status.pauses_changed.notify_one();
        Ok(())
    }

    /// Pauses everything, because an operator has declared a restore with `--paused`. An earlier reason is kept.
    pub async fn mark_restored(&self) -> Result<()> {
        self.store.swap_setting(RESTORED, None, Some("paceline was started with --paused".into())).await?;
        self.read_settings().await
    }

    /// Records, for each pair, that the second account succeeds the first, and copies the first account's pauses. No
    /// message is moved: look-ups of messages and idempotency keys follow the records until `until`.
    pub(crate) async fn record_successions(
        &self,
        pairs: &BTreeSet<(CompactString, CompactString)>,
        now: Wall,
        until: Wall,
    ) -> Result<()> {
        self.update(SUCCESSIONS, |all: &mut Vec<Succession>| {
            all.retain(|old| now < old.until && !pairs.contains(&(old.from.clone(), old.to.clone())));
            all.extend(pairs.iter().cloned().map(|(from, to)| Succession { from, to, until }));
        })
        .await?;
        self.update(PAUSED, |all: &mut Vec<Selection>| {
            for (from, to) in pairs {
                let own = all.iter().filter(|pause| pause.account.as_deref() == Some(from));
                let inherited =
                    own.map(|pause| Selection { account: Some(to.to_string()), sender: pause.sender.clone() });
                let new: Vec<Selection> = inherited.filter(|pause| !all.contains(pause)).collect();
                all.extend(new);
            }
        })
        .await?;
        self.read_settings().await
    }

    /// Removes the pauses that name an account which no longer has any messages to send.
    pub(crate) async fn drop_pauses_of(&self, account: &str) -> Result<()> {
        self.update(PAUSED, |all: &mut Vec<Selection>| all.retain(|pause| pause.account.as_deref() != Some(account)))
            .await?;
        self.read_settings().await
    }

    /// Changes one setting by compare-and-swap, and tries again if another node has changed the setting meanwhile.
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

    /// Refreshes this node's copy of the settings, and wakes the drain if the pauses have changed.
    pub(crate) async fn read_settings(&self) -> Result<()> {
        // Without the lock, an earlier reading could replace a later reading.
        let _one_at_a_time = self.lane_status.settings_lock.lock().await;
        let new = Settings::parse(&self.store.settings(&[PAUSED, RESTORED, SUCCESSIONS, UNSCOPED_KEYS_UNTIL]).await?);
        let mut known = self.lane_status.settings.write();
        if let Some(reason) = new.restored.as_ref().filter(|_| known.restored.is_none()) {
            tracing::error!("the queue is paused: {reason}. Cancel what must not go, then run `paceline queue resume`");
        }
        if new.pauses() != known.pauses() {
            self.lane_status.pauses_changed.notify_one();
        }
        *known = new;
        Ok(())
    }
}
