//! Having a turn confirmed by the store, which spaces all nodes' turns out between them.

use std::iter::repeat;
use std::sync::Arc;

use paceline_core::claim::{Claim, Part};
use paceline_core::judge::Judgement;
use paceline_core::limit::{Algorithm, Counter, Limit};
use paceline_core::schedule::{SharedGates, StoreSays};
use paceline_core::time::{Mono, Now, Span};
use tokio::sync::oneshot;

use super::amendments::{Amendment, AmendmentTarget};
use super::call::{ClaimResult, ClaimShape, ClockPair, PartResult, PartShape};
use super::fairness::{Denials, RETRY_EVERY};
use super::inbox::Job;
use super::leases::Lease;
use super::names::Scope;
use super::{Store, StoreState};
use crate::pacing::Turn;

/// The store gives out a turn this far ahead at most, because until then nothing more urgent can take it.
const HORIZON: Span = Span::millis(100);
/// A node asks a round trip and this long before the next turn is due, so that none is wasted.
const LEAD: Span = Span::millis(20);
/// No node is told when another gives back part of an estimate, so one that waits for such room asks this often.
const ESTIMATE_RETRY_EVERY: Span = Span::millis(250);

pub(super) struct TurnRequest {
    pub shape: ClaimShape,
    pub scopes: Vec<Scope>,
    pub reply: oneshot::Sender<(ClaimResult, Option<SharedTurn>)>,
}

pub(crate) enum Confirmed {
    Yes(SharedTurn),
    /// The scheduler now knows how long to wait.
    NotYet,
    Unreachable,
}

/// A turn's side in the store. Dropping it gives its charges back, unless it has been told to [`keep`](Self::keep) them.
pub(crate) struct SharedTurn {
    state: Arc<StoreState>,
    scopes: Vec<Scope>,
    /// For each part, the units that the store counts now, and the amendments that would change that.
    charges: Vec<(u32, Vec<Amendment>)>,
    _lease: Option<Lease>,
}

impl Store {
    /// Waits until a turn that this node has granted may go.
    pub(crate) async fn confirm(&self, turn: &mut Turn, claim: &Claim<'_>, denials: &mut Denials) -> Confirmed {
        let (state, scopes) = (self.state().clone(), Vec::from_iter(claim.parts.iter().map(|p| Scope::of(p, true))));
        let (gates, max_pause, asked_at) =
            turn.with(|scheduler, grant, now| (scheduler.shared_gates(grant, now), scheduler.max_pause(), now.mono));
        let (shape, (reply, answer)) = (shape(claim, gates, max_pause), oneshot::channel());
        state.inbox.submit(Job::Turn(TurnRequest { shape: shape.clone(), scopes: scopes.clone(), reply }));
        let Ok((mut found, shared_turn)) = answer.await else {
            turn.with(|scheduler, grant, now| scheduler.hear(grant, repeat(StoreSays::default()), now));
            return match state.settings.deny_on_failure {
                true => Confirmed::Unreachable,
                false => Confirmed::Yes(SharedTurn::uncharged(&state, &shape, scopes)),
            };
        };

        let (wait, to_hold) = turn.with(|scheduler, grant, now| {
            for (index, PartResult { usage, learned, .. }) in found.parts.iter().enumerate() {
                if found.admitted > 0 {
                    scheduler.note_usage(grant, index, usage, now);
                }
                if let Some((stamp, age, learned)) = learned {
                    scheduler.follow(grant, index, (*stamp, *age, learned), now);
                }
            }
            let (at, round_trip) = (found.at, now.mono - asked_at);
            let parts = found.parts.iter_mut().zip(&shape.parts);
            if found.admitted > 0 {
                let verdicts = parts.map(|(found, part)| verdict_after_turn(found, part, at.mono - round_trip));
                scheduler.hear(
                    grant,
                    verdicts.zip(&claim.parts).map(|(verdict, part)| retry_soon_if_estimated(verdict, part, now)),
                    now,
                );
                return (at.mono - now.mono, Vec::new());
            }
            let verdicts = parts.map(|(found, part)| verdict_after_denial(found, part, at, round_trip));
            let mut verdicts = Vec::from_iter(
                verdicts.zip(&claim.parts).map(|(verdict, part)| retry_soon_if_estimated(verdict, part, now)),
            );
            let hold = found.parts.iter().map(|part| part.hold.blocking(state.node, at.mono));
            let one_turn =
                |part: usize| Span(shape.parts[part].unit_turn.0.saturating_mul(shape.parts[part].cost.into()));
            let to_hold = denials.note(&mut verdicts, hold, one_turn, Now { mono: now.mono, wall: at.wall });
            scheduler.hear(grant, verdicts, now);
            (Span::ZERO, to_hold)
        });
        for (part, until) in to_hold {
            denials.hold(&state, &scopes[part], until, shape.parts[part].unit_turn);
        }
        let Some(shared_turn) = shared_turn else { return Confirmed::NotYet };
        if wait > Span::ZERO {
            state.sleep(wait).await;
            if turn.with(|scheduler, grant, now| scheduler.is_paused(grant, now)) {
                return Confirmed::NotYet;
            }
        }
        Confirmed::Yes(shared_turn)
    }
}

