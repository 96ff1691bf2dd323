//! Finds the rate that the upstream really allows, by additive increase and multiplicative decrease (AIMD).
//!
//! A configured limit may be wrong or missing. As in TCP congestion control, a throttle multiplies the rate by a factor
//! below one, and each success adds a little to the rate. A single throttle may be an accident, so the rate recovers
//! quickly after it. A second throttle shows a real ceiling, and the rate then stays just under that ceiling and probes
//! upwards slowly. The concurrency limit follows from the rate and the latency, by Little's law.
//!
//! AIMD is inactive until the first throttle, and again once the rate has recovered. It only ever adds a delay to that
//! of the scope's gates.

use super::CATCH_UP;
use super::gates::{Gates, Spacing};
use crate::time::{Mono, Span};

/// A request sent within this time of a decrease causes no further decrease, because a full window stays full a while.
const DECREASE_COOLDOWN: Span = Span::SECOND;
/// A throttle within this time of a decrease shows that the rate is still far too high.
const EARLY_THROTTLE: Span = Span::secs(3);
/// The factor applied when the rate may be far above the upstream's limit.
const STEEP_DECREASE: f64 = 0.7;
/// The factor applied when the rate is close to the upstream's limit.
const GENTLE_DECREASE: f64 = 0.92;
/// The fraction of a known ceiling that the rate regains in a second.
const SLOW_INCREASE: f64 = 0.012;
/// The number of successes that undo a single throttle.
const RECOVERY_SUCCESSES: f64 = 800.0;
/// The pause after one throttle. The pause doubles with each consecutive throttle, up to [`MAX_BACKOFF`].
const INITIAL_BACKOFF: Span = Span::millis(50);
const MAX_BACKOFF: Span = Span::secs(30);

/// The AIMD state of one scope.
#[derive(Default)]
pub(super) struct Aimd {
    goodput: Goodput,
    /// An exponentially weighted moving average of the latency of successes, in seconds.
    latency: f64,
    /// The rate in force, or `None` while AIMD is inactive. It is boxed because most scopes are never throttled.
    reduced: Option<Box<ReducedRate>>,
}

/// The units that were granted and not throttled, in the current second and in the second before.
#[derive(Default)]
struct Goodput {
    second_began: Mono,
    current: u64,
    previous: u64,
}

impl Goodput {
    fn add(&mut self, cost: u32, now: Mono) {
        let elapsed = now - self.second_began;
        if elapsed >= Span::SECOND {
            self.previous = if elapsed < Span::secs(2) { self.current } else { 0 };
            self.current = 0;
            self.second_began = now;
        }
        self.current += u64::from(cost);
    }

    /// Takes a throttled request out of the count of the second in which it was sent.
    fn subtract(&mut self, cost: u32, sent_at: Mono) {
        let count = if sent_at >= self.second_began { &mut self.current } else { &mut self.previous };
        *count = count.saturating_sub(cost.into());
    }

    /// Returns an estimate of the units a second that the upstream accepts, which is at least 1.
    fn per_second(&self) -> f64 {
        self.current.max(self.previous).max(1) as f64
    }
}

/// The rate that a scope keeps to after a throttle.
struct ReducedRate {
    /// The rate, in units a second.
    rate: f64,
    /// The rate at which the last decrease happened, or `None` before the second decrease.
    ceiling: Option<f64>,
    decreased_at: Mono,
    /// The successes since the last decrease.
    successes: f64,
    increased_at: Mono,
    spacing: Spacing,
    /// The consecutive throttles. A throttle counts only if its request was sent after the previous throttle arrived.
    throttle_streak: u32,
    /// When the last throttle that counted towards the streak arrived.
    throttled_at: Mono,
    /// Whether the rate is a first estimate from the goodput, because the scope had no rate to start from. The estimate
    /// falls as more of the requests that were already in flight come back throttled.
    is_guess: bool,
}

impl ReducedRate {
    fn new(rate: f64, now: Mono) -> Self {
        Self {
            rate,
            ceiling: None,
            decreased_at: now,
            successes: 0.0,
            increased_at: now,
            spacing: Spacing::default(),
            throttle_streak: 1,
            throttled_at: now,
            is_guess: false,
        }
    }

    /// Lowers the rate, and records the old rate as the ceiling.
    fn decrease_to(&mut self, rate: f64, now: Mono) {
        self.ceiling = Some(self.rate);
        self.rate = rate;
        self.decreased_at = now;
        self.successes = 0.0;
    }

    /// Returns the nanoseconds that `cost` units take at this rate.
    fn gap_nanos(&self, cost: u32) -> u64 {
        (f64::from(cost) * 1e9 / self.rate) as u64
    }
}

impl Aimd {
    pub fn is_active(&self) -> bool {
        self.reduced.is_some()
    }

    /// Returns the reduced rate in units a second, or `None` while AIMD is inactive.
    pub fn rate(&self) -> Option<f64> {
        self.reduced.as_ref().map(|reduced| reduced.rate)
    }

    /// Adopts the reduced rate of another node, unless this node's reduced rate is lower.
    pub fn follow(&mut self, rate: f64, now: Mono) {
        let reduced = self.reduced.get_or_insert_with(|| Box::new(ReducedRate::new(rate, now)));
        if rate < reduced.rate {
            reduced.decrease_to(rate, now);
        }
    }

