//! Applying what an answer said to the scopes that it is about, and to no others.

use std::sync::Arc;

use compact_str::CompactString;
use smallvec::SmallVec;

use super::scope::Scope;
use super::{Demand, Grant, Scheduler};
use crate::claim::{Claim, KEY_SEPARATOR, LimitSet, QuotaId};
use crate::headers::{Advertised, Budget};
use crate::judge::{Judgement, Outcome};
use crate::limit::{Algorithm, Limit};
use crate::time::{Mono, Now, Span};

/// More limits than any API has for one caller.
const MAX_ADVERTISED: usize = 8;

/// A quota, its keys' values, and how much longer it is paused.
pub type Paused = (Arc<LimitSet>, CompactString, Span);

impl<T> Scheduler<T> {
    /// Learns from the answer to a request. Call it before the grant is released.
    pub fn learn(&mut self, grant: &Grant, judgement: &Judgement, now: Now) {
        let (report, own) = (&judgement.report, grant.quota_demands());
        let max_pause = self.bounds.max_pause;
        if judgement.status.is_some() || judgement.outcome == Outcome::Succeeded {
            for demand in own {
                self.scopes[demand.scope].probes_from.take_if(|from| *from < grant.at);
            }
        }
        for limit in &report.limits {
            if let Some(demand) =
                self.demand_for_header(own, limit.scope.as_deref(), Some(limit.quantity.into()), limit.window)
            {
                self.scopes[demand.scope].advertise(limit, now);
            }
        }
        for budget in &report.budgets {
            if let Some(Demand { scope: id, units, .. }) =
                self.demand_for_header(own, budget.scope.as_deref(), budget.quantity, budget.window)
            {
                // With nothing left, `Retry-After` beats `Reset`.
                let reset = report.retry_after.filter(|_| budget.remaining < units.into());
                self.scopes[id].note_budget(budget, reset, units, grant.at, max_pause, now);
            }
        }

        let throttle = judgement.throttle;
        if throttle.is_some() || report.retry_after.is_some() {
            for Demand { scope: id, units, .. } in self.throttled_demands(grant, judgement) {
                let scope = &mut self.scopes[id];
                let backoff = throttle.map(|throttle| {
                    scope.aimd.throttled(units, grant.at, scope.gates.rate(), now.mono).max(throttle.pause)
                });
                scope.pause(now.mono + backoff.max(report.retry_after).unwrap_or_default(), max_pause, now.mono);
            }
        }
        for &Demand { scope: id, units, .. } in own {
            let scope = &mut self.scopes[id];
            if throttle.is_none() && matches!(judgement.outcome, Outcome::Succeeded | Outcome::Refused) {
                let limit = scope.aimd.is_active().then(|| scope.gates.rate()).flatten();
                scope.aimd.succeeded(units, grant.at, limit, now.mono);
            }
            self.wake(id);
        }
        self.advance(now);
    }

    /// Gives the scopes of a claim the limits that it has now, after a change of plan.
    pub fn relimit(&mut self, claim: &Claim, now: Now) {
        self.pause(claim, Mono(0), now);
    }

    /// Pauses the scopes of a claim, as a throttle did before a restart.
    pub fn pause(&mut self, claim: &Claim, until: Mono, now: Now) {
        for &Demand { scope: id, .. } in self.pin_scopes(claim, false, now).iter().flatten().skip(1) {
            self.scopes[id].pause(until, self.bounds.max_pause, now.mono);
            self.wake(id);
            self.unpin(id, now);
        }
        self.advance(now);
    }

    /// Cuts every pause down to `max_pause`, which has been lowered.
    pub(super) fn shorten_pauses(&mut self, max_pause: Span, now: Now) {
        let latest = now.mono + max_pause;
        for (id, scope) in &mut self.scopes {
            if scope.closed_until() > latest {
                scope.budgets.forget_beyond(latest);
                scope.paused_until = Mono(0);
                scope.pause(latest, max_pause, now.mono);
                self.dirty.add(id);
                self.ready_lines.push(id);
            }
        }
    }

    /// For each part of a granted claim, when the upstream has said that it may go on.
    pub fn pauses<'s>(&'s self, grant: &'s Grant) -> impl Iterator<Item = Mono> + 's {
        grant.quota_demands().iter().map(|demand| self.scopes[demand.scope].closed_until())
    }

    /// The paused scopes among a `batch` of them, with the time left; `None` past the last batch. Those that `forget`
    /// picks lose their usage and all that was learned about them instead.
    pub fn paused(&mut self, batch: usize, forget: impl Fn(QuotaId, &str) -> bool, now: Now) -> Option<Vec<Paused>> {
        let mut paused = Vec::new();
        for id in self.batch_ids(batch)? {
            let Some(scope) = self.scopes.get_mut(id) else { continue };
            let left = scope.closed_until() - now.mono;
            match &scope.limit_set {
                Some(limit_set) if forget(limit_set.id, &scope.key) => {
                    (scope.paused_until, scope.store_blocked_until, scope.probes_from) = Default::default();
                    (scope.budgets, scope.aimd, scope.advertised) = Default::default();
                    scope.rebuild_gates(now);
                    scope.gates.clear();
                    self.dirty.add(id);
                    self.wake(id);
                }
                Some(limit_set) if left > Span::ZERO => paused.push((limit_set.clone(), scope.key.clone(), left)),
                _ => {}
            }
        }
        self.advance(now);
        Some(paused)
    }

