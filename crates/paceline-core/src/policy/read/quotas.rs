//! Reads `[quotas]`, the `[plans]` that override their limits, and the `[assign]` table that gives plans to key values.

use ahash::HashSet;

use super::{Field, charges, entries};
use crate::claim::LimitSet;
use crate::limit::{Algorithm, Limit};
use crate::policy::changes::can_apply;
use crate::policy::diagnostics::suggest;
use crate::policy::{ACCOUNT, Auth, Key, KeyIndex, Quota};
use crate::request::DIGEST_PREFIX;

const QUOTA_FIELDS: &[&str] =
    &["per", "limits", "throttled_by", "shadow", "across_accounts", "cost", "settle", "count"];

pub(super) fn quotas(root: Field, keys: &[Key], auth: &Auth) -> Vec<Quota> {
    let mut ids = HashSet::default();
    let mut quotas = Vec::new();
    for table in entries(root, "quotas") {
        let name = table.deny_unknown_fields(QUOTA_FIELDS).identifier();
        let per = per_keys(table, keys, auth);
        let mut base = limit_set(table.require("limits", "[{ rate = \"100/min\" }]"), name, &per, keys);
        if !ids.insert(base.id) && name == table.name() {
            table.fail_name::<()>("this name has the same digest as another quota's; rename it");
        }
        base.shadow = table.get("shadow").and_then(Field::boolean).unwrap_or(false);
        base.throttled_by = table.get("throttled_by").map(|field| charges::error_match(field, &["pause"]));
        base.settle_rule = charges::settle_rule(table);
        let cost = table.get("cost").map(charges::cost);
        let across_accounts = table.get("across_accounts").and_then(|field| {
            let is_set = field.boolean()?;
            if is_set && !per.contains(&ACCOUNT) { field.fail("this needs `account` in `per`") } else { Some(is_set) }
        });
        let across_accounts = across_accounts.unwrap_or(false);
        quotas.push(Quota { per, across_accounts, cost, base: base.into(), plans: Vec::new() });
    }
    quotas
}

/// Reads a quota's `per`, which lists the keys that the quota is counted by.
fn per_keys(table: Field, keys: &[Key], auth: &Auth) -> Vec<KeyIndex> {
    let mut per = Vec::new();
    for item in table.require("per", "[\"client_ip\"]").into_iter().flat_map(Field::items) {
        let Some(key) = item.one_of("key", keys.iter().map(|key| key.name.as_str())) else { continue };
        if per.contains(&key) {
            item.fail::<()>("this key is listed twice");
        } else if key == ACCOUNT && auth.header.is_none() {
            item.fail::<()>("`account` needs a credential to read; add `[auth] header = \"X-API-Key\"`");
        } else {
            per.push(key);
        }
    }
    per
}

/// Records an error at `field` if `cost` exceeds the burst of any of the quota's limits, under any plan.
pub(super) fn check_that_cost_fits(field: Field, cost: u32, quota: &Quota) {
    let plans = quota.plans.iter().map(|(plan, limit_set)| (format!(" under the plan `{plan}`"), limit_set));
    for (under, limit_set) in [(String::new(), &quota.base)].into_iter().chain(plans) {
        if let Some(limit) = limit_set.limits.iter().find(|limit| limit.burst() < cost) {
            let name = &limit_set.name;
            field.fail::<()>(format!("this can never fit `{name}`{under}: {limit}; lower the cost or raise the limit"));
        }
    }
}

/// Checks the quotas' own costs, once their plans are known.
pub(super) fn check_costs(root: Field, quotas: &[Quota]) {
    for (table, quota) in entries(root, "quotas").zip(quotas) {
        if let (Some(field), Some(cost)) = (table.get("cost"), &quota.cost) {
            check_that_cost_fits(field, cost.assumed(), quota);
        }
    }
}

