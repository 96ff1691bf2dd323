//! Amends a charge after a store has taken it.
//!
//! The true cost of a request is often known only from its response, so the engine reserves an estimate and settles
//! later. An amendment changes the counters in memory first, and then those in Redis if Redis is in use.

use std::sync::Arc;

use compact_str::CompactString;
use paceline_core::claim::{Claim, LimitSet, Owner, Part};
use paceline_core::limit::Charges;
use smallvec::SmallVec;

use super::Counters;
#[cfg(feature = "redis")]
use super::redis::RedisReceipt;
use crate::meter::Amend;

/// The record of a claim's charges, which a store needs in order to amend them.
#[derive(Default)]
pub struct Receipt {
    pub(super) charges: Charges,
    /// The counters' count of resets when the charges were made.
    pub(super) resets: u32,
    #[cfg(feature = "redis")]
    pub(super) in_redis: Option<RedisReceipt>,
}

/// A part of a claim that owns its limit set, and so can outlive the policy.
#[derive(Clone)]
pub(super) struct OwnedPart {
    pub limit_set: Arc<LimitSet>,
    pub key: CompactString,
    pub cost: u32,
    pub is_estimate: bool,
}

impl OwnedPart {
    pub fn of(part: &Part) -> Self {
        Self {
            limit_set: part.limit_set.clone(),
            key: part.key.clone(),
            cost: part.cost,
            is_estimate: part.is_estimate,
        }
    }

    pub fn borrowed(&self) -> Part<'_> {
        Part { limit_set: &self.limit_set, key: self.key.clone(), cost: self.cost, is_estimate: self.is_estimate }
    }
}

/// A charge that can still be amended. The value borrows nothing, so it can be kept until a long response ends.
/// Dropping the value leaves the charge unchanged.
pub struct OpenCharge {
    counters: Counters,
    owner: Owner,
    /// The claim's parts. Each `cost` is the amount that is charged now, after any amendments.
    parts: SmallVec<[OwnedPart; 2]>,
    receipt: Receipt,
}

impl OpenCharge {
    /// Opens the charge for `claim`. The `receipt` comes from `counters`, or from the Redis store that they replicate.
    pub fn new(counters: &Counters, claim: &Claim, receipt: Receipt) -> Self {
        let parts = claim.parts.iter().map(OwnedPart::of).collect();
        Self { counters: counters.clone(), owner: claim.owner, parts, receipt }
    }

    /// Refunds every part in full.
    pub fn refund(&mut self) {
        for part in 0..self.parts.len() {
            self.amend(part, 0);
        }
    }
}

impl Amend for OpenCharge {
    fn amend(&mut self, index: usize, units: u32) {
        let charged = std::mem::replace(&mut self.parts[index].cost, units);
        let change = i64::from(units) - i64::from(charged);
        // A part that a shadow quota would have refused has no charges.
        let charges: Charges = self.receipt.charges.iter().filter(|charge| charge.part == index).copied().collect();
        if change == 0 || charges.is_empty() {
            return;
        }
        let part = self.parts[index].borrowed();
        if self.counters.resets.covers_since(self.receipt.resets, part.limit_set.id, &part.key) {
            return;
        }
        self.counters.amend(&part, self.owner, &charges, change);
        #[cfg(feature = "redis")]
        if let Some(in_redis) = &self.receipt.in_redis {
            in_redis.amend(&part, &charges, change);
        }
    }
}
