//! This module imitates Meta's throughput ceiling, with a token bucket for each phone number.
//!
//! The buckets are separate from the gateway's counters, so the sandbox throttles a gateway that sends too fast.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use compact_str::CompactString;
use paceline_core::claim::{Claim, LimitSet, Owner, Part};
use paceline_core::limit::Limit;
use paceline_core::request::phone;
use paceline_engine::Clock;
use paceline_engine::store::Counters;
use parking_lot::Mutex;

use crate::node::Node;

/// The messages a second that a number may send, unless it has one of the plans below.
const DEFAULT_CEILING: u32 = 80;
pub(super) const HIGH_THROUGHPUT_CEILING: u32 = 1_000;
const COEXISTENCE_CEILING: u32 = 20;

const MAX_NUMBERS: usize = 5_000_000;
const MAX_UPGRADED: usize = 100_000;

pub(super) struct NumberLimiter {
    node: Arc<Node>,
    counters: Counters,
    /// The limit set for each ceiling, which all numbers with that ceiling share.
    by_ceiling: Mutex<HashMap<u32, Arc<LimitSet>>>,
    upgraded: Mutex<HashSet<CompactString>>,
}

impl NumberLimiter {
    pub fn new(node: Arc<Node>) -> Self {
        Self {
            node,
            counters: Counters::new(MAX_NUMBERS, Clock::default()),
            by_ceiling: Mutex::default(),
            upgraded: Mutex::default(),
        }
    }

    /// Gives a number the high-throughput ceiling. Returns false if `sender` is no phone number, or too many are
    /// upgraded.
    pub fn upgrade(&self, sender: &str) -> bool {
        let Some(number) = phone(sender) else { return false };
        let mut upgraded = self.upgraded.lock();
        if upgraded.len() >= MAX_UPGRADED {
            return false;
        }
        upgraded.insert(number);
        true
    }

    pub fn is_upgraded(&self, sender: &str) -> bool {
        phone(sender).is_some_and(|sender| self.upgraded.lock().contains(&sender))
    }

    /// Takes one token from the sender's bucket. Returns false if the bucket is empty.
    pub fn try_acquire(&self, sender: &str) -> bool {
        let ceiling = self.ceiling(sender);
        let sender = phone(sender).unwrap_or_else(|| sender.into());
        let limits = || LimitSet::keyed(None, vec![Limit::token_bucket(ceiling, Duration::from_secs(1))]);
        let mut by_ceiling = self.by_ceiling.lock();
        let limits = by_ceiling.entry(ceiling).or_insert_with(|| limits().expect("a valid limit").into());
        !self.counters.take(&Claim::single(Owner::named("", true), Part::new(limits, sender, 1))).decision.refused
    }

    /// Returns a sender's ceiling. A plan that the gateway has for the sender is honoured as if Meta had granted it.
    fn ceiling(&self, sender: &str) -> u32 {
        if self.is_upgraded(sender) {
            return HIGH_THROUGHPUT_CEILING;
        }
        let policy = self.node.policy.load();
        let plans = self.node.engine.plans.read();
        match policy.key("sender").and_then(|key| policy.plan(key, &policy.keys[key].canonical(sender), &plans)) {
            Some(("high_throughput", _)) => HIGH_THROUGHPUT_CEILING,
            Some(("coexistence", _)) => COEXISTENCE_CEILING,
            _ => DEFAULT_CEILING,
        }
    }
}
