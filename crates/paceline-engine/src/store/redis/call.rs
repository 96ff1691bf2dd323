//! One call of `counters.lua`: writing its argument, and reading its reply.

use ahash::HashMap;
use paceline_core::limit::{Algorithm, Counter, Limit, Log, MAX_DEBT, Usage};
use paceline_core::schedule::LearnedLimits;
use paceline_core::time::{Mono, Now, Span, Wall};
use redis::Value;
use serde_json::json;
use smallvec::SmallVec;

use super::amendments::{Amendment, AmendmentTarget};
use super::fairness::{HoldRequest, StoredHold};
use super::names::{KeyKind, KeyNames, Scope};

/// Lua can spread about 8,000 values over a command, and other clients wait while a script runs.
const MAX_KEYS: usize = 1_000;

/// A sliding window is handed back in so many steps, each dated by its last charge.
const STEPS: u64 = 32;

const BUCKET: u32 = 1;
const WINDOW: u32 = 2;
const SPACING: u32 = 3;
const SLIDING: u32 = 4;
const IN_FLIGHT: u32 = 5;
const PAUSE: u32 = 6;
const HOLD: u32 = 7;
const HOLD_REQUEST: u32 = 8 + HOLD;

/// All of a claim but its keys. Claims of one form cost the script only their keys.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct ClaimShape {
    /// For a paced claim, how far ahead its turn may be.
    pub horizon: Option<Span>,
    /// For a paced claim, the longest that a pause of its scopes may last from now.
    pub max_pause: Span,
    /// The longest that its counters are kept, if not until they are whole.
    pub max_ttl: Option<Span>,
    pub parts: SmallVec<[PartShape; 2]>,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct PartShape {
    pub cost: u32,
    pub shadow: bool,
    /// For a paced claim, the nanoseconds from one unit to the next.
    pub interval: Option<u64>,
    /// See `SharedGates` for these two.
    pub unit_turn: Span,
    pub limits: SmallVec<[(Limit, Span); 2]>,
}

impl PartShape {
    pub fn counts_in_flight(&self) -> bool {
        self.limits.iter().any(|(limit, _)| limit.algorithm() == Algorithm::InFlight)
    }

    fn keys(&self) -> impl Iterator<Item = KeyKind> {
        let own = self.limits.iter().filter_map(|(limit, _)| match kind_of(limit) {
            SLIDING => Some(KeyKind::Log { seconds: limit.seconds() }),
            IN_FLIGHT => Some(KeyKind::Leases),
            _ => None,
        });
        [KeyKind::Counters].into_iter().chain(own).chain(self.interval.map(|_| KeyKind::LearnedLimits))
    }

    /// A limit's `field` is its place in the unpacked string, or among the part's keys.
    fn json(&self) -> serde_json::Value {
        let mut shapes = if self.interval.is_some() { vec![SPACING, PAUSE, HOLD, HOLD_REQUEST] } else { Vec::new() };
        let mut limits =
            Vec::from_iter(self.interval.map(|nanos| json!({ "kind": SPACING, "field": 3, "extra": nanos })));
        let mut own_keys = 0;
        for (limit, extra) in &self.limits {
            let (kind, period) = (kind_of(limit), Span::from(limit.period()));
            let field = if kind < SLIDING {
                shapes.push(8 * limit.seconds() + kind);
                3 * shapes.len()
            } else {
                own_keys += 1;
                own_keys
            };
            let (quantity, capacity) = (limit.quantity(), limit.burst());
            limits.push(json!({
                "kind": kind, "field": field, "period": period, "quantity": quantity, "capacity": capacity, "extra": extra,
            }));
        }
        let (layout, size) = (format!("<I4{}", "I4dd".repeat(shapes.len())), 4 + 20 * shapes.len());
        json!({
            "cost": self.cost, "shadow": self.shadow, "limits": limits, "shapes": shapes, "layout": layout, "size": size,
            "keys": self.keys().count(), "unit_turn": self.unit_turn,
        })
    }
}

