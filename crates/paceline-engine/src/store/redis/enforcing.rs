//! Taking a claim from the store. The script decides; the same arithmetic as in memory then works out what to say.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use ahash::HashMap;
use paceline_core::claim::{Claim, LimitSet, Owner};
use paceline_core::decision::{Decision, LimitStatus, OwnedDecision};
use paceline_core::limit::{Algorithm, Charges};
use paceline_core::time::{Mono, Span};
use parking_lot::Mutex;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::amendments::RedisReceipt;
use super::call::{ClaimResult, ClaimShape, ClockPair, PartShape};
use super::inbox::Job;
use super::leases::Lease;
use super::names::Scope;
use super::{Store, StoreState, Unreachable};
use crate::store::amend::OwnedPart;
use crate::store::memory::KeyCapacity;
use crate::store::{Counters, OpenCharge, Permit, Receipt, Taken};

/// A refusal holds until its wait is over, unless another node gives a charge back or an operator resets the key.
const REFUSAL_TTL: Span = Span::SECOND;
/// A caller may have its answer from one node, and be at the next, before the store hears that its place is free.
const RELEASE_LAG: Span = Span::millis(25);
/// Under a flood of junk credentials, how long the store keeps a key that the upstream has not accepted.
const UNPROVEN_TTL: Span = Span::secs(60);

/// A claim that can cross threads. Equal ones are decided together.
#[derive(Clone)]
pub(super) struct OwnedClaim {
    /// This node's copy of the usage.
    pub counters: Counters,
    owner: Owner,
    has_short_ttl: bool,
    parts: SmallVec<[OwnedPart; 2]>,
}

impl OwnedClaim {
    pub fn of(counters: &Counters, claim: &Claim) -> Self {
        let parts = claim.parts.iter().map(OwnedPart::of).collect();
        Self { counters: counters.clone(), owner: claim.owner, has_short_ttl: false, parts }
    }

    fn identity(&self) -> impl Iterator<Item = (*const LimitSet, &str, u32)> {
        self.parts.iter().map(|part| (Arc::as_ptr(&part.limit_set), part.key.as_str(), part.cost))
    }

    pub fn borrowed(&self) -> Claim<'_> {
        Claim { owner: self.owner, parts: self.parts.iter().map(OwnedPart::borrowed).collect() }
    }

    pub fn scopes(&self) -> SmallVec<[Scope; 2]> {
        self.borrowed().parts.iter().map(|part| Scope::of(part, false)).collect()
    }

    pub fn shape(&self) -> ClaimShape {
        let part = |OwnedPart { limit_set, cost, .. }: &OwnedPart| PartShape {
            cost: *cost,
            shadow: limit_set.shadow,
            interval: None,
            unit_turn: Span::ZERO,
            limits: limit_set.limits.iter().map(|&limit| (limit, Span::ZERO)).collect(),
        };
        let (max_ttl, parts) = (self.has_short_ttl.then_some(UNPROVEN_TTL), self.parts.iter().map(part).collect());
        ClaimShape { horizon: None, max_pause: Span::ZERO, max_ttl, parts }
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
        self.identity().for_each(|part| part.hash(state));
    }
}

/// The store's answer to one claim, on its way to the caller. If the caller has hung up, it gives the charge back.
pub(super) struct ClaimOutcome {
    claim: Arc<OwnedClaim>,
    owned_decision: OwnedDecision,
    permit: Option<Permit>,
    /// `None` once the caller has it, or if nothing was charged.
    receipt: Option<Receipt>,
}

impl ClaimOutcome {
    fn receive<'p>(mut self, claim: &Claim<'p>) -> Taken<'p> {
        let decision = self.owned_decision.attach(|part| claim.parts[part].limit_set);
        Taken { decision, permit: self.permit.take(), receipt: self.receipt.take().unwrap_or_default() }
    }
}

impl Drop for ClaimOutcome {
    fn drop(&mut self) {
        if let Some(receipt) = self.receipt.take() {
            OpenCharge::new(&self.claim.counters, &self.claim.borrowed(), receipt).refund();
        }
    }
}

/// Recent refusals, and when each was made.
#[derive(Default)]
pub(super) struct RefusalCache(Mutex<HashMap<OwnedClaim, (OwnedDecision, Mono)>>);

impl RefusalCache {
    fn get(&self, claim: &OwnedClaim, now: Mono) -> Option<OwnedDecision> {
        let (owned_decision, at) = *self.0.lock().get(claim)?;
        owned_decision.after(now - at).filter(|_| now - at < REFUSAL_TTL)
    }

