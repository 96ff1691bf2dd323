//! A change feed that carries plans and resets between nodes.
//!
//! Each entry has a subject and a revision, and the last write to a subject wins. A node posts its own changes and
//! polls for the revisions after its cursor, so it misses nothing by being disconnected. The poll is also the health
//! check: it detects an outage while the node is idle, and detects that Redis has lost its data.

use std::sync::{Arc, LazyLock};

use paceline_core::claim::KEY_SEPARATOR;
use paceline_core::plans::{AssignmentKey, PlanSource, Plans};
use paceline_core::time::Wall;
use parking_lot::RwLock;
use redis::{ErrorKind, FromRedisValue, ParsingError, RedisResult};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::connection::{Connection, Script, with_timeout};
use super::inbox::Job;
use super::names::FORMAT;
use super::{RedisStore, StoreState, Unreachable};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("change_feed.lua")));

/// The page size, which bounds the entries that one call reads, and the changed and initial plans that it posts.
const PAGE: usize = 1_000;

/// A callback that takes the name and the value of a key that another node has reset.
type OnReset = Arc<dyn Fn(&str, &str) + Send + Sync>;

/// The local ends of the feed: the plans to keep in sync, and the resets in each direction.
#[derive(Default)]
pub(super) struct Subscribers {
    plans: Option<Arc<RwLock<Plans>>>,
    /// Whether `plans` have yet to be merged with the plans in Redis.
    needs_merge: bool,
    on_reset: Option<OnReset>,
    /// The subjects of the resets that this node has yet to post.
    resets: Vec<String>,
}

impl RedisStore {
    /// Keeps `plans` in sync with the other nodes' plans.
    pub fn share_plans(&self, plans: &Arc<RwLock<Plans>>) {
        // The first call of `unpublished` turns the tracking of changes on.
        plans.write().unpublished();
        let mut subscribers = self.state().subscribers.lock();
        subscribers.plans = Some(plans.clone());
        subscribers.needs_merge = true;
        self.state().inbox.submit(Job::Publish(oneshot::channel().0));
    }

    /// Registers `forget`, which is called with a key's name and value when another node resets that value.
    pub fn on_reset(&self, forget: impl Fn(&str, &str) + Send + Sync + 'static) {
        self.state().subscribers.lock().on_reset = Some(Arc::new(forget));
    }

    /// Queues a reset to be posted with the next exchange.
    pub(super) fn announce_reset(&self, key: &str, value: &str) {
        self.state().subscribers.lock().resets.push(subject("reset", key, value));
    }

    /// Tells the other nodes that an account's credential is no longer proven. They see a reset of [`Self::PROOF`].
    pub(crate) fn announce_revoked(&self, account: &str) {
        if self.is_reachable() {
            self.announce_reset(Self::PROOF, account);
        }
    }

    /// The key name under which revocations are posted. No key in a policy can have this name.
    pub const PROOF: &str = "proof of";

    /// Exchanges the feed now, and returns once Redis has this node's plans and this node has the plans in Redis.
    pub async fn publish(&self) -> Result<(), Unreachable> {
        let (reply, done) = oneshot::channel();
        self.state().inbox.submit(Job::Publish(reply));
        done.await.map_err(|_| Unreachable)
    }
}

fn subject(kind: &str, key: &str, value: &str) -> String {
    format!("{kind}{KEY_SEPARATOR}{key}{KEY_SEPARATOR}{value}")
}

/// The kind that stands for each source of plans in a subject.
const SOURCES: [(&str, PlanSource); 2] = [("operator", PlanSource::Operator), ("upstream", PlanSource::Upstream)];

/// Builds the entry for a holder's plan. An empty text means that the holder has no plan. Unless the entry `overrules`,
/// the script writes it only if the subject has no entry yet.
fn plan_entry(plans: &Plans, (source, key, value): &AssignmentKey, overrules: bool) -> Value {
    let (kind, _) = SOURCES[usize::from(*source == PlanSource::Upstream)];
    let plan = plans.get(*source, key, value).unwrap_or_default();
    json!({ "subject": subject(kind, key, value), "text": plan, "overrules": overrules })
}

/// The reply of `change_feed.lua`.
struct FeedPage {
    format: u32,
    created_at: u64,
    /// The time on the store's clock.
    now: u64,
    /// The cursor for the next call.
    cursor: u64,
    /// The subject, text and revision of each new entry.
    updates: Vec<Vec<String>>,
}

impl FromRedisValue for FeedPage {
    fn from_redis_value(value: redis::Value) -> Result<Self, ParsingError> {
        let (format, created_at, now, cursor, updates) = FromRedisValue::from_redis_value(value)?;
        Ok(Self { format, created_at, now, cursor, updates })
    }
}

