//! Reads the tables of plain settings, and holds their defaults.

use std::net::IpAddr;

use http::header::AUTHORIZATION;
use http::{HeaderName, HeaderValue};
use ipnet::IpNet;

use super::charges::error_match;
use super::keys::pointers;
use super::{Field, section};
use crate::claim::is_name;
use crate::headers::Dialect;
use crate::policy::presets::ERROR_TEMPLATES;
use crate::policy::{CounterSettings, ErrorFields, Key, KeyIndex, QueueSettings, Responses, Server, Tls, Upstream};
use crate::problem::ErrorStyle;
use crate::time::Span;

pub(super) fn server(root: Field) -> Server {
    let known = [
        "max_body",
        "max_buffered",
        "max_keys",
        "max_connections",
        "client_timeout",
        "shutdown_timeout",
        "trusted_proxies",
    ];
    let get = section(root, "server", &known);
    let network = |text: &str| text.parse().ok().or_else(|| text.parse::<IpAddr>().ok().map(IpNet::from));
    let max_body = get("max_body").and_then(Field::size).unwrap_or(1 << 20);
    Server {
        max_body,
        max_buffered: get("max_buffered").and_then(Field::size).unwrap_or(512 << 20).max(max_body),
        max_keys: get("max_keys").and_then(Field::positive_integer).unwrap_or(5_000_000) as usize,
        max_connections: get("max_connections").and_then(Field::positive_integer).unwrap_or(50_000) as usize,
        // Load balancers keep idle connections for 60 s. This default is longer, so that the balancer closes first.
        client_timeout: get("client_timeout").and_then(Field::duration).unwrap_or(Span::secs(75)),
        // This default is shorter than the 30 s after which Kubernetes kills a pod.
        shutdown_timeout: get("shutdown_timeout").and_then(Field::duration).unwrap_or(Span::secs(25)),
        trusted_proxies: (get("trusted_proxies").into_iter().flat_map(Field::items))
            .filter_map(|item| item.parsed("addresses or networks such as \"10.0.0.0/8\"", network))
            .collect(),
    }
}

pub(super) fn tls(root: Field) -> Option<Tls> {
    let table = root.get("tls")?.deny_unknown_fields(&["cert", "key"]);
    let path = |name| table.require(name, &format!("\"{name}.pem\""))?.text();
    // Both fields are read before either `?`, so that both errors are reported.
    let cert = path("cert");
    let key = path("key");
    Some(Tls { cert: cert?.into(), key: key?.into() })
}

pub(super) fn upstream(root: Field) -> Upstream {
    #[rustfmt::skip]
    let get = section(root, "upstream", &[
        "url", "provider_url", "ca_file", "http2", "timeout", "connect_timeout", "idle_timeout",
        "max_in_flight", "max_held", "max_held_bytes", "max_wait", "max_attempts", "max_pause", "halt_on",
        "error_fields", "idempotency",
    ]);
    let url = |field: Field| field.parsed(Upstream::URL_SYNTAX, Upstream::parse_url);
    let idempotency = [("paceline", false), ("upstream", true)];
    Upstream {
        url: get("url").and_then(url),
        provider_url: get("provider_url").and_then(url),
        ca_file: get("ca_file").and_then(Field::text).map(Into::into),
        http2: get("http2").and_then(Field::boolean).unwrap_or(false),
        timeout: get("timeout").and_then(Field::duration).unwrap_or(Span::secs(60)),
        connect_timeout: get("connect_timeout").and_then(Field::duration).unwrap_or(Span::secs(5)),
        // Node and Apache close idle connections after 5 s. This default is shorter, because a request that is written
        // just as the upstream closes has an unknown outcome.
        idle_timeout: get("idle_timeout").and_then(Field::duration).unwrap_or(Span::secs(4)),
        max_in_flight: get("max_in_flight").and_then(Field::positive_integer).unwrap_or(4_096),
        max_held: get("max_held").and_then(Field::positive_integer).unwrap_or(10_000) as usize,
        max_held_bytes: get("max_held_bytes").and_then(Field::size).unwrap_or(256 << 20),
        max_wait: get("max_wait").and_then(Field::duration),
        max_attempts: get("max_attempts").and_then(|field| field.number(1..=100)).unwrap_or(5),
        max_pause: get("max_pause").and_then(Field::duration).unwrap_or(Span::secs(6 * 3_600)),
        halt_on: get("halt_on").map(|field| error_match(field, &[])),
        error_fields: get("error_fields").map(error_fields).unwrap_or_default(),
        honours_idempotency: get("idempotency").and_then(|field| field.choice(&idempotency)).unwrap_or(false),
    }
}

