//! Parses an upstream's rate-limit headers in every common dialect, so that the pacer can learn the upstream's limits.
//!
//! A malformed field is ignored, and does not affect the other fields.

use std::time::UNIX_EPOCH;

use compact_str::CompactString;
use http::header::{AGE, DATE, RETRY_AFTER};
use http::{HeaderMap, HeaderName, HeaderValue};
use sfv::{BareItem, Dictionary, Item, List, ListEntry, Parameters, Parser};

use super::{POLICY, RATELIMIT, field_of};
use crate::limit::Algorithm;
use crate::time::{Span, Wall};

/// Everything that one response says about limits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The minimum wait before the next request.
    pub retry_after: Option<Span>,
    /// What is left of the upstream's limits.
    pub budgets: Vec<Budget>,
    /// The limits that the upstream advertises.
    pub limits: Vec<Advertised>,
}

/// What is left of one of the upstream's limits.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Budget {
    /// The units left.
    pub remaining: u64,
    /// The time until more units are available.
    pub reset: Option<Span>,
    /// The limit's size.
    pub quantity: Option<u64>,
    /// The limit's period.
    pub window: Option<Span>,
    /// The quota that the limit belongs to.
    pub scope: Option<CompactString>,
}

/// A limit that the upstream publishes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advertised {
    /// The units in a window, 1 or more.
    pub quantity: u32,
    /// The period, or `None` for a limit on requests in flight.
    pub window: Option<Span>,
    /// The quota that the limit belongs to.
    pub scope: Option<CompactString>,
    pub(crate) algorithm: Option<Algorithm>,
    pub(crate) burst: Option<u32>,
    /// The policy's name, by which an item of `RateLimit` refers to this limit.
    name: Option<CompactString>,
}

/// The most items that are read from one field. The limit bounds the work that a response can cause.
const MAX_ITEMS: usize = 16;

/// The smallest `Reset` or `Retry-After` that is read as a timestamp. This value is the year 2001 in epoch seconds, but
/// 31 years as a delay.
const EPOCH_FLOOR: Span = Span::secs(1_000_000_000);

impl Report {
    /// Reads a response's headers. Timestamps are measured from the response's `Date`, or else from `now`. A cached
    /// response yields an empty report, because its numbers are stale.
    pub fn read(headers: &HeaderMap, now: Wall) -> Self {
        let mut report = Self::default();
        let has_fields = headers.keys().any(|name| field_of(name).is_some());
        let is_cached = || headers.get(AGE).and_then(seconds).is_some_and(|age| age > Span::ZERO);
        if !(has_fields || headers.contains_key(RETRY_AFTER)) || is_cached() {
            return report;
        }
        let sent_at = headers.get(DATE).and_then(date).unwrap_or(now);
        report.retry_after = headers.get_all(RETRY_AFTER).iter().filter_map(|value| delay(value, sent_at)).max();
        if has_fields {
            report.limits = items(&joined(headers, &POLICY)).iter().filter_map(advertised).collect();
            report.read_separate_fields(headers, sent_at);
            report.read_combined_field(&joined(headers, &RATELIMIT));
        }
        report
    }

    /// Reads draft 06 and the `X-` dialects, which have a header for each number.
    fn read_separate_fields(&mut self, headers: &HeaderMap, sent_at: Wall) {
        let field = |wanted| headers.iter().filter(move |(name, _)| field_of(name) == Some(wanted)).map(|(_, v)| v);
        let reset_after = field("-reset-after").find_map(seconds);
        let reset = reset_after.or_else(|| field("-reset").find_map(|value| delay(value, sent_at)));
        if let Some(remaining) = field("-remaining").filter_map(count).min() {
            self.push_budget(remaining, reset, field("-limit").find_map(count), None);
        }
    }

    /// Reads `RateLimit`, which is a dictionary in draft 07 and a list of named items from draft 08 on.
    fn read_combined_field(&mut self, field: &[u8]) {
        for item in items(field) {
            let number = |names: [&str; 2]| names.iter().find_map(|name| parameter(&item.params, name));
            if let (Some(name), Some(remaining)) = (text(&item.bare_item), number(["r", "a"])) {
                self.push_budget(remaining, number(["t", "w"]).map(Span::secs), None, Some(name));
            }
        }
        if let Ok(dictionary) = Parser::new(field).parse::<Dictionary>() {
            let number = |name: &str| match dictionary.get(name)? {
                ListEntry::Item(item) => integer(&item.bare_item),
                ListEntry::InnerList(_) => None,
            };
            if let Some(remaining) = number("remaining") {
                self.push_budget(remaining, number("reset").map(Span::secs), number("limit"), None);
            }
        }
    }

