//! Meta's ceiling on each phone number, as the sandbox keeps it.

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

const DEFAULT_CEILING: u32 = 80;
const MAX_NUMBERS: usize = 5_000_000;
const MAX_UPGRADED: usize = 100_000;

pub(super) struct NumberLimiter {
    node: Arc<Node>,
    counters: Counters,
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

    /// Returns false if it is no phone number, or too many have been upgraded.
    pub fn upgrade(&self, sender: &str) -> bool {
        let mut upgraded = self.upgraded.lock();
        phone(sender).filter(|_| upgraded.len() < MAX_UPGRADED).map(|sender| upgraded.insert(sender)).is_some()
    }

    pub fn is_upgraded(&self, sender: &str) -> bool {
        phone(sender).is_some_and(|sender| self.upgraded.lock().contains(&sender))
    }

    pub fn try_acquire(&self, sender: &str) -> bool {
        let (ceiling, sender) = (self.ceiling(sender), phone(sender).unwrap_or_else(|| sender.into()));
        let limits = || LimitSet::keyed(None, vec![Limit::token_bucket(ceiling, Duration::from_secs(1))]);
        let mut by_ceiling = self.by_ceiling.lock();
        let limits = by_ceiling.entry(ceiling).or_insert_with(|| limits().expect("a valid limit").into());
        !self.counters.take(&Claim::single(Owner::named("", true), Part::new(limits, sender, 1))).decision.refused
    }

    /// A sender's plan is taken at its word, as if Meta had given it.
    fn ceiling(&self, sender: &str) -> u32 {
        let (policy, plans) = (self.node.policy.load(), self.node.engine.plans.read());
        match policy.key("sender").and_then(|key| policy.plan(key, &policy.keys[key].canonical(sender), &plans)) {
            _ if self.is_upgraded(sender) => 1_000,
            Some(("high_throughput", _)) => 1_000,
            Some(("coexistence", _)) => 20,
            _ => DEFAULT_CEILING,
        }
    }
}
