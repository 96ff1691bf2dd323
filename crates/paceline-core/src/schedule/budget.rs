//! Tracks the budgets that the upstream reports in its `Remaining` and `Reset` headers.
//!
//! The local counters cannot see what other clients use of the same quota, but the upstream's headers can. This is
//! credit-based flow control: each report becomes a ceiling on the scope's running total of granted units, and the
//! scope grants nothing beyond a ceiling until that budget resets.

use crate::headers::Budget;
use crate::time::{Mono, Span};

/// When less than 1/20 of a long window's budget is left, the rest is spread evenly over the time left.
const RATIONING_DIVISOR: u64 = 20;
/// The shortest window that is rationed, which is also the longest that a guessed budget lasts.
const LONG_WINDOW: Span = Span::secs(10);
/// Reset times this close together belong to one window. `Reset` is in whole seconds, and takes time to arrive.
const RESET_TOLERANCE: Span = Span::millis(1_500);
/// The most budgets tracked for a scope, which is more than any real API has for one caller.
const MAX_BUDGETS: usize = 8;

/// Tells the upstream's limits apart, by the size and the period that their headers state.
#[derive(Clone, Copy, PartialEq, Eq)]
struct BudgetId {
    quantity: Option<u64>,
    window: Option<Span>,
}

/// What one response said was left of a budget.
#[derive(Clone, Copy)]
struct Reported {
    remaining: u64,
    received_at: Mono,
}

/// What is known about one of the upstream's limits.
struct TrackedBudget {
    id: BudgetId,
    /// The highest value that the scope's total of granted units may reach before `resets_at`.
    ceiling: u64,
    resets_at: Mono,
    /// The units in a full window, which is the largest size that any response has implied.
    size: u64,
    /// The length of a window, which is the longest that any response has implied.
    window: Span,
    /// The report that the ceiling rests on, or `None` while the current window is a guess.
    reported: Option<Reported>,
}

impl TrackedBudget {
    /// Returns whether this budget is more current than the report in the response to a request sent at `sent_at`.
    ///
    /// Responses can arrive out of order. Between two requests that overlapped, the report of the later window wins,
    /// and within one window the report with less remaining wins.
    fn supersedes(&self, remaining: u64, resets_at: Mono, sent_at: Mono) -> bool {
        let Some(reported) = self.reported else { return false };
        let overlapped = sent_at <= reported.received_at;
        let is_later_window = resets_at + RESET_TOLERANCE < self.resets_at;
        let has_less_left = reported.remaining < remaining && resets_at <= self.resets_at + RESET_TOLERANCE;
        overlapped && (is_later_window || has_less_left)
    }
}

/// The budgets of one scope, with the most recently reported budget last.
#[derive(Default)]
pub(super) struct Budgets(Vec<TrackedBudget>);

impl Budgets {
    /// Records the budget in the response to a request sent at `sent_at`. `counted` is the part of the scope's granted
    /// units that is no longer in flight. The upstream may not have seen any of the other units yet.
    pub fn note(&mut self, budget: &Budget, reset: Span, counted: u64, sent_at: Mono, now: Mono) {
        let id = BudgetId { quantity: budget.quantity, window: budget.window };
        let resets_at = now + reset;
        let mut current = TrackedBudget {
            id,
            ceiling: 0,
            resets_at,
            size: budget.quantity.unwrap_or(0).max(budget.remaining.saturating_add(1)),
            window: budget.window.unwrap_or(reset),
            reported: Some(Reported { remaining: budget.remaining, received_at: now }),
        };
        if let Some(index) = self.0.iter().position(|tracked| tracked.id == id) {
            let previous = self.0.remove(index);
            if previous.supersedes(budget.remaining, resets_at, sent_at) {
                current = previous;
            } else {
                current.size = current.size.max(previous.size);
                current.window = current.window.max(previous.window);
            }
        }
        current.ceiling = counted.saturating_add(current.reported.map_or(0, |reported| reported.remaining));
        if self.0.len() >= MAX_BUDGETS {
            self.0.remove(0);
        }
        self.0.push(current);
    }

    /// Returns how long a request of `cost` units must wait, when the scope has granted `granted` units in total.
    pub fn wait(&mut self, granted: u64, cost: u32, now: Mono) -> Span {
        // A guessed window that has ended without a new report is forgotten.
        self.0.retain(|tracked| tracked.resets_at > now || tracked.reported.is_some());
        for tracked in self.0.iter_mut().filter(|tracked| tracked.resets_at <= now) {
            // Until a response reports on the new window, the scope may grant at most one full window's units.
            tracked.ceiling = granted.saturating_add(tracked.size.max(cost.into()));
            tracked.reported = None;
            tracked.resets_at = now + tracked.window.min(LONG_WINDOW);
        }
        let exhausted = self.0.iter().filter(|tracked| granted + u64::from(cost) > tracked.ceiling);
        exhausted.map(|tracked| tracked.resets_at - now).max().unwrap_or_default()
    }

    /// Returns when the next request should go, so that a nearly exhausted long window lasts until its reset.
    pub fn rationed_until(&self, granted: u64, last_granted: Mono) -> Mono {
        let next_turn = |tracked: &TrackedBudget| {
            let left = tracked.ceiling.saturating_sub(granted);
            let is_low = tracked.window >= LONG_WINDOW && left.saturating_mul(RATIONING_DIVISOR) < tracked.size;
            is_low.then(|| last_granted + Span((tracked.resets_at - last_granted).0 / (left + 1)))
        };
        self.0.iter().filter_map(next_turn).max().unwrap_or_default()
    }

    /// Returns when the last of the exhausted budgets resets.
    pub fn spent_until(&self, granted: u64) -> Mono {
        let exhausted = self.0.iter().filter(|tracked| granted >= tracked.ceiling);
        exhausted.map(|tracked| tracked.resets_at).max().unwrap_or_default()
    }

    /// Forgets the budgets that reset after `until`.
    pub fn forget_beyond(&mut self, until: Mono) {
        self.0.retain(|tracked| tracked.resets_at <= until);
    }

    /// Returns when the last of the budgets resets.
    pub fn last_reset(&self) -> Mono {
        self.0.iter().map(|tracked| tracked.resets_at).max().unwrap_or_default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
