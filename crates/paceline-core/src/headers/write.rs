//! Writes a decision's limit status to the response headers, in the configured dialect.
//!
//! This code runs for every enforced request, so small numbers and the `RateLimit-Policy` header are cached.

use std::fmt::Write;
use std::sync::LazyLock;

use http::header::RETRY_AFTER;
use http::{HeaderMap, HeaderName, HeaderValue};
use smallvec::SmallVec;

use super::{Dialect, POLICY, RATELIMIT, Report, field_of};
use crate::claim::LimitSet;
use crate::decision::{Decision, LimitStatus};
use crate::limit::{Algorithm, Limit};
use crate::time::{Span, Wall};

static DRAFT_06: [HeaderName; 3] = [
    HeaderName::from_static("ratelimit-limit"),
    HeaderName::from_static("ratelimit-remaining"),
    HeaderName::from_static("ratelimit-reset"),
];
static X_RATELIMIT: [HeaderName; 3] = [
    HeaderName::from_static("x-ratelimit-limit"),
    HeaderName::from_static("x-ratelimit-remaining"),
    HeaderName::from_static("x-ratelimit-reset"),
];

/// Adds a decision to a response's headers. If the upstream sent rate-limit headers too, only the tighter set is kept.
pub fn write(
    headers: &mut HeaderMap,
    dialect: Dialect,
    limit_sets: &[&LimitSet],
    decision: &Decision,
    now: impl Fn() -> Wall,
) {
    // A request that can never fit has no reset to wait for.
    let Some(limit_status) = decision.limit_status.as_ref().filter(|_| !decision.can_never_fit()) else { return };
    if let Some(seconds) = decision.retry_after() {
        let theirs = if headers.contains_key(RETRY_AFTER) { Report::read(headers, now()).retry_after } else { None };
        if theirs.is_none_or(|theirs| theirs < Span::secs(seconds)) {
            headers.insert(RETRY_AFTER, number(seconds));
        }
    }
    if headers.keys().any(|name| field_of(name).is_some()) && !remove_upstream_headers(headers, limit_status, now()) {
        return;
    }

    if dialect != Dialect::XRateLimit {
        headers.insert(POLICY, policy(dialect, limit_sets, limit_status));
    }
    let reset = limit_status.reset.ceil_secs();
    if dialect == Dialect::Draft10 {
        let name = policy_name(limit_status.limit_set, limit_status.limit());
        headers.insert(RATELIMIT, value(format!("\"{name}\";r={};t={reset}", limit_status.remaining)));
    } else {
        let [limit, remaining, reset_name] = if dialect == Dialect::Draft06 { &DRAFT_06 } else { &X_RATELIMIT };
        headers.insert(limit, number(limit_status.limit().quantity.into()));
        headers.insert(remaining, number(limit_status.remaining.into()));
        headers.insert(reset_name, number(reset));
    }
}

/// Removes the upstream's rate-limit headers, unless they are tighter than `ours`. Returns whether they were removed.
#[cold]
fn remove_upstream_headers(headers: &mut HeaderMap, ours: &LimitStatus, now: Wall) -> bool {
    let report = Report::read(headers, now);
    let tighter = |remaining: u64, reset: Span| (remaining, ours.reset) < (ours.remaining.into(), reset);
    if report.budgets.iter().any(|theirs| tighter(theirs.remaining, theirs.reset.unwrap_or_default())) {
        return false;
    }
    let theirs: Vec<HeaderName> = headers.keys().filter(|name| field_of(name).is_some()).cloned().collect();
    for name in theirs {
        headers.remove(name);
    }
    true
}

/// Renders `RateLimit-Policy` for a claim of one quota. Returns `None` if two limits have the same quantity, because
/// the header can then depend on the decision.
fn cacheable_policy(limit_set: &LimitSet, dialect: Dialect) -> Option<HeaderValue> {
    let limits = &limit_set.limits;
    let has_duplicates = limits.iter().enumerate().any(|(i, a)| limits[..i].iter().any(|b| a.quantity == b.quantity));
    (!has_duplicates).then(|| render_policy(dialect, limits.iter().map(|limit| (limit_set, limit))))
}

