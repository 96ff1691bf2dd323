//! Traffic shaping that keeps one scope within the upstream's limits.
//!
//! The upstream counts a request when it arrives, not when it is sent, so a client that used a limit exactly would be
//! throttled whenever network jitter bunched its requests together. Each limit is therefore turned into something a
//! little stricter: a gate with a safety margin, even spacing, or both. A request may go only when every gate and the
//! spacing allow it.

mod gate;
mod spacing;
mod usage;

use gate::{Boundary, Gate};
pub(super) use spacing::Spacing;
use usage::Dormant;

use super::CATCH_UP;
use crate::limit::{Algorithm, Charge, Charges, Counter, Limit};
use crate::time::{Mono, Now, Span};

/// All the limits of one scope, in the form in which they are kept.
pub(super) struct Gates {
    gates: Vec<Gate>,
    dormant: Vec<Dormant>,
    /// The most units in flight, or `u32::MAX` if there is no such limit.
    pub concurrency: u32,
    spacing: Spacing,
    /// The spacing for one unit in nanoseconds, or zero if requests are not spaced.
    interval: u64,
    /// How much lateness the spacing may make up for.
    catch_up: Span,
    /// The units that have been granted and have not departed yet. They reserve room in the sliding windows meanwhile.
    pending_units: u32,
    /// A time by which every counter is full again.
    pub full_at: Mono,
}

impl Default for Gates {
    fn default() -> Self {
        Self {
            gates: Vec::new(),
            dormant: Vec::new(),
            concurrency: u32::MAX,
            spacing: Spacing::default(),
            interval: 0,
            catch_up: CATCH_UP,
            pending_units: 0,
            full_at: Mono(0),
        }
    }
}

