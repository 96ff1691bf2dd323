//! Parses the `Priority` and `Prefer` headers, with which a caller controls how its request is paced and queued.

use http::header::Entry;
use http::{HeaderMap, HeaderName, HeaderValue};
use sfv::{Dictionary, ListEntry, Parser};

use crate::time::Span;

static PRIORITY: HeaderName = HeaderName::from_static("priority");
static PREFER: HeaderName = HeaderName::from_static("prefer");
const WAIT: &[u8] = b"wait";
const RESPOND_ASYNC: &[u8] = b"respond-async";

/// A request's `Priority` (RFC 9218) and `Prefer` (RFC 7240). Malformed values are ignored, as both RFCs require.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RequestPreferences {
    /// `Priority: u=N`, from 0, the most urgent, to 7.
    pub urgency: Option<u8>,
    /// `Prefer: wait=N`.
    pub wait: Option<Span>,
    /// `Prefer: respond-async`.
    pub respond_async: bool,
}

impl RequestPreferences {
    /// The default urgency on a route with `queue`.
    pub const QUEUED_URGENCY: u8 = 5;

    /// Reads a request's headers.
    pub fn read(headers: &HeaderMap) -> Self {
        // Few requests have either header, and one scan of the names costs less than two look-ups.
        if !headers.keys().any(|name| name == PRIORITY || name == PREFER) {
            return Self::default();
        }
        let urgency = headers.get_all(&PRIORITY).iter().rev().find_map(|value| {
            let dictionary = Parser::new(value.as_bytes()).parse::<Dictionary>().ok()?;
            let ListEntry::Item(item) = dictionary.get("u")? else { return None };
            u8::try_from(i64::from(item.bare_item.as_integer()?)).ok().filter(|&urgency| urgency <= 7)
        });
        let mut preferences = Self { urgency, ..Self::default() };
        for (name, value) in headers.get_all(&PREFER).iter().flat_map(split_preferences).flat_map(pairs) {
            if name.eq_ignore_ascii_case(WAIT) {
                let seconds = str::from_utf8(value).ok().and_then(|text| text.trim_matches('"').parse().ok());
                preferences.wait = preferences.wait.or(seconds.map(Span::secs));
            }
            if name.eq_ignore_ascii_case(RESPOND_ASYNC) {
                preferences.respond_async = true;
            }
        }
        preferences
    }

    /// Removes `wait` and `respond-async` from `Prefer`, because the queue has applied them. The other preferences are
    /// left for the upstream.
    pub fn remove_applied(headers: &mut HeaderMap) {
        let Entry::Occupied(entry) = headers.entry(&PREFER) else { return };
        let lines: Vec<HeaderValue> = entry.remove_entry_mult().1.collect();
        let is_applied = |preference: &[u8]| {
            let name = pairs(preference).next().unwrap_or_default().0;
            name.eq_ignore_ascii_case(WAIT) || name.eq_ignore_ascii_case(RESPOND_ASYNC)
        };
        let others: Vec<&[u8]> =
            lines.iter().flat_map(split_preferences).filter(|preference| !is_applied(preference)).collect();
        if !others.is_empty() {
            headers.insert(&PREFER, others.join(&b", "[..]).try_into().expect("each piece was valid"));
        }
    }
}

/// Splits a `Prefer` line into preferences. A comma inside a quoted string is not a separator.
fn split_preferences(line: &HeaderValue) -> impl Iterator<Item = &[u8]> {
    let mut is_quoted = false;
    let mut is_escaped = false;
    let is_separator = move |&byte: &u8| {
        is_quoted ^= byte == b'"' && !is_escaped;
        is_escaped = is_quoted && byte == b'\\' && !is_escaped;
        byte == b',' && !is_quoted
    };
    line.as_bytes().split(is_separator).map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

/// Yields the name and value of a preference, and then those of its parameters. Parameters are included because callers
/// often write `respond-async; wait=10`.
fn pairs(preference: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    preference.split(|&byte| byte == b';').map(|pair| {
        let mut halves = pair.splitn(2, |&byte| byte == b'=').map(<[u8]>::trim_ascii);
        (halves.next().unwrap_or_default(), halves.next().unwrap_or_default())
    })
}
