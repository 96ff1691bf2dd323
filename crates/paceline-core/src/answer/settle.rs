//! Applies a quota's `settle` and `count`, which turn a reservation into the request's true cost.

use http::HeaderName;

use super::{AnswerHead, AnswerMatch, BodyScanner};
use crate::request::parse_units;

/// Where an answer says what its request cost.
#[derive(Clone, Debug)]
pub(crate) enum TrueCost {
    /// The sum of the numbers at these pointers.
    Json(Vec<String>),
    Header(HeaderName),
}

/// How the answer decides what is kept of a reservation. At least one of its fields is set.
#[derive(Clone, Debug)]
pub struct SettleRule {
    pub(crate) true_cost: Option<TrueCost>,
    /// The answers whose requests count at all.
    pub(crate) count: Option<AnswerMatch>,
}

impl SettleRule {
    /// Returns whether some answers cannot be settled without their body.
    pub fn reads_bodies(&self) -> bool {
        matches!(self.true_cost, Some(TrueCost::Json(_))) || self.count.as_ref().is_some_and(AnswerMatch::reads_bodies)
    }

    /// Returns the body fields that the rule needs from an answer with this head. If there are none, the charge can be
    /// settled at once.
    pub fn pointers(&self, head: AnswerHead) -> Vec<&str> {
        if self.count.as_ref().is_some_and(|count| !count.allows(head)) {
            return Vec::new();
        }
        let mut pointers: Vec<&str> = self.count.iter().flat_map(|count| count.pointers(head)).collect();
        if let Some(TrueCost::Json(own)) = &self.true_cost {
            pointers.extend(own.iter().map(String::as_str));
        }
        pointers
    }

    /// Returns the units to keep of `reserved`. `body` must have looked for the [`pointers`](Self::pointers).
    ///
    /// A body that was not read to its end never lowers a charge. Otherwise a caller could hang up just before a stream's
    /// last usage, and pay only for what its first event reported.
    pub fn units(&self, reserved: u32, head: AnswerHead, body: &BodyScanner, has_ended: bool) -> u32 {
        // A body that ends with its connection looks whole wherever it is cut, so its JSON must be whole too.
        let is_complete = has_ended && !body.is_inside_document();
        let counts = |count: &AnswerMatch| count.holds(head, body) || !is_complete && count.pointers(head).count() > 0;
        if !self.count.as_ref().is_none_or(counts) {
            return 0;
        }
        match &self.true_cost {
            None => reserved,
            Some(TrueCost::Header(name)) => {
                head.headers.get(name).and_then(|value| parse_units(value.to_str().ok()?)).unwrap_or(reserved)
            }
            Some(TrueCost::Json(pointers)) => {
                let terms = pointers.iter().filter_map(|pointer| parse_units(body.value(pointer)?));
                let reported = terms.reduce(u32::saturating_add).unwrap_or(reserved);
                if is_complete { reported } else { reported.max(reserved) }
            }
        }
    }
}
