//! Applies feedback from the upstream: throttles, `Retry-After`, budgets and advertised limits.
//!
//! A request can touch several scopes, and a response seldom says which scope it means. This module attributes each
//! signal to the scopes that it most likely concerns and to no others, so that a throttle for one recipient does not
//! stall a whole account. Feedback only adds restrictions to the configured limits, and `max_pause` caps every pause.

use std::sync::Arc;

use compact_str::CompactString;
use smallvec::SmallVec;

use super::aimd::Aimd;
use super::budget::Budgets;
use super::scope::Scope;
use super::{Demand, Grant, Scheduler};
use crate::claim::{Claim, KEY_SEPARATOR, LimitSet, QuotaId};
use crate::headers::{Advertised, Budget};
use crate::judge::{Judgement, Outcome};
use crate::limit::{Algorithm, Limit};
use crate::time::{Mono, Now, Span};

/// The most advertised limits kept for a scope, which is more than any real API has for one caller.
const MAX_ADVERTISED: usize = 8;

/// A scope that the upstream has paused.
pub struct PausedScope {
    /// The scope's quota.
    pub limit_set: Arc<LimitSet>,
    /// The scope's key values.
    pub key: CompactString,
    /// The time that is left of the pause.
    pub time_left: Span,
}

/// How well a scope matches a rate-limit header. The fields are compared in order, so the first is the most important.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct HeaderMatch {
    has_name: bool,
    has_window_and_quantity: bool,
    has_window: bool,
    fallback_rank: u8,
}

impl<T> Scheduler<T> {
    /// Learns from the result of an attempt. This must be called before the attempt's grant is released.
    pub fn learn(&mut self, grant: &Grant, judgement: &Judgement, now: Now) {
        let report = &judgement.report;
        let demands = grant.quota_demands();
        let max_pause = self.bounds.max_pause;

        // A response to a request that was sent after a long pause began ends the probing.
        if judgement.status.is_some() || judgement.outcome == Outcome::Succeeded {
            for demand in demands {
                let scope = &mut self.scopes[demand.scope];
                if scope.probes_from.is_some_and(|from| from < grant.at) {
                    scope.probes_from = None;
                }
            }
        }

        for limit in &report.limits {
            let quantity = Some(limit.quantity.into());
            if let Some(demand) = self.demand_for_header(demands, limit.scope.as_deref(), quantity, limit.window) {
                self.scopes[demand.scope].advertise(limit, now);
            }
        }
        for budget in &report.budgets {
            let name = budget.scope.as_deref();
            if let Some(demand) = self.demand_for_header(demands, name, budget.quantity, budget.window) {
                // When the budget is exhausted, `Retry-After` takes precedence over `Reset`.
                let retry_after = report.retry_after.filter(|_| budget.remaining < demand.units.into());
                self.scopes[demand.scope].note_budget(budget, retry_after, demand.units, grant.at, max_pause, now);
            }
        }

        if judgement.throttle.is_some() || report.retry_after.is_some() {
            for Demand { scope: id, units, .. } in self.throttled_demands(grant, judgement) {
                let scope = &mut self.scopes[id];
                let mut pause = report.retry_after.unwrap_or_default();
                if let Some(throttle) = judgement.throttle {
                    let backoff = scope.aimd.throttled(units, grant.at, &scope.gates, now.mono);
                    pause = pause.max(backoff).max(throttle.pause);
                }
                scope.pause(now.mono + pause, max_pause, now.mono);
            }
        }

        // A refusal that is not a throttle also shows that the upstream accepts the current rate.
        let was_within_rate =
            judgement.throttle.is_none() && matches!(judgement.outcome, Outcome::Succeeded | Outcome::Refused);
        for &Demand { scope: id, units, .. } in demands {
            let scope = &mut self.scopes[id];
            if was_within_rate {
                let paced_rate = if scope.aimd.is_active() { scope.gates.rate() } else { None };
                scope.aimd.succeeded(units, grant.at, paced_rate, now.mono);
            }
            self.wake(id);
        }
        self.advance(now);
    }

    /// Makes the scopes of a claim adopt the claim's limits, after a change of plan.
    pub fn update_limits(&mut self, claim: &Claim, now: Now) {
        // Pausing pins the scopes, which updates their limits. A pause that ends in the past delays nothing.
        self.pause(claim, Mono(0), now);
    }