/// Reads a list of limits. If the list is invalid, records the error and returns an empty limit set.
fn limit_set(list: Option<Field>, name: &str, per: &[KeyIndex], keys: &[Key]) -> LimitSet {
    let per: Vec<&str> = per.iter().map(|&key| keys[key].name.as_str()).collect();
    let limits = list.into_iter().flat_map(Field::items).filter_map(limit).collect();
    LimitSet::new(name, &per, limits).unwrap_or_else(|error| {
        if let Some(list) = list {
            list.fail::<()>(error.to_string());
        }
        LimitSet::new(name, &per, Vec::new()).expect("there are no limits to be wrong")
    })
}

fn limit(table: Field) -> Option<Limit> {
    table.deny_unknown_fields(&["rate", "algorithm", "burst", "in_flight"]);
    if let Some(in_flight) = table.get("in_flight") {
        if ["rate", "algorithm", "burst"].iter().any(|name| table.get(name).is_some()) {
            return table.fail("`in_flight` is a limit of its own; write `{ rate = … }, { in_flight = … }`");
        }
        return in_flight.positive_integer().map(Limit::in_flight);
    }
    let algorithms = [Algorithm::TokenBucket, Algorithm::FixedWindow, Algorithm::SlidingWindow].map(|a| (a.name(), a));
    let algorithm = table.get("algorithm").map_or(Some(Algorithm::TokenBucket), |field| field.choice(&algorithms));
    let burst = table.get("burst").and_then(Field::positive_integer);
    let rate = table.require("rate", "\"100/min\"")?;
    let mut limit = match rate.text_or_integer()?.parse::<Limit>() {
        Ok(limit) => limit,
        Err(error) => return rate.fail(error.to_string()),
    };
    limit = limit.with_algorithm(algorithm?);
    if let Some(burst) = burst {
        limit = limit.with_burst(burst);
    }
    match limit.validate() {
        Ok(()) => Some(limit),
        Err(error) => table.fail(error.to_string()),
    }
}

/// Adds each plan's limit sets to the quotas that the plan names. Returns the names of the plans.
pub(super) fn plans(root: Field, quotas: &mut [Quota], keys: &[Key]) -> Vec<String> {
    let mut names = Vec::new();
    for table in entries(root, "plans") {
        let name = table.identifier();
        for list in table.entries() {
            let Some(index) = list.name_among("quota", quotas.iter().map(|q| q.base.name.as_str())) else { continue };
            let Quota { per, base, plans, .. } = &mut quotas[index];
            let limits = limit_set(Some(list), &base.name, per, keys);
            let under_plan = LimitSet {
                shadow: base.shadow,
                throttled_by: base.throttled_by.clone(),
                settle_rule: base.settle_rule.clone(),
                ..limits
            };
            plans.push((name.into(), under_plan.into()));
        }
        names.push(name.into());
    }
    names
}

/// Reads `[assign]` into each key's `assigned` map.
pub(super) fn assign(root: Field, keys: &mut [Key], quotas: &[Quota], plans: &[String], auth: &Auth) {
    let accounts: HashSet<&str> = auth.accounts.values().map(|name| name.as_str()).collect();
    for table in entries(root, "assign") {
        let Some(index) = table.name_among("key", keys.iter().map(|key| key.name.as_str())) else { continue };
        let has_effect: Vec<bool> = plans.iter().map(|plan| can_apply(plan, index, quotas)).collect();
        let key = &mut keys[index];
        for entry in table.entries() {
            let Some(plan) = entry.one_of("plan", plans.iter().map(String::as_str)) else { continue };
            let value = key.canonical(entry.name());
            let plan_name = &plans[plan];
            let is_account = auth.lookup.is_some()
                || accounts.contains(&*value)
                || accounts.is_empty() && value.starts_with(DIGEST_PREFIX);
            if index == ACCOUNT && !is_account {
                entry.fail_name::<()>(format!("unknown account `{value}`; {}", suggest(&value, accounts.clone())));
            } else if !has_effect[plan] {
                entry.fail::<()>(format!("no quota of `{plan_name}` has `{}` in its `per`", key.name));
            } else if key.assigned.insert(value, plan_name.into()).is_some_and(|other| other != plan_name) {
                entry.fail_name::<()>("this value already has another plan, under another spelling");
            }
        }
    }
}
