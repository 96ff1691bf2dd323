//! Finding the rate that the upstream really allows: down by a factor at a throttle, and up by steps with successes.
//!
//! One throttle may be an accident, so the climb after it is quick. A second shows a real ceiling, and then the rate
//! stays just under it and probes slowly. Concurrency follows the rate, by Little's law.

use super::CATCH_UP;
use super::gates::Spacing;
use crate::time::{Mono, Span};

/// Throttles within this of a cut are its echoes: a window that is full stays full for a while.
const CUT_COOLDOWN: Span = Span::SECOND;
/// A throttle sooner than this after a cut shows that the rate is still far too high.
const EARLY_THROTTLE: Span = Span::secs(3);
const STEEP_DECREASE: f64 = 0.7;
const GENTLE_DECREASE: f64 = 0.92;
/// The share of a known ceiling that is regained in a second.
const SLOW_INCREASE: f64 = 0.012;
/// The successes that undo a lone throttle.
const RECOVERY_SUCCESSES: f64 = 800.0;
const INITIAL_BACKOFF: Span = Span::millis(50);
const MAX_BACKOFF: Span = Span::secs(30);

#[derive(Default)]
pub(super) struct Aimd {
    /// Units that were not throttled: when the current second began, its count, and the count of the second before.
    recent: (Mono, u64, u64),
    /// A running mean over successes, in seconds.
    latency: f64,
    reduced: Option<Box<ReducedRate>>,
}

struct ReducedRate {
    /// Units a second.
    rate: f64,
    /// The rate that was throttled, once that has happened twice.
    ceiling: Option<f64>,
    at: Mono,
    successes: f64,
    increased_at: Mono,
    spacing: Spacing,
    /// Throttles in a row, each of a request sent after the one before was known.
    throttle_streak: u32,
    throttled_at: Mono,
    /// With no limit to start from, the first guess is what got through, and falls as refusals come in.
    is_guess: bool,
}

impl ReducedRate {
    fn new(rate: f64, now: Mono) -> Self {
        let (at, increased_at, throttled_at, spacing) = (now, now, now, Spacing::default());
        Self {
            rate,
            ceiling: None,
            at,
            successes: 0.0,
            increased_at,
            spacing,
            throttle_streak: 1,
            throttled_at,
            is_guess: false,
        }
    }
}

impl Aimd {
    pub fn is_active(&self) -> bool {
        self.reduced.is_some()
    }

    pub fn rate(&self) -> Option<f64> {
        self.reduced.as_ref().map(|reduced| reduced.rate)
    }

    /// Comes down to the rate that another node has cut to.
    pub fn follow(&mut self, rate: f64, now: Mono) {
        let reduced = self.reduced.get_or_insert_with(|| ReducedRate::new(rate, now).into());
        if rate < reduced.rate {
            (reduced.ceiling, reduced.rate, reduced.at, reduced.successes) = (Some(reduced.rate), rate, now, 0.0);
        }
    }

    pub fn refund(&mut self, cost: u32) {
        self.recent.1 = self.recent.1.saturating_sub(cost.into());
        if let Some(reduced) = &mut self.reduced {
            reduced.spacing.refund((f64::from(cost) * 1e9 / reduced.rate) as u64);
        }
    }

    pub fn next_at(&self) -> Mono {
        self.reduced.as_ref().map_or(Mono(0), |reduced| reduced.spacing.next_at())
    }

    pub fn concurrency(&self) -> u64 {
        match &self.reduced {
            None => u64::MAX,
            Some(reduced) if reduced.throttle_streak > 3 => 1,
            // Before any success, a second is as good a guess at the latency as any.
            Some(reduced) => (reduced.rate * if self.latency > 0.0 { self.latency * 1.25 } else { 0.7 }) as u64 + 2,
        }
    }

    pub fn charge(&mut self, cost: u32, waited: bool, now: Mono) {
        let (began, current, _) = self.recent;
        if now - began >= Span::SECOND {
            self.recent = (now, 0, if now - began < Span::secs(2) { current } else { 0 });
        }
        self.recent.1 += u64::from(cost);
        if let Some(reduced) = &mut self.reduced {
            reduced.spacing.charge((f64::from(cost) * 1e9 / reduced.rate) as u64, CATCH_UP, waited, now);
        }
    }

    /// Returns how long the scope should pause. `limit` is the rate that it is paced at anyway.
    pub fn throttled(&mut self, cost: u32, sent_at: Mono, limit: Option<f64>, now: Mono) -> Span {
        let count = if sent_at >= self.recent.0 { &mut self.recent.1 } else { &mut self.recent.2 };
        *count = count.saturating_sub(cost.into());
        let got_through = self.recent.1.max(self.recent.2).max(1) as f64;

        let Some(reduced) = &mut self.reduced else {
            let reduced = ReducedRate::new(limit.unwrap_or(got_through) * STEEP_DECREASE, now);
            self.reduced = Some(ReducedRate { is_guess: limit.is_none(), ..reduced }.into());
            return INITIAL_BACKOFF;
        };
        if reduced.is_guess && sent_at <= reduced.at {
            reduced.rate = reduced.rate.min(got_through * STEEP_DECREASE);
        }
        if sent_at <= reduced.throttled_at {
            return Span::ZERO;
        }
        // With no success since the last cut, the upstream is closed for now, which says nothing about its rate.
        if sent_at > reduced.at + CUT_COOLDOWN && reduced.successes > 0.0 {
            let is_far_off =
                reduced.ceiling.is_none() || sent_at < reduced.at + EARLY_THROTTLE || reduced.successes < 8.0;
            reduced.ceiling = Some(reduced.rate);
            reduced.rate = (reduced.rate * if is_far_off { STEEP_DECREASE } else { GENTLE_DECREASE }).max(1.0 / 60.0);
            (reduced.at, reduced.successes, reduced.is_guess) = (now, 0.0, false);
        }
        (reduced.throttle_streak, reduced.throttled_at) = (reduced.throttle_streak + 1, now);
        Span(INITIAL_BACKOFF.0 << (reduced.throttle_streak - 1).min(10)).min(MAX_BACKOFF)
    }

    pub fn succeeded(&mut self, cost: u32, sent_at: Mono, limit: Option<f64>, now: Mono) {
        let latency = (now - sent_at).as_secs_f64();
        self.latency += (latency - self.latency) * if self.latency > 0.0 { 0.1 } else { 1.0 };
        let Some(reduced) = self.reduced.as_mut().filter(|reduced| sent_at > reduced.throttled_at) else { return };
        let elapsed = (now - std::mem::replace(&mut reduced.increased_at, now)).as_secs_f64().min(0.5);
        (reduced.throttle_streak, reduced.successes) = (0, reduced.successes + 1.0);
        reduced.rate += match (reduced.ceiling, limit) {
            (None, Some(limit)) => limit * (1.0 - STEEP_DECREASE) / RECOVERY_SUCCESSES,
            (None, None) => f64::from(cost) * 0.5,
            // Well past the old ceiling, it has evidently been lifted.
            (Some(ceiling), _) if reduced.rate > ceiling * 1.15 => reduced.rate * elapsed * 0.2,
            (Some(ceiling), _) => ceiling * elapsed * SLOW_INCREASE,
        };
        let is_over = match (limit, reduced.ceiling) {
            (Some(limit), _) => reduced.rate >= limit,
            (None, Some(ceiling)) => reduced.rate > ceiling * 8.0,
            (None, None) => reduced.successes >= RECOVERY_SUCCESSES && now > reduced.at + EARLY_THROTTLE,
        };
        if is_over {
            self.reduced = None;
        }
    }
}