    pub fn evict_expired(&self, now: Mono) {
        self.0.lock().retain(|_, (_, at)| now - *at < REFUSAL_TTL);
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}

impl Store {
    /// Takes a claim. `counters` follow the store, and decide while it is away.
    pub async fn take<'p>(&self, counters: &Counters, claim: &Claim<'p>) -> Result<Taken<'p>, Unreachable> {
        if claim.parts.iter().all(|part| part.limit_set.limits.is_empty()) {
            return Ok(Taken::default());
        }
        // No usage makes a difference to such a claim, so the store need not be asked.
        if claim.parts.iter().any(|part| part.can_never_fit() && !part.limit_set.shadow) {
            return Ok(counters.take(claim));
        }
        let (state, mut owned) = (self.state(), OwnedClaim::of(counters, claim));
        let quota = |part: usize| &**claim.parts[part].limit_set;
        if let Some(owned_decision) = state.refusal_cache.get(&owned, counters.clock().now().mono) {
            return Ok(Taken { decision: owned_decision.attach(quota), ..Taken::default() });
        }
        match counters.capacity_for(claim) {
            KeyCapacity::Exhausted => return Ok(Taken { decision: Decision::no_room(), ..Taken::default() }),
            fit => owned.has_short_ttl = fit == KeyCapacity::ByEvicting,
        }
        let ask = |owned| {
            let (reply, answer) = oneshot::channel();
            state.inbox.submit(Job::Take(owned, reply));
            answer
        };
        let counts_in_flight = claim.parts.iter().any(|part| part.limit_set.limits_concurrency);
        let (again, mut answer) = (counts_in_flight.then(|| owned.clone()), ask(owned).await);
        let is_refused_for_concurrency = |outcome: &ClaimOutcome| {
            let Decision { refused, limit_status, .. } = outcome.owned_decision.attach(quota);
            refused && limit_status.is_some_and(|limit_status| limit_status.limit().algorithm() == Algorithm::InFlight)
        };
        if let Some(owned) = again.filter(|_| answer.as_ref().is_ok_and(is_refused_for_concurrency)) {
            state.sleep(RELEASE_LAG).await;
            answer = ask(owned).await;
        }
        match answer {
            Ok(outcome) => Ok(outcome.receive(claim)),
            Err(_) if state.settings.deny_on_failure && !claim.parts.iter().all(|part| part.limit_set.shadow) => {
                Err(Unreachable)
            }
            Err(_) => {
                let mut taken = counters.take(claim);
                state.resync.lock().note_taken_locally(counters, claim);
                taken.permit = taken.permit.map(|permit| add_lease(permit, state, claim, &taken.decision));
                taken.receipt.in_redis = Some(RedisReceipt { state: state.clone(), clocks: None });
                Ok(taken)
            }
        }
    }

    /// Has the store keep a claim's counters until they are whole, now that its credential has proved good.
    pub(crate) fn vouch(&self, counters: &Counters, claim: &Claim) {
        if !claim.parts.is_empty() {
            self.state().inbox.submit(Job::Refresh(OwnedClaim::of(counters, claim), oneshot::channel().0));
        }
    }
}

fn add_lease(permit: Permit, state: &Arc<StoreState>, claim: &Claim, decision: &Decision) -> Permit {
    let held =
        claim.parts.iter().enumerate().filter(|(i, part)| part.limit_set.limits_concurrency && decision.charges(*i));
    permit.with_lease(Lease::of(state, held.map(|(_, part)| (Scope::of(part, false), part.cost))))
}

/// Answers each of `count` equal claims in turn, from what the script found before the first.
pub(super) fn decide(
    state: &Arc<StoreState>,
    owned: OwnedClaim,
    count: usize,
    mut found: ClaimResult,
) -> Vec<ClaimOutcome> {
    let owned = Arc::new(owned);
    let (claim, now) = (owned.borrowed(), found.at);
    let mut held = SmallVec::<[u64; 2]>::from_elem(0, claim.parts.len());
    let mut decisions = Vec::with_capacity(count);
    for position in 0..count {
        let mut decision = Decision::default();
        for (index, (part, found)) in claim.parts.iter().zip(&mut found.parts).enumerate() {
            decision.check(index, part, &mut found.usage, now);
        }
        // Lua's numbers round beyond 2^53, and where that makes a difference the script has the last word.
        match position < found.admitted {
            true => decision = Decision { shadowed: decision.shadowed, ..Decision::default() },
            false => (decision.refused, decision.wait) = (true, decision.wait.max(Span(1))),
        }
        let mut charges = Charges::new();
        for (index, (part, found)) in claim.parts.iter().zip(&mut found.parts).enumerate() {
            if decision.charges(index) {
                decision.charge(part, &mut found.usage, now.mono);
                found.usage.note_charges(index, &part.limit_set.limits, now.mono, &mut charges);
                held[index] += u64::from(part.cost);
            }
        }
        decisions.push((decision, charges));
    }

    for ((part, found), held) in claim.parts.iter().zip(&mut found.parts).zip(held) {
        found.usage.advance(&part.limit_set.limits, now);
        owned.counters.replicate(part, claim.owner, &found.usage, held, now.mono);
    }
    let part_index = |quota: &LimitSet| claim.parts.iter().position(|part| part.limit_set.id == quota.id);
    // Places in flight and estimates may come back at any moment, and what is left of a dearer claim's limit grows while
    // that claim waits.
    let is_cacheable = |limit_status: LimitStatus| {
        let is_steady =
            claim.parts.iter().all(|part| part.cost == 1) || limit_status.limit().algorithm() == Algorithm::FixedWindow;
        is_steady && !claim.parts.iter().any(|part| part.limit_set.limits_concurrency || part.is_estimate)
    };
    if let Some((last, _)) =
        decisions.last().filter(|(last, _)| last.refused && last.limit_status.is_some_and(is_cacheable))
    {
        state.refusal_cache.0.lock().insert(OwnedClaim::clone(&owned), (last.detach(part_index), now.mono));
    }
    let answer = |(decision, charges): (Decision, Charges)| {
        let permit = owned.counters.permit(&claim.parts, &decision);
        let in_redis = || Some(RedisReceipt { state: state.clone(), clocks: Some(ClockPair(now)) });
        ClaimOutcome {
            claim: owned.clone(),
            owned_decision: decision.detach(part_index),
            permit: permit.map(|permit| add_lease(permit, state, &claim, &decision)),
            receipt: (!charges.is_empty()).then(|| Receipt { charges, in_redis: in_redis() }),
        }
    };
    decisions.into_iter().map(answer).collect()
}
