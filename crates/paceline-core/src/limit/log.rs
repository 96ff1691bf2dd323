//! Implements the sliding log, which records every charge so that a sliding window is exact.
//!
//! The log stores prefix sums in time order. Usage is then one subtraction, and the wait for N units is a binary
//! search.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::time::{Mono, Span};

/// The charges in a sliding window.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Log {
    /// The time of each charge, and the running total up to and including that charge.
    charges: VecDeque<(Mono, u64)>,
    /// The running total of the charges that have left the window.
    expired: u64,
}

impl Log {
    fn total(&self) -> u64 {
        self.charges.back().map_or(self.expired, |&(_, total)| total)
    }

    /// Returns the units in the window.
    pub fn used(&self) -> u64 {
        self.total() - self.expired
    }

    /// Returns the time of the newest charge.
    pub fn newest(&self) -> Option<Mono> {
        self.charges.back().map(|&(at, _)| at)
    }

    /// Downsamples the log. For each interval of `length`, yields the time of the last charge and the units in the
    /// window up to that charge.
    pub fn downsample(&self, length: Span) -> impl Iterator<Item = (Mono, u64)> {
        let steps = self.charges.iter().map(move |(at, _)| Some(at.0 / length.0));
        let is_last = steps.clone().zip(steps.skip(1).chain([None])).map(|(own, next)| own != next);
        self.charges
            .iter()
            .zip(is_last)
            .filter(|(_, is_last)| *is_last)
            .map(|(&(at, total), _)| (at, total - self.expired))
    }

    /// Appends a charge. If `at` is not after the newest charge, the units are merged into that charge.
    #[inline(never)]
    pub fn push(&mut self, at: Mono, units: u64) {
        let total = self.total() + units;
        match self.charges.back_mut() {
            Some(last) if last.0 >= at => last.1 = total,
            _ => self.charges.push_back((at, total)),
        }
    }

    /// Adds `change` units to the charge that was made at the time `at`. The work is linear in the number of later
    /// charges.
    pub(super) fn amend(&mut self, at: Mono, change: i64) {
        // In a copy of a shared store's log, the charge may have been merged into a later charge.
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

    /// Drops the charges that are at least `period` old.
    #[inline(never)]
    pub(super) fn expire(&mut self, period: Span, now: Mono) {
        while let Some((_, total)) = self.charges.pop_front_if(|(at, _)| *at + period <= now) {
            self.expired = total;
        }
    }

    /// Returns the time of the charge that brought the usage in the window up to `units`.
    #[inline(never)]
    pub(super) fn time_of_unit(&self, units: u64) -> Option<Mono> {
        let index = self.charges.partition_point(|&(_, total)| total - self.expired < units);
        self.charges.get(index).map(|&(at, _)| at)
    }

    /// Makes the usage equal to that of a shared store's log, while keeping the local timestamps. A shortfall is
    /// appended as one charge, and an excess is dropped from the oldest charges.
    pub(super) fn sync_usage_with(&mut self, shared: &Self) {
        if let Some(at) = shared.newest().filter(|_| shared.used() > self.used()) {
            self.push(at, shared.used() - self.used());
        }
        self.expired = self.total() - shared.used();
        while self.charges.pop_front_if(|(_, total)| *total <= self.expired).is_some() {}
    }

    /// Returns the segment of charges made at or after `since`, for [`Log::append`].
    pub(super) fn since(&self, since: Mono) -> Self {
        let first = self.charges.partition_point(|&(at, _)| at < since);
        let mut charges: VecDeque<_> = self.charges.range(first..).copied().collect();
        if let Some(before) = first.checked_sub(1) {
            return Self { charges, expired: self.charges[before].1 };
        }
        // A charge may have been amended and then expired since the last save, so the journal's running totals cannot be
        // trusted to line up. Listing the expired units as one ancient charge makes this segment replace the whole log.
        if self.expired > 0 {
            charges.push_front((Mono(0), self.expired));
        }
        Self { charges, expired: 0 }
    }

    /// Returns whether any charge preceded the charges in this log.
    pub(crate) fn has_predecessors(&self) -> bool {
        self.expired > 0
    }

    /// Appends a later segment of the same log, converting its times with `shift`. Where the two overlap, the later
    /// segment wins, because a charge may have been amended in between.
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
