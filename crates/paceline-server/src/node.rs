//! The state that all of a gateway's threads share.
//!
//! The workers, the drain, the saver and the admin listener each hold an `Arc<Node>`. Other modules add the node's
//! methods, next to the job that each method does.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use paceline_core::policy::Policy;
use paceline_engine::Engine;
use paceline_engine::identity::SingleFlight;
use paceline_queue::Queue;
use paceline_queue::drain::Verification;

use crate::metrics::{History, Metrics};
use crate::options::{Destination, Mode, PolicySource};
use crate::state::SaveRequests;
use crate::upstream::Target;

/// One running gateway's policy, engine, queue and status.
pub(crate) struct Node {
    /// The policy in force. A reload swaps the pointer, so requests read the policy without a lock.
    pub policy: ArcSwap<Policy>,
    pub source: PolicySource,
    pub mode: Mode,
    pub destination: Destination,
    /// The main listener's URL.
    pub url: String,
    /// The upstream. This field is set last, because the sandbox needs the node before the sandbox has an address.
    pub target: OnceLock<Arc<Target>>,
    pub state_folder: PathBuf,

    pub engine: Engine,
    pub saves: SaveRequests,
    pub queue: Queue,
    pub webhook_secret: Option<String>,

    /// The `auth.verify` calls under way, by account.
    pub verifications: SingleFlight<Option<Verification>>,
    /// The server that `auth.lookup` asks, if the policy names one.
    pub lookup_target: Option<Arc<Target>>,

    pub metrics: Metrics,
    pub history: parking_lot::Mutex<History>,
    /// How many client connections are open.
    pub connections: AtomicUsize,
    /// How many bytes of large bodies are buffered in memory.
    pub buffered_bytes: AtomicUsize,
    /// Whether `/readyz` asks for traffic.
    pub ready: AtomicBool,
    /// Whether the last save to the state folder failed.
    pub saving_fails: AtomicBool,
    /// The lock that lets one reload run at a time.
    pub reloading: tokio::sync::Mutex<()>,
    /// Whether the last reload was refused.
    pub reload_failed: AtomicBool,
}