impl Gates {
    /// Rebuilds the gates for new limits. Usage carries over to each new gate with the same algorithm and period.
    pub fn set_limits<'l>(&mut self, limits: impl Iterator<Item = &'l Limit>, now: Now) {
        let mut old_gates = std::mem::take(&mut self.gates);
        let old_interval = self.interval;
        self.concurrency = u32::MAX;
        self.interval = 0;
        self.catch_up = CATCH_UP;
        for &limit in limits {
            let nanos_per_unit = (limit.period.0 * 1_000).div_ceil(limit.quantity.into());
            match limit.algorithm {
                Algorithm::InFlight => {
                    self.concurrency = self.concurrency.min(limit.quantity);
                    continue;
                }
                // A bucket with no burst cannot absorb jitter, so the gaps are widened and lateness is not made up for.
                Algorithm::TokenBucket if limit.capacity == 1 => {
                    self.interval = self.interval.max(nanos_per_unit + nanos_per_unit / 64);
                    self.catch_up = Span::ZERO;
                    // Spacing does not survive a restart or an edit, so a slow bucket needs a counter too.
                    if limit.period > Span::SECOND {
                        self.add(limit, &mut old_gates);
                    }
                }
                // Half of the burst is used, which leaves the other half to absorb jitter.
                Algorithm::TokenBucket => self.add(limit.with_burst(limit.capacity / 2), &mut old_gates),
                Algorithm::FixedWindow if limit.period > Span::SECOND => self.add(limit, &mut old_gates),
                Algorithm::FixedWindow | Algorithm::SlidingWindow => {}
            }
            // A limit over a second or less is also kept as an evenly spaced sliding window, whatever its algorithm.
            if limit.algorithm == Algorithm::SlidingWindow || limit.period <= Span::SECOND {
                self.interval = self.interval.max(nanos_per_unit);
                self.add(Limit::sliding_window(limit.quantity, limit.period()), &mut old_gates);
            }
        }
        self.make_dormant(old_gates, now.mono);
        self.refresh(now);
        if self.interval < old_interval {
            // The gap after the last request shrinks with the interval, so that a raised limit takes effect at once.
            let gap = self.spacing.gap_nanos(now.mono);
            let new_gap = (u128::from(gap) * u128::from(self.interval) / u128::from(old_interval)) as u64;
            self.spacing.refund(gap - new_gap);
        }
    }

    /// Adds a gate for `limit`, reusing the matching gate in `old_gates` if there is one. Two limits with the same
    /// algorithm and period share a gate, which keeps the lower quantity and the lower capacity.
    fn add(&mut self, limit: Limit, old_gates: &mut Vec<Gate>) {
        let shares_counter = |gate: &Gate| gate.limit.shares_counter_with(&limit);
        if let Some(gate) = self.gates.iter_mut().find(|gate| shares_counter(gate)) {
            gate.limit.quantity = gate.limit.quantity.min(limit.quantity);
            gate.limit.capacity = gate.limit.capacity.min(limit.capacity);
            return;
        }
        let gate = match old_gates.iter().position(shares_counter) {
            Some(position) => Gate { limit, ..old_gates.swap_remove(position) },
            None => Gate { limit, counter: self.counter_for(&limit), boundary: None, straddling: 0 },
        };
        // There can be a million scopes, so spare capacity in each would add up.
        self.gates.reserve_exact(1);
        self.gates.push(gate);
    }

    /// Returns how long a request of `cost` units must wait for the spacing and for every gate.
    pub fn wait(&mut self, cost: u32, now: Now) -> Span {
        let mut longest = self.spacing.next_at() - now.mono;
        for gate in &mut self.gates {
            gate.advance(now);
            // A halved burst or an advertised limit may be less than the cost. The request then waits for a full
            // counter.
            let cost = cost.min(gate.limit.capacity);
            let wait = if gate.is_sliding() {
                let needed = cost.saturating_add(self.pending_units);
                gate.counter.wait(&gate.limit, needed, now.mono).min(gate.limit.period + gate.margin())
            } else {
                gate.counter.wait(&gate.limit, cost, now.mono)
            };
            longest = longest.max(wait);
        }
        longest
    }

    /// Charges the spacing, the buckets and the fixed windows for a grant. [`Gates::depart`] charges the sliding
    /// windows.
    pub fn charge(&mut self, cost: u32, waited: bool, now: Now) {
        if self.interval > 0 {
            self.spacing.charge(self.interval.saturating_mul(cost.into()), self.catch_up, waited, now.mono);
            self.full_at = self.full_at.max(self.spacing.next_at());
        }
        self.pending_units = self.pending_units.saturating_add(cost);
        for gate in self.gates.iter_mut().filter(|gate| !gate.is_sliding()) {
            gate.counter.charge(&gate.limit, cost, now.mono);
            let mut full_in = gate.counter.reset(&gate.limit, now.mono);
            if gate.limit.algorithm == Algorithm::FixedWindow {
                if full_in <= gate.boundary_uncertainty() {
                    gate.straddling = gate.straddling.saturating_add(cost);
                }
                // Straddling units count through the next window too.
                full_in = full_in + gate.limit.period;
            }
            self.full_at = self.full_at.max(now.mono + full_in);
        }
    }

    /// Appends the charges that [`Gates::charge`] has just made to `charges`, labelled with `part`.
    pub fn record_charges(&self, part: usize, now: Mono, charges: &mut Charges) {
        for gate in self.gates.iter().filter(|gate| !gate.is_sliding()) {
            charges.extend(gate.counter.last_charge(part, &gate.limit, now));
        }
    }

    /// Returns when the spacing lets the next request go.
    pub fn spaced_until(&self) -> Mono {
        self.spacing.next_at()
    }

    /// Charges the sliding windows for a request that is sent now, and appends those charges to `charges`. Each charge
    /// is dated one margin ahead, by when the request should have reached the upstream.
    pub fn depart(&mut self, part: usize, cost: u32, now: Now, charges: &mut Charges) {
        self.clear_pending(cost);
        for gate in self.gates.iter_mut().filter(|gate| gate.is_sliding()) {
            let arrived_by = now.mono + gate.margin();
            gate.counter.charge(&gate.limit, cost, arrived_by);
            charges.extend(gate.counter.last_charge(part, &gate.limit, arrived_by));
            self.full_at = self.full_at.max(arrived_by + gate.limit.period);
        }
    }

    /// Frees the room that a grant reserved in the sliding windows, because its request departs now or never will.
    pub fn clear_pending(&mut self, cost: u32) {
        self.pending_units = self.pending_units.saturating_sub(cost);
    }

    /// Adds `change` units to one charge of a request that was sent at `sent_at`.
    pub fn amend(&mut self, charge: &Charge, change: i64, sent_at: Mono, now: Now) {
        let Some(gate) = self.gates.iter_mut().find(|gate| gate.limit.shares_counter_with(&charge.limit)) else {
            return;
        };
        gate.advance(now);
        let straddles =
            gate.limit.algorithm == Algorithm::FixedWindow && charge.expires - sent_at <= gate.boundary_uncertainty();
        if straddles && charge.expires <= now.mono {
            // The charge's window has ended and the charge was carried into the next window, so that copy is amended.
            let carried = Charge { expires: charge.expires + gate.limit.period, ..*charge };
            gate.counter.amend(&carried, change, now);
        } else {
            gate.counter.amend(charge, change, now);
            if straddles {
                gate.straddling = (i64::from(gate.straddling) + change).clamp(0, u32::MAX.into()) as u32;
            }
        }
        self.refresh(now);
    }

    /// Shortens the gap after a request that cost less than it reserved, by no more than what is left of that gap.
    ///
    /// A higher cost does not lengthen the gap. The counters already hold the debt, and a window's debt must end with
    /// the window.
    pub fn amend_spacing(&mut self, change: i64, spaced_until: Mono, now: Mono) {
        if change < 0 {
            let nanos_left = (spaced_until + self.catch_up - now).0.saturating_mul(1_000);
            self.spacing.refund(self.interval.saturating_mul(change.unsigned_abs()).min(nanos_left));
        }
    }

    /// Returns a lower bound on the time that `units` take to pass, counted from when the gates open.
    pub fn time_for(&self, units: u64) -> Span {
        let time_in_gate = |Gate { limit, counter, .. }: &Gate| {
            let excess = units.saturating_sub(counter.remaining(limit).into());
            match limit.algorithm {
                Algorithm::TokenBucket => Span(excess.saturating_mul(limit.period.0) / u64::from(limit.quantity)),
                _ => Span((excess / u64::from(limit.quantity)).saturating_mul(limit.period.0)),
            }
        };
        let time_in_spacing = Span(units.saturating_mul(self.interval) / 1_000) - self.catch_up;
        self.gates.iter().map(time_in_gate).fold(time_in_spacing, Span::max)
    }

    /// Returns the time between two turns of `cost` units, at the steady rate of the slowest limit.
    pub fn interval(&self, cost: u32) -> Span {
        let micros_per_unit = self.gates.iter().map(|gate| gate.limit.period.0 / u64::from(gate.limit.quantity));
        let slowest = micros_per_unit.fold(self.interval / 1_000, u64::max);
        Span(slowest.saturating_mul(cost.into()))
    }

    /// Returns the highest sustained rate that the buckets and the spacing allow, in units a second. A long fixed
    /// window sets no rate, because all of it may be used at once.
    pub fn rate(&self) -> Option<f64> {
        let buckets = self.gates.iter().filter(|gate| gate.limit.algorithm == Algorithm::TokenBucket);
        let bucket_rates = buckets.map(|gate| f64::from(gate.limit.quantity) / gate.limit.period.as_secs_f64());
        let spacing_rate = (self.interval > 0).then(|| 1e9 / self.interval as f64);
        bucket_rates.chain(spacing_rate).reduce(f64::min)
    }

    /// Returns the average rate of the slowest gate, in units a second.
    pub fn average_rate(&self) -> Option<f64> {
        self.gates.iter().map(|gate| f64::from(gate.limit.quantity) / gate.limit.period.as_secs_f64()).reduce(f64::min)
    }

    /// Returns the units left by the local count in the buckets and sliding windows whose period is `window`.
    pub fn own_remaining(&self, window: Span) -> Option<u32> {
        let is_steady = |gate: &&Gate| gate.limit.period == window && gate.limit.algorithm != Algorithm::FixedWindow;
        self.gates.iter().filter(is_steady).map(|gate| gate.counter.remaining(&gate.limit)).min()
    }

    /// Aligns the fixed window whose period is `window` with the upstream's window, which ends after `reset`. If the
    /// boundary moves, the local count is lowered to `upstream_used`, where that is known.
    pub fn align(&mut self, window: Span, reset: Span, upstream_used: Option<u64>, now: Now) {
        let is_match = |gate: &Gate| gate.limit.period == window && matches!(gate.counter, Counter::Window { .. });
        let Some(gate) = self.gates.iter_mut().find(|gate| is_match(gate)) else { return };
        gate.advance(now);
        let Counter::Window { used, ends, .. } = &mut gate.counter else { return };
        let upstream_ends = now.mono + reset.min(window);
        if let Some(boundary) = gate.boundary {
            // Ends that differ only by rounding, or by a whole window, are the same boundary.
            let distance = (upstream_ends - *ends).max(*ends - upstream_ends);
            let has_moved = distance.min(window - distance) > Span::secs(2);
            // A boundary moves at most once in a period, or an upstream that kept moving it would lift the limit.
            let may_move = boundary.adopted_at + window <= now.mono;
            if !has_moved || !may_move {
                return;
            }
        }
        if let Some(upstream_used) = upstream_used {
            *used = upstream_used.min(*used);
        }
        *ends = upstream_ends;
        gate.boundary = Some(Boundary { at: upstream_ends, adopted_at: now.mono });
        gate.straddling = if reset <= Span::SECOND { *used as u32 } else { 0 };
        self.full_at = self.full_at.max(upstream_ends + window);
    }
}
