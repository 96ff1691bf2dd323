//! Builds one call of `counters.lua`: its list of keys and its JSON argument.
//!
//! A call carries many operations, so keys and claim shapes are interned, and operations refer to them by index. The
//! script reads most operations as positional arrays, so the order of their elements must match `counters.lua`.
//! `reply.rs` parses the reply.

use ahash::HashMap;
use paceline_core::limit::{Counter, Limit, MAX_DEBT};
use paceline_core::schedule::LearnedLimits;
use paceline_core::time::{Span, Wall};
use serde_json::{Value, json};

use super::amendments::{Amendment, AmendmentTarget};
use super::claim_shape::{ClaimShape, PAUSE, SLIDING, SPACING, kind_of, or_false, record_shape};
use super::clock_pair::ClockPair;
use super::fairness::HoldRequest;
use super::names::{KeyKind, KeyNames, Scope};

/// The number of keys at which a call is full. Lua can unpack only about 8,000 values into one command, and Redis
/// blocks its other clients while a script runs.
const MAX_KEYS: usize = 1_000;

/// A resync summarises a sliding window in about this many steps, each dated by its last charge.
const RESYNC_STEPS: u64 = 32;

/// The fields that all calls of a batch have in common.
pub(super) struct CallHeader<'h> {
    pub node: &'h str,
    /// How long a lease lasts without renewal.
    pub lease: Span,
    /// When the worker stops waiting, by the store's clock. A script that starts later does nothing.
    pub deadline: Wall,
    /// The time of a manual clock, which replaces the store's clock in tests.
    pub now: Option<Wall>,
}

/// Raises one record in a scope's string of counters. The head of `counters.lua` says what `a` and `b` hold.
struct RaiseRecord {
    key_index: usize,
    record_shape: u32,
    a: u64,
    b: Wall,
    full_at: Wall,
    quantity: u32,
}

/// Raises a sliding window.
struct RaiseLog {
    key_index: usize,
    period: Span,
    /// Ascending times, each with the units in the window up to that time.
    steps: Vec<(Wall, u64)>,
}

/// Places a hold, or releases the hold if `until` has passed.
struct SetHold {
    key_index: usize,
    until: Wall,
    since: Wall,
    unit_turn: Span,
}

/// Stores a scope's learned limits.
struct SetLearned {
    key_index: usize,
    json: String,
    ttl: Span,
}

/// A call of the script that is being built.
#[derive(Default)]
pub(super) struct ScriptCall {
    /// The index in `KEYS` of each key.
    keys: HashMap<String, usize>,
    /// The index of each distinct claim shape.
    shapes: HashMap<ClaimShape, usize>,
    /// A flat list that has, for each claim, the index of its shape, its count, and the indexes of its keys.
    claims: Vec<usize>,
    amendments: Vec<Value>,
    /// The index of each lease's key, with this node's units in flight.
    leases: Vec<(usize, u64)>,
    raises: Vec<RaiseRecord>,
    logs: Vec<RaiseLog>,
    holds: Vec<SetHold>,
    learned_limits: Vec<SetLearned>,
}

impl ScriptCall {
    pub fn is_full(&self) -> bool {
        self.keys.len() >= MAX_KEYS
    }

    /// Interns a key, and returns its index. Lua counts from 1.
    fn key_index(&mut self, key: String) -> usize {
        let next = self.keys.len() + 1;
        *self.keys.entry(key).or_insert(next)
    }

    /// Interns a claim shape, and returns its index. Only a new shape is cloned.
    fn shape_index(&mut self, shape: &ClaimShape) -> usize {
        if let Some(&index) = self.shapes.get(shape) {
            return index;
        }
        let index = self.shapes.len() + 1;
        self.shapes.insert(shape.clone(), index);
        index
    }

    /// Adds `count` equal claims. With a count of zero, the script reports the usage and charges nothing.
    pub fn claim(&mut self, names: &KeyNames, shape: &ClaimShape, scopes: &[Scope], count: usize) {
        let shape_index = self.shape_index(shape);
        self.claims.extend([shape_index, count]);
        for (part, scope) in shape.parts.iter().zip(scopes) {
            for kind in part.keys() {
                let key_index = self.key_index(names.key(scope, kind));
                self.claims.push(key_index);
            }
        }
    }

    /// Adds an amendment. The `current` clock readings date a charge that was made locally during an outage.
    pub fn amend(&mut self, names: &KeyNames, amendment: &Amendment, current: ClockPair) {
        let Amendment { scope, target, expires, clocks, change } = amendment;
        let key_kind = match target {
            AmendmentTarget::Limit(limit) if kind_of(limit) == SLIDING => KeyKind::Log { seconds: limit.seconds() },
            _ => KeyKind::Counters,
        };
        let mut fields = match target {
            AmendmentTarget::Spacing(nanos) => json!({ "kind": SPACING, "period": 0, "interval": nanos }),
            AmendmentTarget::Limit(limit) => json!({
                "kind": kind_of(limit), "period": Span::from(limit.period()),
                "quantity": limit.quantity(), "capacity": limit.burst(),
            }),
        };
        fields["key"] = self.key_index(names.key(scope, key_kind)).into();
        fields["expires"] = clocks.unwrap_or(current).to_store(*expires).0.into();
        fields["change"] = (*change).into();
        self.amendments.push(fields);
    }

