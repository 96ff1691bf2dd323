//! Having a turn confirmed by the store, which spaces all nodes' turns out between them.

use std::iter::repeat;
use std::sync::Arc;

use paceline_core::claim::Claim;
use paceline_core::judge::Judgement;
use paceline_core::limit::{Algorithm, Counter, Limit};
use paceline_core::schedule::{SharedGates, StoreSays};
use paceline_core::time::{Mono, Now, Span};
use tokio::sync::oneshot;

use super::call::{Form, Found, PartForm, PartFound};
use super::inbox::Job;
use super::keeping::{ASK_EVERY, Rebuffs};
use super::leases::Lease;
use super::names::Scope;
use super::{Shared, Store};
use crate::Turn;

/// The store gives out a turn this far ahead at most, because until then nothing more urgent can take it.
const HORIZON: Span = Span::millis(100);
/// A node asks a round trip and this long before the next turn is due, so that none is wasted.
const LEAD: Span = Span::millis(20);

pub(super) struct TurnWanted {
    pub form: Form,
    pub scopes: Vec<Scope>,
    pub reply: oneshot::Sender<(Found, Option<Lease>)>,
}

pub(super) fn lease(shared: &Arc<Shared>, form: &Form, scopes: &[Scope]) -> Option<Lease> {
    let limited = form.parts.iter().zip(scopes).filter(|(part, _)| part.counts_in_flight());
    Lease::of(shared, limited.map(|(_, scope)| scope.clone()), form.cost)
}

pub(crate) enum Confirmed {
    Yes(SharedTurn),
    /// The scheduler now knows how long to wait.
    NotYet,
    Unreachable,
}

/// What a turn needs to tell other nodes of its answer.
pub(crate) struct SharedTurn {
    shared: Arc<Shared>,
    scopes: Vec<Scope>,
    _lease: Option<Lease>,
}

impl Store {
    /// Waits until a turn that this node has granted may go.
    pub(crate) async fn confirm(&self, turn: &mut Turn, claim: &Claim<'_>, rebuffs: &mut Rebuffs) -> Confirmed {
        let (shared, scopes) = (self.shared().clone(), Vec::from_iter(claim.parts.iter().map(|p| Scope::of(p, true))));
        let (gates, max_pause, asked_at) =
            turn.with(|scheduler, grant, now| (scheduler.shared_gates(grant, now), scheduler.max_pause(), now.mono));
        let (form, (reply, answer)) = (form(claim.cost, gates, max_pause), oneshot::channel());
        shared.inbox.submit(Job::Turn(TurnWanted { form: form.clone(), scopes: scopes.clone(), reply }));
        let Ok((mut found, _lease)) = answer.await else {
            turn.with(|scheduler, grant, now| scheduler.hear(grant, repeat(StoreSays::default()), now));
            return match shared.settings.deny_on_failure {
                true => Confirmed::Unreachable,
                false => Confirmed::Yes(SharedTurn { _lease: lease(&shared, &form, &scopes), shared, scopes }),
            };
        };

        let (wait, to_keep) = turn.with(|scheduler, grant, now| {
            for (index, PartFound { usage, lesson, .. }) in found.parts.iter().enumerate() {
                if found.admitted > 0 {
                    scheduler.note_usage(grant, index, usage, now);
                }
                if let Some((stamp, age, lesson)) = lesson {
                    scheduler.follow(grant, index, (*stamp, *age, lesson), now);
                }
            }
            let (at, round_trip) = (found.at, now.mono - asked_at);
            let parts = found.parts.iter_mut().zip(&form.parts);
            if found.admitted > 0 {
                let words = parts.map(|(found, part)| after_a_turn(found, part, claim.cost, at.mono - round_trip));
                scheduler.hear(grant, words, now);
                return (at.mono - now.mono, Vec::new());
            }
            let mut words = Vec::from_iter(parts.map(|(found, part)| refusal(found, part, claim.cost, at, round_trip)));
            let kept = found.parts.iter().map(|part| part.kept.against(shared.node, at.mono));
            let one_turn = |part: usize| Span(form.parts[part].unit_turn.0.saturating_mul(claim.cost.into()));
            let to_keep = rebuffs.note(&mut words, kept, one_turn, Now { mono: now.mono, wall: at.wall });
            scheduler.hear(grant, words, now);
            (Span::ZERO, to_keep)
        });
        for (part, until) in to_keep {
            rebuffs.keep(&shared, &scopes[part], until, form.parts[part].unit_turn);
        }
        if found.admitted == 0 {
            return Confirmed::NotYet;
        }
        if wait > Span::ZERO {
            shared.sleep(wait).await;
            if turn.with(|scheduler, grant, now| scheduler.is_paused(grant, now)) {
                return Confirmed::NotYet;
            }
        }
        Confirmed::Yes(SharedTurn { shared, scopes, _lease })
    }
}

/// Half a burst, or an advertised limit, may be less than the cost. Then the request goes alone.
fn form(cost: u32, gates: Vec<SharedGates>, max_pause: Span) -> Form {
    let part = |SharedGates { interval, unit_turn, limits }| {
        let limits = limits.into_iter().map(|(limit, extra)| (limit.with_burst(limit.burst().max(cost)), extra));
        PartForm { shadow: false, interval: Some(interval), unit_turn, limits: limits.collect() }
    };
    Form { cost, horizon: Some(HORIZON), max_pause, brief: None, parts: gates.into_iter().map(part).collect() }
}

/// `asking_at` is when this node would have asked, for the answer to come just in time for the turn.
fn after_a_turn(found: &PartFound, part: &PartForm, cost: u32, asking_at: Mono) -> StoreSays {
    let gap = Span(part.interval.unwrap_or(0).saturating_mul(cost.into()) / 1_000);
    let ask_at = if gap > Span::ZERO { asking_at + gap - LEAD } else { Mono(0) };
    StoreSays { is_taken: false, ask_at, paused_until: found.paused_until }
}

/// Chance decides which node asks again first, so that none is always second.
fn refusal(found: &mut PartFound, part: &PartForm, cost: u32, at: Now, round_trip: Span) -> StoreSays {
    let limits: Vec<_> = part.limits.iter().map(|&(limit, _)| limit).collect();
    found.usage.advance(&limits, at);
    let has_room_at = |(limit, counter): (&Limit, &Counter)| match counter.wait(limit, cost, at.mono) {
        Span::ZERO => None,
        _ if limit.algorithm() == Algorithm::InFlight => Some(at.mono + ASK_EVERY),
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

impl SharedTurn {
    /// Learns from an answer, and tells the other nodes what is news.
    pub fn learn(&self, turn: &mut Turn, judgement: &Judgement) {
        let news = turn.with(|scheduler, grant, now| {
            let before: Vec<_> = (0..self.scopes.len()).map(|part| scheduler.lesson(grant, part)).collect();
            scheduler.learn(grant, judgement, now);
            let mut news = Vec::new();
            for (part, (scope, (known, closed_until))) in self.scopes.iter().zip(before).enumerate() {
                let (lesson, until) = scheduler.lesson(grant, part);
                news.extend((until > closed_until.max(now.mono)).then(|| Job::Pause(scope.clone(), until)));
                news.extend(lesson.is_news_after(&known).then(|| Job::Teach(scope.clone(), lesson)));
            }
            news
        });
        news.into_iter().for_each(|job| self.shared.inbox.submit(job));
    }
}
