//! What all of a gateway's threads share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use arc_swap::ArcSwap;
use http::StatusCode;
use paceline::engine::{Counters, Enforcer, Turns};
use paceline::{Clock, Policy};
use paceline_core::schedule::Bounds;
use paceline_queue::Queue;

use crate::pipeline::Flights;

pub(crate) struct Node {
    pub policy: ArcSwap<Policy>,
    pub enforcer: Enforcer,
    pub turns: Turns,
    pub queue: Queue,
    pub webhook_secret: Option<String>,
    /// The `auth.verify` calls under way, by account.
    pub verifications: Flights<Option<StatusCode>>,
    /// Whether `/readyz` asks for traffic.
    pub ready: AtomicBool,
    pub connections: AtomicUsize,
}

impl Node {
    pub fn new(policy: Policy, queue: Queue, webhook_secret: Option<String>) -> Arc<Self> {
        Arc::new(Self {
            enforcer: Enforcer::new(Counters::new(policy.server.max_keys, Clock::default())),
            turns: Turns::new(Bounds::of(&policy)),
            policy: ArcSwap::from_pointee(policy),
            queue,
            webhook_secret,
            verifications: Flights::default(),
            ready: false.into(),
            connections: 0.into(),
        })
    }
}
