//! Confirms paced turns with Redis, which spaces the turns of all nodes.
//!
//! Pacing is optimistic. The local scheduler grants a turn as it would on a single node, and Redis then confirms or
//! denies the turn, so queueing, priorities and learning need no distributed version. Each reply becomes one verdict
//! for each scope, which tells the scheduler when it is worth asking again.

use std::iter::repeat;

use paceline_core::claim::{Claim, Part};
use paceline_core::limit::{Algorithm, Counter, Limit};
use paceline_core::schedule::{SharedGates, StoreReply};
use paceline_core::time::{Mono, Now, Span};
use tokio::sync::oneshot;

use super::RedisStore;
use super::claim_shape::{ClaimShape, PartShape};
use super::fairness::{Denials, RETRY_EVERY};
use super::inbox::Job;
use super::names::Scope;
use super::reply::{ClaimResult, PartResult, StoredLearnedLimits};
use super::shared_turn::SharedTurn;
use crate::pacing::Turn;

/// Redis gives out a turn at most this far ahead, because a more urgent request cannot take a turn once it is given
/// out.
const HORIZON: Span = Span::millis(100);
/// A node asks this long, plus a round trip, before the next turn is due, so that no turn is wasted.
const LEAD: Span = Span::millis(20);
/// The polling interval of a request that waits behind estimates. No node is told when another refunds an estimate.
const ESTIMATE_RETRY_EVERY: Span = Span::millis(250);

/// Asks Redis for one turn.
pub(super) struct TurnRequest {
    pub shape: ClaimShape,
    pub scopes: Vec<Scope>,
    /// The channel for the script's result, and for the turn if the script admitted it.
    pub reply: oneshot::Sender<(ClaimResult, Option<SharedTurn>)>,
}

/// The result of asking Redis to confirm a turn.
pub(crate) enum Confirmation {
    /// The request may be sent now.
    Yes(SharedTurn),
    /// The turn must be given back. The scheduler now knows how long to wait.
    NotYet,
    /// The store is unreachable, and was set up to deny during an outage.
    Unreachable,
}

/// The values that a turn request needs from the scheduler, read under one lock.
struct GrantSnapshot {
    gates: Vec<SharedGates>,
    max_pause: Span,
    asked_at: Mono,
}

impl RedisStore {
    /// Asks Redis to confirm a turn that the local scheduler has granted, and waits until the turn is due.
    pub(crate) async fn confirm(&self, turn: &mut Turn, claim: &Claim<'_>, denials: &mut Denials) -> Confirmation {
        let state = self.state().clone();
        let scopes: Vec<_> = claim.parts.iter().map(|part| Scope::of(part, true)).collect();
        let GrantSnapshot { gates, max_pause, asked_at } = turn.with(|scheduler, grant, now| GrantSnapshot {
            gates: scheduler.shared_gates(grant, now),
            max_pause: scheduler.max_pause(),
            asked_at: now.mono,
        });
        let shape = paced_shape(claim, gates, max_pause);
        let (reply, receiver) = oneshot::channel();
        state.inbox.submit(Job::Turn(TurnRequest { shape: shape.clone(), scopes: scopes.clone(), reply }));
        let Ok((mut result, shared_turn)) = receiver.await else {
            // The store is unreachable. Empty verdicts let the scheduler's queues move again.
            turn.with(|scheduler, grant, now| scheduler.apply_store_reply(grant, repeat(StoreReply::default()), now));
            return if state.settings.deny_on_failure {
                Confirmation::Unreachable
            } else {
                Confirmation::Yes(SharedTurn::uncharged(&state, &shape, scopes))
            };
        };

        let (wait, to_hold) = turn.with(|scheduler, grant, now| {
            let is_admitted = result.admitted > 0;
            for (index, PartResult { usage, learned, .. }) in result.parts.iter().enumerate() {
                if is_admitted {
                    scheduler.note_usage(grant, index, usage, now);
                }
                if let Some(StoredLearnedLimits { stamp, age, limits }) = learned {
                    scheduler.adopt_learned(grant, index, (*stamp, *age, limits), now);
                }
            }
            let at = result.at;
            let round_trip = now.mono - asked_at;
            let parts = result.parts.iter_mut().zip(&shape.parts).zip(&claim.parts);
            let verdicts = parts.map(|((stored, part_shape), part)| {
                let verdict = if is_admitted {
                    verdict_after_turn(stored, part_shape, at.mono - round_trip)
                } else {
                    verdict_after_denial(stored, part_shape, at, round_trip)
                };
                retry_soon_if_estimated(verdict, part, now)
            });
            if is_admitted {
                scheduler.apply_store_reply(grant, verdicts, now);
                return (at.mono - now.mono, Vec::new());
            }
            let mut verdicts: Vec<_> = verdicts.collect();
            let other_holds = result.parts.iter().map(|part| part.hold.blocking(state.node, at.mono));
            let one_turn =
                |part: usize| Span(shape.parts[part].unit_turn.0.saturating_mul(shape.parts[part].cost.into()));
            let to_hold = denials.note(&mut verdicts, other_holds, one_turn, Now { mono: now.mono, wall: at.wall });
            scheduler.apply_store_reply(grant, verdicts, now);
            (Span::ZERO, to_hold)
        });
        for (part, until) in to_hold {
            denials.hold(&state, &scopes[part], until, shape.parts[part].unit_turn);
        }
        let Some(shared_turn) = shared_turn else { return Confirmation::NotYet };
        if wait > Span::ZERO {
            state.sleep(wait).await;
            // The upstream may have paused a scope during the sleep. Dropping the shared turn then refunds it.
            if turn.with(|scheduler, grant, now| scheduler.is_paused(grant, now)) {
                return Confirmation::NotYet;
            }
        }
        Confirmation::Yes(shared_turn)
    }
}

