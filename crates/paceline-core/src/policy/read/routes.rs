//! Reads `[routes]`, builds the routers, and works out which keys and costs each route needs from a request.

use super::quotas::check_that_cost_fits;
use super::{Field, entries};
use crate::policy::presets::QUEUED_REPLIES;
use crate::policy::{CostSource, Key, KeySource, Queueing, Quota, Route};
use crate::request::router::{Pattern, Router};

/// The most quotas in one list. `enforce` and `pace` together must fit in the 32 bits of `Decision::shadowed`.
const MAX_QUOTAS: usize = 16;

/// The routes, and the routers that map a request to an index in `routes`.
pub(super) struct RouteTable {
    pub routes: Vec<Route>,
    pub router: Router,
    pub status_router: Router,
}

pub(super) fn routes(root: Field, keys: &[Key], quotas: &[Quota]) -> RouteTable {
    let mut routes = Vec::<Route>::new();
    let mut router = Router::default();
    let mut status_router = Router::default();
    for table in entries(root, "routes") {
        let mut route = route(table, routes.len(), keys, quotas);
        match Pattern::parse(table.name()) {
            Ok(pattern) => {
                route.parameters = pattern.parameters();
                resolve_inputs(table, &mut route, keys, quotas);
                if let Some(other) = router.insert(&pattern, route.index) {
                    let other = &routes[other].pattern;
                    table.fail_name::<()>(format!("this matches the same requests as `{other}`; merge the two"));
                }
            }
            Err(message) => {
                table.fail_name::<()>(message);
            }
        }
        if let Some(path) = route.queue.as_ref().and_then(|queue| queue.status_at.as_deref()) {
            status_router.insert(&status_pattern(path).expect("checked when it was read"), route.index);
        }
        routes.push(route);
    }
    routes.push(Route::uncounted(routes.len(), "unmatched", true));
    routes.push(Route::uncounted(routes.len(), "preflight", false));
    RouteTable { routes, router, status_router }
}

fn route(table: Field, index: usize, keys: &[Key], quotas: &[Quota]) -> Route {
    table.deny_unknown_fields(&["enforce", "pace", "queue", "cost", "auth", "idempotent", "retry_throttled"]);
    let flag = |name| table.get(name).and_then(Field::boolean);
    let route = Route {
        enforce: quota_list(table.get("enforce"), quotas),
        pace: quota_list(table.get("pace"), quotas),
        queue: table.get("queue").map(|queue| queueing(queue, keys)),
        cost: table.get("cost").and_then(route_cost).unwrap_or(1),
        idempotent: flag("idempotent"),
        retry_throttled: flag("retry_throttled").unwrap_or(true),
        ..Route::uncounted(index, table.name(), flag("auth").unwrap_or(true))
    };
    if let Some(field) = table.get("cost") {
        let listed = route.enforce.iter().chain(&route.pace).map(|&quota| &quotas[quota]);
        for quota in listed.filter(|quota| quota.cost.is_none()) {
            check_that_cost_fits(field, route.cost, quota);
        }
    }
    route
}

fn quota_list(list: Option<Field>, quotas: &[Quota]) -> Vec<usize> {
    let mut listed = Vec::new();
    for item in list.into_iter().flat_map(Field::items) {
        let Some(quota) = item.one_of("quota", quotas.iter().map(|quota| quota.base.name.as_str())) else { continue };
        if listed.contains(&quota) {
            item.fail::<()>("this quota is listed twice; `cost = 2` charges double");
        } else if listed.len() == MAX_QUOTAS {
            item.fail::<()>(format!("a list has at most {MAX_QUOTAS} quotas"));
        } else {
            listed.push(quota);
        }
    }
    listed
}

fn queueing(table: Field, keys: &[Key]) -> Queueing {
    table.deny_unknown_fields(&["reply", "status_at", "ordered_by"]);
    let providers = QUEUED_REPLIES.iter().map(|&provider| (provider, Some(provider)));
    let replies = Vec::from_iter([("accepted", None)].into_iter().chain(providers));
    let path = |text: &str| status_pattern(text).map(|_| text.trim().to_owned());
    Queueing {
        reply: table.get("reply").and_then(|field| field.choice(&replies)).flatten(),
        status_at: table.get("status_at").and_then(|field| field.parsed("a path such as \"/messages/{id}\"", path)),
        ordered_by: table.get("ordered_by").and_then(|field| field.one_of("key", keys.iter().map(|k| k.name.as_str()))),
    }
}

/// Parses a `status_at` path, which must have `{id}` as its only parameter, and no wildcard.
fn status_pattern(path: &str) -> Option<Pattern> {
    let pattern = Pattern::parse(&format!("GET {path}")).ok()?;
    (pattern.parameters().iter().flatten().eq(["id"]) && !path.contains('*')).then_some(pattern)
}

/// Works out which keys and costs a request on `route` must give.
fn resolve_inputs(table: Field, route: &mut Route, keys: &[Key], quotas: &[Quota]) {
    let all = with_inputs(route, keys, quotas, true);
    let without_shadow = with_inputs(route, keys, quotas, false);
    let asks_less = without_shadow.keys != all.keys || without_shadow.costed_quotas != all.costed_quotas;
    *route = Route { without_shadow_keys: asks_less.then(|| without_shadow.into()), ..all };
    for key in route.keys.iter().map(|&index| &keys[index]).filter(|key| !key.optional) {
        if let KeySource::Path(name) = &key.source
            && !route.parameters.iter().flatten().any(|parameter| parameter == name)
        {
            table.fail_name::<()>(format!("the key `{}` needs `{{{name}}}` in this route's path", key.name));
        }
    }
}

/// Returns a copy of `route` with the keys, costs and JSON pointers that its quotas need.
fn with_inputs(route: &Route, keys: &[Key], quotas: &[Quota], includes_shadow_quotas: bool) -> Route {
    let listed = route
        .enforce
        .iter()
        .chain(&route.pace)
        .copied()
        .filter(|&quota| includes_shadow_quotas || !quotas[quota].base.shadow);
    let quota_keys = listed.clone().flat_map(|quota| quotas[quota].per.iter().copied());
    let used = quota_keys.chain(route.queue.as_ref().and_then(|queue| queue.ordered_by)).collect();
    let costed_quotas = listed.filter(|&quota| quotas[quota].cost.is_some()).collect();
    let mut route = Route { keys: used, costed_quotas, ..route.clone() };
    route.keys.sort_unstable();
    route.keys.dedup();
    for &index in &route.keys {
        if let KeySource::Json(pointers) = &keys[index].source {
            route.json.get_or_insert_default().add_key(index, pointers);
        }
    }
    for term in route.costed_quotas.iter().flat_map(|&quota| &quotas[quota].cost).flat_map(|cost| &cost.0) {
        match &term.source {
            CostSource::Json(pointer) | CostSource::Length(pointer) => {
                route.json.get_or_insert_default().add(pointer);
            }
            CostSource::BodyBytes(_) => route.counts_body_bytes = true,
            CostSource::Fixed(_) | CostSource::Header(_) => {}
        }
    }
    route
}

fn route_cost(field: Field) -> Option<u32> {
    if field.is_table() {
        return field.fail("a route's `cost` is a number; a cost that is read from the request belongs on the quota");
    }
    field.positive_integer()
}
