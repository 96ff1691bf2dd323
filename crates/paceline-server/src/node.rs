//! What all of a gateway's threads share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use arc_swap::ArcSwap;
use paceline::engine::{Counters, Enforcer, Turns};
use paceline::{Clock, Policy};
use paceline_core::schedule::Bounds;

pub(crate) struct Node {
    pub policy: ArcSwap<Policy>,
    pub enforcer: Enforcer,
    pub turns: Turns,
    /// Whether `/readyz` asks for traffic.
    pub ready: AtomicBool,
    pub connections: AtomicUsize,
}

impl Node {
    pub fn new(policy: Policy) -> Arc<Self> {
        Arc::new(Self {
            enforcer: Enforcer::new(Counters::new(policy.server.max_keys, Clock::default())),
            turns: Turns::new(Bounds::of(&policy)),
            policy: ArcSwap::from_pointee(policy),
            ready: false.into(),
            connections: 0.into(),
        })
    }
}
