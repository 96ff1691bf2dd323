//! Carries the gates' usage across changes of limits, across restarts, and between nodes.
//!
//! The upstream remembers what was sent whatever happens here, so none of those events may hand out a fresh quota. A
//! counter is matched to a gate by its algorithm and period. A counter that matches no gate stays dormant until it is
//! full again, in case its limit comes back.

use super::{Gate, Gates, Spacing};
use crate::limit::{Algorithm, Counter, Limit};
use crate::schedule::SharedGates;
use crate::time::{Mono, Now, Span};

/// The counter of a limit that no longer applies, kept in case its plan comes back.
pub(super) struct Dormant {
    counter: Counter,
    full_at: Mono,
}

/// Returns whether a counter's period is long enough for its usage to matter after a restart.
fn is_long(counter: &Counter) -> bool {
    counter.period() >= Span::secs(60)
}

impl Gates {
    /// Keeps the counters of gates that no longer apply, and drops the dormant counters that are full again.
    pub(super) fn make_dormant(&mut self, gates: Vec<Gate>, now: Mono) {
        let to_dormant = |Gate { limit, counter, .. }| Dormant { full_at: now + counter.reset(&limit, now), counter };
        self.dormant.extend(gates.into_iter().map(to_dormant));
        self.dormant.retain(|dormant| dormant.full_at > now);
    }

    /// Returns the counter for a new gate, which is the matching dormant counter or else a fresh counter.
    pub(super) fn counter_for(&mut self, limit: &Limit) -> Counter {
        match self.dormant.iter().position(|dormant| dormant.counter.counts(limit)) {
            Some(position) => self.dormant.swap_remove(position).counter,
            None => Counter::fresh(limit),
        }
    }

    /// Advances the gates to `now` and updates `full_at`, after a change to their limits or their counters.
    pub(super) fn refresh(&mut self, now: Now) {
        for gate in &mut self.gates {
            gate.advance(now);
            self.full_at = self.full_at.max(now.mono + gate.counter.reset(&gate.limit, now.mono));
        }
    }

    /// Forgets all usage.
    pub fn clear(&mut self) {
        self.spacing = Spacing::default();
        self.dormant = Vec::new();
        for gate in &mut self.gates {
            gate.counter = Counter::fresh(&gate.limit);
            gate.straddling = 0;
        }
    }

    /// Returns every counter, active or dormant.
    pub fn counters(&self) -> impl Iterator<Item = &Counter> + Clone {
        self.gates.iter().map(|gate| &gate.counter).chain(self.dormant.iter().map(|dormant| &dormant.counter))
    }

    /// Returns the changes to the long counters, for a journal that already has everything before `since`.
    pub fn changes_since(&self, since: Mono) -> Vec<Counter> {
        self.counters().filter(|counter| is_long(counter)).filter_map(|counter| counter.changes_since(since)).collect()
    }

    /// Restores one saved counter. `plan_limits` has the quota's limits under all of its plans, and `shift` converts a
    /// saved time to this process's clock.
    pub fn restore(&mut self, saved: &Counter, plan_limits: &[Limit], shift: impl Fn(Mono) -> Mono, now: Now) {
        let mut counter = Counter::default();
        match *saved {
            // The saved boundary may be the upstream's, and `Counter::restore` would realign it to the wall clock.
            Counter::Window { seconds, used, ends } => counter = Counter::Window { seconds, used, ends: shift(ends) },
            _ => counter.restore(saved, shift, now),
        }
        let last_used = match &counter {
            Counter::Bucket { used: 1.., at, .. } => Some(*at),
            Counter::Window { used: 1.., ends, .. } => Some(*ends - counter.period()),
            Counter::Sliding { log, .. } => log.newest(),
            _ => None,
        };
        let Some(last_used) = last_used else { return };
        match self.gates.iter_mut().find(|gate| counter.counts(&gate.limit)) {
            Some(gate) => {
                if gate.is_sliding() {
                    self.spacing.resume_after(last_used, self.interval);
                }
                gate.counter = counter;
                self.refresh(now);
            }
            // The counter belongs to another plan, or to an advertised limit whose rate was not saved. It stays dormant
            // for one period, or until the slowest matching bucket of any plan would have refilled it.
            None => {
                let is_matching_bucket =
                    |limit: &&Limit| limit.algorithm == Algorithm::TokenBucket && counter.counts(limit);
                let refill_times =
                    plan_limits.iter().filter(is_matching_bucket).map(|limit| counter.reset(limit, last_used));
                let full_at = last_used + refill_times.fold(counter.period(), Span::max);
                self.full_at = self.full_at.max(full_at);
                self.dormant.push(Dormant { counter, full_at });
            }
        }
    }

    /// Returns the limits for a shared store to check. The store cannot see when a request is sent, so the shared
    /// spacing leaves twice the usual margin for jitter.
    pub fn shared(&self, now: Mono) -> SharedGates {
        let shared_limit = |gate: &Gate| match gate.counter {
            Counter::Window { ends, .. } => (gate.limit, ends - now),
            _ => (gate.limit, gate.margin()),
        };
        let in_flight = (self.concurrency < u32::MAX).then(|| (Limit::in_flight(self.concurrency), Span::ZERO));
        let limits = self.gates.iter().map(shared_limit).chain(in_flight).collect();
        SharedGates { interval: self.interval + self.interval / 64, unit_turn: self.interval(1), limits }
    }

    /// Raises a bucket or a fixed window to the usage of all nodes, which this node goes by if the store fails.
    /// `shared` is the store's counter before the store charged it `cost` units.
    pub fn follow(&mut self, shared: &Counter, cost: u32, now: Now) {
        let Some(Gate { limit, counter, .. }) = self.gates.iter_mut().find(|gate| shared.counts(&gate.limit)) else {
            return;
        };
        let mut shared = shared.clone();
        shared.advance(limit, now);
        shared.charge(limit, cost, now.mono);
        match (&mut *counter, shared) {
            (Counter::Bucket { used, .. }, Counter::Bucket { used: shared_used, .. }) => *used = shared_used.max(*used),
            (Counter::Window { used, ends, .. }, Counter::Window { used: shared_used, ends: shared_ends, .. }) => {
                // The two counts are comparable only if they are of the same window.
                let distance = (*ends - shared_ends).max(shared_ends - *ends);
                if distance >= Span(limit.period.0 / 4).min(Span::secs(2)) {
                    return;
                }
                *used = shared_used.max(*used);
            }
            _ => return,
        }
        self.full_at = self.full_at.max(now.mono + counter.reset(limit, now.mono));
    }

    /// Returns the counters with which to resync a shared store. Full counters and short sliding windows are left out.
    pub fn used(&self, now: Mono) -> Vec<(Limit, Counter)> {
        let needs_resync = |gate: &&Gate| {
            gate.counter.reset(&gate.limit, now) > Span::ZERO && (!gate.is_sliding() || is_long(&gate.counter))
        };
        self.gates.iter().filter(needs_resync).map(|gate| (gate.limit, gate.counter.without_expired(now))).collect()
    }
}
