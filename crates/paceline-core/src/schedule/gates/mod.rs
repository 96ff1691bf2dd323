//! Limits as a caller must keep them. The upstream counts a request when it arrives, not when it leaves, so each
//! limit is kept with some room for the network's jitter.

mod usage;

use usage::Dormant;

use super::CATCH_UP;
use crate::limit::{Algorithm, Charge, Charges, Counter, Limit};
use crate::time::{Mono, Now, Span, Wall};

/// Even spacing, in nanoseconds so that rounding costs nothing at 100,000 a second.
#[derive(Clone, Copy, Default)]
pub(super) struct Spacing {
    next: u64,
}

impl Spacing {
    pub fn next_at(self) -> Mono {
        Mono(self.next.div_ceil(1_000))
    }

    /// Keeps the schedule when a request is a little late. After idling there is nothing to make up for.
    pub fn charge(&mut self, nanos: u64, catch_up: Span, waited: bool, now: Mono) {
        let (now, earliest) = (now.0.saturating_mul(1_000), (now - catch_up).0.saturating_mul(1_000));
        let slot = if waited || self.next >= earliest { self.next.max(earliest) } else { now };
        self.next = slot.saturating_add(nanos);
    }

    pub fn refund(&mut self, nanos: u64) {
        self.next = self.next.saturating_sub(nanos);
    }
}

struct Gate {
    limit: Limit,
    counter: Counter,
    /// For a fixed window: a moment at which one ended, by the upstream's word, and when we last believed a new one.
    boundary: Option<(Mono, Mono)>,
    /// For a fixed window: the units sent so near its end that the upstream may count them in the next.
    straddling: u32,
}

impl Gate {
    /// Under a hundredth of the period, so that 99% of the rate remains.
    fn margin(&self) -> Span {
        Span(self.limit.period.0 / 128).min(Span::millis(500))
    }

    /// For a fixed window, how near its end a request may be counted in the next. `Reset` is in whole seconds, so the
    /// true boundary may be a second before ours.
    fn boundary_uncertainty(&self) -> Span {
        (Span::SECOND + self.margin()).min(Span(self.limit.period.0 / 2))
    }

    fn advance(&mut self, mut now: Now) {
        if let Counter::Window { ends, .. } = self.counter {
            if ends > now.mono {
                return;
            }
            now.wall = self.boundary.map_or(now.wall - self.margin(), |(boundary, _)| Wall((now.mono - boundary).0));
            self.counter.advance(&self.limit, now);
            let straddling = std::mem::take(&mut self.straddling);
            return self.counter.charge(
                &self.limit,
                if now.mono - ends < self.limit.period { straddling } else { 0 },
                now.mono,
            );
        }
        self.counter.advance(&self.limit, now);
    }
}

pub(super) struct Gates {
    gates: Vec<Gate>,
    dormant: Vec<Dormant>,
    pub concurrency: u32,
    spacing: Spacing,
    /// Nanoseconds for a unit; zero if nothing is spread.
    interval: u64,
    catch_up: Span,
    /// Units that have a turn and have not left. They hold their places in sliding windows meanwhile.
    pending_units: u32,
    pub full_at: Mono,
}

impl Default for Gates {
    fn default() -> Self {
        let (spacing, full_at) = Default::default();
        Self {
            gates: Vec::new(),
            dormant: Vec::new(),
            concurrency: u32::MAX,
            spacing,
            interval: 0,
            catch_up: CATCH_UP,
            pending_units: 0,
            full_at,
        }
    }
}

