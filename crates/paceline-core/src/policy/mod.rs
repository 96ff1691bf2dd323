//! The policy: an API's keys, quotas, plans and routes, checked and ready to use.

mod caller;
mod changes;
mod describe;
mod document;
mod faults;
mod presets;
mod read;
mod settings;

use std::sync::Arc;

use ahash::HashMap;
pub use caller::Side;
use compact_str::CompactString;
pub use faults::PolicyError;
use http::{HeaderName, Method};
pub use presets::{PRESETS, preset};
pub use settings::{Auth, BodyMatch, CounterSettings, QueueSettings, Responses, Server, Tls, Upstream};

use crate::claim::Allowance;
use crate::classify::{JsonKeys, Pointer, Router};

/// A checked policy.
#[derive(Debug)]
pub struct Policy {
    /// `[server]`.
    pub server: Server,
    /// `[tls]`.
    pub tls: Option<Tls>,
    /// `[upstream]`.
    pub upstream: Upstream,
    /// `[auth]` and `[accounts]`.
    pub auth: Auth,
    /// `[responses]`.
    pub responses: Responses,
    /// `[queue]`.
    pub queue: QueueSettings,
    /// `[counters]`.
    pub counters: CounterSettings,
    /// The built-in keys, then `[keys]`.
    pub keys: Vec<Key>,
    /// `[quotas]`.
    pub quotas: Vec<Quota>,
    /// The names in `[plans]`.
    pub plans: Vec<String>,
    /// `[routes]`, then the two routes that count nothing: for unmatched requests, and for CORS preflights.
    pub routes: Vec<Route>,
    /// Whose side it is read from.
    pub side: Side,
    has_queued_routes: bool,
    has_ycloud_routes: bool,
    pub(crate) router: Router,
    /// Finds the queued route whose `status_at` a path is.
    pub(crate) status_router: Router,
}

/// A key's place in [`Policy::keys`].
pub type KeyIndex = usize;
/// The built-in key `account`.
pub const ACCOUNT: KeyIndex = 0;
/// The built-in key `client_ip`.
pub const CLIENT_IP: KeyIndex = 1;

/// A value that requests are counted by.
#[derive(Debug)]
pub struct Key {
    /// Its name.
    pub name: String,
    pub(crate) source: KeySource,
    /// How its values are made comparable.
    pub format: KeyFormat,
    pub(crate) optional: bool,
    /// Plan names by value, from `[assign]`.
    pub(crate) assigned: HashMap<CompactString, CompactString>,
}

#[derive(Debug)]
pub(crate) enum KeySource {
    Account,
    ClientIp,
    Header(HeaderName),
    Query(String),
    Path(String),
    Json(Vec<Pointer>),
}

/// How a key's values are made comparable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyFormat {
    /// As it is.
    Text,
    /// A phone number in any common spelling.
    Phone,
    /// A credential, of which only a digest is kept.
    Secret,
}

/// A named set of limits, counted for each combination of its keys' values.
#[derive(Debug)]
pub struct Quota {
    /// The keys.
    pub per: Vec<KeyIndex>,
    /// Whether a caller counts it for all of its accounts together, as a limit on a phone number needs.
    pub across_accounts: bool,
    /// The limits without a plan.
    pub base: Arc<Allowance>,
    /// The limits under each plan that names this quota.
    pub plans: Vec<(CompactString, Arc<Allowance>)>,
}

