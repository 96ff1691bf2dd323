//! Builds a [`Policy`] from a TOML document, with error recovery.
//!
//! Each reader records its errors and returns a best-effort value, so that the later readers still run. A policy with
//! any error is never returned.

mod accounts;
mod charges;
mod keys;
mod quotas;
mod routes;
mod settings;
mod shards;

use super::diagnostics::{Diagnostics, SourceFile};
use super::document::{Field, Node};
use super::{PRESETS, Policy, PolicyError, Side};

const TABLES: &[&str] = &[
    "preset",
    "server",
    "tls",
    "upstream",
    "auth",
    "accounts",
    "responses",
    "queue",
    "counters",
    "metrics",
    "keys",
    "quotas",
    "plans",
    "assign",
    "routes",
];

/// Parses `text`, merges it over its preset if it names one, and validates the result.
pub(super) fn policy(name: &str, text: &str, env: &dyn Fn(&str) -> Option<String>) -> Result<Policy, PolicyError> {
    let source = SourceFile { name, text };
    let diagnostics = Diagnostics::default();
    let mut document = Node::parse(text, false, &diagnostics);
    let preset_names = PRESETS.iter().map(|&(name, _)| name);
    let chosen = document.read(&diagnostics).get("preset").and_then(|field| field.one_of("preset", preset_names));
    // After a syntax error or an unknown preset, further errors would only be consequences of the first.
    if !diagnostics.is_empty() {
        return Err(diagnostics.into_error(source, source));
    }
    let (preset_name, preset_text) = chosen.map_or(("", ""), |index| PRESETS[index]);
    if chosen.is_some() {
        let overrides = std::mem::replace(&mut document, Node::parse(preset_text, true, &diagnostics));
        document.overlay(overrides, 2);
    }

    let policy = read(document.read(&diagnostics).deny_unknown_fields(TABLES), env);
    if diagnostics.is_empty() {
        return Ok(policy);
    }
    Err(diagnostics.into_error(source, SourceFile { name: &format!("preset {preset_name}"), text: preset_text }))
}

fn read(root: Field, env: &dyn Fn(&str) -> Option<String>) -> Policy {
    let auth = accounts::auth(root, env);
    let responses = settings::responses(root, auth.header.as_ref());
    let mut keys = keys::keys(root, &auth);
    let mut quotas = quotas::quotas(root, &keys, &auth);
    let plans = quotas::plans(root, &mut quotas, &keys);
    quotas::check_costs(root, &quotas);
    quotas::assign(root, &mut keys, &quotas, &plans, &auth);
    let routes::RouteTable { routes, router, status_router } = routes::routes(root, &keys, &quotas);
    shards::assign_shard_keys(&mut quotas, &routes, &keys);
    let mut queued_replies = Vec::from_iter(routes.iter().flat_map(|route| &route.queue).map(|queue| queue.reply));
    queued_replies.sort_unstable();
    queued_replies.dedup();
    Policy {
        server: settings::server(root),
        tls: settings::tls(root),
        upstream: settings::upstream(root),
        queue: settings::queue(root),
        counters: settings::counters(root),
        queued_replies,
        sender_label: settings::sender_label(root, &keys),
        auth,
        responses,
        keys,
        quotas,
        plans,
        routes,
        side: Side::Owner,
        router,
        status_router,
    }
}

/// Returns the entries of a top-level table that may be absent.
fn entries<'d>(root: Field<'d>, table: &str) -> impl Iterator<Item = Field<'d>> + use<'d> {
    root.get(table).into_iter().flat_map(Field::entries)
}

/// Checks an optional top-level table for unknown fields, and returns a function that looks up the table's fields.
fn section<'d>(root: Field<'d>, table: &str, known: &[&str]) -> impl Fn(&str) -> Option<Field<'d>> + use<'d> {
    let table = root.get(table).map(|table| table.deny_unknown_fields(known));
    move |name| table?.get(name)
}
