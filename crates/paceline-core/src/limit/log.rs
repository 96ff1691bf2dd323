//! The record of charges that makes a sliding window exact.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::time::{Mono, Span};

/// Charges in order of time. Each holds a running total, so that "when will N units have left?" is a binary search.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Log {
    charges: VecDeque<(Mono, u64)>,
    /// The running total of the charges that have left the window.
    expired: u64,
}

impl Log {
    fn total(&self) -> u64 {
        self.charges.back().map_or(self.expired, |&(_, total)| total)
    }

    /// The units in the window.
    pub fn used(&self) -> u64 {
        self.total() - self.expired
    }

    /// When the last of them was charged.
    pub fn newest(&self) -> Option<Mono> {
        self.charges.back().map(|&(at, _)| at)
    }

    /// The last charge in each stretch of `length`, with the units in the window up to it.
    pub fn in_steps(&self, length: Span) -> impl Iterator<Item = (Mono, u64)> {
        let steps = self.charges.iter().map(move |(at, _)| Some(at.0 / length.0));
        let is_last = steps.clone().zip(steps.skip(1).chain([None])).map(|(own, next)| own != next);
        self.charges
            .iter()
            .zip(is_last)
            .filter(|(_, is_last)| *is_last)
            .map(|(&(at, total), _)| (at, total - self.expired))
    }

    /// Adds a charge, no earlier than the last.
    #[inline(never)]
    pub fn push(&mut self, at: Mono, units: u64) {
        let total = self.total() + units;
        match self.charges.back_mut() {
            Some(last) if last.0 >= at => last.1 = total,
            _ => self.charges.push_back((at, total)),
        }
    }

    /// Adds `change` units to the charge that was made `at` that time. It takes a step for each later charge.
    pub(super) fn amend(&mut self, at: Mono, change: i64) {
        // A copy of a shared store's log may have the charge merged into a later one.
        let index = self.charges.partition_point(|&(time, _)| time < at);
        let before = index.checked_sub(1).map_or(self.expired, |previous| self.charges[previous].1);
        if change > 0 && self.charges.get(index).is_none_or(|&(time, _)| time != at) {
            self.charges.insert(index, (at, before));
        }
        let Some(&(_, total)) = self.charges.get(index) else { return };
        let change = change.max(-((total - before) as i64));
        for (_, total) in self.charges.range_mut(index..) {
            *total = total.saturating_add_signed(change);
        }
        if self.charges[index].1 == before {
            self.charges.remove(index);
        }
    }

    #[inline(never)]
    pub(super) fn expire(&mut self, period: Span, now: Mono) {
        while let Some((_, total)) = self.charges.pop_front_if(|(at, _)| *at + period <= now) {
            self.expired = total;
        }
    }

    /// When the oldest `units` units were all charged.
    #[inline(never)]
    pub(super) fn time_of_unit(&self, units: u64) -> Option<Mono> {
        let index = self.charges.partition_point(|&(_, total)| total - self.expired < units);
        self.charges.get(index).map(|&(at, _)| at)
    }

    /// Comes to hold as much as `seen` does, keeping its own times for as much of that as it has.
    pub(super) fn sync_usage_with(&mut self, shared: &Self) {
        if let Some(at) = shared.newest().filter(|_| shared.used() > self.used()) {
            self.push(at, shared.used() - self.used());
        }
        self.expired = self.total() - shared.used();
        while self.charges.pop_front_if(|(_, total)| *total <= self.expired).is_some() {}
    }

    /// The charges from `since` on.
    pub(super) fn since(&self, since: Mono) -> Self {
        let first = self.charges.partition_point(|&(at, _)| at < since);
        let expired = first.checked_sub(1).map_or(self.expired, |before| self.charges[before].1);
        Self { charges: self.charges.range(first..).copied().collect(), expired }
    }

    /// Whether any charge came before those that it holds.
    pub(crate) fn has_predecessors(&self) -> bool {
        self.expired > 0
    }

    /// Takes on a later part of the same log, moved in time by `shift`. Where the two overlap the later part counts,
    /// because a charge may have been amended since.
    pub(crate) fn append(&mut self, later: &Self, shift: impl Fn(Mono) -> Mono) {
        while self.charges.pop_back_if(|(_, total)| *total > later.expired).is_some() {}
        if self.total() != later.expired {
            *self = Self { charges: VecDeque::new(), expired: later.expired };
        }
        for &(at, total) in &later.charges {
            if total > self.total() {
                self.push(shift(at), total - self.total());
            }
        }
    }
}
