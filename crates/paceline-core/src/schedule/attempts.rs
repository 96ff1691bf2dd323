//! The retry loop of one request, as a state machine that does no waiting.
//!
//! Callers wait in different ways: the proxy sleeps, and the queue's drain stores a time to retry at. Keeping the
//! decisions here gives all callers the same retry rules. Every retry asks the scheduler for a new turn under the
//! request's original ticket, so retries are paced and keep their position in line.

use super::{Arrival, Class, Ticket};
use crate::judge::{Judgement, Outcome, Retries};
use crate::time::{Mono, Span};

/// A request's priority, and the bounds on its waiting and its retries.
#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    /// Whether the request is direct or queued.
    pub class: Class,
    /// The request's urgency, from 0 (the most urgent) to 7.
    pub urgency: u8,
    /// Which outcomes allow another attempt.
    pub retries: Retries,
    /// The most attempts, including the first.
    pub max_attempts: u32,
    /// The most time that the request waits in total. The time that its attempts take does not count.
    pub max_wait: Span,
    /// The memory that the request holds while it waits, or `None` if the caller bounds its own waiters.
    pub bytes: Option<usize>,
}

/// What to do after an attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Stop, because the request succeeded or must not be tried again.
    Done,
    /// Make another attempt after this long.
    Retry(Span),
    /// Stop, because the retry policy has no attempts or no time left. Another attempt would be safe after this long.
    GiveUp(Span),
}

/// The progress of one request through its attempts.
#[derive(Clone, Copy, Debug)]
pub struct Attempts {
    /// The request's policy. Its `max_wait` counts down as the request waits.
    retry_policy: RetryPolicy,
    ticket: Ticket,
    /// The number of attempts made.
    pub made: u32,
    /// The request's outcome so far. Once the outcome is unknown, only a success changes it.
    pub outcome: Outcome,
    /// The number of attempts that were throttled.
    pub throttles: u32,
    /// The number of attempts that ended in [`Step::Retry`].
    pub retries: u32,
    /// The time spent waiting for turns.
    pub waited: Span,
    /// When the request last asked for a turn.
    asked_at: Mono,
    /// When the backoff after the last attempt ends.
    not_before: Mono,
}

impl Attempts {
    /// Creates the state of a request before its first attempt. `arrival` is the request's sequence number.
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

    /// Returns the arrival with which to ask the scheduler for the next turn.
    pub fn ask(&mut self, now: Mono) -> Arrival {
        self.asked_at = now;
        Arrival {
            ticket: self.ticket,
            not_before: self.not_before,
            deadline: now + self.retry_policy.max_wait,
            bytes: self.retry_policy.bytes,
            was_denied: false,
        }
    }

    /// Records that the turn has been granted, and deducts the wait from the time that the request has left.
    pub fn granted(&mut self, now: Mono) {
        let wait = now - self.asked_at;
        self.retry_policy.max_wait = self.retry_policy.max_wait - wait;
        self.waited = self.waited + wait;
    }

    /// Records how an attempt went, and decides what comes next. `random` supplies the jitter for the backoff.
    pub fn settle(&mut self, judgement: &Judgement, random: u64, now: Mono) -> Step {
        self.made += 1;
        if judgement.throttle.is_some() {
            self.throttles += 1;
        }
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
