//! What the command line decides.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use http::Uri;
use paceline_core::policy::Policy;
use paceline_engine::LoadError;
use paceline_queue::Secret;
pub use paceline_queue::store::postgres::Url as QueueUrl;

/// How to run a gateway.
pub struct Options {
    /// Where the policy is reloaded from.
    pub source: PolicySource,
    /// Whether to reload when its file changes.
    pub watch: bool,
    /// How requests are treated.
    pub mode: Mode,
    /// Where requests go.
    pub destination: Destination,
    /// The main listener's address.
    pub listen: SocketAddr,
    /// The admin listener's address.
    pub admin: Option<SocketAddr>,
    /// What the admin listener asks for.
    pub admin_token: Option<String>,
    /// What seals the queue, in place of a secret in the state folder.
    pub secret: Option<Secret>,
    /// What the provider signs its webhooks with.
    pub webhook_secret: Option<String>,
    /// The state folder.
    pub state: PathBuf,
    /// The URL of the Redis that keeps the counters, if they are shared.
    pub counters: Option<String>,
    /// The PostgreSQL that keeps the queue, if it is shared.
    pub queue: Option<QueueUrl>,
    /// Whether the queue has been restored, and so must not drain until an operator resumes it.
    pub paused: bool,
    /// How many threads serve requests.
    pub threads: usize,
    /// How long to keep serving after `/readyz` begins to fail.
    pub drain_delay: Duration,
}

/// How requests are treated.
#[derive(Clone, Copy, Debug, Default)]
pub struct Mode {
    /// Count and report, but forward everything at once.
    pub shadow: bool,
    /// Forward nothing, and answer another proxy's questions.
    pub decide: bool,
    /// Log a line for each request.
    pub access_log: bool,
}

impl Mode {
    /// Whether the policy can be kept in this mode. The error is ready to print.
    pub fn allows(&self, policy: &Policy) -> Result<(), String> {
        let obstacles = if self.decide { policy.obstacles_to_deciding() } else { Vec::new() };
        obstacles
            .iter()
            .map(|obstacle| format!("error: with --decide, {obstacle}"))
            .reduce(|all, next| all + "\n" + &next)
            .map_or(Ok(()), Err)
    }
}

/// Where requests go.
#[derive(Clone, Debug)]
pub enum Destination {
    /// A real server.
    Url(Uri),
    /// The built-in stand-in.
    Sandbox,
    /// Nowhere, as with `--decide`.
    Nowhere,
}

impl Destination {
    /// What [`Destination::name`] calls the sandbox.
    pub const SANDBOX: &str = "the sandbox";

    /// The upstream's host, or what stands in for one.
    pub fn name(&self) -> &str {
        match self {
            Self::Url(url) => url.host().unwrap_or_default(),
            Self::Sandbox => Self::SANDBOX,
            Self::Nowhere => "nowhere",
        }
    }
}

/// Where a policy comes from.
#[derive(Clone, Debug)]
pub enum PolicySource {
    /// A file.
    File(PathBuf),
    /// A preset, unchanged.
    Preset(String),
    /// None: the limits are learned from the responses.
    Learned,
}

impl PolicySource {
    /// Reads the policy as it is now.
    pub fn load(&self) -> Result<Policy, LoadError> {
        match self {
            // Parsing takes many times a file's size, which the allocator would keep until this thread needs more.
            Self::File(path) => (paceline_engine::load_policy(path), mimalloc::collect(true)).0,
            Self::Learned => Ok(Policy::learning()),
            Self::Preset(name) => Ok(paceline_engine::parse_policy(&format!("preset = {name:?}"))?),
        }
    }
}
