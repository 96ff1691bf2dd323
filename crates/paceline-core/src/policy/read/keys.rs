//! Reads `[keys]`, which declares where in a request each key's value is found.

use super::settings::header_name;
use super::{Field, entries};
use crate::policy::{Auth, Key, KeyFormat, KeySource};
use crate::request::credential::names_a_secret;
use crate::request::json::Pointer;

const SOURCES: [&str; 4] = ["header", "query", "path", "json"];

/// Returns the two built-in keys, followed by the declared keys.
pub(super) fn keys(root: Field, auth: &Auth) -> Vec<Key> {
    let mut keys =
        vec![required_text_key("account", KeySource::Account), required_text_key("client_ip", KeySource::ClientIp)];
    for table in entries(root, "keys") {
        let name = table.deny_unknown_fields(&["header", "query", "path", "json", "format", "optional"]).identifier();
        if keys[..2].iter().any(|built_in| built_in.name == name) {
            table.fail_name::<()>(format!("`{name}` is built in; choose another name"));
        }
        let source = source(table).unwrap_or(KeySource::ClientIp);
        let formats = [("text", KeyFormat::Text), ("phone", KeyFormat::Phone), ("secret", KeyFormat::Secret)];
        let format = table.get("format").and_then(|field| field.choice(&formats));
        let is_credential = matches!(&source, KeySource::Header(header) if auth.header.as_ref() == Some(header));
        let looks_secret = match &source {
            KeySource::Header(header) => names_a_secret(header.as_str()),
            KeySource::Query(parameter) => names_a_secret(parameter),
            _ => false,
        };
        let default = if looks_secret { KeyFormat::Secret } else { KeyFormat::Text };
        keys.push(Key {
            format: if is_credential { KeyFormat::Secret } else { format.unwrap_or(default) },
            optional: table.get("optional").and_then(Field::boolean).unwrap_or(false),
            ..required_text_key(name, source)
        });
    }
    keys
}

fn required_text_key(name: &str, source: KeySource) -> Key {
    Key { name: name.into(), source, format: KeyFormat::Text, optional: false, assigned: Default::default() }
}

fn source(table: Field) -> Option<KeySource> {
    let mut given = SOURCES.iter().filter_map(|name| table.get(name));
    let (Some(field), None) = (given.next(), given.next()) else {
        return table.fail_name("a key has exactly one of `header`, `query`, `path` and `json`");
    };
    Some(match field.name() {
        "header" => KeySource::Header(header_name(field)?),
        "query" => KeySource::Query(field.text()?.into()),
        "path" => KeySource::Path(field.text()?.trim_matches(['{', '}']).into()),
        _ => KeySource::Json(field.non_empty_items("JSON pointer").filter_map(pointer).collect()),
    })
}

pub(super) fn pointer(field: Field) -> Option<Pointer> {
    field.parsed("a JSON pointer such as \"/from\" or \"/message/to\"", Pointer::parse)
}

/// Reads one JSON pointer or a list of pointers, as text.
pub(super) fn pointers(field: Field) -> Vec<String> {
    field.non_empty_items("JSON pointer").filter_map(pointer).map(|pointer| pointer.to_string()).collect()
}
