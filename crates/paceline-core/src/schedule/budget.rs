//! What the upstream says is left, which also covers what others have used of the same quota.

use crate::headers::Budget;
use crate::time::{Mono, Span};

/// With less than this share of a long window left, the rest is spread over the time left.
const RATIONING_DIVISOR: u64 = 20;
const LONG_WINDOW: Span = Span::secs(10);
/// `Reset` is in whole seconds, and takes time to arrive.
const RESET_TOLERANCE: Span = Span::millis(1_500);
/// More limits than any API has for one caller.
const MAX_BUDGETS: usize = 8;

struct TrackedBudget {
    /// Tells the upstream's limits apart.
    name: (Option<u64>, Option<Span>),
    /// The scope may have granted this many units in all, before `resets_at`.
    ceiling: u64,
    resets_at: Mono,
    /// The units that a whole window has, and its length, as far as has been seen.
    size: u64,
    window: Span,
    /// The least that an answer has said is left, and when it came; `None` while the window is a guess.
    reported: Option<(u64, Mono)>,
}

#[derive(Default)]
pub(super) struct Budgets(Vec<TrackedBudget>);

impl Budgets {
    /// Notes the answer to a request that left at `sent_at`. `counted` is the scope's units that have been answered:
    /// the upstream may not have seen any of the others yet.
    pub fn note(&mut self, budget: &Budget, reset: Span, counted: u64, sent_at: Mono, now: Mono) {
        let (name, resets_at) = ((budget.quantity, budget.window), now + reset);
        let size = budget.quantity.unwrap_or(0).max(budget.remaining.saturating_add(1));
        let mut new = TrackedBudget {
            name,
            ceiling: 0,
            resets_at,
            size,
            window: budget.window.unwrap_or(reset),
            reported: Some((budget.remaining, now)),
        };
        if let Some(index) = self.0.iter().position(|tracked| tracked.name == name) {
            let tracked = self.0.remove(index);
            (new.size, new.window) = (new.size.max(tracked.size), new.window.max(tracked.window));
            // Answers overtake each other. Of two that overlapped, the later window wins, and then the lower number.
            match tracked.reported.filter(|&(_, noted_at)| sent_at <= noted_at) {
                Some(_) if resets_at + RESET_TOLERANCE < tracked.resets_at => new = tracked,
                Some((least, _)) if least < budget.remaining && resets_at <= tracked.resets_at + RESET_TOLERANCE => {
                    new = tracked
                }
                _ => {}
            }
        }
        new.ceiling = counted.saturating_add(new.reported.map_or(0, |(remaining, _)| remaining));
        self.0.drain(..(self.0.len() + 1).saturating_sub(MAX_BUDGETS));
        self.0.push(new);
    }

    pub fn wait(&mut self, granted: u64, cost: u32, now: Mono) -> Span {
        self.0.retain_mut(|tracked| {
            let is_stale = tracked.resets_at <= now && tracked.reported.is_none();
            if tracked.resets_at <= now {
                // Until an answer tells of the new window, no more than a whole one goes.
                (tracked.ceiling, tracked.reported) = (granted.saturating_add(tracked.size.max(cost.into())), None);
                tracked.resets_at = now + tracked.window.min(LONG_WINDOW);
            }
            !is_stale
        });
        let spent = self.0.iter().filter(|tracked| granted + u64::from(cost) > tracked.ceiling);
        spent.map(|tracked| tracked.resets_at - now).max().unwrap_or_default()
    }

    /// When the next request should go, for the last of a long window to last.
    pub fn rationed_until(&self, granted: u64, last_granted: Mono) -> Mono {
        let next = |tracked: &TrackedBudget| {
            let left = tracked.ceiling.saturating_sub(granted);
            let is_low = tracked.window >= LONG_WINDOW && left.saturating_mul(RATIONING_DIVISOR) < tracked.size;
            is_low.then(|| last_granted + Span((tracked.resets_at - last_granted).0 / (left + 1)))
        };
        self.0.iter().filter_map(next).max().unwrap_or_default()
    }

    pub fn spent_until(&self, granted: u64) -> Mono {
        self.0
            .iter()
            .filter(|tracked| granted >= tracked.ceiling)
            .map(|tracked| tracked.resets_at)
            .max()
            .unwrap_or_default()
    }

    /// Forgets the budgets that would last beyond `until`.
    pub fn forget_beyond(&mut self, until: Mono) {
        self.0.retain(|tracked| tracked.resets_at <= until);
    }

    pub fn last_reset(&self) -> Mono {
        self.0.iter().map(|tracked| tracked.resets_at).max().unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
