//! The policy: an API's keys, quotas, plans and routes, checked and ready to use.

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
    /// Each `reply` that a queued route has.
    queued_replies: Vec<Option<&'static str>>,
    /// `[metrics] sender`: the key whose values have series of their own.
    pub sender_label: Option<KeyIndex>,
    pub(crate) router: Router,
    /// Finds the queued route whose `status_at` a path is.
    pub(crate) status_router: Router,
}

/// A named set of limits, counted for each combination of its keys' values.
#[derive(Debug)]
pub struct Quota {
    /// The keys.
    pub per: Vec<KeyIndex>,
    /// Whether a caller counts it for all of its accounts together, as a limit on a phone number needs.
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
    /// The units that one request takes of a quota that has no `cost` of its own.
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
    /// The quotas whose own `cost` is read from its requests.
    pub(crate) costed_quotas: Vec<usize>,
    /// Whether one of those costs follows the size of the body.
    counts_body_bytes: bool,
    pub(crate) json: Option<PointerTree>,
    /// The same route without the keys and costs that only shadow quotas use.
    pub(crate) without_shadow_keys: Option<Box<Route>>,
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
            costed_quotas: Vec::new(),
            counts_body_bytes: false,
            json: None,
            without_shadow_keys: None,
        }
    }

    /// Whether sending a request twice is harmless.
    pub fn is_idempotent(&self, method: &Method) -> bool {
        self.idempotent.unwrap_or(is_idempotent(method))
    }

    /// The urgency of a request, which on a route with `queue` is low by default.
    pub fn urgency(&self, preferences: RequestPreferences) -> u8 {
        preferences.urgency.unwrap_or(if self.queue.is_some() { RequestPreferences::QUEUED_URGENCY } else { 3 })
    }

    /// Whether it queues or paces its requests.
    pub fn holds_back(&self) -> bool {
        self.queue.is_some() || !self.pace.is_empty()
    }

    /// Whether a key or a cost is in the JSON body.
    pub fn parses_body(&self) -> bool {
        self.json.is_some()
    }

    /// Whether the body of a request with these `headers` must be read before the request is decided.
    pub fn needs_body(&self, headers: &HeaderMap) -> bool {
        self.parses_body() || self.counts_body_bytes && !headers.contains_key(CONTENT_LENGTH)
    }
}

/// Whether sending a request with `method` twice is harmless, unless its route says otherwise.
pub fn is_idempotent(method: &Method) -> bool {
    [Method::GET, Method::HEAD, Method::PUT, Method::DELETE].contains(method)
}

/// A route's `queue`.
#[derive(Clone, Debug)]
pub struct Queueing {
    /// The provider whose shape the answer has, if it is not paceline's own 202.
    pub reply: Option<&'static str>,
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
        self.side == Side::Caller || !self.queued_replies.is_empty()
    }

    /// Whether any route answers for its queue in the shape of `provider`.
    pub fn replies_as(&self, provider: &str) -> bool {
        self.side == Side::Owner && self.queued_replies.contains(&Some(provider))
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
