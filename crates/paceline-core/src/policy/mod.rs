//! Defines the policy, which describes an API's keys, quotas, plans and routes.
//!
//! A [`Policy`] exists only after its whole file has been validated, and its cross-references are resolved to indexes.

mod caller;
mod changes;
mod cost;
mod describe;
mod diagnostics;
mod document;
mod key;
mod presets;
mod read;
mod refill;
mod settings;

use std::sync::Arc;

pub use caller::Side;
use compact_str::CompactString;
pub use cost::Cost;
pub(crate) use cost::{CostSource, CostTerm};
pub use diagnostics::PolicyError;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Method};
pub(crate) use key::KeySource;
pub use key::{ACCOUNT, CLIENT_IP, Key, KeyFormat, KeyIndex};
pub use presets::{PRESETS, preset};
pub use refill::Refills;
pub use settings::{
    ALL_ACCOUNTS, ANONYMOUS, Auth, CounterSettings, ErrorFields, QueueSettings, Responses, Server, Tls, Upstream,
};

use crate::claim::LimitSet;
use crate::headers::RequestPreferences;
use crate::request::json::PointerTree;
use crate::request::router::Router;

/// A validated policy.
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
    /// The side from which the policy is interpreted.
    pub side: Side,
    /// The distinct `reply` settings of the queued routes.
    queued_replies: Vec<Option<&'static str>>,
    /// The key whose values get their own metric series, from `[metrics] sender`.
    pub sender_label: Option<KeyIndex>,
    pub(crate) router: Router,
    /// The router that maps each `status_at` path to its queued route.
    pub(crate) status_router: Router,
}

/// A named set of limits, counted for each combination of its keys' values.
#[derive(Debug)]
pub struct Quota {
    /// The keys that the quota is counted by.
    pub per: Vec<KeyIndex>,
    /// Whether a caller shares the quota's counters among all its accounts, as a limit on a phone number requires.
    pub across_accounts: bool,
    /// What a request reserves, in place of its route's `cost`.
    pub cost: Option<Cost>,
    /// The limits without a plan.
    pub base: Arc<LimitSet>,
    /// The limits under each plan that names this quota.
    pub plans: Vec<(CompactString, Arc<LimitSet>)>,
}

/// What happens to the requests that match a pattern.
#[derive(Clone, Debug)]
pub struct Route {
    /// The route's index in [`Policy::routes`].
    pub index: usize,
    /// The pattern, as the policy spells it.
    pub pattern: String,
    /// The quotas that refuse excess requests, as indexes into [`Policy::quotas`].
    pub enforce: Vec<usize>,
    /// The quotas that delay excess requests, as indexes into [`Policy::quotas`].
    pub pace: Vec<usize>,
    /// The queue settings, if the route queues its requests.
    pub queue: Option<Queueing>,
    /// The units that one request takes of a quota that has no `cost` of its own.
    pub cost: u32,
    /// Whether a request needs a credential, if the policy has `[auth]`.
    pub auth: bool,
    /// Whether sending a request twice is harmless. With `None`, the method decides.
    pub(crate) idempotent: Option<bool>,
    /// Whether a request that the upstream throttled certainly had no effect.
    pub retry_throttled: bool,
    /// The keys that the route's quotas and `ordered_by` use.
    pub(crate) keys: Vec<KeyIndex>,
    /// For each segment of the pattern, the parameter's name.
    pub(crate) parameters: Vec<Option<String>>,
    /// The quotas that have their own `cost`, which is read from each request.
    pub(crate) costed_quotas: Vec<usize>,
    /// Whether one of those costs follows the size of the body.
    counts_body_bytes: bool,
    /// The pointers to read from the JSON body, if there are any.
    pub(crate) json: Option<PointerTree>,
    /// The same route without the keys and costs that only shadow quotas use.
    pub(crate) without_shadow_keys: Option<Box<Route>>,
}

impl Route {
    /// Creates a route with no quotas and default settings.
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
            costed_quotas: Vec::new(),
            counts_body_bytes: false,
            json: None,
            without_shadow_keys: None,
        }
    }

    /// Returns whether sending a request twice is harmless.
    pub fn is_idempotent(&self, method: &Method) -> bool {
        self.idempotent.unwrap_or(is_idempotent(method))
    }

    /// Returns the urgency of a request. The default is 3, as in RFC 9218, and is less urgent on a route with `queue`.
    pub fn urgency(&self, preferences: RequestPreferences) -> u8 {
        preferences.urgency.unwrap_or(if self.queue.is_some() { RequestPreferences::QUEUED_URGENCY } else { 3 })
    }

    /// Returns whether the route queues or paces its requests.
    pub fn paces_or_queues(&self) -> bool {
        self.queue.is_some() || !self.pace.is_empty()
    }

    /// Returns whether a key or a cost is in the JSON body.
    pub fn parses_body(&self) -> bool {
        self.json.is_some()
    }

    /// Returns whether the body of a request with these `headers` must be read before the request is decided.
    pub fn needs_body(&self, headers: &HeaderMap) -> bool {
        self.parses_body() || self.counts_body_bytes && !headers.contains_key(CONTENT_LENGTH)
    }
}

/// Returns whether sending a request with `method` twice is harmless, unless its route says otherwise.
pub fn is_idempotent(method: &Method) -> bool {
    [Method::GET, Method::HEAD, Method::PUT, Method::DELETE].contains(method)
}

/// A route's `queue`.
#[derive(Clone, Debug)]
pub struct Queueing {
    /// The provider whose response format is imitated. With `None`, the reply is paceline's own 202.
    pub reply: Option<&'static str>,
    /// The path at which a message's status can be read. The path contains `{id}`.
    pub status_at: Option<String>,
    /// The ordering key. Messages with the same value of this key are sent one at a time, in order.
    pub ordered_by: Option<KeyIndex>,
}

impl Policy {
    /// Parses and validates a policy. `name` is the file name in error messages, and `env` looks up environment
    /// variables.
    pub fn parse(name: &str, text: &str, env: &dyn Fn(&str) -> Option<String>) -> Result<Self, PolicyError> {
        read::policy(name, text, env)
    }

    /// Returns the index of the key called `name`.
    pub fn key(&self, name: &str) -> Option<KeyIndex> {
        self.keys.iter().position(|key| key.name == name)
    }

    /// Returns whether any request can be queued.
    pub fn may_queue(&self) -> bool {
        self.side == Side::Caller || !self.queued_replies.is_empty()
    }

    /// Returns whether any queued route replies in the format of `provider`.
    pub fn replies_as(&self, provider: &str) -> bool {
        self.side == Side::Owner && self.queued_replies.contains(&Some(provider))
    }

    /// Returns the JSON pointers of the keys that hold a phone number.
    pub fn phone_pointers(&self) -> Vec<String> {
        let phones = self.keys.iter().filter(|key| key.format == KeyFormat::Phone);
        let pointers =
            phones.flat_map(|key| if let KeySource::Json(pointers) = &key.source { &pointers[..] } else { &[] });
        pointers.map(ToString::to_string).collect()
    }

    /// Returns the routes that are declared in `[routes]`.
    pub fn declared_routes(&self) -> &[Route] {
        &self.routes[..self.routes.len() - 2]
    }

    /// Returns the route for requests that match no declared route.
    pub fn unmatched(&self) -> &Route {
        &self.routes[self.routes.len() - 2]
    }

    /// Returns the route for CORS preflights, which needs no credential and counts nothing.
    pub fn preflight(&self) -> &Route {
        &self.routes[self.routes.len() - 1]
    }
}
