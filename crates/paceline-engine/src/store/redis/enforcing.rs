//! Takes enforced claims from Redis.
//!
//! The script decides and charges, and returns the usage that it found. This module replays the claims on that usage
//! with the same arithmetic as the table in memory, so that remainders and waits are computed in one place only. The
//! result is copied into the replica, which decides during an outage.

use std::sync::Arc;

use paceline_core::claim::{Claim, LimitSet};
use paceline_core::decision::{Decision, OwnedDecision};
use paceline_core::limit::{Algorithm, Charges};
use paceline_core::time::Span;
use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::amendments::RedisReceipt;
use super::clock_pair::ClockPair;
use super::inbox::Job;
use super::leases::Lease;
use super::names::Scope;
use super::owned_claim::OwnedClaim;
use super::reply::ClaimResult;
use super::{RedisStore, StoreState, Unreachable};
use crate::store::memory::KeyCapacity;
use crate::store::{Counters, OpenCharge, Permit, Receipt, TakeResult};

/// The delay before a claim that a concurrency limit refused is tried once more. A caller can get its response from one
/// node and reach the next node before Redis hears that the caller's slot is free.
const RELEASE_LAG: Span = Span::millis(25);

/// The outcome of one claim, on its way from the worker to the caller. If the caller has gone, dropping the outcome
/// refunds the charge.
pub(super) struct ClaimOutcome {
    claim: Arc<OwnedClaim>,
    decision: OwnedDecision,
    permit: Option<Permit>,
    /// The receipt, or `None` if nothing was charged or the caller has taken the receipt.
    receipt: Option<Receipt>,
}

impl ClaimOutcome {
    /// Hands the permit and the receipt to the caller, which cancels the refund on drop.
    fn into_taken<'p>(mut self, claim: &Claim<'p>) -> TakeResult<'p> {
        let decision = self.decision.attach(|part| claim.parts[part].limit_set);
        TakeResult { decision, permit: self.permit.take(), receipt: self.receipt.take().unwrap_or_default() }
    }
}

impl Drop for ClaimOutcome {
    fn drop(&mut self) {
        if let Some(receipt) = self.receipt.take() {
            OpenCharge::new(&self.claim.counters, &self.claim.borrowed(), receipt).refund();
        }
    }
}

impl RedisStore {
    /// Takes a claim, all or nothing. `counters` are this node's replica, and decide while the store is unreachable.
    pub async fn take<'p>(&self, counters: &Counters, claim: &Claim<'p>) -> Result<TakeResult<'p>, Unreachable> {
        if claim.parts.iter().all(|part| part.limit_set.limits.is_empty()) {
            return Ok(TakeResult::default());
        }
        // A cost that exceeds a limit is refused whatever the usage, so Redis need not be asked.
        if claim.parts.iter().any(|part| part.can_never_fit() && !part.limit_set.shadow) {
            return Ok(counters.take(claim));
        }
        let state = self.state();
        let mut owned = OwnedClaim::of(counters, claim);
        let limit_set_of = |part: usize| &**claim.parts[part].limit_set;
        if let Some(refusal) = state.refusal_cache.get(&owned, counters.clock().now().mono) {
            return Ok(TakeResult { decision: refusal.attach(limit_set_of), ..TakeResult::default() });
        }
        match counters.capacity_for(claim) {
            KeyCapacity::Available => {}
            KeyCapacity::ByEvicting => owned.has_short_ttl = true,
            KeyCapacity::Exhausted => {
                return Ok(TakeResult { decision: Decision::key_budget_exceeded(), ..TakeResult::default() });
            }
        }

        let submit = |owned| {
            let (sender, receiver) = oneshot::channel();
            state.inbox.submit(Job::Take(owned, sender));
            receiver
        };
        let is_refused_for_concurrency = |outcome: &ClaimOutcome| {
            let Decision { refused, limit_status, .. } = outcome.decision.attach(limit_set_of);
            refused && limit_status.is_some_and(|limit_status| limit_status.limit().algorithm() == Algorithm::InFlight)
        };
        let counts_in_flight = claim.parts.iter().any(|part| part.limit_set.limits_concurrency);
        let for_retry = counts_in_flight.then(|| owned.clone());
        let mut reply = submit(owned).await;
        if let Some(owned) = for_retry
            && reply.as_ref().is_ok_and(is_refused_for_concurrency)
        {
            state.sleep(RELEASE_LAG).await;
            reply = submit(owned).await;
        }

        match reply {
            Ok(outcome) => Ok(outcome.into_taken(claim)),
            Err(_) if state.settings.deny_on_failure && !claim.parts.iter().all(|part| part.limit_set.shadow) => {
                Err(Unreachable)
            }
            Err(_) => Ok(take_locally(state, counters, claim)),
        }
    }

    /// Lifts any short TTL from a claim's counters in Redis, now that the upstream has accepted the claim's credential.
    pub(crate) fn protect_counters(&self, counters: &Counters, claim: &Claim) {
        if !claim.parts.is_empty() {
            self.state().inbox.submit(Job::Refresh(OwnedClaim::of(counters, claim), oneshot::channel().0));
        }
    }
}

