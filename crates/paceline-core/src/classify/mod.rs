//! Classifies a request under a policy: finds its route, reads its keys and costs, and resolves its plans.
//!
//! The result is a [`Classified`] request, from which the claims to enforce and to pace are built.

mod client_ip;
mod cost;
mod credential;
mod identity;
mod values;

use std::net::IpAddr;
use std::sync::Arc;

use compact_str::{CompactString, CompactStringExt};
pub use credential::Account;
use http::header::{ACCESS_CONTROL_REQUEST_METHOD, CONTENT_ENCODING, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, Method};
use smallvec::SmallVec;

use crate::claim::{Claim, KEY_SEPARATOR, LimitSet, Owner, Part};
use crate::headers::Advertised;
use crate::limit::Limit;
use crate::plans::{PlanSource, Plans};
use crate::policy::{ACCOUNT, ALL_ACCOUNTS, CLIENT_IP, KeyIndex, Policy, Queueing, Quota, Route, Side};
use crate::problem::{Problem, ProblemKind};
use crate::request::path;

/// The parts of a request that keys are read from.
#[derive(Clone, Copy, Debug)]
pub struct RequestParts<'r> {
    /// The request's head, with the path that the upstream will see.
    pub head: &'r Parts,
    /// The body, if it is fully buffered. The caller must buffer the body if the route [needs it](Route::needs_body).
    pub body: Option<&'r [u8]>,
    /// The account that sent the request.
    pub account: &'r Account,
    /// The address of the connection's peer.
    pub peer: Option<IpAddr>,
}

/// A request, reduced to what the policy cares about.
#[derive(Clone, Debug)]
pub struct Classified<'p> {
    /// The policy that classified the request.
    pub policy: &'p Policy,
    /// The request's route.
    pub route: &'p Route,
    /// The owner whose key budget pays for the request's counters.
    pub owner: Owner,
    /// The values of the route's keys. An absent optional key has none.
    pub values: SmallVec<[(KeyIndex, CompactString); 3]>,
    /// The index of each quota that has its own `cost`, with the request's cost for that quota.
    pub costs: Vec<(usize, u32)>,
}

/// Rejects a request whose `Content-Encoding` is anything but `identity`.
fn refuse_compressed(head: &Parts) -> Result<(), Problem<'static>> {
    if head.headers.get_all(CONTENT_ENCODING).iter().any(|name| !name.as_bytes().eq_ignore_ascii_case(b"identity")) {
        return Err(Problem::new(ProblemKind::UnsupportedEncoding, "This route cannot take a compressed body."));
    }
    Ok(())
}

/// Returns the 413 for a body that is needed but was too large to buffer.
fn body_too_large(policy: &Policy) -> Problem<'static> {
    Problem::new(ProblemKind::TooLarge, format!("This route takes a body of at most {} bytes.", policy.server.max_body))
}

