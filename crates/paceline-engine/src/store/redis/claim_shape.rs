//! Describes a claim's costs and limits to `counters.lua`.
//!
//! Most claims in a batch differ only in their keys. Everything else is the claim's shape, which is interned: a call
//! sends each distinct shape once, so that a further claim costs the script only its keys. The constants and the record
//! layout here must match the head of `counters.lua`.

use paceline_core::limit::{Algorithm, Limit};
use paceline_core::time::Span;
use serde_json::{Value, json};
use smallvec::SmallVec;

use super::names::KeyKind;

// These are the kinds of counter and record. The head of `counters.lua` describes them.
pub(super) const BUCKET: u32 = 1;
pub(super) const WINDOW: u32 = 2;
pub(super) const SPACING: u32 = 3;
pub(super) const SLIDING: u32 = 4;
const IN_FLIGHT: u32 = 5;
pub(super) const PAUSE: u32 = 6;
const HOLD: u32 = 7;
const HOLD_REQUEST: u32 = 8 + HOLD;

/// The bytes of the expiry time with which a scope's string of counters begins.
pub(super) const EXPIRY_SIZE: usize = 4;
/// The bytes of each record that follows: a four-byte record shape and two doubles.
pub(super) const RECORD_SIZE: usize = 20;

/// Everything about a claim except its keys.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct ClaimShape {
    /// For a paced claim, how far in the future its turn may be. `None` for an enforced claim.
    pub horizon: Option<Span>,
    /// For a paced claim, the longest that a pause of its scopes may last from now.
    pub max_pause: Span,
    /// A cap on how long Redis keeps the claim's counters. Without a cap, they are kept until they are full again.
    pub max_ttl: Option<Span>,
    pub parts: SmallVec<[PartShape; 2]>,
}

/// Everything about one part of a claim except its key.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct PartShape {
    pub cost: u32,
    pub shadow: bool,
    /// For a paced claim, the nanoseconds from one unit to the next. `None` for an enforced claim.
    pub interval: Option<u64>,
    /// For a paced claim, the time that one unit takes to refill under the slowest limit.
    pub unit_turn: Span,
    /// Each limit, with an extra span that is zero unless the claim is paced. For a fixed window the span is the time
    /// until the window ends, and for a sliding window it is the margin for jitter.
    pub limits: SmallVec<[(Limit, Span); 2]>,
}

impl ClaimShape {
    pub fn json(&self) -> Value {
        let horizon = or_false(self.horizon.map(|span| span.0));
        let max_ttl = or_false(self.max_ttl.map(|span| span.0));
        let parts: Vec<_> = self.parts.iter().map(PartShape::json).collect();
        json!({ "max_pause": self.max_pause, "horizon": horizon, "brief": max_ttl, "parts": parts })
    }
}

impl PartShape {
    pub fn counts_in_flight(&self) -> bool {
        self.limits.iter().any(|(limit, _)| limit.algorithm() == Algorithm::InFlight)
    }

    /// Returns the time from this part's turn to the next turn, under its spacing.
    pub fn gap(&self) -> Span {
        Span(self.interval.unwrap_or(0).saturating_mul(self.cost.into()) / 1_000)
    }

    /// Returns the part's Redis keys, in the order that the script expects.
    pub fn keys(&self) -> impl Iterator<Item = KeyKind> {
        let own_keys = self.limits.iter().filter_map(|(limit, _)| match kind_of(limit) {
            SLIDING => Some(KeyKind::Log { seconds: limit.seconds() }),
            IN_FLIGHT => Some(KeyKind::Leases),
            _ => None,
        });
        [KeyKind::Counters].into_iter().chain(own_keys).chain(self.interval.map(|_| KeyKind::LearnedLimits))
    }

    /// Describes the part to the script.
    ///
    /// A limit's `field` says where its counter is. For a limit with a record, the field is the index of the record's
    /// first double in the unpacked string. For a limit with its own key, the field is an offset into [`Self::keys`].
    fn json(&self) -> Value {
        let mut records = Vec::new();
        let mut limits = Vec::new();
        if let Some(nanos) = self.interval {
            records.extend([SPACING, PAUSE, HOLD, HOLD_REQUEST]);
            limits.push(json!({ "kind": SPACING, "field": 3, "extra": nanos }));
        }
        let mut own_keys = 0;
        for (limit, extra) in &self.limits {
            let kind = kind_of(limit);
            let field = if matches!(kind, BUCKET | WINDOW) {
                records.push(record_shape(limit));
                3 * records.len()
            } else {
                own_keys += 1;
                own_keys
            };
            limits.push(json!({
                "kind": kind, "field": field, "period": Span::from(limit.period()),
                "quantity": limit.quantity(), "capacity": limit.burst(), "extra": extra,
            }));
        }
        let layout = format!("<I4{}", "I4dd".repeat(records.len()));
        let size = EXPIRY_SIZE + RECORD_SIZE * records.len();
        json!({
            "cost": self.cost, "shadow": self.shadow, "limits": limits, "shapes": records, "layout": layout,
            "size": size, "keys": self.keys().count(), "unit_turn": self.unit_turn,
        })
    }
}

/// Returns the script's number for a limit's algorithm.
pub(super) fn kind_of(limit: &Limit) -> u32 {
    match limit.algorithm() {
        Algorithm::TokenBucket => BUCKET,
        Algorithm::FixedWindow => WINDOW,
        Algorithm::SlidingWindow => SLIDING,
        _ => IN_FLIGHT,
    }
}

/// Returns the number that identifies a limit's record. The quantity is not part of it, so usage survives a change of
/// quantity.
pub(super) fn record_shape(limit: &Limit) -> u32 {
    8 * limit.seconds() + kind_of(limit)
}

/// Encodes `None` as `false`, because cjson decodes `null` to a value that Lua treats as true.
pub(super) fn or_false(value: Option<u64>) -> Value {
    value.map_or(false.into(), Into::into)
}
