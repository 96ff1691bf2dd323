//! The public handle on the counters in memory, and the permit for concurrency limits.
//!
//! A concurrency limit works like a semaphore. An admitted claim's units stay in flight until its [`Permit`] is
//! dropped, so a request releases its units however it ends.

use std::sync::Arc;

use compact_str::CompactString;
use paceline_core::claim::{Claim, Owner, Part, QuotaId};
use paceline_core::decision::Decision;
use paceline_core::policy::Policy;
use smallvec::SmallVec;

use super::Receipt;
use super::memory::CounterTable;
use crate::{BodyObserver, Clock};

/// A handle on a set of counters. Clones share the same counters.
#[derive(Clone)]
pub struct Counters(Arc<CounterTable>);

/// The result of taking a claim from a store.
#[derive(Default)]
pub struct TakeResult<'p> {
    /// Whether the claim was admitted, and the status of its tightest limit.
    pub decision: Decision<'p>,
    /// The claim's units in flight, if it was admitted under a concurrency limit.
    pub permit: Option<Permit>,
    /// The record with which the claim's charges can be amended.
    pub receipt: Receipt,
}

impl Counters {
    /// Creates counters for about `max_keys` keys at most.
    pub fn new(max_keys: usize, clock: Clock) -> Self {
        Self(CounterTable::new(max_keys, clock))
    }

    /// Creates counters with a policy's bound on keys and its refill rates.
    pub fn for_policy(policy: &Policy, clock: Clock) -> Self {
        let counters = Self::new(policy.server.max_keys, clock);
        counters.set_policy(policy);
        counters
    }

    /// Takes a claim, all or nothing.
    pub fn take<'p>(&self, claim: &Claim<'p>) -> TakeResult<'p> {
        let mut receipt = Receipt { resets: self.resets.count(), ..Receipt::default() };
        let decision = self.0.take(claim.owner, &claim.parts, Some(&mut receipt.charges));
        TakeResult { decision, permit: self.permit(&claim.parts, &decision), receipt }
    }

    /// Takes a claim of one part that will never be amended. This is the fastest path, because it writes no receipt and
    /// borrows the key.
    #[inline(always)]
    pub fn take_final<'p>(&self, owner: Owner, part: Part<'p, &str>) -> (Decision<'p>, Option<Permit>) {
        let parts = [part];
        let decision = self.0.take(owner, &parts, None);
        (decision, self.permit(&parts, &decision))
    }

    /// Returns a permit for the units that `decision` has put in flight, if there are any.
    #[inline(always)]
    pub(super) fn permit(&self, parts: &[Part<impl AsRef<str>>], decision: &Decision) -> Option<Permit> {
        let counts_in_flight = !decision.refused && parts.iter().any(|part| part.limit_set.limits_concurrency);
        let shadowed = decision.shadowed;
        counts_in_flight.then(|| Permit::new(self, parts, shadowed))
    }

    /// Returns whether two handles refer to the same counters.
    #[cfg(feature = "redis")]
    pub(super) fn ptr_eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl std::ops::Deref for Counters {
    type Target = CounterTable;

    fn deref(&self) -> &CounterTable {
        &self.0
    }
}

/// A claim's units in flight. Dropping the permit releases the units.
pub struct Permit(Box<UnitsInFlight>);

/// The contents of a [`Permit`]. They are boxed, so that an `Option<Permit>` is the size of a pointer.
struct UnitsInFlight {
    counters: Counters,
    parts: SmallVec<[PartInFlight; 1]>,
    /// The guard that releases the same units in Redis when it is dropped.
    lease: Option<Box<dyn Send + Sync>>,
}

/// The units that one part of a claim has in flight.
struct PartInFlight {
    quota: QuotaId,
    key: CompactString,
    units: u32,
}

impl Permit {
    /// `shadowed` has a bit for each part that a shadow quota would have refused. Those parts were not charged.
    #[inline(never)]
    fn new(counters: &Counters, parts: &[Part<impl AsRef<str>>], shadowed: u32) -> Self {
        let is_charged = |index: usize| shadowed & 1 << index == 0;
        let in_flight =
            parts.iter().enumerate().filter(|(index, part)| part.limit_set.limits_concurrency && is_charged(*index));
        let parts = in_flight
            .map(|(_, part)| PartInFlight { quota: part.limit_set.id, key: part.key.as_ref().into(), units: part.cost })
            .collect();
        Self(Box::new(UnitsInFlight { counters: counters.clone(), parts, lease: None }))
    }

    /// Attaches a Redis lease, which is then released together with the permit.
    #[cfg(feature = "redis")]
    pub(super) fn with_lease(mut self, lease: impl Send + Sync + 'static) -> Self {
        self.0.lease = Some(Box::new(lease));
        self
    }
}

impl BodyObserver for Permit {}

impl Drop for Permit {
    fn drop(&mut self) {
        for PartInFlight { quota, key, units } in &self.0.parts {
            self.0.counters.release(*quota, key, *units);
        }
        drop(self.0.lease.take());
    }
}
