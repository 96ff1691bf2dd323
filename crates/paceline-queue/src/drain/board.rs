//! What is holding lanes back, for the drain to obey and for anyone to see.

use std::collections::BTreeMap;

use compact_str::CompactString;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Notify};

use crate::message::{Lane, Selection};

/// Why a lane's messages are not going.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "state", content = "reason", rename_all = "snake_case")]
pub enum Hold {
    /// An operator paused it.
    Paused,
    /// The upstream refuses its account.
    Halted(String),
    /// The upstream is failing.
    Stopped(String),
}

/// The holds on lanes.
#[derive(Default)]
pub struct Board {
    /// What operators have paused.
    pub paused: RwLock<Vec<Selection>>,
    pub(crate) changing: Mutex<()>,
    pub(crate) changed: Notify,
    own: RwLock<Faults>,
    /// Those of the other nodes.
    elsewhere: RwLock<Vec<Faults>>,
}

/// The reasons, by account and by lane. Nodes tell each other these as JSON.
#[derive(Default, Serialize, Deserialize)]
struct Faults {
    halted: BTreeMap<CompactString, String>,
    stopped: BTreeMap<i64, String>,
}

impl Faults {
    fn hold(&self, lane: &Lane) -> Option<Hold> {
        let stopped = || Some(&self.stopped).filter(|all| !all.is_empty())?.get(&lane.id()).cloned().map(Hold::Stopped);
        self.halted.get(&lane.account).cloned().map(Hold::Halted).or_else(stopped)
    }
}

impl Board {
    /// What is holding a lane back.
    pub fn hold(&self, lane: &Lane) -> Option<Hold> {
        if self.is_paused(lane) {
            return Some(Hold::Paused);
        }
        self.own.read().hold(lane).or_else(|| self.elsewhere.read().iter().find_map(|faults| faults.hold(lane)))
    }

    pub(crate) fn own_holds(&self) -> String {
        serde_json::json!(*self.own.read()).to_string()
    }

    pub(crate) fn set_elsewhere(&self, told: &[String]) {
        *self.elsewhere.write() = told.iter().filter_map(|text| serde_json::from_str(text).ok()).collect();
    }

    pub(super) fn is_paused(&self, lane: &Lane) -> bool {
        self.paused.read().iter().any(|selection| selection.covers(Some(&lane.account), Some(&lane.sender)))
    }

    pub(super) fn set_halted(&self, account: &str, reason: Option<String>) {
        match reason {
            Some(reason) => self.own.write().halted.insert(account.into(), reason),
            None => self.own.write().halted.remove(account),
        };
    }

    pub(super) fn set_stopped(&self, lane: i64, reason: Option<String>) {
        match reason {
            Some(reason) => self.own.write().stopped.insert(lane, reason),
            None => self.own.write().stopped.remove(&lane),
        };
    }
}
