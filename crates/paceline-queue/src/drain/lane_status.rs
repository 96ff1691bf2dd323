//! What is holding lanes back, for the drain to obey and for anyone to see.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

use compact_str::CompactString;
use paceline_core::time::{Mono, Span};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Notify};

use crate::message::Lane;
use crate::settings::Settings;

/// Why a lane's messages are not going.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(tag = "state", content = "reason", rename_all = "snake_case")]
pub enum Hold {
    /// An operator paused it, or else paceline did for this reason.
    Paused(Option<String>),
    /// The upstream refuses its account or its credential.
    Halted(String),
    /// The upstream is failing.
    Stopped(String),
    /// The policy no longer queues or paces its requests.
    Unrouted(String),
    /// A quota is spent or paused for a minute or more.
    Throttled(String),
}

/// The holds on lanes.
#[derive(Default)]
pub struct LaneStatus {
    /// What operators have paused, among other things.
    pub settings: RwLock<Settings>,
    /// Whether the policy, when it was loaded, left stored messages without their route.
    pub has_lost_routes: AtomicBool,
    pub(crate) changing: Mutex<()>,
    pub(crate) changed: Notify,
    pub(super) reloaded: Notify,
    /// When the latest request left that the upstream has accepted.
    accepted_at: AtomicU64,
    /// Whether the drain has a use for that. While it has not, live requests spare themselves the write.
    pub(super) wants_acceptances: AtomicBool,
    own: RwLock<NodeHolds>,
    /// Those of the other nodes.
    elsewhere: RwLock<Vec<NodeHolds>>,
}

/// The reasons, for the upstream, by account and by lane. Nodes tell each other these as JSON.
#[derive(Default, Serialize, Deserialize)]
struct NodeHolds {
    outage: Option<String>,
    halted: BTreeMap<CompactString, String>,
    stopped: BTreeMap<i64, String>,
    throttled: BTreeMap<i64, String>,
    /// Why some of a lane's messages are parked.
    parked: BTreeMap<i64, Hold>,
}

impl NodeHolds {
    fn hold(&self, lane: &Lane, is_parked: bool) -> Option<Hold> {
        // Working out a lane's id takes a digest, and usually there is nothing to look it up in.
        let id = (self.stopped.len() + self.parked.len() + self.throttled.len() > 0).then(|| lane.id());
        let parked = || self.parked.get(&id.filter(|_| is_parked)?).cloned();
        let stopped = || id.and_then(|id| self.stopped.get(&id)).or(self.outage.as_ref()).cloned().map(Hold::Stopped);
        let throttled = || self.throttled.get(&id?).cloned().map(Hold::Throttled);
        self.halted.get(&lane.account).cloned().map(Hold::Halted).or_else(parked).or_else(stopped).or_else(throttled)
    }
}

impl LaneStatus {
    /// What is holding a lane's messages back: all of them or, with `is_parked`, also those that are set aside.
    pub fn hold(&self, lane: &Lane, is_parked: bool) -> Option<Hold> {
        if self.is_paused(lane) {
            return Some(Hold::Paused(self.settings.read().restored.clone()));
        }
        let elsewhere = || self.elsewhere.read().iter().find_map(|holds| holds.hold(lane, is_parked));
        self.own.read().hold(lane, is_parked).or_else(elsewhere)
    }

    /// Tells the drain that another policy is in force.
    pub fn policy_changed(&self) {
        self.reloaded.notify_one();
    }

    /// Notes that the upstream has accepted a request that left after `sent_at`.
    pub fn note_acceptance(&self, sent_at: Mono) {
        if self.wants_acceptances.load(Relaxed) {
            self.accepted_at.fetch_max(sent_at.0, Relaxed);
        }
    }

    pub(super) fn accepted_at(&self) -> Mono {
        Mono(self.accepted_at.load(Relaxed))
    }

    pub(crate) fn own_holds(&self) -> String {
        serde_json::json!(*self.own.read()).to_string()
    }

    pub(crate) fn set_elsewhere(&self, published: &[String]) {
        *self.elsewhere.write() = published.iter().filter_map(|text| serde_json::from_str(text).ok()).collect();
    }

    pub(super) fn is_paused(&self, lane: &Lane) -> bool {
        self.settings.read().is_paused(Some(&lane.account), Some(&lane.sender))
    }

    pub(super) fn set_outage(&self, reason: Option<String>) {
        self.own.write().outage = reason;
    }

    /// Returns whether the lane had no such hold before.
    pub(super) fn set_parked(&self, lane: i64, hold: Option<Hold>) -> bool {
        let parked = &mut self.own.write().parked;
        match hold {
            Some(hold) => parked.insert(lane, hold).is_none(),
            None => parked.remove(&lane).is_none(),
        }
    }

    pub(super) fn set_halted(&self, account: &str, reason: Option<String>) {
        match reason {
            Some(reason) => self.own.write().halted.insert(account.into(), reason),
            None => self.own.write().halted.remove(account),
        };
    }

    pub(super) fn set_throttled(&self, lane: i64, wait: Option<Span>) {
        let reason = |wait: Span| format!("a quota has no room for about {} min", wait.ceil_secs().div_ceil(60));
        match wait {
            Some(wait) => self.own.write().throttled.insert(lane, reason(wait)),
            None => self.own.write().throttled.remove(&lane),
        };
    }

    pub(super) fn set_stopped(&self, lane: i64, reason: Option<String>) {
        match reason {
            Some(reason) => self.own.write().stopped.insert(lane, reason),
            None => self.own.write().stopped.remove(&lane),
        };
    }
}
