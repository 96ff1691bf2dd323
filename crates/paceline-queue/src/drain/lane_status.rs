//! Records what is holding each lane back, so that callers and operators can see why a message is still waiting.
//!
//! This is the drain's state that other threads use. Operators' pauses and reloads of the policy come in through it,
//! and the drain publishes its holds in it. Nodes that share a store exchange their holds, so that any node can answer
//! for any lane.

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
    /// An operator paused the lane or, if there is a reason, paceline did.
    Paused(Option<String>),
    /// The upstream refuses the lane's account, or the credential of some of its messages.
    Halted(String),
    /// The upstream is failing.
    Stopped(String),
    /// The policy no longer queues or paces the lane's requests.
    Unrouted(String),
    /// A quota is spent or paused for a minute or more.
    Throttled(String),
}

/// The holds on all lanes, and the signals that other threads send to the drain.
#[derive(Default)]
pub struct LaneStatus {
    /// This node's copy of the stored settings, which include the operators' pauses.
    pub settings: RwLock<Settings>,
    /// Whether the policy, when it was loaded, left stored messages without their route.
    pub has_lost_routes: AtomicBool,
    /// Whether backlogs are being moved to their accounts' new names, during which every lane counts as paused.
    pub(crate) is_moving_backlogs: AtomicBool,
    /// The lock that lets one task at a time refresh `settings`.
    pub(crate) settings_lock: Mutex<()>,
    /// Fires when an operator pauses or resumes.
    pub(crate) pauses_changed: Notify,
    /// Fires when a new policy is in force.
    pub(super) reloaded: Notify,
    /// The latest time at which a request was sent that the upstream then accepted.
    accepted_at: AtomicU64,
    /// Whether the drain needs `accepted_at`. While it does not, live requests skip the write to that shared field.
    pub(super) wants_acceptances: AtomicBool,
    /// This node's holds.
    own: RwLock<NodeHolds>,
    /// The other nodes' holds.
    elsewhere: RwLock<Vec<NodeHolds>>,
}

/// One node's reasons for holding lanes back. Nodes exchange these as JSON.
#[derive(Default, Serialize, Deserialize)]
struct NodeHolds {
    /// Why the upstream's breaker is open.
    outage: Option<String>,
    /// Why an account's breaker is open, by the account's name.
    halted: BTreeMap<CompactString, String>,
    /// Why a lane's breaker is open, by the lane's id.
    stopped: BTreeMap<i64, String>,
    /// How long a lane's quotas have no room, by the lane's id.
    throttled: BTreeMap<i64, String>,
    /// Why some of a lane's messages are parked, by the lane's id.
    parked: BTreeMap<i64, Hold>,
}

impl NodeHolds {
    /// Returns the first hold that applies, in this order: halted, parked, stopped, throttled.
    fn hold(&self, lane: &Lane, is_parked: bool) -> Option<Hold> {
        if let Some(reason) = self.halted.get(&lane.account) {
            return Some(Hold::Halted(reason.clone()));
        }
        // Computing a lane's id takes a digest, which is wasted in the usual case that no single lane is held.
        if self.parked.is_empty() && self.stopped.is_empty() && self.throttled.is_empty() {
            return self.outage.clone().map(Hold::Stopped);
        }
        let id = lane.id();
        if is_parked && let Some(hold) = self.parked.get(&id) {
            return Some(hold.clone());
        }
        if let Some(reason) = self.stopped.get(&id).or(self.outage.as_ref()) {
            return Some(Hold::Stopped(reason.clone()));
        }
        self.throttled.get(&id).cloned().map(Hold::Throttled)
    }
}

impl LaneStatus {
    /// Returns what is holding the whole lane back. With `is_parked`, a hold on the lane's parked messages counts too.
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

    /// Records that the upstream has accepted a request that was sent at or after `sent_at`.
    pub fn note_acceptance(&self, sent_at: Mono) {
        if self.wants_acceptances.load(Relaxed) {
            self.accepted_at.fetch_max(sent_at.0, Relaxed);
        }
    }

    pub(super) fn accepted_at(&self) -> Mono {
        Mono(self.accepted_at.load(Relaxed))
    }

    /// Returns this node's holds as JSON, for the other nodes.
    pub(crate) fn own_holds(&self) -> String {
        serde_json::json!(*self.own.read()).to_string()
    }

    /// Replaces the other nodes' holds with those that they have published. Unreadable entries are skipped.
    pub(crate) fn set_other_nodes_holds(&self, published: &[String]) {
        *self.elsewhere.write() = published.iter().filter_map(|text| serde_json::from_str(text).ok()).collect();
    }

    pub(super) fn is_paused(&self, lane: &Lane) -> bool {
        self.is_moving_backlogs.load(Relaxed) || self.settings.read().is_paused(Some(&lane.account), Some(&lane.sender))
    }

    pub(super) fn set_outage(&self, reason: Option<String>) {
        self.own.write().outage = reason;
    }

    /// Sets or clears the reason for which a lane's messages are parked. Returns true if the lane had no such reason.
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
