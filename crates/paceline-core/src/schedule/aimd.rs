//! Finding the rate that the upstream really allows: down by a factor at a throttle, and up by steps with successes.
//!
//! One throttle may be an accident, so the climb after it is quick. A second shows a real ceiling, and then the rate
//! stays just under it and probes slowly. Concurrency follows the rate, by Little's law.

use super::CATCH_UP;
use super::gates::Spacing;
use crate::time::{Mono, Span};

/// Throttles within this of a cut are its echoes: a window that is full stays full for a while.
const EPISODE: Span = Span::SECOND;
/// A throttle sooner than this after a cut shows that the rate is still far too high.
const SOON: Span = Span::secs(3);
const DEEP_CUT: f64 = 0.7;
const SHALLOW_CUT: f64 = 0.92;
/// The share of a known ceiling that is regained in a second.
const CAREFUL_CLIMB: f64 = 0.012;
/// The successes that undo a lone throttle.
const QUICK_CLIMB: f64 = 800.0;
const FIRST_PAUSE: Span = Span::millis(50);
const LONGEST_PAUSE: Span = Span::secs(30);

#[derive(Default)]
pub(super) struct Aimd {
    /// Units that were not throttled: when the current second began, its count, and the count of the second before.
    recent: (Mono, u64, u64),
    /// A running mean over successes, in seconds.
    latency: f64,
    cut: Option<Box<Cut>>,
}

struct Cut {
    /// Units a second.
    rate: f64,
    /// The rate that was throttled, once that has happened twice.
    ceiling: Option<f64>,
    at: Mono,
    successes: f64,
    climbed_at: Mono,
    spacing: Spacing,
    /// Throttles in a row, each of a request sent after the one before was known.
    strikes: u32,
    struck_at: Mono,
    /// With no limit to start from, the first guess is what got through, and falls as refusals come in.
    is_guess: bool,
}

impl Cut {
    fn to(rate: f64, now: Mono) -> Self {
        let (at, climbed_at, struck_at, spacing) = (now, now, now, Spacing::default());
        Self { rate, ceiling: None, at, successes: 0.0, climbed_at, spacing, strikes: 1, struck_at, is_guess: false }
    }
}

impl Aimd {
    pub fn is_active(&self) -> bool {
        self.cut.is_some()
    }

    pub fn rate(&self) -> Option<f64> {
        self.cut.as_ref().map(|cut| cut.rate)
    }

    /// Comes down to the rate that another node has cut to.
    pub fn follow(&mut self, rate: f64, now: Mono) {
        let cut = self.cut.get_or_insert_with(|| Cut::to(rate, now).into());
        if rate < cut.rate {
            (cut.ceiling, cut.rate, cut.at, cut.successes) = (Some(cut.rate), rate, now, 0.0);
        }
    }

    pub fn refund(&mut self, cost: u32) {
        self.recent.1 = self.recent.1.saturating_sub(cost.into());
        if let Some(cut) = &mut self.cut {
            cut.spacing.refund((f64::from(cost) * 1e9 / cut.rate) as u64);
        }
    }

    pub fn next_at(&self) -> Mono {
        self.cut.as_ref().map_or(Mono(0), |cut| cut.spacing.next_at())
    }

    pub fn concurrency(&self) -> u64 {
        match &self.cut {
            None => u64::MAX,
            Some(cut) if cut.strikes > 3 => 1,
            // Before any success, a second is as good a guess at the latency as any.
            Some(cut) => (cut.rate * if self.latency > 0.0 { self.latency * 1.25 } else { 0.7 }) as u64 + 2,
        }
    }

    pub fn charge(&mut self, cost: u32, waited: bool, now: Mono) {
        let (began, current, _) = self.recent;
        if now - began >= Span::SECOND {
            self.recent = (now, 0, if now - began < Span::secs(2) { current } else { 0 });
        }
        self.recent.1 += u64::from(cost);
        if let Some(cut) = &mut self.cut {
            cut.spacing.charge((f64::from(cost) * 1e9 / cut.rate) as u64, CATCH_UP, waited, now);
        }
    }

    /// Returns how long the scope should pause. `limit` is the rate that it is paced at anyway.
    pub fn throttled(&mut self, cost: u32, sent_at: Mono, limit: Option<f64>, now: Mono) -> Span {
        let count = if sent_at >= self.recent.0 { &mut self.recent.1 } else { &mut self.recent.2 };
        *count = count.saturating_sub(cost.into());
        let got_through = self.recent.1.max(self.recent.2).max(1) as f64;

        let Some(cut) = &mut self.cut else {
            let cut = Cut::to(limit.unwrap_or(got_through) * DEEP_CUT, now);
            self.cut = Some(Cut { is_guess: limit.is_none(), ..cut }.into());
            return FIRST_PAUSE;
        };
        if cut.is_guess && sent_at <= cut.at {
            cut.rate = cut.rate.min(got_through * DEEP_CUT);
        }
        if sent_at <= cut.struck_at {
            return Span::ZERO;
        }
        // With no success since the last cut, the upstream is closed for now, which says nothing about its rate.
        if sent_at > cut.at + EPISODE && cut.successes > 0.0 {
            let is_far_off = cut.ceiling.is_none() || sent_at < cut.at + SOON || cut.successes < 8.0;
            cut.ceiling = Some(cut.rate);
            cut.rate = (cut.rate * if is_far_off { DEEP_CUT } else { SHALLOW_CUT }).max(1.0 / 60.0);
            (cut.at, cut.successes, cut.is_guess) = (now, 0.0, false);
        }
        (cut.strikes, cut.struck_at) = (cut.strikes + 1, now);
        Span(FIRST_PAUSE.0 << (cut.strikes - 1).min(10)).min(LONGEST_PAUSE)
    }

    pub fn succeeded(&mut self, cost: u32, sent_at: Mono, limit: Option<f64>, now: Mono) {
        let latency = (now - sent_at).as_secs_f64();
        self.latency += (latency - self.latency) * if self.latency > 0.0 { 0.1 } else { 1.0 };
        let Some(cut) = self.cut.as_mut().filter(|cut| sent_at > cut.struck_at) else { return };
        let elapsed = (now - std::mem::replace(&mut cut.climbed_at, now)).as_secs_f64().min(0.5);
        (cut.strikes, cut.successes) = (0, cut.successes + 1.0);
        cut.rate += match (cut.ceiling, limit) {
            (None, Some(limit)) => limit * (1.0 - DEEP_CUT) / QUICK_CLIMB,
            (None, None) => f64::from(cost) * 0.5,
            // Well past the old ceiling, it has evidently been lifted.
            (Some(ceiling), _) if cut.rate > ceiling * 1.15 => cut.rate * elapsed * 0.2,
            (Some(ceiling), _) => ceiling * elapsed * CAREFUL_CLIMB,
        };
        let is_over = match (limit, cut.ceiling) {
            (Some(limit), _) => cut.rate >= limit,
            (None, Some(ceiling)) => cut.rate > ceiling * 8.0,
            (None, None) => cut.successes >= QUICK_CLIMB && now > cut.at + SOON,
        };
        if is_over {
            self.cut = None;
        }
    }
}