fn kind_of(limit: &Limit) -> u32 {
    match limit.algorithm() {
        Algorithm::TokenBucket => BUCKET,
        Algorithm::FixedWindow => WINDOW,
        Algorithm::SlidingWindow => SLIDING,
        _ => IN_FLIGHT,
    }
}

/// cjson reads `null` as a value that is true.
fn or_false(value: Option<u64>) -> serde_json::Value {
    value.map_or(false.into(), Into::into)
}

/// One moment on this node's monotonic clock and, as its wall time, on the store's clock.
#[derive(Clone, Copy, Default)]
pub(super) struct ClockPair(pub Now);

impl ClockPair {
    pub fn to_store(self, time: Mono) -> Wall {
        self.0.wall + (time - self.0.mono) - (self.0.mono - time)
    }

    pub fn to_local(self, time: u64) -> Mono {
        if time == 0 { Mono(0) } else { self.0.mono + (Wall(time) - self.0.wall) - (self.0.wall - Wall(time)) }
    }
}

/// What all calls of a round have in common.
pub(super) struct CallHeader<'h> {
    pub node: &'h str,
    pub lease: Span,
    /// By the store's clock. After it, the script does nothing.
    pub deadline: Wall,
    /// The time of a manual clock.
    pub now: Option<Wall>,
}

/// Times, each with a sliding window's units up to it.
type Steps = Vec<(Wall, u64)>;

#[derive(Default)]
pub(super) struct ScriptCall {
    keys: HashMap<String, usize>,
    shapes: HashMap<ClaimShape, usize>,
    claims: Vec<usize>,
    amendments: Vec<serde_json::Value>,
    leases: Vec<(usize, u64)>,
    raises: Vec<(usize, u32, u64, Wall, Wall, u32)>,
    logs: Vec<(usize, Span, Steps)>,
    holds: Vec<(usize, Wall, Wall, Span)>,
    learned_limits: Vec<(usize, String, Span)>,
}

impl ScriptCall {
    pub fn is_full(&self) -> bool {
        self.keys.len() >= MAX_KEYS
    }

    /// Lua counts from 1.
    fn key_index(&mut self, key: String) -> usize {
        let next = self.keys.len() + 1;
        *self.keys.entry(key).or_insert(next)
    }

    pub fn claim(&mut self, names: &KeyNames, shape: &ClaimShape, scopes: &[Scope], count: usize) {
        let (known, next) = (self.shapes.get(shape).copied(), self.shapes.len() + 1);
        self.claims.extend([known.unwrap_or_else(|| *self.shapes.entry(shape.clone()).or_insert(next)), count]);
        for (part, scope) in shape.parts.iter().zip(scopes) {
            for kind in part.keys() {
                let key_index = self.key_index(names.key(scope, kind));
                self.claims.push(key_index);
            }
        }
    }

    /// `current` is how the clocks stand now, for a charge that the store did not make itself.
    pub fn amend(&mut self, names: &KeyNames, amendment: &Amendment, current: ClockPair) {
        let Amendment { scope, target, expires, clocks, change } = amendment;
        let (key, mut fields) = match target {
            AmendmentTarget::Spacing(nanos) => {
                (KeyKind::Counters, json!({ "kind": SPACING, "period": 0, "interval": nanos }))
            }
            AmendmentTarget::Limit(limit) => {
                let kind = kind_of(limit);
                let key = if kind == SLIDING { KeyKind::Log { seconds: limit.seconds() } } else { KeyKind::Counters };
                let period = Span::from(limit.period());
                (
                    key,
                    json!({ "kind": kind, "period": period, "quantity": limit.quantity(), "capacity": limit.burst() }),
                )
            }
        };
        fields["key"] = self.key_index(names.key(scope, key)).into();
        fields["expires"] = clocks.unwrap_or(current).to_store(*expires).0.into();
        fields["change"] = (*change).into();
        self.amendments.push(fields);
    }

