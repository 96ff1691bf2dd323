//! Keeps stored data with its owner when a policy changes the names of accounts.
//!
//! Messages and idempotency keys are stored by account name, but a caller is known by its API keys. The store therefore
//! records which account each key belonged to under the last policy. Comparing that record with a new policy shows which
//! accounts were renamed, whether the policy came with a reload or with a restart.
//!
//! A renamed account keeps its idempotency keys, and its backlog moves to the new name. A policy that hands a name from
//! one caller to another is refused, because the second caller would get the first caller's messages and answers.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::Relaxed;

use compact_str::CompactString;
use paceline_core::policy::{Policy, Route};
use paceline_core::time::Wall;

use crate::Queue;
use crate::settings::from_json;
use crate::store::StoreError;

/// The setting that records [`AccountNames`], as in `{"key_3f9a…": "acme"}`.
const ACCOUNT_NAMES: &str = "account_names";

/// The account that each API key belongs to. A key is represented by its default account name, which is made from its
/// digest.
type AccountNames = BTreeMap<CompactString, CompactString>;

/// Why a policy's account names cannot be put in force.
#[derive(Debug, thiserror::Error)]
pub enum RenameError {
    /// The name belonged to another caller, whose data may still be stored under it.
    #[error(
        "the account name `{0}` has passed from one caller's keys to another's, who would get the first caller's stored \
         messages and answers; give the second caller a name that has not been used"
    )]
    NameReused(CompactString),
    /// The store failed.
    #[error("the policy's accounts cannot be compared with the stored ones: {0}")]
    Store(#[from] StoreError),
}

/// What must be done to the stored data when a policy comes into force. If a backlog is to move, this node's drain is held
/// back until the plan is dropped, so that no message under the new name overtakes the backlog.
pub struct RenamePlan<'q> {
    queue: &'q Queue,
    /// The setting's text before the change, and the names that replace it if they differ.
    recorded: Option<String>,
    new_names: Option<AccountNames>,
    /// Each former name, with the account that takes its data over.
    successions: BTreeSet<(CompactString, CompactString)>,
    /// The successions whose former name has a backlog.
    moves: Vec<(CompactString, CompactString)>,
    /// When all that is stored under the former names will have been deleted.
    until: Wall,
}

impl Queue {
    /// Compares the accounts of `policy` with the recorded accounts. Call this before the policy comes into force, and
    /// [`RenamePlan::apply`] afterwards.
    pub async fn plan_renames(&self, policy: &Policy, now: Wall) -> Result<RenamePlan<'_>, RenameError> {
        let recorded = self.store.settings(&[ACCOUNT_NAMES]).await?.remove(ACCOUNT_NAMES);
        let old: AccountNames = from_json(recorded.as_ref());
        let new: AccountNames = policy.auth.names_by_default_name().collect();
        let stores_requests = policy.may_queue() || policy.routes.iter().any(Route::paces_or_queues);
        if stores_requests && let Some(name) = self.reused_name(&old, &new, now) {
            return Err(RenameError::NameReused(name));
        }

        let mut successions = successions(&old, &new, policy.auth.has_named_accounts());
        let backlogs = self.store.backlogs().await?;
        let mut moves = Vec::new();
        for account in BTreeSet::from_iter(backlogs.into_iter().map(|backlog| backlog.lane.account)) {
            // The backlog was stored under a key's default name, before the policy named that key's account.
            if let Some(name) = new.get(&account) {
                successions.insert((account.clone(), name.clone()));
            }
            // The backlog of an account that was split has no single owner, and is sent under its old name.
            let successors = successions.range((account.clone(), CompactString::default())..);
            if let [only] = Vec::from_iter(successors.take_while(|(from, _)| *from == account))[..] {
                moves.push(only.clone());
            }
        }
        if !moves.is_empty() {
            self.lane_status.is_moving_backlogs.store(true, Relaxed);
        }
        let until = now + policy.queue.ttl + policy.queue.retention;
        Ok(RenamePlan { queue: self, recorded, new_names: (old != new).then_some(new), successions, moves, until })
    }

    /// Finds a name in `new` under which another caller's data may be stored.
    fn reused_name(&self, old: &AccountNames, new: &AccountNames, now: Wall) -> Option<CompactString> {
        let settings = self.lane_status.settings.read();
        let old_names: BTreeSet<&CompactString> = old.values().collect();
        // A name is suspect if it has lately been given up, or if a key has moved to or from it.
        let mut suspects: BTreeSet<&CompactString> =
            settings.former_names(now).filter(|name| !old_names.contains(name)).collect();
        for (key, old_name) in old {
            if let Some(new_name) = new.get(key).filter(|new_name| *new_name != old_name) {
                suspects.insert(old_name);
                suspects.extend(old_names.get(new_name));
            }
        }
        // A name is not reused if one of its keys had it before, or is taking it back.
        for (key, name) in new {
            let previous = old.get(key).unwrap_or(key);
            if suspects.contains(name) && (previous == name || settings.predecessors(previous, now).contains(name)) {
                suspects.remove(name);
            }
        }
        new.values().find(|name| suspects.contains(name)).cloned()
    }
}

/// Pairs each name that is no longer in use with the account that takes its data over.
fn successions(old: &AccountNames, new: &AccountNames, has_names: bool) -> BTreeSet<(CompactString, CompactString)> {
    let names_in_use: BTreeSet<&CompactString> = new.values().collect();
    let mut successions = BTreeSet::new();
    let mut renamed_to = BTreeMap::new();
    // A name that is still in use has not been renamed, even if one of its keys has gone to another account.
    for (key, old_name) in old.iter().filter(|(_, name)| !names_in_use.contains(name)) {
        // If the policy names no accounts, each key has its default name.
        if let Some(new_name) = if has_names { new.get(key) } else { Some(key) } {
            successions.insert((old_name.clone(), new_name.clone()));
            renamed_to.insert(old_name, new_name);
        }
    }
    // A key that is retired may have stored data under its default name, before the policy named its account.
    for (key, old_name) in old.iter().filter(|(key, _)| has_names && !new.contains_key(*key)) {
        if let Some(&name) = names_in_use.get(old_name).or_else(|| renamed_to.get(old_name)) {
            successions.insert((key.clone(), name.clone()));
        }
    }
    successions
}

impl RenamePlan<'_> {
    /// Records the successions, moves the backlogs, and then records the new names. The names come last, so that the next
    /// start repeats the work if it is cut short.
    pub async fn apply(mut self, now: Wall) -> Result<(), StoreError> {
        let queue = self.queue;
        if !self.successions.is_empty() {
            queue.record_successions(&self.successions, now, self.until).await?;
        }
        for (from, to) in &self.moves {
            let totals = queue.move_messages(from.clone(), to.clone(), None).await?;
            if totals.left == 0 {
                queue.drop_pauses_of(from).await?;
            }
        }
        if let Some(names) = self.new_names.take() {
            // If the swap fails, another node has just recorded the names. The nodes share one policy, so its record stands.
            let text = serde_json::json!(names).to_string();
            queue.store.swap_setting(ACCOUNT_NAMES, self.recorded.take(), Some(text)).await?;
        }
        Ok(())
    }
}

impl Drop for RenamePlan<'_> {
    fn drop(&mut self) {
        let lane_status = &self.queue.lane_status;
        if lane_status.is_moving_backlogs.swap(false, Relaxed) {
            lane_status.pauses_changed.notify_one();
        }
    }
}
