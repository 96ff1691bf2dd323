//! One request's attempts: the retry loop without its waiting.

use super::{Arrival, Class, Ticket};
use crate::judge::{Judgement, Outcome, Retries};
use crate::time::{Mono, Span};

/// What a request may do to get through.
#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    /// Whether it is direct or queued.
    pub class: Class,
    /// From 0, the most urgent, to 7.
    pub urgency: u8,
    /// Which outcomes allow another attempt.
    pub retries: Retries,
    /// The most attempts.
    pub max_attempts: u32,
    /// The most time that it waits in all. The attempts themselves do not count.
    pub max_wait: Span,
    /// The memory that it holds while it waits; `None` if the asker bounds its own waiters.
    pub bytes: Option<usize>,
}

/// What follows an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Nothing: it succeeded, or must not be tried again.
    Done,
    /// Another attempt, after this long.
    Retry(Span),
    /// Another attempt would be safe after this long, but the terms do not allow one.
    GiveUp(Span),
}

/// Where a request stands.
#[derive(Clone, Copy, Debug)]
pub struct Attempts {
    retry_policy: RetryPolicy,
    ticket: Ticket,
    /// How many have been made.
    pub made: u32,
    /// What has become of the request so far. Once unknown, only a success changes it.
    pub outcome: Outcome,
    /// How many were throttled.
    pub throttles: u32,
    /// How many were to be followed by another.
    pub retries: u32,
    /// The time spent waiting for turns.
    pub waited: Span,
    asked_at: Mono,
    not_before: Mono,
}

impl Attempts {
    /// The `arrival`th request, before its first attempt.
    pub fn new(retry_policy: RetryPolicy, arrival: u64) -> Self {
        let ticket = Ticket::in_class(retry_policy.class, retry_policy.urgency, arrival);
        Self {
            retry_policy,
            ticket,
            made: 0,
            outcome: Outcome::NotSent,
            throttles: 0,
            retries: 0,
            waited: Span::ZERO,
            asked_at: Mono(0),
            not_before: Mono(0),
        }
    }

    /// Its request for the next turn.
    pub fn ask(&mut self, now: Mono) -> Arrival {
        self.asked_at = now;
        Arrival {
            ticket: self.ticket,
            not_before: self.not_before,
            deadline: now + self.retry_policy.max_wait,
            bytes: self.retry_policy.bytes,
            is_back: false,
        }
    }

    /// Notes that the turn has come.
    pub fn granted(&mut self, now: Mono) {
        self.retry_policy.max_wait = self.retry_policy.max_wait - (now - self.asked_at);
        self.waited = self.waited + (now - self.asked_at);
    }

    /// Notes how an attempt went. `random` spreads the retries of requests that failed together.
    pub fn settle(&mut self, judgement: &Judgement, random: u64, now: Mono) -> Step {
        self.made += 1;
        self.throttles += u32::from(judgement.throttle.is_some());
        if self.outcome != Outcome::Unknown || judgement.outcome == Outcome::Succeeded {
            self.outcome = judgement.outcome;
        }
        if !judgement.allows_retry(self.retry_policy.retries) {
            return Step::Done;
        }
        let wait = judgement.backoff(self.made, random);
        self.not_before = now + wait;
        if self.made >= self.retry_policy.max_attempts || wait > self.retry_policy.max_wait {
            return Step::GiveUp(wait);
        }
        self.retries += 1;
        Step::Retry(wait)
    }
}
