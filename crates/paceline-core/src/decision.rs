//! Deciding a claim: look at every limit first, then charge all of them or none.

use std::cmp::Reverse;

use crate::claim::Allowance;
use crate::limit::{Algorithm, Limit, Usage};
use crate::problem::{Kind, Problem};
use crate::time::{Mono, Now, Span};

/// What the counters said to a claim. A refusal is a value, not an error.
#[derive(Clone, Copy, Debug, Default)]
pub struct Decision<'p> {
    /// Whether the claim was refused, and so charged nothing.
    pub refused: bool,
    /// If admitted, the limit with the least remaining; if refused, the one with the longest wait.
    pub standing: Option<Standing<'p>>,
    /// How long the same claim would have to wait now. It is exact, unless requests in flight are what blocks it.
    pub wait: Span,
    /// One bit for each part that a shadow quota would have refused. Those parts were not charged.
    pub shadowed: u32,
}

/// A [`Decision`] that borrows nothing: it names its quota by its place in the claim.
#[derive(Clone, Copy, Debug)]
pub struct Ruling {
    refused: bool,
    /// The part, the limit, the units left and the reset.
    standing: Option<(usize, u32, u32, Span)>,
    wait: Span,
    shadowed: u32,
}

impl Ruling {
    /// The decision, given the quota of each part.
    #[inline]
    pub fn attach<'p>(self, quota: impl FnOnce(usize) -> &'p Allowance) -> Decision<'p> {
        let Self { refused, standing, wait, shadowed } = self;
        let standing = standing.map(|(part, index, remaining, reset)| Standing {
            allowance: quota(part),
            index,
            remaining,
            reset,
        });
        Decision { refused, standing, wait, shadowed }
    }

    /// A refusal as it stands `age` later, unless its wait is over.
    pub fn after(self, age: Span) -> Option<Self> {
        let wait = self.wait - age;
        let standing = self.standing.map(|(part, index, remaining, _)| (part, index, remaining, wait));
        (wait > Span::ZERO).then_some(Self { standing, wait, ..self })
    }
}

/// Where a key stands against one limit.
#[derive(Clone, Copy, Debug)]
pub struct Standing<'p> {
    /// The quota.
    pub allowance: &'p Allowance,
    /// The limit's place among the quota's limits.
    pub index: u32,
    /// The units left.
    pub remaining: u32,
    /// If admitted, the time until the limit is whole again; if refused, the wait.
    pub reset: Span,
}

impl<'p> Standing<'p> {
    /// The limit.
    #[inline]
    pub fn limit(&self) -> &'p Limit {
        &self.allowance.limits[self.index as usize]
    }

    /// Settles a dead heat, so that the order of limits in a policy never shows.
    #[inline(always)]
    fn wins_tie(self, other: Self) -> bool {
        #[cold]
        fn rank(allowance: &Allowance, index: u32) -> impl Ord {
            let limit = &allowance.limits[index as usize];
            (limit.period, Reverse(limit.quantity), limit.algorithm as u8, allowance.name.as_str())
        }
        rank(self.allowance, self.index) > rank(other.allowance, other.index)
    }
}

impl<'p> Decision<'p> {
    /// The first step, for each part of the claim: finds out whether `cost` fits.
    #[inline(always)]
    pub fn check(&mut self, part: usize, allowance: &'p Allowance, usage: &mut Usage, cost: u32, now: Now) {
        usage.advance(&allowance.limits, now);
        for (index, (limit, counter)) in allowance.limits.iter().zip(usage.counters()).enumerate() {
            let wait = counter.wait(limit, cost, now.mono);
            if wait == Span::ZERO {
                continue;
            }
            if allowance.shadow {
                self.shadowed |= 1 << part;
                continue;
            }
            let new = Standing { allowance, index: index as u32, remaining: counter.remaining(limit), reset: wait };
            let beats = |old: Standing<'p>| wait > old.reset || wait == old.reset && new.wins_tie(old);
            if self.standing.is_none_or(beats) {
                (self.refused, self.standing, self.wait) = (true, Some(new), wait);
            }
        }
    }

    /// Whether the claim's `part` is charged.
    #[inline]
    pub fn charges(&self, part: usize) -> bool {
        !self.refused && self.shadowed & 1 << part == 0
    }

    /// The second step, for each part that it [`charges`](Self::charges). Returns when the part is whole again.
    #[inline(always)]
    pub fn charge(&mut self, allowance: &'p Allowance, usage: &mut Usage, cost: u32, now: Mono) -> Mono {
        let mut whole_in = Span::ZERO;
        for (index, (limit, counter)) in allowance.limits.iter().zip(usage.counters_mut()).enumerate() {
            counter.charge(limit, cost, now);
            let (remaining, reset) = (counter.remaining(limit), counter.reset(limit, now));
            whole_in = whole_in.max(reset);
            if allowance.shadow {
                continue;
            }
            if remaining < cost && limit.algorithm != Algorithm::InFlight {
                self.wait = self.wait.max(counter.wait(limit, cost, now));
            }
            let new = Standing { allowance, index: index as u32, remaining, reset };
            let beats = |old: Standing<'p>| match (old.remaining, reset).cmp(&(remaining, old.reset)) {
                std::cmp::Ordering::Equal => new.wins_tie(old),
                order => order.is_gt(),
            };
            if self.standing.is_none_or(beats) {
                self.standing = Some(new);
            }
        }
        now + whole_in
    }

    /// The ruling, given the place of each quota in the claim.
    #[inline]
    pub fn detach(self, place: impl FnOnce(&Allowance) -> Option<usize>) -> Ruling {
        let Self { refused, standing, wait, shadowed } = self;
        let standing = standing.and_then(|Standing { allowance, index, remaining, reset }| {
            Some((place(allowance)?, index, remaining, reset))
        });
        Ruling { refused, standing, wait, shadowed }
    }

    /// The refusal of a claim whose new keys there is no room to count.
    pub fn no_room() -> Self {
        Self { refused: true, wait: Span::secs(5), ..Self::default() }
    }

    /// The 429, if the claim was refused.
    pub fn problem(&self) -> Option<Problem<'p>> {
        self.refused.then(|| match &self.standing {
            Some(standing) => Problem::refusal(standing),
            None => Problem::new(Kind::TooManyRequests, "Too many different keys are in use.").retry_after(self.wait),
        })
    }

    /// The seconds for `Retry-After`: on a refusal, and on a success after which the next must wait over a second.
    pub fn retry_after(&self) -> Option<u64> {
        (self.refused || self.wait > Span::SECOND).then(|| self.wait.ceil_secs())
    }
}