/// What happens to the requests that match a pattern.
#[derive(Clone, Debug)]
pub struct Route {
    /// Its place in [`Policy::routes`].
    pub index: usize,
    /// The pattern, as the policy spells it.
    pub pattern: String,
    /// The quotas that refuse, as places in [`Policy::quotas`].
    pub enforce: Vec<usize>,
    /// The quotas that hold back.
    pub pace: Vec<usize>,
    /// How its requests are queued.
    pub queue: Option<Queueing>,
    /// The units that one request takes.
    pub cost: u32,
    /// Whether a credential is needed, where the policy has any.
    pub auth: bool,
    /// Whether sending a request twice is harmless, if the method is not to decide.
    pub(crate) idempotent: Option<bool>,
    /// Whether a request that the upstream throttled certainly had no effect.
    pub retry_throttled: bool,
    /// The keys that its quotas use.
    pub(crate) keys: Vec<KeyIndex>,
    /// For each segment of the pattern, the parameter's name.
    pub(crate) parameters: Vec<Option<String>>,
    pub(crate) json: Option<JsonKeys>,
    /// The same route without the keys that only shadow quotas use.
    without_shadow_keys: Option<Box<Route>>,
}

impl Route {
    fn uncounted(index: usize, pattern: &str, auth: bool) -> Self {
        Self {
            index,
            pattern: pattern.into(),
            enforce: Vec::new(),
            pace: Vec::new(),
            queue: None,
            cost: 1,
            auth,
            idempotent: None,
            retry_throttled: true,
            keys: Vec::new(),
            parameters: Vec::new(),
            json: None,
            without_shadow_keys: None,
        }
    }

    /// Whether sending a request twice is harmless.
    pub fn is_idempotent(&self, method: &Method) -> bool {
        self.idempotent.unwrap_or(crate::judge::is_idempotent(method))
    }

    /// Whether it queues or paces its requests.
    pub fn holds_back(&self) -> bool {
        self.queue.is_some() || !self.pace.is_empty()
    }

    /// Reads a request's keys. Where it cannot give those that only shadow quotas use, it goes on without them.
    #[inline]
    pub fn or_without_shadow_keys<'r, T, E>(&'r self, read: impl Fn(&'r Self) -> Result<T, E>) -> Result<T, E> {
        read(self).or_else(|problem| self.without_shadow_keys.as_deref().map_or(Err(problem), read))
    }

    /// Whether a key is in the body, so that it must be read before the request is decided.
    pub fn reads_body(&self) -> bool {
        self.json.is_some()
    }
}

/// A route's `queue`.
#[derive(Clone, Debug)]
pub struct Queueing {
    /// Whether the answer has YCloud's shape.
    pub ycloud_reply: bool,
    /// The path at which a message is shown, with `{id}` in it.
    pub status_at: Option<String>,
    /// The key whose equal values go one at a time.
    pub ordered_by: Option<KeyIndex>,
}

impl Policy {
    /// Reads a policy. `name` is what errors call the text, and `env` looks up environment variables.
    pub fn parse(name: &str, text: &str, env: &dyn Fn(&str) -> Option<String>) -> Result<Self, PolicyError> {
        read::policy(name, text, env)
    }

    /// The key called `name`.
    pub fn key(&self, name: &str) -> Option<KeyIndex> {
        self.keys.iter().position(|key| key.name == name)
    }

    /// Whether any request can be queued.
    pub fn may_queue(&self) -> bool {
        self.side == Side::Caller || self.has_queued_routes
    }

    /// Whether any route answers in YCloud's shape.
    pub fn has_ycloud_replies(&self) -> bool {
        self.side == Side::Owner && self.has_ycloud_routes
    }

    /// The JSON pointers of the keys that hold a phone number.
    pub fn phone_pointers(&self) -> Vec<String> {
        let phones = self.keys.iter().filter(|key| key.format == KeyFormat::Phone);
        let pointers =
            phones.flat_map(|key| if let KeySource::Json(pointers) = &key.source { &pointers[..] } else { &[] });
        pointers.map(ToString::to_string).collect()
    }

    /// The routes that the policy spells out.
    pub fn declared_routes(&self) -> &[Route] {
        &self.routes[..self.routes.len() - 2]
    }

    /// The route of requests that match no other.
    pub fn unmatched(&self) -> &Route {
        &self.routes[self.routes.len() - 2]
    }

    /// The route that needs no credential and counts nothing.
    pub fn preflight(&self) -> &Route {
        &self.routes[self.routes.len() - 1]
    }
}
