//! Parses the reply of `counters.lua`.
//!
//! The reply is one flat array, which is the cheapest for the script to build, and only the claims' shapes say where
//! one result ends. Results must therefore be read in the order of the claims. The array starts with the store's time,
//! and each result then has these values:
//!
//! 1. The number of claims that were admitted.
//! 2. For each part, its string of counters before the charge, and if the claim is paced, its learned limits.
//! 3. If the claim is paced, the time of its turn.
//! 4. For each part, four numbers for each sliding window, and one number for each concurrency limit.

use paceline_core::limit::{Counter, Limit, Log, Usage};
use paceline_core::schedule::LearnedLimits;
use paceline_core::time::{Mono, Now, Span, Wall};
use redis::Value;
use smallvec::SmallVec;

use super::claim_shape::{BUCKET, ClaimShape, EXPIRY_SIZE, PartShape, RECORD_SIZE, SLIDING, WINDOW, kind_of};
use super::clock_pair::ClockPair;
use super::fairness::StoredHold;

/// The script's result for a group of equal claims. Monotonic times are on this node's clock.
pub(super) struct ClaimResult {
    /// How many of the claims the script admitted.
    pub admitted: usize,
    /// When the script decided the claims, or for an admitted paced claim, the time of its turn.
    pub at: Now,
    pub parts: SmallVec<[PartResult; 2]>,
}

/// The state of one part's scope. All fields but `usage` apply only to paced claims.
#[derive(Default)]
pub(super) struct PartResult {
    /// The usage before the claims were charged.
    pub usage: Usage,
    pub next_turn: Mono,
    pub paused_until: Mono,
    pub hold: StoredHold,
    pub learned: Option<StoredLearnedLimits>,
}

/// The learned limits that some node has stored for a scope.
pub(super) struct StoredLearnedLimits {
    /// When the limits were stored, by the store's clock. The stamp tells one version from the next.
    pub stamp: u64,
    pub age: Span,
    pub limits: LearnedLimits,
}

/// A cursor over the script's reply. Its methods return `None` if the reply is malformed.
pub(super) struct ScriptReply {
    values: std::vec::IntoIter<Value>,
    clocks: ClockPair,
}

impl ScriptReply {
    /// Returns `None` if the reply is empty, which means that the call reached Redis after its deadline.
    pub fn new(values: Vec<Value>, received_at: Mono) -> Option<Self> {
        let mut reply = Self { values: values.into_iter(), clocks: ClockPair::default() };
        reply.clocks = ClockPair(Now { mono: received_at, wall: Wall(reply.number()?) });
        Some(reply)
    }

    fn number(&mut self) -> Option<u64> {
        if let Value::Int(number) = self.values.next()? { number.try_into().ok() } else { None }
    }

    fn bytes(&mut self) -> Option<Vec<u8>> {
        if let Value::BulkString(bytes) = self.values.next()? { Some(bytes) } else { None }
    }

    /// Reads the result of the call's next claim, which must have had this `shape`.
    pub fn next_result(&mut self, shape: &ClaimShape) -> Option<ClaimResult> {
        let clocks = self.clocks;
        let admitted = self.number()? as usize;
        let mut strings = SmallVec::<[_; 2]>::new();
        for part in &shape.parts {
            let counters = self.bytes()?;
            let learned = if part.interval.is_some() { self.bytes()? } else { Vec::new() };
            strings.push((counters, learned));
        }
        let at = if shape.horizon.is_some() { clocks.0.not_before(clocks.to_local(self.number()?)) } else { clocks.0 };
        let mut parts = SmallVec::new();
        for (part, (counters, learned)) in shape.parts.iter().zip(strings) {
            parts.push(self.part(part, &counters, &learned)?);
        }
        Some(ClaimResult { admitted, at, parts })
    }

    /// Decodes one part's strings, and reads the numbers for its sliding windows and concurrency limits.
    fn part(&mut self, shape: &PartShape, counters: &[u8], learned: &[u8]) -> Option<PartResult> {
        let clocks = self.clocks;
        let mut records = counters.get(EXPIRY_SIZE..)?.chunks_exact(RECORD_SIZE).filter_map(record_values);
        // Only a paced scope starts with these four records.
        let mut paced_record = || if shape.interval.is_some() { records.next() } else { Some((0, 0)) };
        let (next_turn, _) = paced_record()?;
        let (_, paused_until) = paced_record()?;
        let (holder, held_until) = paced_record()?;
        let (held_since, _) = paced_record()?;
        let usage = shape.limits.iter().map(|(limit, _)| self.counter(limit, &mut records)).collect::<Option<_>>()?;
        Some(PartResult {
            usage,
            next_turn: clocks.to_local(next_turn),
            paused_until: clocks.to_local(paused_until),
            hold: StoredHold { holder, until: clocks.to_local(held_until), since: Wall(held_since) },
            learned: learned_limits(learned, clocks.0.wall),
        })
    }

    /// Reads a limit's counter, either from the next of the `records` or from the next numbers of the reply.
    fn counter(&mut self, limit: &Limit, records: &mut impl Iterator<Item = (u64, u64)>) -> Option<Counter> {
        let seconds = limit.seconds();
        Some(match kind_of(limit) {
            BUCKET => {
                let (used, at) = records.next()?;
                Counter::Bucket { seconds, used, at: self.clocks.to_local(at) }
            }
            WINDOW => {
                let (used, ends) = records.next()?;
                Counter::Window { seconds, used, ends: self.clocks.to_local(ends) }
            }
            SLIDING => {
                // The script summarises the log in two points: the charge whose expiry the next claim would wait for,
                // and the newest charge. Each point is a time and the units up to that time.
                let mut log = Box::<Log>::default();
                for _ in 0..2 {
                    let at = self.number()?;
                    let total = self.number()?;
                    if total > log.used() {
                        log.push(self.clocks.to_local(at), total - log.used());
                    }
                }
                Counter::Sliding { seconds, log }
            }
            _ => Counter::InFlight { used: self.number()? },
        })
    }
}

/// Decodes the two doubles that follow a record's four-byte shape.
fn record_values(record: &[u8]) -> Option<(u64, u64)> {
    double(&record[4..]).zip(double(&record[12..]))
}

/// Decodes learned limits, which are stored as a double with their stamp and then JSON. An empty string gives `None`.
fn learned_limits(bytes: &[u8], now: Wall) -> Option<StoredLearnedLimits> {
    let stamp = double(bytes)?;
    let limits = serde_json::from_slice(&bytes[8..]).ok()?;
    Some(StoredLearnedLimits { stamp, age: now - Wall(stamp), limits })
}

/// Decodes the little-endian double at the start of `bytes`, rounded up to an integer.
fn double(bytes: &[u8]) -> Option<u64> {
    Some(f64::from_le_bytes(*bytes.first_chunk()?).ceil() as u64)
}