    /// Says how many units this node has in flight.
    pub fn lease(&mut self, names: &KeyNames, scope: &Scope, units: u64) {
        let key_index = self.key_index(names.key(scope, KeyKind::Leases));
        self.leases.push((key_index, units));
    }

    pub fn pause(&mut self, names: &KeyNames, scope: &Scope, until: Wall) {
        // `Retry-After` saturates, and the script has four bytes for a second.
        let until = until.min(Wall(0) + Span::secs(u32::MAX.into()));
        let key_index = self.key_index(names.key(scope, KeyKind::Counters));
        self.raises.push((key_index, PAUSE, 0, until, until, 0));
    }

    pub fn hold(&mut self, names: &KeyNames, scope: &Scope, hold: HoldRequest, clocks: ClockPair) {
        let key_index = self.key_index(names.key(scope, KeyKind::Counters));
        let until = hold.until.map_or(Wall(0), |until| clocks.to_store(until));
        self.holds.push((key_index, until, hold.since, hold.unit_turn));
    }

    pub fn learned(&mut self, names: &KeyNames, scope: &Scope, learned: &LearnedLimits, ttl: Span) {
        let key_index = self.key_index(names.key(scope, KeyKind::LearnedLimits));
        self.learned_limits.push((key_index, json!(learned).to_string(), ttl));
    }

    /// Makes the store hold at least what `counter` does.
    pub fn raise(&mut self, names: &KeyNames, scope: &Scope, (limit, counter): (&Limit, &Counter), clocks: ClockPair) {
        let (period, now) = (Span::from(limit.period()), clocks.0.mono);
        let mut raise = |used, time, full_at| {
            let (key_index, shape) =
                (self.key_index(names.key(scope, KeyKind::Counters)), 8 * limit.seconds() + kind_of(limit));
            self.raises.push((key_index, shape, used, time, clocks.to_store(full_at), limit.quantity()));
        };
        match *counter {
            Counter::Bucket { used: used @ 1.., at, .. } => {
                raise(used, clocks.to_store(at), at + counter.reset(limit, now))
            }
            Counter::Window { used: used @ 1.., ends, .. } if scope.is_paced => {
                raise(used, clocks.to_store(ends), ends)
            }
            // This node's clock aligned it during the outage, and the store's does from now on.
            Counter::Window { used: used @ 1.., ends, .. } => {
                raise(used, Wall((clocks.to_store(ends).0 + period.0 / 2) / period.0 * period.0), ends)
            }
            Counter::Sliding { seconds, ref log } if log.used() > 0 => {
                let steps = log.in_steps(Span(period.0 / STEPS).max(Span::SECOND));
                let key_index = self.key_index(names.key(scope, KeyKind::Log { seconds }));
                self.logs.push((key_index, period, steps.map(|(at, used)| (clocks.to_store(at), used)).collect()));
            }
            _ => {}
        }
    }

    /// The keys and the argument.
    pub fn finish(self, CallHeader { node, lease, deadline, now }: &CallHeader) -> (Vec<String>, String) {
        let shape = |shape: ClaimShape| {
            let (horizon, max_ttl) =
                (or_false(shape.horizon.map(|span| span.0)), or_false(shape.max_ttl.map(|span| span.0)));
            let parts: Vec<_> = shape.parts.iter().map(PartShape::json).collect();
            json!({ "max_pause": shape.max_pause, "horizon": horizon, "brief": max_ttl, "parts": parts })
        };
        let argument = json!({
            "node": node, "lease": lease, "deadline": deadline, "now": or_false(now.map(|now| now.0)),
            // Keys expire by the real clock, which a manual one does not keep up with.
            "spare_millis": if now.is_some() { 3_600_000 } else { 0 },
            "forms": in_order(self.shapes).map(shape).collect::<Vec<_>>(),
            "claims": self.claims, "leases": self.leases, "raises": self.raises, "learned": self.learned_limits,
            "amendments": self.amendments, "max_debt": MAX_DEBT, "logs": self.logs, "keeps": self.holds,
        });
        (in_order(self.keys).collect(), argument.to_string())
    }
}

