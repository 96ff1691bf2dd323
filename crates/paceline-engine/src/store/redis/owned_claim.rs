//! An enforced claim that owns its data, so that it can be sent to the worker thread.
//!
//! Two such claims are equal if their parts have the same limit sets, keys and costs. The worker coalesces equal
//! claims, and the refusal cache is keyed by them.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use paceline_core::claim::{Claim, LimitSet, Owner};
use paceline_core::time::Span;
use smallvec::SmallVec;

use super::claim_shape::{ClaimShape, PartShape};
use super::names::Scope;
use crate::store::Counters;
use crate::store::amend::OwnedPart;

/// How long Redis keeps the key of an unproven credential, while a flood of such credentials fills the replica.
const UNPROVEN_TTL: Span = Span::secs(60);

/// A claim that borrows nothing from its policy.
#[derive(Clone)]
pub(super) struct OwnedClaim {
    /// This node's replica of the usage.
    pub counters: Counters,
    owner: Owner,
    /// Whether Redis keeps the claim's keys for [`UNPROVEN_TTL`] at most.
    pub has_short_ttl: bool,
    parts: SmallVec<[OwnedPart; 2]>,
}

/// The fields by which parts are compared. A limit set is compared by address, which is cheap and tells plans apart.
#[derive(PartialEq, Eq, Hash)]
struct PartIdentity<'c> {
    limit_set: *const LimitSet,
    key: &'c str,
    cost: u32,
}

impl OwnedClaim {
    pub fn of(counters: &Counters, claim: &Claim) -> Self {
        let parts = claim.parts.iter().map(OwnedPart::of).collect();
        Self { counters: counters.clone(), owner: claim.owner, has_short_ttl: false, parts }
    }

    fn identity(&self) -> impl Iterator<Item = PartIdentity<'_>> {
        self.parts.iter().map(|part| PartIdentity {
            limit_set: Arc::as_ptr(&part.limit_set),
            key: part.key.as_str(),
            cost: part.cost,
        })
    }

    pub fn borrowed(&self) -> Claim<'_> {
        Claim { owner: self.owner, parts: self.parts.iter().map(OwnedPart::borrowed).collect() }
    }

    pub fn scopes(&self) -> SmallVec<[Scope; 2]> {
        self.borrowed().parts.iter().map(|part| Scope::of(part, false)).collect()
    }

    pub fn shape(&self) -> ClaimShape {
        let part_shape = |OwnedPart { limit_set, cost, .. }: &OwnedPart| PartShape {
            cost: *cost,
            shadow: limit_set.shadow,
            interval: None,
            unit_turn: Span::ZERO,
            limits: limit_set.limits.iter().map(|&limit| (limit, Span::ZERO)).collect(),
        };
        ClaimShape {
            horizon: None,
            max_pause: Span::ZERO,
            max_ttl: self.has_short_ttl.then_some(UNPROVEN_TTL),
            parts: self.parts.iter().map(part_shape).collect(),
        }
    }
}

impl PartialEq for OwnedClaim {
    fn eq(&self, other: &Self) -> bool {
        self.identity().eq(other.identity())
    }
}

impl Eq for OwnedClaim {}

impl Hash for OwnedClaim {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for part in self.identity() {
            part.hash(state);
        }
    }
}