/// Builds the shape of a paced claim from the scheduler's limits.
fn paced_shape(claim: &Claim, gates: Vec<SharedGates>, max_pause: Span) -> ClaimShape {
    let part_shape = |(SharedGates { interval, unit_turn, limits }, &Part { cost, .. })| {
        // A halved burst or an advertised limit may be less than the cost. Raising the burst to the cost lets such a
        // request go by itself, instead of never.
        let limits = limits.into_iter().map(|(limit, extra)| (limit.with_burst(limit.burst().max(cost)), extra));
        PartShape { cost, shadow: false, interval: Some(interval), unit_turn, limits: limits.collect() }
    };
    ClaimShape {
        horizon: Some(HORIZON),
        max_pause,
        max_ttl: None,
        parts: gates.into_iter().zip(&claim.parts).map(part_shape).collect(),
    }
}

/// Caps the wait of a part whose cost is an estimate at [`ESTIMATE_RETRY_EVERY`].
fn retry_soon_if_estimated(mut verdict: StoreReply, part: &Part, now: Now) -> StoreReply {
    if part.is_estimate {
        verdict.ask_at = verdict.ask_at.min(now.mono + ESTIMATE_RETRY_EVERY);
    }
    verdict
}

/// Returns the verdict for one part of an admitted claim. `asking_at` is one round trip before the claim's turn.
fn verdict_after_turn(stored: &PartResult, part: &PartShape, asking_at: Mono) -> StoreReply {
    let gap = part.gap();
    let ask_at = if gap > Span::ZERO { asking_at + gap - LEAD } else { Mono(0) };
    StoreReply { is_denied: false, ask_at, paused_until: stored.paused_until }
}

/// Returns the verdict for one part of a denied claim. The retry time has jitter, so that no node always asks second.
fn verdict_after_denial(stored: &mut PartResult, part: &PartShape, at: Now, round_trip: Span) -> StoreReply {
    let limits: Vec<_> = part.limits.iter().map(|&(limit, _)| limit).collect();
    stored.usage.advance(&limits, at);
    let blocks_until = |(limit, counter): (&Limit, &Counter)| match counter.wait(limit, part.cost, at.mono) {
        Span::ZERO => None,
        _ if limit.algorithm() == Algorithm::InFlight => Some(at.mono + RETRY_EVERY),
        wait => Some(at.mono + wait + Span(fastrand::u64(..2_000))),
    };
    let blocked_until = limits.iter().zip(stored.usage.counters()).filter_map(blocks_until).max();
    let lead = Span(fastrand::u64(LEAD.0..HORIZON.0 / 2)) + round_trip;
    StoreReply {
        is_denied: blocked_until.is_some() || stored.next_turn > at.mono + HORIZON,
        ask_at: (stored.next_turn - lead).max(blocked_until.unwrap_or_default()),
        paused_until: stored.paused_until,
    }
}
