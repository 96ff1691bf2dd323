//! Groups all the counters of one key under one quota, so that a decision costs one table look-up.

use super::{Charge, Charges, Counter, Limit};
use crate::time::{Mono, Now};

/// The counters of one key. The counter of a limit that no longer applies is kept after the active counters, in case
/// the key returns to its earlier plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage(Slots);

/// Inline storage for two counters, which spills to the heap. A `SmallVec` would spend eight more bytes for each key on
/// its length.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Slots {
    Inline([Counter; 2]),
    Spilled(Vec<Counter>),
}

impl Default for Usage {
    fn default() -> Self {
        Self(Slots::Inline(Default::default()))
    }
}

impl FromIterator<Counter> for Usage {
    fn from_iter<I: IntoIterator<Item = Counter>>(counters: I) -> Self {
        Self(Slots::Spilled(counters.into_iter().collect()))
    }
}

impl Usage {
    /// Returns the counters. After [`Usage::advance`], the first counters correspond to the given limits, in order.
    #[inline]
    pub fn counters(&self) -> &[Counter] {
        match &self.0 {
            Slots::Inline(counters) => counters,
            Slots::Spilled(counters) => counters,
        }
    }

    #[inline]
    pub(crate) fn counters_mut(&mut self) -> &mut [Counter] {
        match &mut self.0 {
            Slots::Inline(counters) => counters,
            Slots::Spilled(counters) => counters,
        }
    }

    /// Puts the counters in the order of `limits`, and advances them to `now`.
    #[inline(always)]
    pub fn advance(&mut self, limits: &[Limit], now: Now) {
        let aligned = self.counters().iter().zip(limits).take_while(|(counter, limit)| counter.counts(limit)).count();
        if aligned < limits.len() {
            self.align_with(limits);
        }
        self.counters_mut().iter_mut().zip(limits).for_each(|(counter, limit)| counter.advance(limit, now));
    }

    /// Moves each limit's counter to the limit's index, and creates any counter that is missing.
    #[cold]
    fn align_with(&mut self, limits: &[Limit]) {
        for (index, fresh) in limits.iter().map(Counter::fresh).enumerate() {
            let slot = self.slot_for(&fresh);
            let counters = self.counters_mut();
            if counters[slot] == Counter::Unused {
                counters[slot] = fresh;
            }
            counters.swap(index, slot);
        }
    }

    /// Returns the slot of the counter with the same algorithm and period as `like`, or else a free slot.
    fn slot_for(&mut self, like: &Counter) -> usize {
        let find = |wanted| self.counters().iter().position(|counter| counter.algorithm_and_period() == wanted);
        if let Some(slot) = find(like.algorithm_and_period()).or_else(|| find(None)) {
            return slot;
        }
        let mut counters: Vec<Counter> = self.counters_mut().iter_mut().map(std::mem::take).collect();
        counters.push(Counter::Unused);
        self.0 = Slots::Spilled(counters);
        self.counters().len() - 1
    }

    /// Appends to `charges` a record of each charge that has just been made on `limits` for a claim's `part`.
    #[inline]
    pub fn record_charges(&self, part: usize, limits: &[Limit], now: Mono, charges: &mut Charges) {
        for (limit, counter) in limits.iter().zip(self.counters()) {
            if let Some(charge) = counter.last_charge(part, limit, now) {
                charges.push(charge);
            }
        }
    }

    /// Adds `change` units to an earlier charge. Returns the time at which the charged limit is full again.
    pub fn amend(&mut self, charge: &Charge, change: i64, now: Now) -> Mono {
        self.advance(&[charge.limit], now);
        let counter = &mut self.counters_mut()[0];
        counter.amend(charge, change, now);
        now.mono + counter.reset(&charge.limit, now.mono)
    }

    /// Releases `cost` units that were in flight.
    pub fn release(&mut self, cost: u32) {
        for counter in self.counters_mut() {
            if let Counter::InFlight { used } = counter {
                *used = used.saturating_sub(cost.into());
            }
        }
    }

    /// Copies the usage from a shared store. The in-flight count is not copied: it stays local to this node, and grows
    /// by `in_flight`.
    pub fn sync_from_store(&mut self, shared: &Self, in_flight: u64) {
        for counter in shared.counters() {
            let slot = self.slot_for(counter);
            match (&mut self.counters_mut()[slot], counter) {
                (Counter::InFlight { used }, _) => *used += in_flight,
                (own, Counter::InFlight { .. }) => *own = Counter::InFlight { used: in_flight },
                (Counter::Sliding { log, .. }, Counter::Sliding { log: shared, .. }) => log.sync_usage_with(shared),
                (own, shared) => *own = shared.clone(),
            }
        }
    }

    /// Returns whether any unit is in flight.
    pub fn has_in_flight(&self) -> bool {
        self.counters().iter().any(|counter| matches!(counter, Counter::InFlight { used: 1.. }))
    }

    /// Returns the latest end of any fixed window.
    pub fn last_window_end(&self) -> Mono {
        let end = |counter: &Counter| if let Counter::Window { ends, .. } = *counter { ends } else { Mono(0) };
        self.counters().iter().map(end).max().unwrap_or_default()
    }

    /// Resets all usage, except for the units that are still in flight.
    pub fn clear(&mut self) {
        for counter in self.counters_mut() {
            if !matches!(counter, Counter::InFlight { .. }) {
                *counter = Counter::Unused;
            }
        }
    }

    /// Returns the entries to append to a journal that is complete up to `since`.
    pub fn changes_since(&self, since: Mono) -> impl Iterator<Item = Counter> {
        self.counters().iter().filter_map(move |counter| counter.changes_since(since))
    }

    /// Replays a journal entry. `shift` converts a saved time to this process's monotonic clock.
    pub fn restore(&mut self, saved: &Counter, shift: impl Fn(Mono) -> Mono, now: Now) {
        let slot = self.slot_for(saved);
        self.counters_mut()[slot].restore(saved, shift, now);
    }
}
