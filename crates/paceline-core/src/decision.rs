//! Decides whether a claim is admitted, in two phases. [`Decision::check`] tests every limit first, and
//! [`Decision::charge`] then charges the limits. A refused claim therefore charges nothing.

use std::cmp::Reverse;

use crate::claim::{LimitSet, Part};
use crate::limit::{Algorithm, Limit, Usage};
use crate::problem::{Problem, ProblemKind};
use crate::time::{Mono, Now, Span};

/// The result of deciding a claim. A refusal is a value, not an error.
#[derive(Clone, Copy, Debug, Default)]
pub struct Decision<'p> {
    /// Whether the claim was refused, and so charged nothing.
    pub refused: bool,
    /// The limit to report: the most depleted limit on admission, and the limit with the longest wait on refusal.
    pub limit_status: Option<LimitStatus<'p>>,
    /// How long the same claim would have to wait now. The wait is exact, unless an in-flight limit blocks the claim.
    pub wait: Span,
    /// One bit for each part that a shadow quota would have refused. Those parts were not charged.
    pub shadowed: u32,
}

/// A [`Decision`] that does not borrow from the policy. It refers to a limit set by the index of the claim's part.
#[derive(Clone, Copy, Debug)]
pub struct OwnedDecision {
    refused: bool,
    /// The part's index, and then the `index`, `remaining` and `reset` of the [`LimitStatus`].
    limit_status: Option<(usize, u32, u32, Span)>,
    wait: Span,
    shadowed: u32,
}

impl OwnedDecision {
    /// Converts back to a [`Decision`]. `limit_set_of` maps the index of a part to the part's limit set.
    #[inline]
    pub fn attach<'p>(self, limit_set_of: impl FnOnce(usize) -> &'p LimitSet) -> Decision<'p> {
        let Self { refused, limit_status, wait, shadowed } = self;
        let limit_status = limit_status.map(|(part, index, remaining, reset)| LimitStatus {
            limit_set: limit_set_of(part),
            index,
            remaining,
            reset,
        });
        Decision { refused, limit_status, wait, shadowed }
    }

    /// Returns this refusal with its wait shortened by `age`, or `None` if the wait is over.
    pub fn after(self, age: Span) -> Option<Self> {
        let wait = self.wait - age;
        let limit_status = self.limit_status.map(|(part, index, remaining, _)| (part, index, remaining, wait));
        (wait > Span::ZERO).then_some(Self { limit_status, wait, ..self })
    }
}

/// The status of one limit for one key, as the rate-limit headers report it.
#[derive(Clone, Copy, Debug)]
pub struct LimitStatus<'p> {
    /// The limit set that contains the limit.
    pub limit_set: &'p LimitSet,
    /// The limit's index in the limit set.
    pub index: u32,
    /// The units left.
    pub remaining: u32,
    /// On admission, the time until the limit is full again. On refusal, the time until the claim fits.
    pub reset: Span,
}

impl<'p> LimitStatus<'p> {
    /// Returns the limit.
    #[inline]
    pub fn limit(&self) -> &'p Limit {
        &self.limit_set.limits[self.index as usize]
    }

    /// Breaks a tie between two limits, so that the result never depends on their order in the policy.
    #[inline(always)]
    fn wins_tie(self, other: Self) -> bool {
        #[cold]
        fn rank(limit_set: &LimitSet, index: u32) -> impl Ord {
            let limit = &limit_set.limits[index as usize];
            (limit.period, Reverse(limit.quantity), limit.algorithm as u8, limit_set.name.as_str())
        }
        rank(self.limit_set, self.index) > rank(other.limit_set, other.index)
    }
}

impl<'p> Decision<'p> {
    /// Runs the first phase for one part, which tests whether the part's cost fits. `position` is the part's index in
    /// the claim.
    #[inline(always)]
    pub fn check<K>(&mut self, position: usize, part: &Part<'p, K>, usage: &mut Usage, now: Now) {
        let Part { limit_set, cost, .. } = *part;
        usage.advance(&limit_set.limits, now);
        for (index, (limit, counter)) in limit_set.limits.iter().zip(usage.counters()).enumerate() {
            let wait = counter.wait(limit, cost, now.mono);
            if wait == Span::ZERO {
                continue;
            }
            if limit_set.shadow {
                self.shadowed |= 1 << position;
                continue;
            }
            let new = LimitStatus { limit_set, index: index as u32, remaining: counter.remaining(limit), reset: wait };
            let beats = |old: LimitStatus<'p>| wait > old.reset || wait == old.reset && new.wins_tie(old);
            if self.limit_status.is_none_or(beats) {
                self.refused = true;
                self.limit_status = Some(new);
                self.wait = wait;
            }
        }
    }

