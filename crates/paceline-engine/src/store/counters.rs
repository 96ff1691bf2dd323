//! A handle on the counters in memory, and the permit that holds a claim's units in flight.

use std::sync::Arc;

use compact_str::CompactString;
use paceline_core::claim::{Claim, Owner, Part, QuotaId};
use paceline_core::decision::Decision;
use paceline_core::policy::Policy;
use smallvec::SmallVec;

use super::Receipt;
use super::memory::Memory;
use crate::{BodyObserver, Clock};

/// A handle on a set of counters. Clones share them.
#[derive(Clone)]
pub struct Counters(Arc<Memory>);

/// A store's answer to a claim.
#[derive(Default)]
pub struct Taken<'p> {
    /// Whether it was admitted, and where its keys stand.
    pub decision: Decision<'p>,
    /// Its units in flight, if any limit counts those.
    pub permit: Option<Permit>,
    /// The way to amend what it was charged.
    pub receipt: Receipt,
}

impl Counters {
    /// Counters in memory, for about `max_keys` keys at most.
    pub fn new(max_keys: usize, clock: Clock) -> Self {
        Self(Memory::new(max_keys, clock))
    }

    /// Counters in memory for a policy's quotas.
    pub fn under(policy: &Policy, clock: Clock) -> Self {
        let counters = Self::new(policy.server.max_keys, clock);
        counters.set_policy(policy);
        counters
    }

    /// Takes a claim, all or nothing.
    pub fn take<'p>(&self, claim: &Claim<'p>) -> Taken<'p> {
        let mut receipt = Receipt::default();
        let decision = self.0.take(claim.owner, &claim.parts, Some(&mut receipt.charges));
        Taken { decision, permit: self.permit(&claim.parts, &decision), receipt }
    }

    /// Takes a claim of one part for good. With no receipt to write and no key to copy, this is the quickest way.
    #[inline(always)]
    pub fn take_for_good<'p>(&self, owner: Owner, part: Part<'p, &str>) -> (Decision<'p>, Option<Permit>) {
        let parts = [part];
        let decision = self.0.take(owner, &parts, None);
        (decision, self.permit(&parts, &decision))
    }

    /// The permit for the units that `decision` has put in flight.
    #[inline(always)]
    pub(super) fn permit(&self, parts: &[Part<impl AsRef<str>>], decision: &Decision) -> Option<Permit> {
        let counts_in_flight = !decision.refused && parts.iter().any(|part| part.limit_set.limits_concurrency);
        let shadowed = decision.shadowed;
        counts_in_flight.then(|| Permit::new(self, parts, shadowed))
    }

    /// Whether two handles are on the same counters.
    #[cfg(feature = "redis")]
    pub(super) fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl std::ops::Deref for Counters {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.0
    }
}

/// Units in flight. Dropping it releases them.
pub struct Permit(Box<UnitsInFlight>);

struct UnitsInFlight {
    counters: Counters,
    /// Each quota, its key, and the units.
    parts: SmallVec<[(QuotaId, CompactString, u32); 1]>,
    /// The same units in a shared store.
    lease: Option<Box<dyn Send + Sync>>,
}

impl Permit {
    #[inline(never)]
    fn new(counters: &Counters, parts: &[Part<impl AsRef<str>>], shadowed: u32) -> Self {
        let is_charged = |index: usize| shadowed & 1 << index == 0;
        let in_flight =
            parts.iter().enumerate().filter(|(index, part)| part.limit_set.limits_concurrency && is_charged(*index));
        let parts = in_flight.map(|(_, part)| (part.limit_set.id, part.key.as_ref().into(), part.cost)).collect();
        Self(Box::new(UnitsInFlight { counters: counters.clone(), parts, lease: None }))
    }

    #[cfg(feature = "redis")]
    pub(super) fn with_lease(mut self, lease: impl Send + Sync + 'static) -> Self {
        self.0.lease = Some(Box::new(lease));
        self
    }
}

impl BodyObserver for Permit {}

impl Drop for Permit {
    fn drop(&mut self) {
        for (quota, key, units) in &self.0.parts {
            self.0.counters.release(*quota, key, *units);
        }
        drop(self.0.lease.take());
    }
}
