//! The charges and the lease that a paced turn has in Redis.
//!
//! A confirmed turn is a reservation, which an RAII guard holds. The charges are refunded on drop unless the request
//! was sent, so a request that is cancelled uses none of the rate that the nodes share.

use std::sync::Arc;

use paceline_core::judge::Judgement;
use paceline_core::limit::{Counter, Limit};
use paceline_core::time::{Now, Span};

use super::StoreState;
use super::amendments::{Amendment, AmendmentTarget};
use super::claim_shape::{ClaimShape, PartShape};
use super::clock_pair::ClockPair;
use super::inbox::Job;
use super::leases::Lease;
use super::names::Scope;
use super::reply::{ClaimResult, PartResult};
use crate::pacing::Turn;

/// A turn's reservation in Redis. Dropping the value refunds the charges, but [`keep`](Self::keep) does not.
pub(crate) struct SharedTurn {
    state: Arc<StoreState>,
    scopes: Vec<Scope>,
    /// The charge for each part of the claim. The list is empty for a turn that was granted during an outage.
    charges: Vec<PartCharge>,
    _lease: Option<Lease>,
}

/// The charge in Redis for one part of a claim.
struct PartCharge {
    /// The units that Redis counts now.
    units: u32,
    /// An amendment for each counter that was charged, complete except for its `change`.
    templates: Vec<Amendment>,
}

impl SharedTurn {
    /// Creates a turn that this node has granted locally during an outage. The resync sends its usage afterwards.
    pub(super) fn uncharged(state: &Arc<StoreState>, shape: &ClaimShape, scopes: Vec<Scope>) -> Self {
        let in_flight = shape.parts.iter().zip(&scopes).filter(|(part, _)| part.counts_in_flight());
        let lease = Lease::of(state, in_flight.map(|(part, scope)| (scope.clone(), part.cost)));
        Self { state: state.clone(), scopes, charges: Vec::new(), _lease: lease }
    }

    /// Creates a turn that the script has admitted and charged.
    pub(super) fn charged(
        state: &Arc<StoreState>,
        shape: &ClaimShape,
        scopes: Vec<Scope>,
        result: &ClaimResult,
    ) -> Self {
        let mut turn = Self::uncharged(state, shape, scopes);
        for ((part, scope), stored) in shape.parts.iter().zip(&turn.scopes).zip(&result.parts) {
            let templates = amendment_templates(part, scope, stored, result.at);
            turn.charges.push(PartCharge { units: part.cost, templates });
        }
        turn
    }

    /// Changes the charge in Redis for one `part` of the claim to `units`.
    pub fn amend(&mut self, part: usize, units: u32) {
        let Some(charge) = self.charges.get_mut(part) else { return };
        let change = i64::from(units) - i64::from(charge.units);
        charge.units = units;
        if change == 0 {
            return;
        }
        // As on a single node, a debt does not lengthen the gap to the next turn.
        let applies = |template: &&Amendment| change < 0 || matches!(template.target, AmendmentTarget::Limit(_));
        let amendments =
            charge.templates.iter().filter(applies).map(|template| Amendment { change, ..template.clone() });
        self.state.amend(amendments);
    }

    /// Ends the turn, and leaves its charges in Redis as they are now.
    pub fn keep(mut self) {
        self.charges.clear();
    }

    /// Lets the scheduler learn from a response, and shares any longer pause or changed limits with the other nodes.
    pub fn learn(&self, turn: &mut Turn, judgement: &Judgement) {
        let jobs = turn.with(|scheduler, grant, now| {
            let before: Vec<_> = (0..self.scopes.len()).map(|part| scheduler.learned(grant, part)).collect();
            scheduler.learn(grant, judgement, now);
            let mut jobs = Vec::new();
            for (part, (scope, (learned_before, was_paused_until))) in self.scopes.iter().zip(before).enumerate() {
                let (learned, paused_until) = scheduler.learned(grant, part);
                if paused_until > was_paused_until.max(now.mono) {
                    jobs.push(Job::Pause(scope.clone(), paused_until));
                }
                if learned.should_share_after(&learned_before) {
                    jobs.push(Job::ShareLearned(scope.clone(), learned));
                }
            }
            jobs
        });
        for job in jobs {
            self.state.inbox.submit(job);
        }
    }
}

impl Drop for SharedTurn {
    fn drop(&mut self) {
        for part in 0..self.charges.len() {
            self.amend(part, 0);
        }
    }
}

/// Returns an amendment with no change for each counter that the script has just charged for one part. `at` is the time
/// of the turn.
fn amendment_templates(shape: &PartShape, scope: &Scope, stored: &PartResult, at: Now) -> Vec<Amendment> {
    let template =
        |target, expires| Amendment { scope: scope.clone(), target, expires, clocks: Some(ClockPair(at)), change: 0 };
    let for_limit = |(&(limit, extra), counter): (&(Limit, Span), &Counter)| {
        let expires = match *counter {
            Counter::Bucket { .. } => {
                let mut counter = counter.clone();
                counter.advance(&limit, at);
                counter.charge(&limit, shape.cost, at.mono);
                counter.last_charge(0, &limit, at.mono)?.expires
            }
            Counter::Window { ends, .. } if ends > at.mono => ends,
            // The stored window had ended, so the script opened a new window with the end that this node proposed.
            Counter::Window { .. } => at.mono + extra,
            _ => counter.last_charge(0, &limit, at.mono + extra)?.expires,
        };
        Some(template(AmendmentTarget::Limit(limit), expires))
    };
    let interval = shape.interval.filter(|&nanos| nanos > 0);
    let for_spacing = interval.map(|nanos| template(AmendmentTarget::Spacing(nanos), at.mono + shape.gap()));
    shape.limits.iter().zip(stored.usage.counters()).filter_map(for_limit).chain(for_spacing).collect()
}