    /// The scope that a header speaks of: by name, else by window and number, else by window, else the route's first.
    fn demand_for_header(
        &self,
        own: &[Demand],
        name: Option<&str>,
        quantity: Option<u64>,
        window: Option<Span>,
    ) -> Option<Demand> {
        let likeness = |demand: &Demand| {
            let scope = &self.scopes[demand.scope];
            let in_window =
                || scope.configured().iter().filter(|limit| window.is_none_or(|window| limit.period == window));
            (
                scope.is_named(name),
                in_window().any(|limit| Some(limit.quantity.into()) == quantity),
                in_window().count() > 0,
                scope.fallback_rank(),
            )
        };
        own.iter().rev().copied().max_by_key(likeness)
    }

    /// The scopes that a throttle or a `Retry-After` is about.
    fn throttled_demands(&self, grant: &Grant, judgement: &Judgement) -> SmallVec<[Demand; 4]> {
        let own = || grant.quota_demands().iter().copied();
        let by_code = judgement.throttle.and_then(|throttle| own().nth(throttle.part?));
        let is_named_as_spent = |demand: &Demand| {
            let mut spent = judgement.report.budgets.iter().filter(|budget| budget.remaining < demand.units.into());
            spent.any(|budget| self.scopes[demand.scope].is_named(budget.scope.as_deref()))
        };
        if let Some(demand) = by_code.or_else(|| own().find(is_named_as_spent)) {
            return SmallVec::from_elem(demand, 1);
        }
        let fallback_rank = |demand: &Demand| self.scopes[demand.scope].fallback_rank();
        let most = grant.quota_demands().iter().map(fallback_rank).max();
        let mut general: SmallVec<[Demand; 4]> = own().filter(|demand| Some(fallback_rank(demand)) == most).collect();
        // The first one's pause already holds a narrower scope, such as one recipient's. Cutting that scope's rate too
        // would blame the recipient for a throttle of the sender.
        let keys = |demand: &Demand| self.scopes[demand.scope].key.matches(KEY_SEPARATOR).count();
        let keys_of_first = general.first().map_or(0, keys);
        general.retain(|demand| keys(demand) <= keys_of_first);
        general
    }
}

impl Scope {
    pub(super) fn closed_until(&self) -> Mono {
        self.paused_until.max(self.budgets.spent_until(self.granted))
    }

    fn is_named(&self, name: Option<&str>) -> bool {
        self.limit_set.as_ref().is_some_and(|limit_set| Some(limit_set.name.as_str()) == name)
    }

    /// How fit it is to take what names no quota. One that has only a `throttled_by` is there for that error alone.
    fn fallback_rank(&self) -> u8 {
        match &self.limit_set {
            Some(limit_set) if !limit_set.limits.is_empty() => 2,
            Some(limit_set) if limit_set.throttled_by.is_none() => 1,
            _ => 0,
        }
    }

    /// It can only add to the configured limits, so no header raises a rate.
    fn advertise(&mut self, advertised: &Advertised, now: Now) {
        let limit = match advertised.window {
            None => Limit::in_flight(advertised.quantity),
            Some(window) => {
                let like = self
                    .configured()
                    .iter()
                    .find(|limit| limit.period == window && limit.algorithm != Algorithm::InFlight);
                // A sliding window fits inside any algorithm, but would spread an hour's calls over the hour.
                let guess = if window <= Span::SECOND { Algorithm::SlidingWindow } else { Algorithm::FixedWindow };
                let algorithm = advertised.algorithm.or(like.map(Limit::algorithm)).unwrap_or(guess);
                let limit = Limit::token_bucket(advertised.quantity, window.into()).with_algorithm(algorithm);
                advertised
                    .burst
                    .filter(|_| algorithm == Algorithm::TokenBucket)
                    .map_or(limit, |burst| limit.with_burst(burst))
            }
        };
        let is_news = limit.validate().is_ok() && !self.configured().contains(&limit);
        match self.advertised.iter().position(|known| known.shares_counter_with(&limit)) {
            Some(known) if self.advertised[known] == limit => return,
            Some(known) => _ = self.advertised.remove(known),
            None if is_news && self.advertised.len() < MAX_ADVERTISED => {}
            None => return,
        }
        self.advertised.extend(is_news.then_some(limit));
        self.rebuild_gates(now);
    }

    fn note_budget(
        &mut self,
        budget: &Budget,
        retry_after: Option<Span>,
        units: u32,
        sent_at: Mono,
        max_pause: Span,
        now: Now,
    ) {
        let Some(reset) = retry_after.or(budget.reset) else { return };
        // Requests that are still in flight may not have been counted, even if they left earlier.
        let uncounted = self.in_flight - u64::from(units);
        let same_size = self.configured().iter().find(|limit| Some(limit.quantity.into()) == budget.quantity);
        let window = budget.window.or(same_size.map(|limit| limit.period)).unwrap_or(reset.max(Span::SECOND));
        if let Some(own) = self.gates.own_remaining(window)
            && (window <= Span::SECOND || budget.remaining >= own.into())
        {
            // It tells nothing new, and a steadily refilling limit has room again long before its `Reset`.
            return;
        }
        if let Some(reset) = budget.reset {
            let used =
                budget.quantity.map(|quantity| quantity.saturating_sub(budget.remaining).saturating_add(uncounted));
            self.gates.align(window, reset, used, now);
        }
        if budget.remaining < units.into() && reset > max_pause {
            self.pause(now.mono + reset, max_pause, now.mono);
        }
        self.budgets.note(budget, reset.min(max_pause), self.granted - uncounted, sent_at, now.mono);
    }
}