    /// Reports this node's total units in flight on a scope.
    pub fn lease(&mut self, names: &KeyNames, scope: &Scope, units: u64) {
        let key_index = self.key_index(names.key(scope, KeyKind::Leases));
        self.leases.push((key_index, units));
    }

    /// Pauses a scope until `until` at least.
    pub fn pause(&mut self, names: &KeyNames, scope: &Scope, until: Wall) {
        // A huge `Retry-After` saturates, and the script stores the key's expiry in four bytes of seconds.
        let until = until.min(Wall(0) + Span::secs(u32::MAX.into()));
        let key_index = self.key_index(names.key(scope, KeyKind::Counters));
        self.raises.push(RaiseRecord { key_index, record_shape: PAUSE, a: 0, b: until, full_at: until, quantity: 0 });
    }

    /// Places or releases a hold on a scope.
    pub fn hold(&mut self, names: &KeyNames, scope: &Scope, hold: HoldRequest, clocks: ClockPair) {
        let key_index = self.key_index(names.key(scope, KeyKind::Counters));
        let until = hold.until.map_or(Wall(0), |until| clocks.to_store(until));
        self.holds.push(SetHold { key_index, until, since: hold.since, unit_turn: hold.unit_turn });
    }

    /// Stores the limits that this node has learned for a scope.
    pub fn learned(&mut self, names: &KeyNames, scope: &Scope, learned: &LearnedLimits, ttl: Span) {
        let key_index = self.key_index(names.key(scope, KeyKind::LearnedLimits));
        self.learned_limits.push(SetLearned { key_index, json: json!(learned).to_string(), ttl });
    }

    /// Raises a counter in Redis to at least the usage in `counter`.
    pub fn raise(&mut self, names: &KeyNames, scope: &Scope, limit: &Limit, counter: &Counter, clocks: ClockPair) {
        let period = Span::from(limit.period());
        let now = clocks.0.mono;
        let mut raise_record = |used, time, full_at| {
            let key_index = self.key_index(names.key(scope, KeyKind::Counters));
            self.raises.push(RaiseRecord {
                key_index,
                record_shape: record_shape(limit),
                a: used,
                b: time,
                full_at: clocks.to_store(full_at),
                quantity: limit.quantity(),
            });
        };
        match *counter {
            Counter::Bucket { used: used @ 1.., at, .. } => {
                raise_record(used, clocks.to_store(at), at + counter.reset(limit, now));
            }
            Counter::Window { used: used @ 1.., ends, .. } if scope.is_paced => {
                raise_record(used, clocks.to_store(ends), ends);
            }
            Counter::Window { used: used @ 1.., ends, .. } => {
                // During the outage this node's clock aligned the window, so the end is rounded to the nearest boundary
                // on the store's clock.
                let aligned_end = Wall((clocks.to_store(ends).0 + period.0 / 2) / period.0 * period.0);
                raise_record(used, aligned_end, ends);
            }
            Counter::Sliding { seconds, ref log } if log.used() > 0 => {
                let step_length = Span(period.0 / RESYNC_STEPS).max(Span::SECOND);
                let steps = log.downsample(step_length).map(|(at, used)| (clocks.to_store(at), used)).collect();
                let key_index = self.key_index(names.key(scope, KeyKind::Log { seconds }));
                self.logs.push(RaiseLog { key_index, period, steps });
            }
            _ => {}
        }
    }

    /// Returns the script's keys and its argument.
    pub fn finish(self, CallHeader { node, lease, deadline, now }: &CallHeader) -> (Vec<String>, String) {
        let shapes: Value = in_index_order(self.shapes).map(|shape| shape.json()).collect();
        let raises: Value = self
            .raises
            .iter()
            .map(|raise| json!([raise.key_index, raise.record_shape, raise.a, raise.b, raise.full_at, raise.quantity]))
            .collect();
        let logs: Value = self.logs.iter().map(|log| json!([log.key_index, log.period, log.steps])).collect();
        let holds: Value =
            self.holds.iter().map(|hold| json!([hold.key_index, hold.until, hold.since, hold.unit_turn])).collect();
        let learned: Value =
            self.learned_limits.iter().map(|learned| json!([learned.key_index, learned.json, learned.ttl])).collect();
        // Keys expire by the real clock, which a manual clock does not follow, so tests keep keys for an hour longer.
        let spare_millis = if now.is_some() { 3_600_000 } else { 0 };
        let argument = json!({
            "node": node, "lease": lease, "deadline": deadline, "now": or_false(now.map(|now| now.0)),
            "spare_millis": spare_millis, "forms": shapes, "claims": self.claims, "leases": self.leases,
            "raises": raises, "learned": learned, "amendments": self.amendments, "max_debt": MAX_DEBT,
            "logs": logs, "keeps": holds,
        });
        (in_index_order(self.keys).collect(), argument.to_string())
    }
}

/// Returns interned items in the order of their indexes.
fn in_index_order<T>(interned: HashMap<T, usize>) -> impl Iterator<Item = T> {
    let mut items = Vec::from_iter(interned);
    items.sort_unstable_by_key(|&(_, index)| index);
    items.into_iter().map(|(item, _)| item)
}