impl Gates {
    /// Usage carries over to the gates of the same algorithm and period.
    pub fn set_limits<'l>(&mut self, limits: impl Iterator<Item = &'l Limit>, now: Now) {
        let (mut old, old_interval) = (std::mem::take(&mut self.gates), self.interval);
        (self.concurrency, self.interval, self.catch_up) = (u32::MAX, 0, CATCH_UP);
        for &limit in limits {
            let nanos = (limit.period.0 * 1_000).div_ceil(limit.quantity.into());
            match limit.algorithm {
                Algorithm::InFlight => {
                    self.concurrency = self.concurrency.min(limit.quantity);
                    continue;
                }
                // With no burst to spare, the jitter must fit between two requests.
                Algorithm::TokenBucket if limit.capacity == 1 => {
                    (self.interval, self.catch_up) = (self.interval.max(nanos + nanos / 64), Span::ZERO);
                    // Only a counter outlasts a restart or an edit.
                    if limit.period > Span::SECOND {
                        self.add(limit, &mut old);
                    }
                }
                Algorithm::TokenBucket => self.add(limit.with_burst(limit.capacity / 2), &mut old),
                Algorithm::FixedWindow if limit.period > Span::SECOND => self.add(limit, &mut old),
                Algorithm::FixedWindow | Algorithm::SlidingWindow => {}
            }
            if limit.algorithm == Algorithm::SlidingWindow || limit.period <= Span::SECOND {
                self.interval = self.interval.max(nanos);
                self.add(Limit::sliding_window(limit.quantity, limit.period()), &mut old);
            }
        }
        self.make_dormant(old, now.mono);
        self.refresh(now);
        if self.interval < old_interval {
            // The gap after the last request shrinks with the interval, or a raised limit would wait out the old one.
            let gap = self.spacing.next.saturating_sub(now.mono.0.saturating_mul(1_000));
            self.spacing.refund(gap - (u128::from(gap) * u128::from(self.interval) / u128::from(old_interval)) as u64);
        }
    }

    fn add(&mut self, limit: Limit, old: &mut Vec<Gate>) {
        let is_twin = |gate: &Gate| gate.limit.shares_counter_with(&limit);
        if let Some(Gate { limit: twin, .. }) = self.gates.iter_mut().find(|gate| is_twin(gate)) {
            (twin.quantity, twin.capacity) = (twin.quantity.min(limit.quantity), twin.capacity.min(limit.capacity));
            return;
        }
        let gate = match old.iter().position(is_twin) {
            Some(position) => Gate { limit, ..old.swap_remove(position) },
            None => Gate { limit, counter: self.counter_for(&limit), boundary: None, straddling: 0 },
        };
        self.gates.reserve_exact(1);
        self.gates.push(gate);
    }

    pub fn wait(&mut self, cost: u32, now: Now) -> Span {
        let wait = |gate: &mut Gate| {
            gate.advance(now);
            // Half a burst, or an advertised limit, may be less than the cost. Then the request goes alone.
            let (Gate { limit, counter, .. }, cost) = (&*gate, cost.min(gate.limit.capacity));
            match limit.algorithm {
                Algorithm::SlidingWindow => counter
                    .wait(limit, cost.saturating_add(self.pending_units), now.mono)
                    .min(limit.period + gate.margin()),
                _ => counter.wait(limit, cost, now.mono),
            }
        };
        self.gates.iter_mut().map(wait).fold(self.spacing.next_at() - now.mono, Span::max)
    }

    pub fn charge(&mut self, cost: u32, waited: bool, now: Now) {
        if self.interval > 0 {
            self.spacing.charge(self.interval.saturating_mul(cost.into()), self.catch_up, waited, now.mono);
            self.full_at = self.full_at.max(self.spacing.next_at());
        }
        self.pending_units = self.pending_units.saturating_add(cost);
        for gate in self.gates.iter_mut().filter(|gate| gate.limit.algorithm != Algorithm::SlidingWindow) {
            gate.counter.charge(&gate.limit, cost, now.mono);
            let mut whole_in = gate.counter.reset(&gate.limit, now.mono);
            if gate.limit.algorithm == Algorithm::FixedWindow {
                gate.straddling =
                    gate.straddling.saturating_add(if whole_in <= gate.boundary_uncertainty() { cost } else { 0 });
                whole_in = whole_in + gate.limit.period;
            }
            self.full_at = self.full_at.max(now.mono + whole_in);
        }
    }

    /// Adds to `charges` those that [`Gates::charge`] has just made, under the number `part`.
    pub fn note_charges(&self, part: usize, now: Mono, charges: &mut Charges) {
        for gate in self.gates.iter().filter(|gate| gate.limit.algorithm != Algorithm::SlidingWindow) {
            charges.extend(gate.counter.last_charge(part, &gate.limit, now));
        }
    }

    /// When the spacing lets the next request go.
    pub fn spaced_until(&self) -> Mono {
        self.spacing.next_at()
    }

    /// Charges the sliding windows for a request that leaves now, and adds that to `charges`.
    pub fn depart(&mut self, part: usize, cost: u32, now: Now, charges: &mut Charges) {
        self.clear_pending(cost);
        for gate in self.gates.iter_mut().filter(|gate| gate.limit.algorithm == Algorithm::SlidingWindow) {
            let arrived_by = now.mono + gate.margin();
            gate.counter.charge(&gate.limit, cost, arrived_by);
            charges.extend(gate.counter.last_charge(part, &gate.limit, arrived_by));
            self.full_at = self.full_at.max(arrived_by + gate.limit.period);
        }
    }

    /// Gives back the places of a request that never left.
    pub fn clear_pending(&mut self, cost: u32) {
        self.pending_units = self.pending_units.saturating_sub(cost);
    }

    /// Adds `change` units to a charge of a request that left at `sent_at`.
    pub fn amend(&mut self, charge: &Charge, change: i64, sent_at: Mono, now: Now) {
        let Some(gate) = self.gates.iter_mut().find(|gate| gate.limit.shares_counter_with(&charge.limit)) else {
            return;
        };
        gate.advance(now);
        let straddles =
            gate.limit.algorithm == Algorithm::FixedWindow && charge.expires - sent_at <= gate.boundary_uncertainty();
        if straddles && charge.expires <= now.mono {
            // The window that follows has been charged for it too.
            gate.counter.amend(&Charge { expires: charge.expires + gate.limit.period, ..*charge }, change, now);
        } else {
            gate.counter.amend(charge, change, now);
            if straddles {
                gate.straddling = (i64::from(gate.straddling) + change).clamp(0, u32::MAX.into()) as u32;
            }
        }
        self.refresh(now);
    }

    /// Shortens the gap after a request that has come to cost less, by what is left of that gap at most. A debt does not
    /// lengthen it, since the counters hold debts, and a window's must end with the window.
    pub fn amend_spacing(&mut self, change: i64, spaced_until: Mono, now: Mono) {
        if change < 0 {
            let left = (spaced_until + self.catch_up - now).0.saturating_mul(1_000);
            self.spacing.refund(self.interval.saturating_mul(change.unsigned_abs()).min(left));
        }
    }

    /// The least time that `units` in line take, once the gates are open.
    pub fn time_for(&self, units: u64) -> Span {
        let time = |Gate { limit, counter, .. }: &Gate| {
            let beyond = units.saturating_sub(counter.remaining(limit).into());
            match limit.algorithm {
                Algorithm::TokenBucket => Span(beyond.saturating_mul(limit.period.0) / u64::from(limit.quantity)),
                _ => Span((beyond / u64::from(limit.quantity)).saturating_mul(limit.period.0)),
            }
        };
        self.gates.iter().map(time).fold(Span(units.saturating_mul(self.interval) / 1_000) - self.catch_up, Span::max)
    }

    /// The time from one turn to the next at the steady rate.
    pub fn interval(&self, cost: u32) -> Span {
        let each = self.gates.iter().map(|gate| gate.limit.period.0 / u64::from(gate.limit.quantity));
        Span(each.fold(self.interval / 1_000, u64::max).saturating_mul(cost.into()))
    }

    /// The fastest that it lets units through for long, in units a second. A fixed window sets no pace.
    pub fn rate(&self) -> Option<f64> {
        let buckets = self.gates.iter().filter(|gate| gate.limit.algorithm == Algorithm::TokenBucket);
        let rates = buckets.map(|gate| f64::from(gate.limit.quantity) / gate.limit.period.as_secs_f64());
        rates.chain((self.interval > 0).then(|| 1e9 / self.interval as f64)).reduce(f64::min)
    }

    /// What it has left by its own count of a limit over `window` that refills steadily.
    pub fn own_remaining(&self, window: Span) -> Option<u32> {
        let steady = |gate: &&Gate| gate.limit.period == window && gate.limit.algorithm != Algorithm::FixedWindow;
        self.gates.iter().filter(steady).map(|gate| gate.counter.remaining(&gate.limit)).min()
    }

    /// Takes a fixed window's boundary from the upstream, which says that it has counted `used` units.
    pub fn align(&mut self, window: Span, reset: Span, their_used: Option<u64>, now: Now) {
        let Some(gate) =
            self.gates.iter_mut().find(|g| g.limit.period == window && matches!(g.counter, Counter::Window { .. }))
        else {
            return;
        };
        gate.advance(now);
        let Counter::Window { used, ends, .. } = &mut gate.counter else { return };
        let theirs = now.mono + reset.min(window);
        let apart = (theirs - *ends).max(*ends - theirs);
        // Within rounding it is the same boundary, whichever window the answer came from. And once in a period is
        // enough to believe a new one: an upstream that kept moving it would lift the limit.
        let is_new = apart.min(window - apart) > Span::secs(2) || gate.boundary.is_none();
        if is_new && gate.boundary.is_none_or(|(_, believed_at)| believed_at + window <= now.mono) {
            (*used, *ends) = (their_used.map_or(*used, |theirs| theirs.min(*used)), theirs);
            gate.boundary = Some((theirs, now.mono));
            gate.straddling = if reset <= Span::SECOND { *used as u32 } else { 0 };
            self.full_at = self.full_at.max(theirs + window);
        }
    }
}