    /// Adds a budget, completed from the advertised limit with the same name or, without a name, the same quantity.
    fn push_budget(&mut self, remaining: u64, reset: Option<Span>, quantity: Option<u64>, name: Option<&str>) {
        let policy = self.limits.iter().find(|policy| match name {
            Some(_) => policy.name.as_deref() == name,
            None => Some(policy.quantity.into()) == quantity,
        });
        // In-flight units are released when requests end, so a concurrency limit has no reset time.
        let reset = reset.filter(|_| policy.is_none_or(|policy| policy.window.is_some()));
        self.budgets.push(Budget {
            remaining,
            reset,
            quantity: policy.map(|policy| policy.quantity.into()).or(quantity),
            window: policy.and_then(|policy| policy.window),
            scope: policy.and_then(|policy| policy.scope.clone()).or_else(|| name.map(scope_of)),
        });
    }
}

/// Parses one item of `RateLimit-Policy`. Limits in units other than requests are ignored.
fn advertised(item: &Item) -> Option<Advertised> {
    let word = |name: &str| item.params.get(name).and_then(text);
    let name = text(&item.bare_item);
    let quantity = integer(&item.bare_item).or_else(|| parameter(&item.params, "q"))?;
    let window = match (word("qu"), word("algorithm")) {
        (Some("concurrent-requests"), _) | (_, Some("in_flight")) => None,
        (None | Some("request" | "requests"), _) => Some(Span::secs(parameter(&item.params, "w").filter(|&w| w > 0)?)),
        _ => return None,
    };
    Some(Advertised {
        quantity: u32::try_from(quantity).ok().filter(|&quantity| quantity > 0)?,
        window,
        scope: word("scope").map(Into::into).or_else(|| name.map(scope_of)),
        algorithm: [Algorithm::TokenBucket, Algorithm::FixedWindow, Algorithm::SlidingWindow]
            .into_iter()
            .find(|algorithm| word("algorithm") == Some(algorithm.name())),
        burst: parameter(&item.params, "burst").and_then(|burst| burst.try_into().ok()),
        name: name.map(Into::into),
    })
}

/// Returns the quota part of a policy's name, such as `management_api` in `management_api.3600s`.
fn scope_of(name: &str) -> CompactString {
    name.split('.').next().unwrap_or(name).into()
}

/// Joins the lines of a field with commas.
fn joined(headers: &HeaderMap, name: &HeaderName) -> Vec<u8> {
    headers.get_all(name).iter().map(HeaderValue::as_bytes).take(MAX_ITEMS).collect::<Vec<_>>().join(&b","[..])
}

/// Parses a structured-field list, and skips any inner lists.
fn items(field: &[u8]) -> Vec<Item> {
    let list = Parser::new(field).parse::<List>().unwrap_or_default();
    let item = |entry| if let ListEntry::Item(item) = entry { Some(item) } else { None };
    list.into_iter().filter_map(item).take(MAX_ITEMS).collect()
}

fn text(item: &BareItem) -> Option<&str> {
    item.as_string().map(|string| string.as_str()).or_else(|| item.as_token().map(|token| token.as_str()))
}

fn integer(item: &BareItem) -> Option<u64> {
    u64::try_from(i64::from(item.as_integer()?)).ok()
}

fn parameter(parameters: &Parameters, name: &str) -> Option<u64> {
    integer(parameters.get(name)?)
}

/// Parses the number at the start of a value, and ignores any parameters or further items.
fn count(value: &HeaderValue) -> Option<u64> {
    let first = value.to_str().ok()?.split([',', ';']).next()?;
    decimal(first).map(|number| number as u64)
}

/// Returns the time to wait after `sent_at`. The header may hold a delay, seconds or milliseconds since the epoch, or
/// an HTTP date.
fn delay(value: &HeaderValue, sent_at: Wall) -> Option<Span> {
    match seconds(value) {
        Some(millis) if millis.0 / 1_000 >= EPOCH_FLOOR.0 => Some(Wall(millis.0 / 1_000) - sent_at),
        Some(epoch) if epoch >= EPOCH_FLOOR => Some(Wall(epoch.0) - sent_at),
        Some(delay) => Some(delay),
        None => Some(date(value)? - sent_at),
    }
}

fn seconds(value: &HeaderValue) -> Option<Span> {
    decimal(value.to_str().ok()?).map(|seconds| Span((seconds * 1e6).ceil() as u64))
}

/// Parses digits with an optional fraction, and rejects a sign, an exponent or `inf`. A huge number saturates in the
/// caller's cast.
fn decimal(text: &str) -> Option<f64> {
    let text = text.trim();
    if !text.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        return None;
    }
    text.parse().ok()
}

fn date(value: &HeaderValue) -> Option<Wall> {
    let time = httpdate::parse_http_date(value.to_str().ok()?).ok()?;
    Some(Wall(0) + time.duration_since(UNIX_EPOCH).ok()?.into())
}
