//! What a caller's own headers ask of the pacer.

use http::{HeaderMap, HeaderName};
use sfv::{Dictionary, ListEntry, Parser};

use crate::time::Span;

static PRIORITY: HeaderName = HeaderName::from_static("priority");
static PREFER: HeaderName = HeaderName::from_static("prefer");

/// A request's `Priority` (RFC 9218) and `Prefer` (RFC 7240). What is malformed is ignored, as both require.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wishes {
    /// `Priority: u=N`, from 0, the most urgent, to 7.
    pub urgency: Option<u8>,
    /// `Prefer: wait=N`.
    pub wait: Option<Span>,
    /// `Prefer: respond-async`.
    pub respond_async: bool,
}

impl Wishes {
    /// The urgency on a route with `queue`, unless the request names another.
    pub const QUEUED_URGENCY: u8 = 5;

    /// Reads a request's headers.
    pub fn read(headers: &HeaderMap) -> Self {
        // Few requests have either, and this costs less than a look-up of each.
        if !headers.keys().any(|name| name == PRIORITY || name == PREFER) {
            return Self::default();
        }
        let urgency = headers.get_all(&PRIORITY).iter().rev().find_map(|value| {
            let dictionary = Parser::new(value.as_bytes()).parse::<Dictionary>().ok()?;
            let ListEntry::Item(item) = dictionary.get("u")? else { return None };
            u8::try_from(i64::from(item.bare_item.as_integer()?)).ok().filter(|&urgency| urgency <= 7)
        });
        let mut wishes = Self { urgency, ..Self::default() };
        let lines = headers.get_all(&PREFER).iter().filter_map(|value| value.to_str().ok());
        for preference in lines.flat_map(|line| line.split([',', ';'])) {
            let (name, value) = preference.split_once('=').unwrap_or((preference, ""));
            if name.trim().eq_ignore_ascii_case("wait") {
                wishes.wait = wishes.wait.or(value.trim().trim_matches('"').parse().ok().map(Span::secs));
            }
            wishes.respond_async |= name.trim().eq_ignore_ascii_case("respond-async");
        }
        wishes
    }

    /// The urgency, which on a route with `queue` is low by default.
    pub fn urgency_on(&self, route: &crate::policy::Route) -> u8 {
        self.urgency.unwrap_or(if route.queue.is_some() { Self::QUEUED_URGENCY } else { 3 })
    }
}