impl Policy {
    /// Returns the route of a request. A CORS preflight always gets the preflight route.
    pub fn route(&self, method: &Method, path: &str, headers: &HeaderMap) -> Result<&Route, Problem<'static>> {
        let found = self.router.find(method, path)?;
        if method == Method::OPTIONS
            && headers.contains_key(ORIGIN)
            && headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
        {
            return Ok(self.preflight());
        }
        Ok(found.map_or(self.unmatched(), |index| &self.routes[index]))
    }

    /// If the request asks for a queued message's status, returns the route's queue settings and the message id.
    pub fn status_route(&self, method: &Method, path: &str) -> Option<(&Queueing, CompactString)> {
        if method != Method::GET {
            return None;
        }
        let index = self.status_router.find(method, path).ok().flatten()?;
        let queueing = self.routes[index].queue.as_ref()?;
        let pattern = queueing.status_at.as_ref()?;
        let position = pattern.split('/').filter(|text| !text.is_empty()).position(|text| text == "{id}")?;
        let segments = path::Segments::of(path).ok()?;
        Some((queueing, CompactString::from_utf8_lossy(segments.get(position)?)))
    }

    /// Returns the route of a stored request, whose path was validated on arrival.
    pub fn route_of_stored(&self, method: &Method, path: &str) -> &Route {
        self.router.find(method, path).ok().flatten().map_or(self.unmatched(), |index| &self.routes[index])
    }

    /// Classifies a stored request under the current policy. If the policy has gained a required key since, all stored
    /// requests share the empty value of that key.
    pub fn reclassify(
        &self,
        method: &Method,
        path: &str,
        account: &str,
        keys: &[(CompactString, CompactString)],
        costs: &[(CompactString, u32)],
    ) -> Classified<'_> {
        let route = self.route_of_stored(method, path);
        let value = |&index: &KeyIndex| match keys.iter().find(|(name, _)| *name == self.keys[index].name) {
            _ if index == ACCOUNT => Some((index, account.into())),
            Some((_, value)) => Some((index, value.clone())),
            None => (!self.keys[index].optional).then(|| (index, CompactString::default())),
        };
        let cost = |&index: &usize| {
            let quota = &self.quotas[index];
            let stored = costs.iter().find(|(name, _)| *name == quota.base.name).map(|&(_, units)| units);
            Some((index, stored.unwrap_or(quota.cost.as_ref()?.assumed())))
        };
        Classified {
            policy: self,
            route,
            costs: route.costed_quotas.iter().filter_map(cost).collect(),
            owner: Owner::named(account, true),
            values: route.keys.iter().filter_map(value).collect(),
        }
    }

    /// Returns the quota that sets a route's rate, which is the first quota in its `pace` that has limits.
    pub fn rate_quota(&self, route: &Route) -> Option<&Quota> {
        route.pace.iter().map(|&quota| &self.quotas[quota]).find(|quota| !quota.base.limits.is_empty())
    }

    /// Returns the body for parsing. Fails if the body is compressed, or if `body` is `None` because it was too large
    /// to buffer.
    pub fn readable_body<'b, B: ?Sized>(&self, head: &Parts, body: Option<&'b B>) -> Result<&'b B, Problem<'static>> {
        refuse_compressed(head)?;
        body.ok_or_else(|| body_too_large(self))
    }

    /// Reads the route's keys and costs from a request. If reading fails, it is retried without the keys and costs that
    /// only shadow quotas use, because a shadow quota must never cause a refusal.
    pub fn classify<'p>(
        &'p self,
        route: &'p Route,
        request_parts: RequestParts,
    ) -> Result<Classified<'p>, Problem<'static>> {
        self.classify_strictly(route, request_parts).or_else(|problem| match &route.without_shadow_keys {
            Some(route) => self.classify_strictly(route, request_parts),
            None => Err(problem),
        })
    }

    /// Reads the route's keys and costs, and fails if any is invalid or a required one is missing.
    fn classify_strictly<'p>(
        &'p self,
        route: &'p Route,
        request_parts: RequestParts,
    ) -> Result<Classified<'p>, Problem<'static>> {
        let mut values = SmallVec::new();
        let in_body = match &route.json {
            Some(json) => Some(json.read(self.readable_body(request_parts.head, request_parts.body)?)?),
            None => None,
        };
        for &index in &route.keys {
            let key = &self.keys[index];
            match key.read(self, route, &request_parts, || in_body.as_ref()?.value(index))? {
                Some(value) => values.push((index, value)),
                None if key.optional => {}
                None => {
                    return Err(Problem::new(ProblemKind::KeyMissing, format!("The request needs {}.", key.source)));
                }
            }
        }
        let mut classified =
            Classified { policy: self, route, owner: request_parts.account.owner, values, costs: Vec::new() };
        for &index in &route.costed_quotas {
            let quota = &self.quotas[index];
            // A quota whose optional key is absent does not apply, and so asks nothing of the request.
            if let Some(cost) = &quota.cost
                && classified.counter_key(quota).is_some()
            {
                classified.costs.push((index, cost.read(self, &request_parts, in_body.as_ref())?));
            }
        }
        if request_parts.account.is_anonymous()
            && let Some(address) = classified.value(CLIENT_IP)
        {
            classified.owner = Owner::named(address, true);
        }
        Ok(classified)
    }

    /// Returns the plan of one value of a key, and the plan's source. A source of `None` stands for `[assign]`.
    pub fn plan<'a>(&'a self, key: KeyIndex, value: &str, plans: &'a Plans) -> Option<(&'a str, Option<PlanSource>)> {
        let key = &self.keys[key];
        let given = |source| plans.get(source, &key.name, value).map(|plan| (plan, Some(source)));
        let assigned = || key.assigned.get(value).map(|plan| (plan.as_str(), None));
        given(PlanSource::Operator).or_else(assigned).or_else(|| given(PlanSource::Upstream))
    }

    /// Returns the limit set of `quota` under the plans of the key values that `value` supplies. If the plans of
    /// several keys name the quota, the last key in `per` wins.
    pub fn limit_set<'q, 'v>(
        &self,
        quota: &'q Quota,
        value: impl Fn(KeyIndex) -> Option<&'v str>,
        plans: &Plans,
    ) -> &'q Arc<LimitSet> {
        if quota.plans.is_empty() {
            return &quota.base;
        }
        let under_plan = quota.per.iter().rev().find_map(|&key| {
            let (plan, _) = self.plan(key, value(key)?, plans)?;
            quota.plans.iter().find(|(name, _)| name == plan)
        });
        under_plan.map_or(&quota.base, |(_, limit_set)| limit_set)
    }

    /// Returns the [limit set](Self::limit_set) for the counter whose key is `joined`.
    pub fn limit_set_of_counter<'q>(&self, quota: &'q Quota, joined: &str, plans: &Plans) -> &'q Arc<LimitSet> {
        let value = |key| joined.split(KEY_SEPARATOR).nth(quota.per.iter().position(|&own| own == key)?);
        self.limit_set(quota, value, plans)
    }
}

