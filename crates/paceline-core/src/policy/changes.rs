//! Detects the effects of a reload or of a mode that an operator might not expect, such as counters that restart or
//! settings that cannot take effect.

use super::{CLIENT_IP, Policy, Quota};
use crate::limit::{Algorithm, Limit};

/// Iterates over a quota's base limits and its limits under every plan.
fn all_limits(quota: &Quota) -> impl Iterator<Item = &Limit> {
    [&quota.base]
        .into_iter()
        .chain(quota.plans.iter().map(|(_, limit_set)| limit_set))
        .flat_map(|limit_set| &limit_set.limits)
}

impl Policy {
    /// Returns the warnings for replacing `old` with this policy: counters that restart, and settings that need a
    /// restart.
    pub fn warnings_after(&self, old: &Self) -> Vec<String> {
        let old_quotas: ahash::HashMap<&str, &Quota> =
            old.quotas.iter().map(|quota| (quota.base.name.as_str(), quota)).collect();
        let mut warnings = Vec::new();
        for quota in &self.quotas {
            let Some(&before) = old_quotas.get(quota.base.name.as_str()) else { continue };
            let is_new = |limit: &&Limit| {
                quota.base.id != before.base.id || !all_limits(before).any(|old| old.shares_counter_with(limit))
            };
            for limit in all_limits(quota).filter(is_new) {
                warnings.push(format!("the counter of {limit} in {} starts afresh", quota.base.name));
            }
        }
        let upstream_changed = self.upstream.url != old.upstream.url
            || self.upstream.provider_url != old.upstream.provider_url
            || self.upstream.ca_file != old.upstream.ca_file
            || self.upstream.http2 != old.upstream.http2;
        if self.tls != old.tls || upstream_changed {
            warnings.push("[tls], and the upstream's url, ca_file and http2, change only at a restart".into());
        }
        if self.counters != old.counters {
            warnings.push("[counters] changes only at a restart".into());
        }
        warnings
    }

    /// Returns the quotas whose shard key differs from that in `old`. In a cluster, their counters restart from zero.
    pub fn resharded_since<'p>(&'p self, old: &Self) -> impl Iterator<Item = &'p str> + use<'p> {
        let before: ahash::HashMap<_, _> = old.quotas.iter().map(|old| (old.base.id, old.base.shard_key)).collect();
        let has_moved =
            move |quota: &&Quota| before.get(&quota.base.id).is_some_and(|key| *key != quota.base.shard_key);
        self.quotas.iter().filter(has_moved).map(|quota| quota.base.name.as_str())
    }

    /// Returns the reasons why the policy cannot serve another proxy's forward-auth requests. Such a request has no
    /// body, and paceline sees neither the upstream's answer nor the end of the request.
    pub fn forward_auth_errors(&self) -> Vec<String> {
        let mut obstacles = Vec::new();
        for route in self.declared_routes() {
            let mut limits = route.enforce.iter().flat_map(|&quota| all_limits(&self.quotas[quota]));
            let obstacle = if route.parses_body() {
                "has a key or a cost in the body, which the asking proxy does not send"
            } else if route.counts_body_bytes {
                "counts the bytes of the body, which the asking proxy does not send"
            } else if route.enforce.iter().any(|&quota| self.quotas[quota].base.settle_rule.is_some()) {
                "has a quota with `settle` or `count`, and the upstream's answer is never seen"
            } else if route.paces_or_queues() {
                "paces or queues, which takes forwarding"
            } else if limits.any(|limit| limit.algorithm() == Algorithm::InFlight) {
                "limits requests in flight, whose end is never seen"
            } else if route.keys.contains(&CLIENT_IP) && self.server.trusted_proxies.is_empty() {
                "counts by client_ip, so list the asking proxy in [server] trusted_proxies"
            } else {
                continue;
            };
            obstacles.push(format!("the route `{}` {obstacle}", route.pattern));
        }
        obstacles
    }

    /// Returns whether assigning `plan` to a value of `key` would take effect.
    pub fn plan_applies_to(&self, plan: &str, key: super::KeyIndex) -> bool {
        can_apply(plan, key, &self.quotas)
    }
}

/// Returns whether `plan` changes a quota that is counted by `key`. An empty plan means the base limits, and so applies
/// to any key.
pub(super) fn can_apply(plan: &str, key: super::KeyIndex, quotas: &[Quota]) -> bool {
    let mut changed = quotas.iter().filter(|quota| quota.plans.iter().any(|(name, _)| name == plan)).peekable();
    changed.peek().is_none() || changed.any(|quota| quota.per.contains(&key))
}