/// Takes a claim from the replica during an outage, and records the claim for the resync.
fn take_locally<'p>(state: &Arc<StoreState>, counters: &Counters, claim: &Claim<'p>) -> TakeResult<'p> {
    let mut taken = counters.take(claim);
    state.resync.lock().note_taken_locally(counters, claim);
    taken.permit = taken.permit.map(|permit| add_lease(permit, state, claim, &taken.decision));
    taken.receipt.in_redis = Some(RedisReceipt { state: state.clone(), clocks: None });
    taken
}

/// Attaches a lease to `permit` for the units that `decision` has put in flight.
fn add_lease(permit: Permit, state: &Arc<StoreState>, claim: &Claim, decision: &Decision) -> Permit {
    let parts = claim.parts.iter().enumerate();
    let in_flight = parts.filter(|(index, part)| part.limit_set.limits_concurrency && decision.charges(*index));
    permit.with_lease(Lease::of(state, in_flight.map(|(_, part)| (Scope::of(part, false), part.cost))))
}

/// Returns whether `decision` is a refusal that only the passing of its wait can change.
fn is_cacheable(claim: &Claim, decision: &Decision) -> bool {
    // Units in flight and estimates may come back at any moment.
    let may_be_refunded = || claim.parts.iter().any(|part| part.limit_set.limits_concurrency || part.is_estimate);
    // While a claim of several units waits, the remainder that its refusal shows grows, except in a fixed window.
    let has_steady_remainder =
        |algorithm| claim.parts.iter().all(|part| part.cost == 1) || algorithm == Algorithm::FixedWindow;
    decision.refused
        && decision.limit_status.is_some_and(|limit_status| has_steady_remainder(limit_status.limit().algorithm()))
        && !may_be_refunded()
}

/// Returns an outcome for each of `count` equal claims, by replaying them on the usage that the script found. It also
/// updates the replica and the refusal cache.
pub(super) fn decide(
    state: &Arc<StoreState>,
    owned: OwnedClaim,
    count: usize,
    mut result: ClaimResult,
) -> Vec<ClaimOutcome> {
    let owned = Arc::new(owned);
    let claim = owned.borrowed();
    let now = result.at;
    let mut units_charged = SmallVec::<[u64; 2]>::from_elem(0, claim.parts.len());
    let mut decisions = Vec::with_capacity(count);
    for position in 0..count {
        let mut decision = Decision::default();
        for (index, (part, stored)) in claim.parts.iter().zip(&mut result.parts).enumerate() {
            decision.check(index, part, &mut stored.usage, now);
        }
        // Lua's doubles round beyond 2^53. If the replay disagrees with the script for that reason, the script wins.
        if position < result.admitted {
            decision = Decision { shadowed: decision.shadowed, ..Decision::default() };
        } else {
            decision.refused = true;
            decision.wait = decision.wait.max(Span(1));
        }
        let mut charges = Charges::new();
        for (index, (part, stored)) in claim.parts.iter().zip(&mut result.parts).enumerate() {
            if decision.charges(index) {
                decision.charge(part, &mut stored.usage, now.mono);
                stored.usage.record_charges(index, &part.limit_set.limits, now.mono, &mut charges);
                units_charged[index] += u64::from(part.cost);
            }
        }
        decisions.push((decision, charges));
    }

    for ((part, stored), units) in claim.parts.iter().zip(&mut result.parts).zip(units_charged) {
        stored.usage.advance(&part.limit_set.limits, now);
        owned.counters.replicate(part, claim.owner, &stored.usage, units, now.mono);
    }
    let part_index = |limit_set: &LimitSet| claim.parts.iter().position(|part| part.limit_set.id == limit_set.id);
    if let Some((last, _)) = decisions.last()
        && is_cacheable(&claim, last)
    {
        state.refusal_cache.insert(OwnedClaim::clone(&owned), last.detach(part_index), now.mono);
    }
    let outcome = |(decision, charges): (Decision, Charges)| {
        let permit = owned.counters.permit(&claim.parts, &decision);
        let in_redis = || Some(RedisReceipt { state: state.clone(), clocks: Some(ClockPair(now)) });
        ClaimOutcome {
            claim: owned.clone(),
            decision: decision.detach(part_index),
            permit: permit.map(|permit| add_lease(permit, state, &claim, &decision)),
            receipt: (!charges.is_empty()).then(|| Receipt {
                charges,
                resets: owned.counters.resets.count(),
                in_redis: in_redis(),
            }),
        }
    };
    decisions.into_iter().map(outcome).collect()
}
