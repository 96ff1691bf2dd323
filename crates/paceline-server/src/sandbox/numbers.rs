//! Meta's ceiling on each phone number, as the sandbox keeps it.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use paceline::{Limit, Limiter};
use paceline_core::classify::phone;
use parking_lot::Mutex;

use crate::node::Node;

const USUAL_CEILING: u32 = 80;

pub(super) struct Numbers {
    node: Arc<Node>,
    by_ceiling: Mutex<HashMap<u32, Limiter>>,
}

impl Numbers {
    pub fn new(node: Arc<Node>) -> Self {
        Self { node, by_ceiling: Mutex::default() }
    }

    pub fn admits(&self, sender: &str) -> bool {
        let (ceiling, sender) = (self.ceiling(sender), phone(sender).unwrap_or_else(|| sender.into()));
        let limiter = || Limiter::builder().limit(Limit::token_bucket(ceiling, Duration::from_secs(1))).build();
        let mut limiters = self.by_ceiling.lock();
        limiters.entry(ceiling).or_insert_with(|| limiter().expect("a valid limit")).check(&sender).is_admitted()
    }

    /// A sender's plan is taken at its word, as if Meta had given it.
    fn ceiling(&self, sender: &str) -> u32 {
        let (policy, plans) = (self.node.policy.load(), self.node.enforcer.plans.read());
        match policy.key("sender").and_then(|key| policy.plan(key, &policy.keys[key].canonical(sender), &plans)) {
            Some(("high_throughput", _)) => 1_000,
            Some(("coexistence", _)) => 20,
            _ => USUAL_CEILING,
        }
    }
}
