//! What is holding lanes back, for the drain to obey and for anyone to see.

use ahash::HashMap;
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
    halted: RwLock<HashMap<CompactString, String>>,
    stopped: RwLock<HashMap<i64, String>>,
}

impl Board {
    /// What is holding a lane back.
    pub fn hold(&self, lane: &Lane) -> Option<Hold> {
        if self.is_paused(lane) {
            return Some(Hold::Paused);
        }
        let stopped =
            || Some(self.stopped.read()).filter(|all| !all.is_empty())?.get(&lane.id()).cloned().map(Hold::Stopped);
        self.halted.read().get(&lane.account).cloned().map(Hold::Halted).or_else(stopped)
    }

    pub(super) fn is_paused(&self, lane: &Lane) -> bool {
        self.paused.read().iter().any(|selection| selection.covers(Some(&lane.account), Some(&lane.sender)))
    }

    pub(super) fn set_halted(&self, account: &str, reason: Option<String>) {
        match reason {
            Some(reason) => self.halted.write().insert(account.into(), reason),
            None => self.halted.write().remove(account),
        };
    }

    pub(super) fn set_stopped(&self, lane: i64, reason: Option<String>) {
        match reason {
            Some(reason) => self.stopped.write().insert(lane, reason),
            None => self.stopped.write().remove(&lane),
        };
    }
}
