//! The settings that come from the command line and the environment. Unlike the policy, they are fixed for a process.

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
    /// Whether to reload the policy when its file changes.
    pub watch: bool,
    /// How requests are treated.
    pub mode: Mode,
    /// Where requests go.
    pub destination: Destination,
    /// The main listener's address.
    pub listen: SocketAddr,
    /// The admin listener's address.
    pub admin: Option<SocketAddr>,
    /// The token that requests to the admin listener must carry.
    pub admin_token: Option<String>,
    /// The secret that seals the queue, in place of the secret in the state folder.
    pub secret: Option<Secret>,
    /// The secret that the provider signs its webhooks with.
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
    /// Whether to count and report, but forward every request at once.
    pub shadow: bool,
    /// Whether to forward nothing, and only tell another proxy which requests to admit.
    pub decide: bool,
    /// Whether to log a line for each request.
    pub access_log: bool,
}

impl Mode {
    /// Checks that the policy can be enforced in this mode. The error is ready to print.
    pub fn allows(&self, policy: &Policy) -> Result<(), String> {
        if !self.decide {
            return Ok(());
        }
        let obstacles = policy.forward_auth_errors();
        let errors: Vec<String> =
            obstacles.iter().map(|obstacle| format!("error: with --decide, {obstacle}")).collect();
        if errors.is_empty() { Ok(()) } else { Err(errors.join("\n")) }
    }
}

/// Where requests go.
#[derive(Clone, Debug)]
pub enum Destination {
    /// A real server.
    Url(Uri),
    /// The built-in mock of the upstream.
    Sandbox,
    /// Nowhere, as with `--decide`.
    Nowhere,
}

impl Destination {
    /// What [`Destination::name`] calls the sandbox.
    pub const SANDBOX: &str = "the sandbox";

    /// Returns the upstream's host, or a description if there is no real upstream.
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
    /// No policy: the limits are learned from the upstream's responses.
    Learned,
}

impl PolicySource {
    /// Reads the policy as it is now.
    pub fn load(&self) -> Result<Policy, LoadError> {
        match self {
            Self::File(path) => {
                let policy = paceline_engine::load_policy(path);
                // Parsing takes many times the file's size in memory, which the allocator would otherwise keep.
                mimalloc::collect(true);
                policy
            }
            Self::Learned => Ok(Policy::learning()),
            Self::Preset(name) => Ok(paceline_engine::parse_policy(&format!("preset = {name:?}"))?),
        }
    }
}
