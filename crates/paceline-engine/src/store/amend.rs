//! Changing a charge after it was taken, in whichever store took it.

use std::sync::Arc;

use compact_str::CompactString;
use paceline_core::claim::{Claim, LimitSet, Owner, Part};
use paceline_core::limit::Charges;
use smallvec::SmallVec;

use super::Counters;
#[cfg(feature = "redis")]
use super::redis::RedisReceipt;
use crate::meter::Amend;

/// What a store must be told to find a claim's charges again.
#[derive(Default)]
pub struct Receipt {
    pub(super) charges: Charges,
    #[cfg(feature = "redis")]
    pub(super) in_redis: Option<RedisReceipt>,
}

/// A part of a claim that borrows nothing from its policy.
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

/// A charge that can still be amended. It borrows nothing, so it can wait for the end of a long answer. Dropping it leaves
/// the charge as it is.
pub struct OpenCharge {
    counters: Counters,
    owner: Owner,
    /// Each part's cost is what it is charged now.
    parts: SmallVec<[OwnedPart; 2]>,
    receipt: Receipt,
}

impl OpenCharge {
    /// The charge for `claim`, for which `counters` or their shared store gave `receipt`.
    pub fn new(counters: &Counters, claim: &Claim, receipt: Receipt) -> Self {
        let parts = claim.parts.iter().map(OwnedPart::of).collect();
        Self { counters: counters.clone(), owner: claim.owner, parts, receipt }
    }

    /// Gives all of it back.
    pub fn refund(&mut self) {
        for part in 0..self.parts.len() {
            self.amend(part, 0);
        }
    }
}

impl Amend for OpenCharge {
    fn amend(&mut self, index: usize, units: u32) {
        let change = i64::from(units) - i64::from(std::mem::replace(&mut self.parts[index].cost, units));
        // A part that a shadow quota would have refused has no charges.
        let charges: Charges = self.receipt.charges.iter().filter(|charge| charge.part == index).copied().collect();
        if change == 0 || charges.is_empty() {
            return;
        }
        let part = self.parts[index].borrowed();
        self.counters.amend(&part, self.owner, &charges, change);
        #[cfg(feature = "redis")]
        if let Some(in_redis) = &self.receipt.in_redis {
            in_redis.amend(&part, &charges, change);
        }
    }
}