    /// Pauses the scopes of a claim until `until`, such as to restore a pause that a throttle caused before a restart.
    pub fn pause(&mut self, claim: &Claim, until: Mono, now: Now) {
        if let Some(demands) = self.pin_scopes(claim, false, now) {
            // The first demand is on the global scope, which is never paused.
            for &Demand { scope: id, .. } in &demands[1..] {
                self.scopes[id].pause(until, self.bounds.max_pause, now.mono);
                self.wake(id);
                self.unpin(id, now);
            }
        }
        self.advance(now);
    }

    /// Shortens every pause to `max_pause`, after a new policy has lowered that bound.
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

    /// Returns, for each part of a granted claim, when the upstream lets that part's requests resume.
    pub fn pauses<'s>(&'s self, grant: &'s Grant) -> impl Iterator<Item = Mono> + 's {
        grant.quota_demands().iter().map(|demand| self.scopes[demand.scope].closed_until())
    }

    /// Lists the paused scopes in one `batch` of a scan, or returns `None` past the last batch.
    pub fn paused(&self, batch: usize, now: Now) -> Option<Vec<PausedScope>> {
        let if_paused = |scope: &Scope| {
            let limit_set = scope.limit_set.as_ref()?;
            let time_left = scope.closed_until() - now.mono;
            (time_left > Span::ZERO).then(|| PausedScope {
                limit_set: limit_set.clone(),
                key: scope.key.clone(),
                time_left,
            })
        };
        Some(self.batch_ids(batch)?.filter_map(|id| if_paused(self.scopes.get(id)?)).collect())
    }

    /// Resets the scopes that `is_selected` picks in one `batch` of a scan: each loses its usage, its pause and all that
    /// it has learned. Returns `false` past the last batch.
    pub fn reset_scopes(&mut self, batch: usize, is_selected: impl Fn(QuotaId, &str) -> bool, now: Now) -> bool {
        let Some(ids) = self.batch_ids(batch) else { return false };
        for id in ids {
            let Some(scope) = self.scopes.get_mut(id) else { continue };
            if scope.limit_set.as_ref().is_some_and(|limit_set| is_selected(limit_set.id, &scope.key)) {
                scope.reset(now);
                self.dirty.add(id);
                self.wake(id);
            }
        }
        self.advance(now);
        true
    }

    /// Returns the demand whose scope best matches a header. Among equal matches, the route's first quota wins.
    fn demand_for_header(
        &self,
        demands: &[Demand],
        name: Option<&str>,
        quantity: Option<u64>,
        window: Option<Span>,
    ) -> Option<Demand> {
        let header_match = |demand: &Demand| {
            let scope = &self.scopes[demand.scope];
            let limits_in_window =
                || scope.configured().iter().filter(|limit| window.is_none_or(|window| limit.period == window));
            HeaderMatch {
                has_name: scope.is_named(name),
                has_window_and_quantity: limits_in_window().any(|limit| Some(limit.quantity.into()) == quantity),
                has_window: limits_in_window().count() > 0,
                fallback_rank: scope.fallback_rank(),
            }
        };
        // `max_by_key` returns the last of equal elements, so the order is reversed.
        demands.iter().rev().copied().max_by_key(header_match)
    }

    /// Returns the demands on the scopes that a throttle or a `Retry-After` concerns.
    ///
    /// The first choice is the quota whose `throttled_by` matched, and the second is a quota that the headers name as
    /// exhausted. Failing both, the scopes with the highest [fallback rank](Scope::fallback_rank) are chosen.
    fn throttled_demands(&self, grant: &Grant, judgement: &Judgement) -> SmallVec<[Demand; 4]> {
        let demands = || grant.quota_demands().iter().copied();
        let matched = judgement.throttle.and_then(|throttle| demands().nth(throttle.part?));
        let is_named_as_exhausted = |demand: &Demand| {
            let mut exhausted = judgement.report.budgets.iter().filter(|budget| budget.remaining < demand.units.into());
            exhausted.any(|budget| self.scopes[demand.scope].is_named(budget.scope.as_deref()))
        };
        if let Some(demand) = matched.or_else(|| demands().find(is_named_as_exhausted)) {
            return SmallVec::from_elem(demand, 1);
        }
        let rank = |demand: &Demand| self.scopes[demand.scope].fallback_rank();
        let highest_rank = grant.quota_demands().iter().map(rank).max();
        let mut chosen: SmallVec<[Demand; 4]> = demands().filter(|demand| Some(rank(demand)) == highest_rank).collect();
        // Pausing the first scope already holds back a scope with more keys, such as one recipient's. Reducing that
        // narrower scope's rate too would blame the recipient for a throttle of the sender.
        let key_depth = |demand: &Demand| self.scopes[demand.scope].key.matches(KEY_SEPARATOR).count();
        let depth_of_first = chosen.first().map_or(0, key_depth);
        chosen.retain(|demand| key_depth(demand) <= depth_of_first);
        chosen
    }
}

