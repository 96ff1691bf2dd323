//! Defines keys, which are the values that requests are counted by, and normalises their values so that all spellings
//! of a value share one counter.

use std::fmt;

use ahash::HashMap;
use compact_str::CompactString;
use http::HeaderName;
use http::header::AUTHORIZATION;

use crate::claim::KEY_SEPARATOR;
use crate::request::credential::{digest, digest_name};
use crate::request::json::Pointer;
use crate::request::{DIGEST_PREFIX, address, phone};

/// A key's index in [`Policy::keys`](super::Policy::keys).
pub type KeyIndex = usize;
/// The built-in key `account`.
pub const ACCOUNT: KeyIndex = 0;
/// The built-in key `client_ip`.
pub const CLIENT_IP: KeyIndex = 1;

/// A value that requests are counted by.
#[derive(Debug)]
pub struct Key {
    /// The key's name.
    pub name: String,
    pub(crate) source: KeySource,
    /// The normalisation that is applied to the key's values.
    pub format: KeyFormat,
    /// Whether a request may lack the key. The quotas that use the key then do not apply.
    pub(crate) optional: bool,
    /// Plan names by value, from `[assign]`.
    pub(crate) assigned: HashMap<CompactString, CompactString>,
}

/// The part of a request that a key's value is read from.
#[derive(Debug)]
pub(crate) enum KeySource {
    Account,
    ClientIp,
    Header(HeaderName),
    Query(String),
    Path(String),
    Json(Vec<Pointer>),
}

/// The normalisation that is applied to a key's values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyFormat {
    /// Text, which is used unchanged.
    Text,
    /// A phone number in any common spelling.
    Phone,
    /// A credential, of which only a digest is kept.
    Secret,
}

impl Key {
    /// Normalises a value that was read from a request.
    pub(crate) fn normalise(&self, raw: CompactString) -> CompactString {
        let normalised = match self.format {
            KeyFormat::Text => None,
            KeyFormat::Phone => phone(&raw),
            KeyFormat::Secret => {
                let has_scheme = matches!(&self.source, KeySource::Header(name) if name == AUTHORIZATION);
                Some(digest_name(&digest(raw.as_bytes(), has_scheme)))
            }
        };
        match normalised {
            Some(value) => value,
            None if raw.contains(KEY_SEPARATOR) => raw.replace(KEY_SEPARATOR, " ").into(),
            None => raw,
        }
    }

    /// Normalises a value that an operator typed, so that it equals the value in the counters.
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