/// This node's position in the feed.
#[derive(Default)]
pub(super) struct ChangeFeed {
    /// When the feed's header was created, or 0 before the first exchange. A change shows that Redis has lost its data.
    created_at: u64,
    /// The last revision that this node has read.
    cursor: u64,
    /// When this node first read the feed, by the store's clock. The node ignores earlier resets.
    joined_at: Option<u64>,
    /// The holders of plans that this node had before it joined, or before Redis lost its data, and has yet to post.
    /// These plans do not overwrite the plans in Redis.
    initial_plans: Vec<AssignmentKey>,
}

impl ChangeFeed {
    /// Posts and reads pages until none is left. Returns the store's time, and whether the store has lost its data.
    pub async fn exchange(
        &mut self,
        state: &StoreState,
        connection: &Connection,
        node: &str,
    ) -> RedisResult<(Wall, bool)> {
        let mut has_lost_data = false;
        loop {
            let plans;
            let needs_merge;
            let resets;
            {
                let mut subscribers = state.subscribers.lock();
                plans = subscribers.plans.clone().unwrap_or_default();
                needs_merge = std::mem::take(&mut subscribers.needs_merge);
                resets = std::mem::take(&mut subscribers.resets);
            }
            if needs_merge {
                self.cursor = 0;
                self.initial_plans = plans.read().assignments().collect();
            }
            let changed: Vec<AssignmentKey> = plans.write().unpublished().extract_if(|_| true).take(PAGE).collect();
            let initial_left = self.initial_plans.len().saturating_sub(PAGE);
            let entries: Vec<Value> = {
                let plans = plans.read();
                let changed = changed.iter().map(|assignment| plan_entry(&plans, assignment, true));
                let initial =
                    self.initial_plans[initial_left..].iter().map(|assignment| plan_entry(&plans, assignment, false));
                let resets =
                    resets.iter().map(|subject| json!({ "subject": subject, "text": node, "overrules": true }));
                changed.chain(initial).chain(resets).collect()
            };

            let argument = json!({
                "format": FORMAT, "born": self.created_at, "since": self.cursor, "page": PAGE, "entries": entries,
            });
            let argument = argument.to_string();
            let keys = state.names.change_feed();
            let reply = with_timeout(state.settings.timeout, connection.run(&SCRIPT, &keys, &argument)).await;
            if reply.is_err() {
                // The changed plans and the resets are posted again with the next exchange.
                plans.write().unpublished().extend(changed.iter().cloned());
                state.subscribers.lock().resets.extend(resets);
            }
            let FeedPage { format, created_at, now, cursor, updates } = reply?;
            if format > FORMAT {
                let detail =
                    format!("it has format version {format}, from a newer paceline; this one reads version {FORMAT}");
                return Err((ErrorKind::Client, "the store is untouched", detail).into());
            }

            self.initial_plans.truncate(initial_left);
            if self.created_at != 0 && self.created_at != created_at {
                has_lost_data = true;
                self.initial_plans = plans.read().assignments().collect();
            }
            self.created_at = created_at;
            self.cursor = cursor;
            self.joined_at = self.joined_at.or(Some(now));
            for entry in &updates {
                self.apply(state, &plans, entry, node);
            }
            if updates.len() < PAGE && changed.len() < PAGE && self.initial_plans.is_empty() {
                return Ok((Wall(now), has_lost_data));
            }
        }
    }

    /// Applies one entry to this node, and ignores an entry that is malformed. The text of a plan's entry is the plan's
    /// name, and the text of a reset is the id of the node that posted it.
    fn apply(&self, state: &StoreState, plans: &RwLock<Plans>, entry: &[String], node: &str) {
        let [subject, text, revision] = entry else { return };
        let fields: Vec<&str> = subject.splitn(3, KEY_SEPARATOR).collect();
        let [kind, key, value] = fields[..] else { return };
        if let Some(&(_, source)) = SOURCES.iter().find(|(name, _)| *name == kind) {
            let plan = Some(text.as_str()).filter(|plan| !plan.is_empty());
            plans.write().apply_remote(&(source, key.into(), value.into()), plan);
        } else if text != node && revision.parse().ok() > self.joined_at {
            state.refusal_cache.clear();
            let Some(forget) = state.subscribers.lock().on_reset.clone() else { return };
            let key = key.to_owned();
            let value = value.to_owned();
            // The callback visits every key in memory, and batches must not wait for that.
            tokio::task::spawn_blocking(move || forget(&key, &value));
        }
    }
}
