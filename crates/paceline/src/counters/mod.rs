//! Counters take a claim, all or nothing, or say which limit blocks it and for how long.

mod janitor;
mod memory;

use std::sync::Arc;

use compact_str::CompactString;
pub(crate) use memory::ClaimRef;
use memory::Memory;
#[cfg(feature = "redis")]
pub(crate) use memory::{Copied, Fit};
pub use memory::{SHARDS, Saved};
use paceline_core::claim::{Claim, QuotaId};
use paceline_core::decision::Decision;
use paceline_core::policy::Policy;
use smallvec::SmallVec;

use crate::Clock;

/// A handle on a set of counters. Clones share them.
#[derive(Clone)]
pub struct Counters(Arc<Memory>);

impl Counters {
    /// Counters in memory, for about `max_keys` keys at most.
    pub fn new(max_keys: usize, clock: Clock) -> Self {
        let memory = Arc::new(Memory::new(max_keys, clock));
        janitor::watch(&memory);
        Self(memory)
    }

    /// Counters in memory for a policy's quotas.
    pub fn under(policy: &Policy, clock: Clock) -> Self {
        let counters = Self::new(policy.server.max_keys, clock);
        counters.set_policy(policy);
        counters
    }

    /// Takes a claim. The permit holds its units in flight, if any limit counts those.
    pub fn take<'p>(&self, claim: &Claim<'p>) -> (Decision<'p>, Option<Permit>) {
        self.take_ref(ClaimRef { cost: claim.cost, owner: claim.owner, parts: &claim.parts })
    }

    #[inline(always)]
    pub(crate) fn take_ref<'p>(&self, claim: ClaimRef<'_, 'p, impl AsRef<str>>) -> (Decision<'p>, Option<Permit>) {
        let decision = self.0.take(ClaimRef { ..claim });
        let in_flight = !decision.refused && claim.parts.iter().any(|part| part.allowance.limits_concurrency);
        (decision, in_flight.then(|| self.permit(claim, decision.shadowed)))
    }

    #[inline(never)]
    fn permit(&self, claim: ClaimRef<impl AsRef<str>>, shadowed: u32) -> Permit {
        let held =
            claim.parts.iter().enumerate().filter(|(i, p)| p.allowance.limits_concurrency && shadowed & 1 << i == 0);
        let keys = held.map(|(_, part)| (part.allowance.id, part.key.as_ref().into())).collect();
        Permit(Box::new(Held { counters: self.clone(), cost: claim.cost, keys, also: None }))
    }
}

#[cfg(feature = "redis")]
impl Counters {
    pub(crate) fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// For a claim that a shared store has decided.
    pub(crate) fn permit_for(&self, claim: &Claim, decision: &Decision) -> Option<Permit> {
        let in_flight = !decision.refused && claim.parts.iter().any(|part| part.allowance.limits_concurrency);
        let claim = ClaimRef { cost: claim.cost, owner: claim.owner, parts: &claim.parts };
        in_flight.then(|| self.permit(claim, decision.shadowed))
    }
}

impl std::ops::Deref for Counters {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.0
    }
}

/// Units in flight. Dropping it gives them back.
pub struct Permit(Box<Held>);

struct Held {
    counters: Counters,
    cost: u32,
    keys: SmallVec<[(QuotaId, CompactString); 1]>,
    also: Option<Box<dyn Send + Sync>>,
}

#[cfg(feature = "redis")]
impl Permit {
    pub(crate) fn along_with(mut self, guard: impl Send + Sync + 'static) -> Self {
        self.0.also = Some(Box::new(guard));
        self
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        for (quota, key) in &self.0.keys {
            self.0.counters.release(*quota, key, self.0.cost);
        }
        drop(self.0.also.take());
    }
}