/// Returns `RateLimit-Policy`, which lists the limits of every quota that is not in shadow mode.
fn policy(dialect: Dialect, limit_sets: &[&LimitSet], limit_status: &LimitStatus) -> HeaderValue {
    let cache = &limit_status.limit_set.policy_headers[usize::from(dialect == Dialect::Draft10)];
    if limit_sets.len() == 1
        && let Some(value) = cache.get_or_init(|| cacheable_policy(limit_status.limit_set, dialect))
    {
        return value.clone();
    }
    let mut listed: SmallVec<[(&LimitSet, &Limit); 8]> = SmallVec::new();
    for &limit_set in limit_sets.iter().filter(|limit_set| !limit_set.shadow) {
        for limit in &limit_set.limits {
            // Draft 06 matches `RateLimit-Limit` to a policy by quantity, so each quantity is listed once, and the
            // reported limit takes precedence.
            match listed.iter_mut().find(|(_, other)| dialect == Dialect::Draft06 && other.quantity == limit.quantity) {
                Some(duplicate) if std::ptr::eq(limit, limit_status.limit()) => *duplicate = (limit_set, limit),
                Some(_) => {}
                None => listed.push((limit_set, limit)),
            }
        }
    }
    render_policy(dialect, listed.into_iter())
}

fn render_policy<'a>(dialect: Dialect, limits: impl Iterator<Item = (&'a LimitSet, &'a Limit)>) -> HeaderValue {
    let mut text = String::with_capacity(256);
    for (limit_set, limit) in limits {
        let comma = if text.is_empty() { "" } else { ", " };
        write_item(&mut text, comma, dialect, limit_set, limit).expect("a string takes any text");
    }
    value(text)
}

fn write_item(
    out: &mut String,
    comma: &str,
    dialect: Dialect,
    limit_set: &LimitSet,
    limit: &Limit,
) -> std::fmt::Result {
    let quantity = limit.quantity;
    let seconds = limit.seconds();
    if dialect == Dialect::Draft10 {
        write!(out, "{comma}\"{}\";q={quantity}", policy_name(limit_set, limit))?;
        return match limit.algorithm {
            Algorithm::InFlight => write!(out, ";qu=\"concurrent-requests\""),
            _ => write!(out, ";w={seconds}"),
        };
    }
    write!(out, "{comma}{quantity};w={seconds}")?;
    if limit.algorithm == Algorithm::TokenBucket {
        write!(out, ";burst={}", limit.capacity)?;
    }
    write!(out, ";algorithm={};level={};scope={}", limit.algorithm.name(), limit_set.level, limit_set.name)
}

/// Returns a limit's name in draft 10, which is the quota's name plus any suffix needed to tell its limits apart.
fn policy_name(limit_set: &LimitSet, limit: &Limit) -> String {
    let name = &limit_set.name;
    let same_period = limit_set.limits.iter().filter(|other| other.period == limit.period).count();
    match (limit_set.limits.len(), limit.algorithm) {
        (1, _) => name.clone(),
        (_, Algorithm::InFlight) => format!("{name}.in_flight"),
        _ if same_period == 1 => format!("{name}.{}s", limit.seconds()),
        (_, algorithm) => format!("{name}.{}s.{}", limit.seconds(), algorithm.name()),
    }
}

/// Formats a number. Nearly all numbers are at most 10,000, and those are sliced from a static table without
/// allocating.
fn number(number: u64) -> HeaderValue {
    static TEXT: LazyLock<String> = LazyLock::new(|| (0..=10_000).map(|number| format!("{number:5}")).collect());
    let start = usize::try_from(number).map_or(usize::MAX, |number| number.saturating_mul(5));
    let known = TEXT.get(start..).and_then(|rest| rest.get(..5));
    known.map_or_else(|| number.into(), |digits| HeaderValue::from_static(digits.trim_ascii_start()))
}

fn value(text: String) -> HeaderValue {
    HeaderValue::try_from(text).expect("names are checked when the policy loads")
}
