//! A key: a value that requests are counted by, and how its spellings are made one.

use std::fmt;

use ahash::HashMap;
use compact_str::CompactString;
use http::HeaderName;
use http::header::AUTHORIZATION;

use crate::claim::KEY_SEPARATOR;
use crate::request::credential::{digest, digest_name};
use crate::request::json::Pointer;
use crate::request::{DIGEST_PREFIX, address, phone};

/// A key's place in [`Policy::keys`](super::Policy::keys).
pub type KeyIndex = usize;
/// The built-in key `account`.
pub const ACCOUNT: KeyIndex = 0;
/// The built-in key `client_ip`.
pub const CLIENT_IP: KeyIndex = 1;

/// A value that requests are counted by.
#[derive(Debug)]
pub struct Key {
    /// Its name.
    pub name: String,
    pub(crate) source: KeySource,
    /// How its values are made comparable.
    pub format: KeyFormat,
    pub(crate) optional: bool,
    /// Plan names by value, from `[assign]`.
    pub(crate) assigned: HashMap<CompactString, CompactString>,
}

#[derive(Debug)]
pub(crate) enum KeySource {
    Account,
    ClientIp,
    Header(HeaderName),
    Query(String),
    Path(String),
    Json(Vec<Pointer>),
}

/// How a key's values are made comparable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyFormat {
    /// As it is.
    Text,
    /// A phone number in any common spelling.
    Phone,
    /// A credential, of which only a digest is kept.
    Secret,
}

impl Key {
    /// The value that counters have for `raw`, as a request gives it.
    pub(crate) fn normalise(&self, raw: CompactString) -> CompactString {
        let normalised = match self.format {
            KeyFormat::Text => None,
            KeyFormat::Phone => phone(&raw),
            KeyFormat::Secret => {
                let has_scheme = matches!(&self.source, KeySource::Header(name) if name == AUTHORIZATION);
                Some(digest_name(&digest(raw.as_bytes(), has_scheme)))
            }
        };
        normalised
            .unwrap_or_else(|| if raw.contains(KEY_SEPARATOR) { raw.replace(KEY_SEPARATOR, " ").into() } else { raw })
    }

    /// The value that counters have for `text`, as an operator types it.
    pub fn canonical(&self, text: &str) -> CompactString {
        match &self.source {
            _ if self.format == KeyFormat::Secret && text.starts_with(DIGEST_PREFIX) => text.into(),
            KeySource::ClientIp => address::parse(text.trim_end_matches("/64")).map_or(text.into(), address::key_value),
            KeySource::Path(_) => self.normalise(text.to_ascii_lowercase().into()),
            _ => self.normalise(text.into()),
        }
    }
}

impl fmt::Display for KeySource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Account => write!(f, "a credential"),
            Self::ClientIp => write!(f, "a client address, which the server did not supply"),
            Self::Header(name) => write!(f, "the header {name}"),
            Self::Query(name) => write!(f, "the query parameter {name}"),
            Self::Path(name) => write!(f, "the path segment {{{name}}}"),
            Self::Json(pointers) => {
                let pointers: Vec<String> = pointers.iter().map(ToString::to_string).collect();
                write!(f, "the field {} of the JSON body", pointers.join(" or "))
            }
        }
    }
}
