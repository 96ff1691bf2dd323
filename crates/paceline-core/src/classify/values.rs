//! Reading one key's value from a request, and making it comparable.

use std::fmt;

use compact_str::{CompactString, format_compact};
use http::header::AUTHORIZATION;

use super::credential::{digest, digest_name};
use super::path::Segments;
use super::{DIGEST_PREFIX, Facts, client_ip};
use crate::claim::KEY_SEPARATOR;
use crate::policy::{Key, KeyFormat, KeySource, Policy, Route};
use crate::problem::{Kind, Problem};

/// The most bytes in a key's value. It bounds the memory of a counter.
pub const MAX_VALUE: usize = 256;

impl Key {
    pub(super) fn read(
        &self,
        policy: &Policy,
        route: &Route,
        Facts { head, account, peer, .. }: &Facts,
        from_body: impl FnOnce() -> Option<CompactString>,
    ) -> Result<Option<CompactString>, Problem<'static>> {
        let raw = match &self.source {
            KeySource::Account => return Ok(Some(account.name.clone())),
            KeySource::ClientIp => {
                return Ok(peer.map(|peer| client_ip::key_value(policy.server.client_ip(peer, &head.headers))));
            }
            KeySource::Header(name) => self.only(
                head.headers.get_all(name).iter().map(|value| CompactString::from_utf8_lossy(value.as_bytes())),
            )?,
            KeySource::Query(name) => {
                let pairs = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
                self.only(pairs.filter(|(given, _)| given.eq_ignore_ascii_case(name)).map(|(_, value)| value.into()))?
            }
            KeySource::Path(name) => {
                let segments = Segments::of(head.uri.path())?;
                let position = route.parameters.iter().position(|parameter| parameter.as_ref() == Some(name));
                position.and_then(|position| segments.get(position)).map(CompactString::from_utf8_lossy)
            }
            KeySource::Json(_) => from_body(),
        };
        match raw.map(|raw| self.formatted(raw)) {
            Some(value) if value.len() > MAX_VALUE => Err(self.invalid(&format!("is over {MAX_VALUE} bytes long"))),
            value => Ok(value),
        }
    }

    fn only(&self, mut values: impl Iterator<Item = CompactString>) -> Result<Option<CompactString>, Problem<'static>> {
        let first = values.next();
        if values.next().is_some() { Err(self.invalid("is given twice")) } else { Ok(first) }
    }

    fn invalid(&self, fault: &str) -> Problem<'static> {
        Problem::new(Kind::KeyInvalid, format!("In this request, {} {fault}.", self.source))
    }

    fn formatted(&self, raw: CompactString) -> CompactString {
        let formatted = match self.format {
            KeyFormat::Text => None,
            KeyFormat::Phone => phone(&raw),
            KeyFormat::Secret => {
                let has_scheme = matches!(&self.source, KeySource::Header(name) if name == AUTHORIZATION);
                Some(digest_name(&digest(raw.as_bytes(), has_scheme)))
            }
        };
        formatted
            .unwrap_or_else(|| if raw.contains(KEY_SEPARATOR) { raw.replace(KEY_SEPARATOR, " ").into() } else { raw })
    }

    /// The value that counters have for `text`, as an operator types it.
    pub fn canonical(&self, text: &str) -> CompactString {
        match &self.source {
            _ if self.format == KeyFormat::Secret && text.starts_with(DIGEST_PREFIX) => text.into(),
            KeySource::ClientIp => {
                client_ip::parse(text.trim_end_matches("/64")).map_or(text.into(), client_ip::key_value)
            }
            KeySource::Path(_) => self.formatted(text.to_ascii_lowercase().into()),
            _ => self.formatted(text.into()),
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

/// A digest that stands for a value too long to keep.
pub fn shorten(value: &str) -> CompactString {
    digest_name(&digest(value.as_bytes(), false))
}

/// `+` and the digits of a phone number in any common spelling; `None` if the text is none.
pub fn phone(text: &str) -> Option<CompactString> {
    let (mut digits, mut length) = ([b'+'; 18], 1);
    for c in text.chars() {
        match c {
            '0'..='9' if length < digits.len() => (digits[length], length) = (c as u8, length + 1),
            '+' if length == 1 => {}
            // With the dashes and direction marks that come along when a number is copied from a contact card.
            '(' | ')' | '-' | '.' | '\u{200e}'..='\u{2015}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {}
            _ if c.is_whitespace() => {}
            _ => return None,
        }
    }
    let start = if digits.starts_with(b"+00") { 2 } else { 0 };
    digits[start] = b'+';
    // E.164 allows 15 digits, and the shortest numbers in use have 7.
    (7..=15).contains(&(length - start - 1)).then(|| CompactString::from_utf8(&digits[start..length]).ok())?
}

/// A value as logs and metrics may show it: its first two and last four characters, or fewer if it is short.
pub fn mask_phone(value: &str) -> CompactString {
    let length = value.chars().count();
    let (head, tail) = if length >= 11 { (2, 4) } else { (0, length / 3) };
    let (head, tail): (String, String) =
        (value.chars().take(head).collect(), value.chars().skip(length - tail).collect());
    format_compact!("{head}***{tail}")
}