/// Half a burst, or an advertised limit, may be less than the cost. Then the request goes alone.
fn shape(claim: &Claim, gates: Vec<SharedGates>, max_pause: Span) -> ClaimShape {
    let part = |(SharedGates { interval, unit_turn, limits }, &Part { cost, .. })| {
        let limits = limits.into_iter().map(|(limit, extra)| (limit.with_burst(limit.burst().max(cost)), extra));
        PartShape { cost, shadow: false, interval: Some(interval), unit_turn, limits: limits.collect() }
    };
    ClaimShape {
        horizon: Some(HORIZON),
        max_pause,
        max_ttl: None,
        parts: gates.into_iter().zip(&claim.parts).map(part).collect(),
    }
}

fn retry_soon_if_estimated(verdict: StoreSays, part: &Part, now: Now) -> StoreSays {
    if part.is_estimate {
        StoreSays { ask_at: verdict.ask_at.min(now.mono + ESTIMATE_RETRY_EVERY), ..verdict }
    } else {
        verdict
    }
}

/// The time from a turn to the next, under a part's spacing.
fn gap(part: &PartShape) -> Span {
    Span(part.interval.unwrap_or(0).saturating_mul(part.cost.into()) / 1_000)
}

/// `asking_at` is when this node would have asked, for the answer to come just in time for the turn.
fn verdict_after_turn(found: &PartResult, part: &PartShape, asking_at: Mono) -> StoreSays {
    let gap = gap(part);
    let ask_at = if gap > Span::ZERO { asking_at + gap - LEAD } else { Mono(0) };
    StoreSays { is_taken: false, ask_at, paused_until: found.paused_until }
}

/// Chance decides which node asks again first, so that none is always second.
fn verdict_after_denial(found: &mut PartResult, part: &PartShape, at: Now, round_trip: Span) -> StoreSays {
    let limits: Vec<_> = part.limits.iter().map(|&(limit, _)| limit).collect();
    found.usage.advance(&limits, at);
    let has_room_at = |(limit, counter): (&Limit, &Counter)| match counter.wait(limit, part.cost, at.mono) {
        Span::ZERO => None,
        _ if limit.algorithm() == Algorithm::InFlight => Some(at.mono + RETRY_EVERY),
        wait => Some(at.mono + wait + Span(fastrand::u64(..2_000))),
    };
    let has_room_at = limits.iter().zip(found.usage.counters()).filter_map(has_room_at).max();
    let lead = Span(fastrand::u64(LEAD.0..HORIZON.0 / 2)) + round_trip;
    StoreSays {
        is_taken: has_room_at.is_some() || found.next_turn > at.mono + HORIZON,
        ask_at: (found.next_turn - lead).max(has_room_at.unwrap_or_default()),
        paused_until: found.paused_until,
    }
}

