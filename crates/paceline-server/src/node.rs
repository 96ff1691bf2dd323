//! What all of a gateway's threads share.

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

pub(crate) struct Node {
    pub policy: ArcSwap<Policy>,
    pub source: PolicySource,
    pub mode: Mode,
    pub destination: Destination,
    /// The main listener's.
    pub url: String,
    /// The upstream. It is set last, because the sandbox needs the node before it has an address.
    pub target: OnceLock<Arc<Target>>,
    pub state_folder: PathBuf,

    pub engine: Engine,
    pub saves: SaveRequests,
    pub queue: Queue,
    pub webhook_secret: Option<String>,

    /// The `auth.verify` calls under way, by account.
    pub verifications: SingleFlight<Option<Verification>>,
    pub lookup_target: Option<Arc<Target>>,

    pub metrics: Metrics,
    pub history: parking_lot::Mutex<History>,
    pub connections: AtomicUsize,
    /// The bytes of large bodies in memory.
    pub buffered: AtomicUsize,
    /// Whether `/readyz` asks for traffic.
    pub ready: AtomicBool,
    pub saving_fails: AtomicBool,
    pub reloading: tokio::sync::Mutex<()>,
    pub reload_failed: AtomicBool,
}
