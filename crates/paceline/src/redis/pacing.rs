//! Having a turn confirmed by the store, which spaces all nodes' turns out between them.

use std::sync::Arc;

use paceline_core::claim::Claim;
use paceline_core::judge::Judgement;
use paceline_core::limit::Algorithm;
use paceline_core::schedule::SharedGates;
use paceline_core::time::{Mono, Span};
use tokio::sync::oneshot;

use super::call::{Form, Found, PartForm, PartFound};
use super::inbox::Job;
use super::leases::Lease;
use super::names::Scope;
use super::{Shared, Store};
use crate::Turn;

/// The store gives out a turn this far ahead at most, because until then nothing more urgent can take it.
const HORIZON: Span = Span::millis(100);
/// A node asks this long before the next turn is due, so that a round trip wastes none.
const LEAD: Span = Span::millis(20);
/// Nobody knows when a place on another node will free.
const ASK_FOR_A_PLACE_EVERY: Span = Span::millis(20);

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
    pub(crate) async fn confirm(&self, turn: &mut Turn, claim: &Claim<'_>) -> Confirmed {
        let (shared, scopes) = (self.shared().clone(), Vec::from_iter(claim.parts.iter().map(|p| Scope::of(p, true))));
        let form = form(claim.cost, turn.with(|scheduler, grant, now| scheduler.shared_gates(grant, now)));
        let (reply, answer) = oneshot::channel();
        shared.inbox.submit(Job::Turn(TurnWanted { form: form.clone(), scopes: scopes.clone(), reply }));
        let (mut found, _lease) = match answer.await {
            Ok(answer) => answer,
            Err(_) if shared.settings.deny_on_failure => return Confirmed::Unreachable,
            Err(_) => {
                for (part, scope) in scopes.iter().enumerate() {
                    let usage = turn.with(|scheduler, grant, _| scheduler.usage(grant, part));
                    if !usage.is_empty()
                        && let Some(paced) = shared.arrears.lock().paced(scope)
                    {
                        paced.usage = usage;
                    }
                }
                return Confirmed::Yes(SharedTurn { _lease: lease(&shared, &form, &scopes), shared, scopes });
            }
        };

        let wait = turn.with(|scheduler, grant, now| {
            for index in 0..found.parts.len() {
                let taken_until = taken_until(&mut found, index, &form);
                let PartFound { usage, paused_until, lesson, .. } = &found.parts[index];
                if found.admitted > 0 {
                    scheduler.note_usage(grant, index, usage, now);
                }
                scheduler.hold_back(grant, index, taken_until, *paused_until);
                if let Some((stamp, age, lesson)) = lesson {
                    scheduler.follow(grant, index, (*stamp, *age, lesson), now);
                }
            }
            found.at.mono - now.mono
        });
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
fn form(cost: u32, gates: Vec<SharedGates>) -> Form {
    let part = |SharedGates { interval, limits }| {
        let limits = limits.into_iter().map(|(limit, extra)| (limit.with_burst(limit.burst().max(cost)), extra));
        PartForm { shadow: false, interval: Some(interval), limits: limits.collect() }
    };
    Form { cost, horizon: Some(HORIZON), brief: None, parts: gates.into_iter().map(part).collect() }
}

/// When one part is worth asking for again. Chance decides which node asks first, so that none is always second.
fn taken_until(Found { admitted, at, parts }: &mut Found, index: usize, form: &Form) -> Mono {
    let (PartFound { usage, next_turn, .. }, PartForm { interval, limits, .. }) =
        (&mut parts[index], &form.parts[index]);
    let lead = Span(fastrand::u64(LEAD.0..HORIZON.0 / 2));
    if *admitted > 0 {
        let gap = Span(interval.unwrap_or(0).saturating_mul(form.cost.into()) / 1_000);
        return if gap > Span::ZERO { at.mono + gap - LEAD } else { Mono(0) };
    }
    let limits: Vec<_> = limits.iter().map(|&(limit, _)| limit).collect();
    usage.advance(&limits, *at);
    let waits =
        limits.iter().zip(usage.counters()).map(|(limit, counter)| match counter.wait(limit, form.cost, at.mono) {
            Span::ZERO => Mono(0),
            _ if limit.algorithm() == Algorithm::InFlight => at.mono + ASK_FOR_A_PLACE_EVERY,
            wait => at.mono + wait + Span(fastrand::u64(..2_000)),
        });
    waits.fold(*next_turn - lead, Mono::max)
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
        for job in news {
            if let Job::Pause(scope, until) = &job
                && !self.shared.inbox.is_open()
                && let Some(paced) = self.shared.arrears.lock().paced(scope)
            {
                paced.paused_until = *until;
            }
            self.shared.inbox.submit(job);
        }
    }
}