/// How to amend what the script has just charged one part. `at` is the time of the turn.
fn amendments(shape: &PartShape, scope: &Scope, found: &PartResult, at: Now) -> Vec<Amendment> {
    let amendment =
        |target, expires| Amendment { scope: scope.clone(), target, expires, clocks: Some(ClockPair(at)), change: 0 };
    let spacing = shape
        .interval
        .filter(|&nanos| nanos > 0)
        .map(|nanos| amendment(AmendmentTarget::Spacing(nanos), at.mono + gap(shape)));
    let on_limit = |(&(limit, extra), counter): (&(Limit, Span), &Counter)| {
        let expires = match *counter {
            Counter::Bucket { .. } => {
                let mut counter = counter.clone();
                counter.advance(&limit, at);
                counter.charge(&limit, shape.cost, at.mono);
                counter.last_charge(0, &limit, at.mono)?.expires
            }
            // A window that had ended was begun anew, to end where this node said.
            Counter::Window { ends, .. } => {
                if ends > at.mono {
                    ends
                } else {
                    at.mono + extra
                }
            }
            _ => counter.last_charge(0, &limit, at.mono + extra)?.expires,
        };
        Some(amendment(AmendmentTarget::Limit(limit), expires))
    };
    shape.limits.iter().zip(found.usage.counters()).filter_map(on_limit).chain(spacing).collect()
}

impl SharedTurn {
    /// For a turn that this node has given alone, in an outage. The store is handed its usage afterwards.
    fn uncharged(state: &Arc<StoreState>, shape: &ClaimShape, scopes: Vec<Scope>) -> Self {
        let limited = shape.parts.iter().zip(&scopes).filter(|(part, _)| part.counts_in_flight());
        let lease = Lease::of(state, limited.map(|(part, scope)| (scope.clone(), part.cost)));
        Self { state: state.clone(), scopes, charges: Vec::new(), _lease: lease }
    }

    /// For a turn that the script has admitted.
    pub(super) fn charged(
        state: &Arc<StoreState>,
        shape: &ClaimShape,
        scopes: Vec<Scope>,
        found: &ClaimResult,
    ) -> Self {
        let mut turn = Self::uncharged(state, shape, scopes);
        for ((part, scope), found_part) in shape.parts.iter().zip(&turn.scopes).zip(&found.parts) {
            turn.charges.push((part.cost, amendments(part, scope, found_part, found.at)));
        }
        turn
    }

    /// Makes the store's charge for one `part` of the claim `units`.
    pub fn amend(&mut self, part: usize, units: u32) {
        let Some((charged, amendments)) = self.charges.get_mut(part) else { return };
        let change = i64::from(units) - i64::from(std::mem::replace(charged, units));
        // As on one node, a debt does not lengthen the gap to the next turn.
        let applies = |amendment: &&Amendment| change < 0 || matches!(amendment.target, AmendmentTarget::Limit(_));
        if change != 0 {
            self.state
                .amend(amendments.iter().filter(applies).map(|amendment| Amendment { change, ..amendment.clone() }));
        }
    }

    /// Leaves the charges in the store as they are now.
    pub fn keep(mut self) {
        self.charges.clear();
    }

    /// Learns from an answer, and tells the other nodes what is news.
    pub fn learn(&self, turn: &mut Turn, judgement: &Judgement) {
        let news = turn.with(|scheduler, grant, now| {
            let before: Vec<_> = (0..self.scopes.len()).map(|part| scheduler.learned(grant, part)).collect();
            scheduler.learn(grant, judgement, now);
            let mut news = Vec::new();
            for (part, (scope, (known, closed_until))) in self.scopes.iter().zip(before).enumerate() {
                let (learned, until) = scheduler.learned(grant, part);
                news.extend((until > closed_until.max(now.mono)).then(|| Job::Pause(scope.clone(), until)));
                news.extend(learned.is_news_after(&known).then(|| Job::ShareLearned(scope.clone(), learned)));
            }
            news
        });
        news.into_iter().for_each(|job| self.state.inbox.submit(job));
    }
}

impl Drop for SharedTurn {
    fn drop(&mut self) {
        for part in 0..self.charges.len() {
            self.amend(part, 0);
        }
    }
}
