//! Describes a policy in plain words, for `paceline check`.

use std::fmt::{self, Display, Formatter};

use super::{Policy, Quota, Route};
use crate::answer::TrueCost;
use crate::claim::LimitSet;

/// Lists each route with its limits, and then any unused quotas and the authentication in force.
impl Display for Policy {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for route in self.declared_routes() {
            self.describe_route(f, route)?;
        }
        let mut used = vec![false; self.quotas.len()];
        for &quota in self.routes.iter().flat_map(|route| route.enforce.iter().chain(&route.pace)) {
            used[quota] = true;
        }
        for (quota, _) in self.quotas.iter().zip(used).filter(|(_, used)| !used) {
            writeln!(f, "No route uses the quota {}.", quota.base.name)?;
        }
        if !self.router.matches_everything() {
            writeln!(f, "A request that matches no route is forwarded uncounted.")?;
        }
        match (&self.auth.header, self.auth.accounts.len()) {
            (None, _) => write!(f, "No credential is needed."),
            (Some(header), 0) if self.auth.lookup.is_some() => {
                write!(f, "auth.lookup says whose each key in {header} is.")
            }
            (Some(header), 0) => write!(f, "Each key in {header} is an account, and the upstream checks it."),
            (Some(header), keys) => write!(f, "Only the {keys} listed keys are accepted in {header}."),
        }
    }
}

impl Policy {
    fn describe_route(&self, f: &mut Formatter<'_>, route: &Route) -> fmt::Result {
        writeln!(f, "{}", route.pattern)?;
        for &quota in &route.enforce {
            let quota = &self.quotas[quota];
            self.describe_quota(f, if quota.base.shadow { "only reports over" } else { "refuses over" }, quota)?;
        }
        if let Some(queue) = &route.queue {
            let order = queue.ordered_by.map(|key| format!(", in order for each {}", self.keys[key].name));
            writeln!(f, "  queues what it accepts{}", order.unwrap_or_default())?;
        }
        for &quota in &route.pace {
            self.describe_quota(f, "paces at", &self.quotas[quota])?;
        }
        if route.enforce.is_empty() && route.pace.is_empty() {
            writeln!(f, "  has no limit")?;
        }
        if route.cost > 1 {
            writeln!(f, "  costs {} units a request", route.cost)?;
        }
        if !route.auth {
            writeln!(f, "  needs no credential")?;
        }
        writeln!(f)
    }

    fn describe_quota(&self, f: &mut Formatter<'_>, verb: &str, quota: &Quota) -> fmt::Result {
        let keys: Vec<&str> = quota.per.iter().map(|&key| self.keys[key].name.as_str()).collect();
        let subject = if keys.is_empty() { "everyone together".into() } else { format!("each {}", keys.join(" + ")) };
        let subject =
            if quota.across_accounts { subject + ", with a caller's accounts counted as one" } else { subject };
        let name = &quota.base.name;
        match (quota.base.limits.is_empty(), &quota.base.throttled_by) {
            (true, Some(_)) => writeln!(f, "  pauses when the upstream says so, for {subject} [{name}]")?,
            (true, None) => writeln!(f, "  sets no limit for {subject} [{name}]")?,
            (false, _) => writeln!(f, "  {verb} {}, for {subject} [{name}]", limits(&quota.base))?,
        }
        describe_charge(f, quota)?;
        for (plan, limit_set) in &quota.plans {
            writeln!(f, "    on the plan {plan}: {}", limits(limit_set))?;
        }
        Ok(())
    }
}

fn describe_charge(f: &mut Formatter<'_>, quota: &Quota) -> fmt::Result {
    if let Some(cost) = &quota.cost {
        writeln!(f, "    a request costs {cost}")?;
    }
    let Some(rule) = &quota.base.settle_rule else { return Ok(()) };
    match &rule.true_cost {
        Some(TrueCost::Json(pointers)) => {
            writeln!(f, "    it is settled at {} of the answer", pointers.join(" plus "))?
        }
        Some(TrueCost::Header(name)) => writeln!(f, "    it is settled at the answer's header {name}")?,
        None => {}
    }
    if let Some(count) = &rule.count {
        writeln!(f, "    it counts only if the answer has {count}")?;
    }
    Ok(())
}

fn limits(limit_set: &LimitSet) -> String {
    let each: Vec<String> = limit_set.limits.iter().map(ToString::to_string).collect();
    if each.is_empty() { "no limit".into() } else { each.join(" and ") }
}