    /// Returns whether the part with the index `part` is to be charged.
    #[inline]
    pub fn charges(&self, part: usize) -> bool {
        !self.refused && self.shadowed & 1 << part == 0
    }

    /// Runs the second phase for a part that the decision [`charges`](Self::charges). Returns the time at which all of
    /// the part's limits are full again.
    #[inline(always)]
    pub fn charge<K>(&mut self, part: &Part<'p, K>, usage: &mut Usage, now: Mono) -> Mono {
        let Part { limit_set, cost, is_estimate, .. } = *part;
        let mut full_in = Span::ZERO;
        for (index, (limit, counter)) in limit_set.limits.iter().zip(usage.counters_mut()).enumerate() {
            counter.charge(limit, cost, now);
            let remaining = counter.remaining(limit);
            let reset = counter.reset(limit, now);
            full_in = full_in.max(reset);
            if limit_set.shadow {
                continue;
            }
            // In-flight units and estimates can be returned at any moment, so no wait is announced for them.
            if remaining < cost && limit.algorithm != Algorithm::InFlight && !is_estimate {
                self.wait = self.wait.max(counter.wait(limit, cost, now));
            }
            let new = LimitStatus { limit_set, index: index as u32, remaining, reset };
            // The limit with the fewest units left is reported. Among equals, the later reset wins.
            let beats = |old: LimitStatus<'p>| match (old.remaining, reset).cmp(&(remaining, old.reset)) {
                std::cmp::Ordering::Equal => new.wins_tie(old),
                order => order.is_gt(),
            };
            if self.limit_status.is_none_or(beats) {
                self.limit_status = Some(new);
            }
        }
        now + full_in
    }

    /// Converts to an [`OwnedDecision`]. `part_index_of` maps a limit set to the index of its part in the claim.
    #[inline]
    pub fn detach(self, part_index_of: impl FnOnce(&LimitSet) -> Option<usize>) -> OwnedDecision {
        let Self { refused, limit_status, wait, shadowed } = self;
        let limit_status = limit_status.and_then(|LimitStatus { limit_set, index, remaining, reset }| {
            Some((part_index_of(limit_set)?, index, remaining, reset))
        });
        OwnedDecision { refused, limit_status, wait, shadowed }
    }

    /// Returns the refusal for a claim whose new keys exceed the key budget.
    pub fn key_budget_exceeded() -> Self {
        Self { refused: true, wait: Span::secs(5), ..Self::default() }
    }

    /// Returns whether the claim was refused because its cost is more than a limit ever admits.
    #[inline]
    pub fn can_never_fit(&self) -> bool {
        self.refused && self.wait == Span::FOREVER
    }

    /// Updates an admission after the cost of `part` has changed to `units`.
    pub fn amend(&mut self, part: &Part, units: u32) {
        if units < part.cost {
            self.wait = Span::ZERO;
        }
        if let Some(limit_status) = &mut self.limit_status
            && limit_status.limit_set.id == part.limit_set.id
        {
            limit_status.remaining = limit_status.remaining.saturating_add(part.cost).saturating_sub(units);
        }
    }

    /// Returns the 429 or 413 error, if the claim was refused.
    pub fn problem(&self) -> Option<Problem<'p>> {
        self.refused.then(|| match self.limit_status {
            Some(limit_status) if self.can_never_fit() => {
                let name = &limit_status.limit_set.name;
                let limit = limit_status.limit();
                Problem::new(
                    ProblemKind::TooLarge,
                    format!("This request costs more than the {name} limit of {limit} ever admits."),
                )
            }
            Some(LimitStatus { limit_set, index, .. }) => {
                Problem::from_refusal_message(&limit_set.refusal_messages[index as usize])
                    .of_quota(&limit_set.name)
                    .at_level(&limit_set.level)
            }
            None => {
                Problem::new(ProblemKind::TooManyRequests, "Too many different keys are in use.").retry_after(self.wait)
            }
        })
    }

    /// Returns the seconds for `Retry-After`. The header is sent with a refusal that waiting can resolve, and with an
    /// admission after which the next request must wait more than a second.
    pub fn retry_after(&self) -> Option<u64> {
        let must_wait = self.refused || self.wait > Span::SECOND;
        (must_wait && !self.can_never_fit()).then(|| self.wait.ceil_secs())
    }
}