fn in_order<T>(numbered: HashMap<T, usize>) -> impl Iterator<Item = T> {
    let mut all = Vec::from_iter(numbered);
    all.sort_unstable_by_key(|&(_, number)| number);
    all.into_iter().map(|(item, _)| item)
}

/// What the script found for some equal claims, in this node's time.
pub(super) struct ClaimResult {
    /// How many of them it admitted.
    pub admitted: usize,
    /// When it decided them; for a paced claim, the time of its turn.
    pub at: Now,
    pub parts: SmallVec<[PartResult; 2]>,
}

#[derive(Default)]
pub(super) struct PartResult {
    /// Before they were charged.
    pub usage: Usage,
    pub next_turn: Mono,
    pub paused_until: Mono,
    pub hold: StoredHold,
    /// With its stamp and its age.
    pub learned: Option<(u64, Span, LearnedLimits)>,
}

pub(super) struct ScriptReply {
    values: std::vec::IntoIter<Value>,
    pub clocks: ClockPair,
}

impl ScriptReply {
    /// `None` if the call came too late to be run.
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

    /// Reads the answer to the call's next claim, which had this form.
    pub fn next_result(&mut self, shape: &ClaimShape) -> Option<ClaimResult> {
        let (admitted, clocks) = (self.number()? as usize, self.clocks);
        let mut texts = SmallVec::<[_; 2]>::new();
        for part in &shape.parts {
            texts.push((self.bytes()?, if part.interval.is_some() { self.bytes()? } else { Vec::new() }));
        }
        let at = if shape.horizon.is_some() { clocks.0.not_before(clocks.to_local(self.number()?)) } else { clocks.0 };
        let parts = shape.parts.iter().zip(texts).map(|(part, (text, learned))| self.part(part, &text, &learned));
        Some(ClaimResult { admitted, at, parts: parts.collect::<Option<_>>()? })
    }

    fn part(&mut self, shape: &PartShape, text: &[u8], learned: &[u8]) -> Option<PartResult> {
        let double = |bytes: &[u8]| Some(f64::from_le_bytes(*bytes.first_chunk()?).ceil() as u64);
        let mut records =
            text.get(4..)?.chunks_exact(20).filter_map(|record| double(&record[4..]).zip(double(&record[12..])));
        let (clocks, mut paced) =
            (self.clocks, || if shape.interval.is_some() { records.next() } else { Some((0, 0)) });
        let ((next_turn, _), (_, paused_until), (holder, held_until), (held_since, _)) =
            (paced()?, paced()?, paced()?, paced()?);
        let counter = |(limit, _): &(Limit, Span)| {
            let seconds = limit.seconds();
            Some(match kind_of(limit) {
                BUCKET => {
                    records.next().map(|(used, at)| Counter::Bucket { seconds, used, at: clocks.to_local(at) })?
                }
                WINDOW => {
                    records.next().map(|(used, ends)| Counter::Window { seconds, used, ends: clocks.to_local(ends) })?
                }
                SLIDING => {
                    let (mut log, awaited, newest) =
                        (Box::<Log>::default(), (self.number()?, self.number()?), (self.number()?, self.number()?));
                    for (at, total) in [awaited, newest] {
                        if total > log.used() {
                            log.push(clocks.to_local(at), total - log.used());
                        }
                    }
                    Counter::Sliding { seconds, log }
                }
                _ => Counter::InFlight { used: self.number()? },
            })
        };
        Some(PartResult {
            usage: shape.limits.iter().map(counter).collect::<Option<_>>()?,
            next_turn: clocks.to_local(next_turn),
            paused_until: clocks.to_local(paused_until),
            hold: StoredHold { holder, until: clocks.to_local(held_until), since: Wall(held_since) },
            learned: double(learned).and_then(|stamp| {
                Some((stamp, clocks.0.wall - Wall(stamp), serde_json::from_slice(&learned[8..]).ok()?))
            }),
        })
    }
}
