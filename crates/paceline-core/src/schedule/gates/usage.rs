//! The gates' usage, as it is kept through changes of limits, saved for a restart and shared with other nodes.

use super::{Gate, Gates, Spacing};
use crate::limit::{Algorithm, Counter, Limit};
use crate::schedule::SharedGates;
use crate::time::{Mono, Now, Span};

/// The counter of a limit that no longer applies, in case its plan comes back.
pub(super) struct Dormant {
    counter: Counter,
    full_at: Mono,
}

/// Whether it is long enough for a restart to matter.
fn is_long(counter: &Counter) -> bool {
    counter.period() >= Span::secs(60)
}

impl Gates {
    pub(super) fn make_dormant(&mut self, gates: Vec<Gate>, now: Mono) {
        let dormant = |Gate { limit, counter, .. }| Dormant { full_at: now + counter.reset(&limit, now), counter };
        self.dormant.extend(gates.into_iter().map(dormant));
        self.dormant.retain(|dormant| dormant.full_at > now);
    }

    /// The counter for a new gate.
    pub(super) fn counter_for(&mut self, limit: &Limit) -> Counter {
        let position = self.dormant.iter().position(|dormant| dormant.counter.counts(limit));
        position.map_or_else(|| Counter::fresh(limit), |position| self.dormant.swap_remove(position).counter)
    }

    /// Brings the gates up to `now`, after their limits or their counters have changed.
    pub(super) fn refresh(&mut self, now: Now) {
        for gate in &mut self.gates {
            gate.advance(now);
            self.full_at = self.full_at.max(now.mono + gate.counter.reset(&gate.limit, now.mono));
        }
    }

    /// Forgets all that was used.
    pub fn clear(&mut self) {
        (self.spacing, self.dormant) = (Spacing::default(), Vec::new());
        self.gates.iter_mut().for_each(|gate| (gate.counter, gate.straddling) = (Counter::fresh(&gate.limit), 0));
    }

    pub fn counters(&self) -> impl Iterator<Item = &Counter> + Clone {
        self.gates.iter().map(|gate| &gate.counter).chain(self.dormant.iter().map(|dormant| &dormant.counter))
    }

    /// What a journal must add of the long counters, if it has everything before `since`.
    pub fn changes_since(&self, since: Mono) -> Vec<Counter> {
        self.counters().filter(|counter| is_long(counter)).filter_map(|counter| counter.changes_since(since)).collect()
    }

    /// `plans` has the limits of all the quota's plans.
    pub fn restore(&mut self, saved: &Counter, plans: &[Limit], shift: impl Fn(Mono) -> Mono, now: Now) {
        let mut counter = Counter::default();
        match *saved {
            // Its boundary is the upstream's, and is not to be aligned to ours.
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
                if gate.limit.algorithm == Algorithm::SlidingWindow {
                    self.spacing.next = self.spacing.next.max(last_used.0.saturating_mul(1_000) + self.interval);
                }
                gate.counter = counter;
                self.refresh(now);
            }
            // It is another plan's. Or else the upstream had advertised it, at a rate that is not known.
            None => {
                let buckets = plans.iter().filter(|l| l.algorithm == Algorithm::TokenBucket && counter.counts(l));
                let full_at =
                    last_used + buckets.map(|limit| counter.reset(limit, last_used)).fold(counter.period(), Span::max);
                self.full_at = self.full_at.max(full_at);
                self.dormant.push(Dormant { counter, full_at });
            }
        }
    }

    /// A store cannot see when a request leaves, so shared spacing leaves twice the usual room for jitter.
    pub fn shared(&self, now: Mono) -> SharedGates {
        let limit = |gate: &Gate| match gate.counter {
            Counter::Window { ends, .. } => (gate.limit, ends - now),
            _ => (gate.limit, gate.margin()),
        };
        let places = (self.concurrency < u32::MAX).then(|| (Limit::in_flight(self.concurrency), Span::ZERO));
        let limits = self.gates.iter().map(limit).chain(places).collect();
        SharedGates { interval: self.interval + self.interval / 64, unit_turn: self.interval(1), limits }
    }

    /// Takes on what all nodes have used of its buckets and windows, to go by if their store goes away.
    pub fn follow(&mut self, shared: &Counter, cost: u32, now: Now) {
        let Some(Gate { limit, counter, .. }) = self.gates.iter_mut().find(|gate| shared.counts(&gate.limit)) else {
            return;
        };
        let mut shared = shared.clone();
        shared.advance(limit, now);
        shared.charge(limit, cost, now.mono);
        match (&mut *counter, shared) {
            (Counter::Bucket { used, .. }, Counter::Bucket { used: all, .. }) => *used = all.max(*used),
            (Counter::Window { used, ends, .. }, Counter::Window { used: all, ends: theirs, .. })
                if (*ends - theirs).max(theirs - *ends) < Span(limit.period.0 / 4).min(Span::secs(2)) =>
            {
                *used = all.max(*used);
            }
            _ => return,
        }
        self.full_at = self.full_at.max(now.mono + counter.reset(limit, now.mono));
    }

    /// What a store that has lost its data should be told.
    pub fn used(&self, now: Mono) -> Vec<(Limit, Counter)> {
        let is_news = |Gate { limit, counter, .. }: &&Gate| {
            counter.reset(limit, now) > Span::ZERO && (limit.algorithm != Algorithm::SlidingWindow || is_long(counter))
        };
        self.gates.iter().filter(is_news).map(|gate| (gate.limit, gate.counter.without_expired(now))).collect()
    }
}
