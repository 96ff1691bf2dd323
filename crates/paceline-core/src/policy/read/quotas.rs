//! Reads `[quotas]`, `[plans]` and `[assign]`.

use ahash::HashSet;

use super::settings::body_match;
use super::{Field, entries};
use crate::claim::Allowance;
use crate::classify::DIGEST_PREFIX;
use crate::headers::Dialect;
use crate::limit::{Algorithm, Limit};
use crate::policy::changes::can_apply;
use crate::policy::faults::suggest;
use crate::policy::{ACCOUNT, Auth, Key, KeyIndex, Quota};

pub(super) fn quotas(root: Field, keys: &[Key], auth: &Auth, dialect: Dialect) -> Vec<Quota> {
    let mut ids = HashSet::default();
    let quota = |table: Field| {
        let name = table.only(&["per", "limits", "throttled_by", "shadow", "across_accounts"]).identifier();
        let mut per = Vec::new();
        for item in table.require("per", "[\"client_ip\"]").into_iter().flat_map(Field::items) {
            match item.one_of("key", keys.iter().map(|key| key.name.as_str())) {
                Some(key) if per.contains(&key) => item.fail("this key is listed twice"),
                Some(ACCOUNT) if auth.header.is_none() => {
                    item.fail("`account` needs a credential to read; add `[auth] header = \"X-API-Key\"`")
                }
                key => key.map(|key| per.push(key)),
            };
        }
        let mut base = allowance(table.require("limits", "[{ rate = \"100/min\" }]"), name, &per, keys, dialect);
        if !ids.insert(base.id) && name == table.name() {
            table.fail_name::<()>("this name has the same digest as another quota's; rename it");
        }
        base.shadow = table.get("shadow").and_then(Field::boolean).unwrap_or(false);
        base.throttled_by = table.get("throttled_by").and_then(|field| {
            let pause = field.only(&["json", "values", "pause"]).get("pause").and_then(Field::span);
            Some((body_match(field)?, pause.unwrap_or_default()))
        });
        let across_accounts = table.get("across_accounts").and_then(|field| match field.boolean()? {
            true if !per.contains(&ACCOUNT) => field.fail("this needs `account` in `per`"),
            flag => Some(flag),
        });
        Quota { per, across_accounts: across_accounts.unwrap_or(false), base: base.into(), plans: Vec::new() }
    };
    entries(root, "quotas").map(quota).collect()
}

fn allowance(list: Option<Field>, name: &str, per: &[KeyIndex], keys: &[Key], dialect: Dialect) -> Allowance {
    let per: Vec<&str> = per.iter().map(|&key| keys[key].name.as_str()).collect();
    let limits = list.into_iter().flat_map(Field::items).filter_map(limit).collect();
    Allowance::new(name, &per, limits, dialect).unwrap_or_else(|fault| {
        list.and_then(|list| list.fail::<()>(fault.to_string()));
        Allowance::new(name, &per, Vec::new(), dialect).expect("there are no limits to be wrong")
    })
}

fn limit(table: Field) -> Option<Limit> {
    table.only(&["rate", "algorithm", "burst", "in_flight"]);
    if let Some(in_flight) = table.get("in_flight") {
        if ["rate", "algorithm", "burst"].iter().any(|name| table.get(name).is_some()) {
            return table.fail("`in_flight` is a limit of its own; write `{ rate = … }, { in_flight = … }`");
        }
        return in_flight.count().map(Limit::in_flight);
    }
    let algorithms = [Algorithm::TokenBucket, Algorithm::FixedWindow, Algorithm::SlidingWindow].map(|a| (a.name(), a));
    let algorithm = table.get("algorithm").map(|field| field.choice(&algorithms));
    let burst = table.get("burst").and_then(Field::count);
    let rate = table.require("rate", "\"100/min\"")?;
    let mut limit = rate.code()?.parse::<Limit>().map_or_else(|fault| rate.fail(fault.to_string()), Some)?;
    limit = limit.with_algorithm(algorithm.unwrap_or(Some(Algorithm::TokenBucket))?);
    limit = burst.map_or(limit, |burst| limit.with_burst(burst));
    limit.validate().map_or_else(|fault| table.fail(fault.to_string()), |()| Some(limit))
}

pub(super) fn plans(root: Field, quotas: &mut [Quota], keys: &[Key], dialect: Dialect) -> Vec<String> {
    let plan = |table: Field| {
        let name = table.identifier();
        for list in table.entries() {
            let Some(index) = list.name_among("quota", quotas.iter().map(|q| q.base.name.as_str())) else { continue };
            let Quota { per, base, plans, .. } = &mut quotas[index];
            let limits = allowance(Some(list), &base.name, per, keys, dialect);
            plans.push((
                name.into(),
                Allowance { shadow: base.shadow, throttled_by: base.throttled_by.clone(), ..limits }.into(),
            ));
        }
        name.into()
    };
    entries(root, "plans").map(plan).collect()
}

pub(super) fn assign(root: Field, keys: &mut [Key], quotas: &[Quota], plans: &[String], auth: &Auth) {
    let accounts: HashSet<&str> = auth.accounts.values().map(|name| name.as_str()).collect();
    for table in entries(root, "assign") {
        let Some(index) = table.name_among("key", keys.iter().map(|key| key.name.as_str())) else { continue };
        let has_effect: Vec<bool> = plans.iter().map(|plan| can_apply(plan, index, quotas)).collect();
        let key = &mut keys[index];
        for entry in table.entries() {
            let Some(plan) = entry.one_of("plan", plans.iter().map(String::as_str)) else { continue };
            let (value, plan_name) = (key.canonical(entry.name()), &plans[plan]);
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