impl<'p> Classified<'p> {
    /// Returns the value of one key.
    pub fn value(&self, key: KeyIndex) -> Option<&str> {
        self.values.iter().find(|(index, _)| *index == key).map(|(_, value)| value.as_str())
    }

    /// Returns the account's name, if the route counts by it.
    pub fn account(&self) -> Option<&str> {
        self.value(ACCOUNT)
    }

    /// Returns the sender, which consists of the values of the rate quota's keys other than the account.
    pub fn sender(&self) -> CompactString {
        let keys = self.policy.rate_quota(self.route).into_iter().flat_map(|quota| &quota.per);
        keys.filter(|&&key| key != ACCOUNT).filter_map(|&key| self.value(key)).join_compact(" ")
    }

    /// Builds the claim on `quotas`, which is the route's `enforce` or `pace` list.
    pub fn claim(&self, quotas: &[usize], plans: &Plans) -> Claim<'p> {
        let mut parts = SmallVec::new();
        for &index in quotas {
            let quota = &self.policy.quotas[index];
            if let (Some(key), Some(cost)) = (self.counter_key(quota), self.cost(index)) {
                parts.push(Part::new(self.policy.limit_set(quota, |key| self.value(key), plans), key, cost));
            }
        }
        Claim { owner: self.owner, parts }
    }

    /// Returns the request's cost for a quota, or `None` for a shadow quota whose cost could not be read.
    fn cost(&self, quota: usize) -> Option<u32> {
        match self.policy.quotas[quota].cost {
            Some(_) => self.costs.iter().find(|(index, _)| *index == quota).map(|&(_, units)| units),
            None => Some(self.route.cost),
        }
    }

    /// Infers a change of plan from a limit that the upstream advertises. Returns the key and the new plan, where a
    /// plan of `None` means the base limits.
    pub fn plan_advertised(&self, claim: &Claim, advertised: &Advertised) -> Option<(KeyIndex, Option<&'p str>)> {
        let has_limit = |limit_set: &LimitSet| {
            let is_advertised =
                |limit: &Limit| limit.quantity == advertised.quantity && Some(limit.period) == advertised.window;
            limit_set.limits.iter().any(is_advertised)
        };
        // If the advertised scope names a quota in the claim, only that quota is a candidate. Otherwise all are.
        let is_named = |part: &&Part| Some(part.limit_set.name.as_str()) == advertised.scope.as_deref();
        let candidates =
            || claim.parts.iter().filter(|part| is_named(part) || !claim.parts.iter().any(|part| is_named(&part)));
        if candidates().any(|part| has_limit(part.limit_set)) {
            return None;
        }
        candidates().find_map(|part| {
            let mut paced = self.route.pace.iter().map(|&index| &self.policy.quotas[index]);
            let quota = paced.find(|quota| quota.base.id == part.limit_set.id)?;
            let plans = quota.plans.iter().map(|(name, limit_set)| (Some(name.as_str()), limit_set));
            let (plan, _) =
                [(None, &quota.base)].into_iter().chain(plans).find(|(_, limit_set)| has_limit(limit_set))?;
            Some((*quota.per.last()?, plan))
        })
    }

    /// Joins the values of the quota's keys. Returns `None` if an optional key is absent.
    pub fn counter_key(&self, quota: &Quota) -> Option<CompactString> {
        let mut joined = CompactString::default();
        for (position, &key) in quota.per.iter().enumerate() {
            if position > 0 {
                joined.push(KEY_SEPARATOR);
            }
            let is_shared = key == ACCOUNT && quota.across_accounts && self.policy.side == Side::Caller;
            joined.push_str(if is_shared { ALL_ACCOUNTS } else { self.value(key)? });
        }
        Some(joined)
    }
}
