//! Plans and resets, which each node posts and polls for. The poll also tells when the store has gone away.

use std::sync::{Arc, LazyLock};

use paceline_core::claim::KEY_SEPARATOR;
use paceline_core::plans::{Holder, Plans, Source};
use paceline_core::time::Wall;
use parking_lot::RwLock;
use redis::{ErrorKind, RedisResult};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use super::connection::{Connection, Script, with_timeout};
use super::inbox::Job;
use super::names::FORMAT;
use super::{Store, StoreState, Unreachable};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("change_feed.lua")));

/// The most entries in one call, each way.
const PAGE: usize = 1_000;

type OnReset = Arc<dyn Fn(&str, &str) + Send + Sync>;

#[derive(Default)]
pub(super) struct Subscribers {
    plans: Option<Arc<RwLock<Plans>>>,
    /// Whether `plans` have yet to be merged with the store's.
    is_new: bool,
    on_reset: Option<OnReset>,
    resets: Vec<String>,
}

impl Store {
    /// Keeps `plans` the same as the other nodes'.
    pub fn share_plans(&self, plans: &Arc<RwLock<Plans>>) {
        plans.write().unshared();
        let mut subscribers = self.state().subscribers.lock();
        (subscribers.plans, subscribers.is_new) = (Some(plans.clone()), true);
        self.state().inbox.submit(Job::Publish(oneshot::channel().0));
    }

    /// `forget` is given a key's name and a value when another node has reset that.
    pub fn on_reset(&self, forget: impl Fn(&str, &str) + Send + Sync + 'static) {
        self.state().subscribers.lock().on_reset = Some(Arc::new(forget));
    }

    pub(super) fn announce_reset(&self, key: &str, value: &str) {
        self.state().subscribers.lock().resets.push(subject("reset", key, value));
    }

    /// Has the other nodes stop taking an account's credential for good. They hear of it as a reset of [`Self::PROOF`].
    pub(crate) fn announce_revoked(&self, account: &str) {
        if self.is_reachable() {
            self.announce_reset(Self::PROOF, account);
        }
    }

    /// No key can have this name.
    pub const PROOF: &str = "proof of";

    /// Returns when this node's plans are in the store, and the store's are here.
    pub async fn publish(&self) -> Result<(), Unreachable> {
        let (reply, done) = oneshot::channel();
        self.state().inbox.submit(Job::Publish(reply));
        done.await.map_err(|_| Unreachable)
    }
}

fn subject(kind: &str, key: &str, value: &str) -> String {
    format!("{kind}{KEY_SEPARATOR}{key}{KEY_SEPARATOR}{value}")
}

const SOURCES: [(&str, Source); 2] = [("operator", Source::Operator), ("upstream", Source::Upstream)];

fn plan_entry(plans: &Plans, (source, key, value): &Holder, overrules: bool) -> Value {
    let kind = SOURCES[usize::from(*source == Source::Upstream)].0;
    let plan = plans.get(*source, key, value).unwrap_or_default();
    json!({ "subject": subject(kind, key, value), "text": plan, "overrules": overrules })
}

/// How far this node has read.
#[derive(Default)]
pub(super) struct ChangeFeed {
    created_at: u64,
    since: u64,
    /// When it first read, by the store's clock. Earlier resets are none of its business.
    joined_at: Option<u64>,
    /// Plans that it had before it met this store. They yield to the store's own.
    initial_plans: Vec<Holder>,
}

impl ChangeFeed {
    /// Posts and reads until nothing is left. Returns the store's time, and whether it has lost its data.
    pub async fn exchange(
        &mut self,
        state: &StoreState,
        connection: &Connection,
        node: &str,
    ) -> RedisResult<(Wall, bool)> {
        let mut has_lost_data = false;
        loop {
            let (plans, is_new, resets) = {
                let subscribers = &mut *state.subscribers.lock();
                let is_new = std::mem::take(&mut subscribers.is_new);
                (subscribers.plans.clone().unwrap_or_default(), is_new, std::mem::take(&mut subscribers.resets))
            };
            if is_new {
                (self.since, self.initial_plans) = (0, plans.read().holders().collect());
            }
            let changed: Vec<Holder> = plans.write().unshared().extract_if(|_| true).take(PAGE).collect();
            let offered = self.initial_plans.len().saturating_sub(PAGE);
            let entries: Vec<Value> = {
                let plans = plans.read();
                let resets =
                    resets.iter().map(|subject| json!({ "subject": subject, "text": node, "overrules": true }));
                let initial_plans =
                    self.initial_plans[offered..].iter().map(|holder| plan_entry(&plans, holder, false));
                changed
                    .iter()
                    .map(|holder| plan_entry(&plans, holder, true))
                    .chain(initial_plans)
                    .chain(resets)
                    .collect()
            };

            let call = json!({ "format": FORMAT, "born": self.created_at, "since": self.since, "page": PAGE, "entries": entries });
            let (keys, call) = (state.names.change_feed(), call.to_string());
            let reply = with_timeout(state.settings.timeout, connection.run(&SCRIPT, &keys, &call)).await;
            let (format, created_at, now, since, updates): (u32, u64, u64, u64, Vec<Vec<String>>) =
                reply.inspect_err(|_| plans.write().unshared().extend(changed.iter().cloned()))?;
            if format > FORMAT {
                let detail =
                    format!("it has format version {format}, from a newer paceline; this one reads version {FORMAT}");
                return Err((ErrorKind::Client, "the store is untouched", detail).into());
            }
            self.initial_plans.truncate(offered);
            if ![0, created_at].contains(&std::mem::replace(&mut self.created_at, created_at)) {
                (has_lost_data, self.initial_plans) = (true, plans.read().holders().collect());
            }
            (self.since, self.joined_at) = (since, self.joined_at.or(Some(now)));
            updates.iter().for_each(|entry| _ = self.apply(state, &plans, entry, node));
            if updates.len() < PAGE && changed.len() < PAGE && self.initial_plans.is_empty() {
                return Ok((Wall(now), has_lost_data));
            }
        }
    }

    fn apply(&self, state: &StoreState, plans: &RwLock<Plans>, entry: &[String], node: &str) -> Option<()> {
        let [subject, text, revision] = entry else { return None };
        let [kind, key, value] = subject.splitn(3, KEY_SEPARATOR).collect::<Vec<_>>().try_into().ok()?;
        if let Some(&(_, source)) = SOURCES.iter().find(|(name, _)| *name == kind) {
            plans
                .write()
                .follow(&(source, key.into(), value.into()), Some(text.as_str()).filter(|plan| !plan.is_empty()));
        } else if text != node && revision.parse().ok() > self.joined_at {
            state.refusal_cache.clear();
            let (forget, key, value) = (state.subscribers.lock().on_reset.clone()?, key.to_owned(), value.to_owned());
            // It goes through every key, and no round must wait for that.
            tokio::task::spawn_blocking(move || forget(&key, &value));
        }
        Some(())
    }
}