fn error_fields(table: Field) -> ErrorFields {
    table.deny_unknown_fields(&["code", "subcode", "request_id"]);
    let default = ErrorFields::default();
    ErrorFields {
        code: table.get("code").map_or(default.code, pointers),
        subcode: table.get("subcode").map_or(default.subcode, pointers),
        request_id: table.get("request_id").map_or(default.request_id, pointers),
    }
}

fn error_style(field: Field) -> Option<ErrorStyle> {
    let templates = ERROR_TEMPLATES.iter().map(|&(name, text)| (name, Some(text)));
    let styles = Vec::from_iter([("problem", None)].into_iter().chain(templates));
    let template = |text| ErrorStyle::Template(toml::from_str(text).expect("a test loads each template"));
    Some(field.choice(&styles)?.map_or(ErrorStyle::Problem, template))
}

pub(super) fn sender_label(root: Field, keys: &[Key]) -> Option<KeyIndex> {
    section(root, "metrics", &["sender"])("sender")?.one_of("key", keys.iter().map(|key| key.name.as_str()))
}

pub(super) fn responses(root: Field, credential: Option<&HeaderName>) -> Responses {
    let get = section(root, "responses", &["headers", "errors", "request_id"]);
    let default = Responses::default();
    let dialects =
        [("draft-06", Dialect::Draft06), ("draft-10", Dialect::Draft10), ("x-ratelimit", Dialect::XRateLimit)];
    Responses {
        headers: get("headers").and_then(|field| field.choice(&dialects)).unwrap_or(default.headers),
        errors: get("errors").and_then(error_style).unwrap_or(default.errors),
        request_id: get("request_id").and_then(header_name).unwrap_or(default.request_id),
        challenge: credential.map_or(default.challenge, challenge),
    }
}

/// Builds the `WWW-Authenticate` value. The scheme is never `Basic`, which would make a browser prompt for a password.
fn challenge(credential: &HeaderName) -> HeaderValue {
    let text = if credential == AUTHORIZATION {
        r#"Bearer realm="api""#.into()
    } else {
        format!(r#"APIKey header="{credential}""#)
    };
    text.try_into().expect("a header's name is valid in a value")
}

pub(super) fn queue(root: Field) -> QueueSettings {
    let get = section(root, "queue", &["ttl", "retention", "max_waiting", "max_waiting_bytes"]);
    QueueSettings {
        ttl: get("ttl").and_then(Field::duration).unwrap_or(Span::secs(86_400)),
        retention: get("retention").and_then(Field::duration).unwrap_or(Span::secs(7 * 86_400)),
        max_waiting: get("max_waiting").and_then(Field::positive_integer).unwrap_or(1_000_000).into(),
        max_waiting_bytes: get("max_waiting_bytes").and_then(Field::size).unwrap_or(1 << 30) as u64,
    }
}

pub(super) fn counters(root: Field) -> CounterSettings {
    let get = section(root, "counters", &["name", "timeout", "on_failure", "ca_file"]);
    let name = |text: &str| is_name(text).then(|| text.to_owned());
    let choices = [("local", false), ("deny", true)];
    CounterSettings {
        name: get("name").and_then(|field| field.parsed("one word, such as \"production\"", name)),
        timeout: get("timeout").and_then(Field::duration).unwrap_or(CounterSettings::default().timeout),
        deny_on_failure: get("on_failure").and_then(|field| field.choice(&choices)).unwrap_or(false),
        ca_file: get("ca_file").and_then(Field::text).map(Into::into),
    }
}

pub(super) fn header_name(field: Field) -> Option<HeaderName> {
    field.parsed("a header's name, such as \"X-API-Key\"", |text| text.parse().ok())
}