impl Scope {
    /// Forgets the scope's usage, its pauses and all that it has learned.
    fn reset(&mut self, now: Now) {
        self.paused_until = Mono(0);
        self.store_blocked_until = Mono(0);
        self.probes_from = None;
        self.budgets = Budgets::default();
        self.aimd = Aimd::default();
        self.advertised = Vec::new();
        self.rebuild_gates(now);
        self.gates.clear();
        self.resets = self.resets.wrapping_add(1);
    }

    fn is_named(&self, name: Option<&str>) -> bool {
        self.limit_set.as_ref().is_some_and(|limit_set| Some(limit_set.name.as_str()) == name)
    }

    /// Ranks the scope as a target for feedback that names no quota. A quota with limits ranks highest. A quota that
    /// has only a `throttled_by` ranks lowest, because it exists for that one error.
    fn fallback_rank(&self) -> u8 {
        match &self.limit_set {
            Some(limit_set) if !limit_set.limits.is_empty() => 2,
            Some(limit_set) if limit_set.throttled_by.is_none() => 1,
            _ => 0,
        }
    }

    /// Converts an advertised limit to a [`Limit`]. If the header names no algorithm, the limit takes the algorithm of
    /// the configured limit with the same period, or else a guess.
    fn limit_from(&self, advertised: &Advertised) -> Limit {
        let Some(window) = advertised.window else { return Limit::in_flight(advertised.quantity) };
        let same_period =
            self.configured().iter().find(|limit| limit.period == window && limit.algorithm != Algorithm::InFlight);
        // A sliding window is safe against any algorithm, but it would spread an hour's calls over the whole hour.
        let guess = if window <= Span::SECOND { Algorithm::SlidingWindow } else { Algorithm::FixedWindow };
        let algorithm = advertised.algorithm.or(same_period.map(Limit::algorithm)).unwrap_or(guess);
        let limit = Limit::token_bucket(advertised.quantity, window.into()).with_algorithm(algorithm);
        match advertised.burst {
            Some(burst) if algorithm == Algorithm::TokenBucket => limit.with_burst(burst),
            _ => limit,
        }
    }

    /// Records an advertised limit, which replaces any earlier advertised limit with the same algorithm and period. The
    /// configured limits stay in force, so no header can raise a rate above them.
    fn advertise(&mut self, advertised: &Advertised, now: Now) {
        let limit = self.limit_from(advertised);
        let is_worth_keeping = limit.validate().is_ok() && !self.configured().contains(&limit);
        match self.advertised.iter().position(|known| known.shares_counter_with(&limit)) {
            Some(index) if self.advertised[index] == limit => return,
            Some(index) => {
                self.advertised.remove(index);
            }
            None if is_worth_keeping && self.advertised.len() < MAX_ADVERTISED => {}
            None => return,
        }
        if is_worth_keeping {
            self.advertised.push(limit);
        }
        self.rebuild_gates(now);
    }

    /// Records the budget in the response to a request of `units` that was sent at `sent_at`. If `retry_after` is
    /// given, it replaces the budget's own reset time.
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
        // The upstream may not have counted the other requests in flight, even those that were sent earlier.
        let uncounted = self.in_flight - u64::from(units);
        let same_size = self.configured().iter().find(|limit| Some(limit.quantity.into()) == budget.quantity);
        let window = budget.window.or(same_size.map(|limit| limit.period)).unwrap_or(reset.max(Span::SECOND));
        if let Some(own_remaining) = self.gates.own_remaining(window)
            && (window <= Span::SECOND || budget.remaining >= own_remaining.into())
        {
            // The budget adds nothing to the local count. Obeying it would waste capacity, because a steadily refilling
            // limit has room again long before its `Reset`.
            return;
        }
        if let Some(reset) = budget.reset {
            let used =
                budget.quantity.map(|quantity| quantity.saturating_sub(budget.remaining).saturating_add(uncounted));
            self.gates.align(window, reset, used, now);
        }
        if budget.remaining < units.into() && reset > max_pause {
            // The budget will still be exhausted when the capped wait ends, and a pause makes the first request a
            // probe.
            self.pause(now.mono + reset, max_pause, now.mono);
        }
        self.budgets.note(budget, reset.min(max_pause), self.granted - uncounted, sent_at, now.mono);
    }
}