    /// Undoes [`Aimd::charge`] for a request that was not sent.
    pub fn refund(&mut self, cost: u32) {
        self.goodput.current = self.goodput.current.saturating_sub(cost.into());
        if let Some(reduced) = &mut self.reduced {
            let gap = reduced.gap_nanos(cost);
            reduced.spacing.refund(gap);
        }
    }

    /// Returns when the reduced rate lets the next request go.
    pub fn next_at(&self) -> Mono {
        self.reduced.as_ref().map_or(Mono(0), |reduced| reduced.spacing.next_at())
    }

    /// Returns the most units that may be in flight.
    pub fn concurrency(&self) -> u64 {
        let Some(reduced) = &self.reduced else { return u64::MAX };
        if reduced.throttle_streak > 3 {
            return 1;
        }
        // The measured latency gets a quarter of headroom. Before the first success, the latency is a guess.
        let seconds_in_flight = if self.latency > 0.0 { self.latency * 1.25 } else { 0.7 };
        (reduced.rate * seconds_in_flight) as u64 + 2
    }

    /// Records a turn that is being granted.
    pub fn charge(&mut self, cost: u32, waited: bool, now: Mono) {
        self.goodput.add(cost, now);
        if let Some(reduced) = &mut self.reduced {
            let gap = reduced.gap_nanos(cost);
            reduced.spacing.charge(gap, CATCH_UP, waited, now);
        }
    }

    /// Records a throttle, and returns how long the scope should pause. `gates` has the scope's limits.
    pub fn throttled(&mut self, cost: u32, sent_at: Mono, gates: &Gates, now: Mono) -> Span {
        self.goodput.subtract(cost, sent_at);
        let paced_rate = gates.rate();
        // Light traffic says little about the upstream's rate, and a unit may be as small as a token. So the estimate is
        // at least one such request a second, and at least the average rate of the configured windows.
        let goodput = self.goodput.per_second().max(cost.into()).max(gates.average_rate().unwrap_or_default());

        let Some(reduced) = &mut self.reduced else {
            let mut reduced = ReducedRate::new(paced_rate.unwrap_or(goodput) * STEEP_DECREASE, now);
            reduced.is_guess = paced_rate.is_none();
            self.reduced = Some(Box::new(reduced));
            return INITIAL_BACKOFF;
        };
        if reduced.is_guess && sent_at <= reduced.decreased_at {
            reduced.rate = reduced.rate.min(goodput * STEEP_DECREASE);
        }
        // This request was already in flight when the last throttle arrived, so its throttle is no new signal.
        if sent_at <= reduced.throttled_at {
            return Span::ZERO;
        }
        // With no success since the last decrease, the upstream is refusing everything, which says nothing about its
        // rate.
        if sent_at > reduced.decreased_at + DECREASE_COOLDOWN && reduced.successes > 0.0 {
            let is_far_too_high =
                reduced.ceiling.is_none() || sent_at < reduced.decreased_at + EARLY_THROTTLE || reduced.successes < 8.0;
            let factor = if is_far_too_high { STEEP_DECREASE } else { GENTLE_DECREASE };
            // This decrease stops at one such request a minute.
            let floor = (f64::from(cost.max(1)) / 60.0).min(reduced.rate);
            let rate = (reduced.rate * factor).max(floor);
            reduced.decrease_to(rate, now);
            reduced.is_guess = false;
        }
        reduced.throttle_streak += 1;
        reduced.throttled_at = now;
        let doublings = (reduced.throttle_streak - 1).min(10);
        Span(INITIAL_BACKOFF.0 << doublings).min(MAX_BACKOFF)
    }

    /// Records a response that was not a throttle, and raises the rate. `paced_rate` is the rate of the scope's gates.
    pub fn succeeded(&mut self, cost: u32, sent_at: Mono, paced_rate: Option<f64>, now: Mono) {
        let latency = (now - sent_at).as_secs_f64();
        let sample_weight = if self.latency > 0.0 { 0.1 } else { 1.0 };
        self.latency += (latency - self.latency) * sample_weight;

        // A request that was sent before the last throttle arrived says nothing about the current rate.
        let Some(reduced) = self.reduced.as_mut().filter(|reduced| sent_at > reduced.throttled_at) else { return };
        let elapsed = (now - reduced.increased_at).as_secs_f64().min(0.5);
        reduced.increased_at = now;
        reduced.throttle_streak = 0;
        reduced.successes += 1.0;
        reduced.rate += match (reduced.ceiling, paced_rate) {
            (None, Some(paced_rate)) => paced_rate * (1.0 - STEEP_DECREASE) / RECOVERY_SUCCESSES,
            (None, None) => f64::from(cost) * 0.5,
            // The rate is well past the old ceiling, so the upstream has raised its limit and the rate grows faster.
            (Some(ceiling), _) if reduced.rate > ceiling * 1.15 => reduced.rate * elapsed * 0.2,
            (Some(ceiling), _) => ceiling * elapsed * SLOW_INCREASE,
        };
        let has_recovered = match (paced_rate, reduced.ceiling) {
            (Some(paced_rate), _) => reduced.rate >= paced_rate,
            (None, Some(ceiling)) => reduced.rate > ceiling * 8.0,
            (None, None) => reduced.successes >= RECOVERY_SUCCESSES && now > reduced.decreased_at + EARLY_THROTTLE,
        };
        if has_recovered {
            self.reduced = None;
        }
    }
}
