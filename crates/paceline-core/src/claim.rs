//! What a request asks of the counters.

use std::sync::{Arc, OnceLock};

use compact_str::CompactString;
use http::HeaderValue;
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use crate::answer::{AnswerMatch, SettleRule};
use crate::limit::{Algorithm, InvalidLimit, Limit};
use crate::problem::RefusalMessage;

/// The units that a request asks of each of its quotas. It is taken all or not at all.
#[derive(Clone, Debug)]
pub struct Claim<'p> {
    /// Who answers for the counters that it creates.
    pub owner: Owner,
    /// One part for each quota that applies.
    pub parts: SmallVec<[Part<'p>; 2]>,
}

impl<'p> Claim<'p> {
    /// A claim on one quota.
    pub fn single(owner: Owner, part: Part<'p>) -> Self {
        Self { owner, parts: [part].into_iter().collect() }
    }

    /// Whether the answer will decide what any of its parts costs.
    pub fn has_settle_rules(&self) -> bool {
        self.parts.iter().any(|part| part.limit_set.settle_rule.is_some())
    }

    /// Lowers each part's cost to the most that its limits ever admit. A caller's cost is only an estimate, and the
    /// provider is the one to refuse it.
    #[must_use]
    pub fn capped(mut self) -> Self {
        for part in &mut self.parts {
            part.cost = part.limit_set.limits.iter().map(Limit::burst).fold(part.cost, u32::min);
        }
        self
    }
}

/// One quota's share of a claim.
#[derive(Clone, Debug)]
pub struct Part<'p, K = CompactString> {
    /// The quota's limits, under the plan in force.
    pub limit_set: &'p Arc<LimitSet>,
    /// The values of the quota's keys, joined by [`KEY_SEPARATOR`].
    pub key: K,
    /// The units to take from each of the quota's limits.
    pub cost: u32,
    /// Whether the cost is expected to change once the request has been answered.
    pub is_estimate: bool,
}

impl<'p, K> Part<'p, K> {
    /// A share of `cost` units, which is an estimate if the quota is settled by the answer.
    #[inline]
    pub fn new(limit_set: &'p Arc<LimitSet>, key: K, cost: u32) -> Self {
        Self { limit_set, key, cost, is_estimate: limit_set.settle_rule.is_some() }
    }

    /// Whether its cost is more than one of its limits ever admits.
    pub fn can_never_fit(&self) -> bool {
        self.limit_set.limits.iter().any(|limit| limit.burst() < self.cost)
    }
}

/// Stands between the values in [`Part::key`]. No value contains it.
pub const KEY_SEPARATOR: char = '\u{1f}';

/// Whom a counter is held against when memory runs short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    /// A hash of the account, which is the same in every process.
    pub slot: u16,
    /// False for a credential that nobody has vouched for yet.
    pub proven: bool,
}

impl Owner {
    /// The owner called `name`.
    #[inline]
    pub fn named(name: &str, proven: bool) -> Self {
        let fnv = name.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        Self { slot: (fnv >> 16 ^ fnv) as u16, proven }
    }
}

/// Whether an owner that holds `held` of a table's `total` keys may add `more`. A live key is never evicted, so at the
/// bound somebody must be refused. It is whoever holds most: past `max`, a reserve of a tenth opens to the owners that
/// hold fewer keys than it has left.
#[inline]
pub fn has_room(max: usize, total: usize, owned: usize, added: usize) -> bool {
    total + added <= max || owned + added <= max.saturating_add(max.div_ceil(10)).saturating_sub(total)
}

/// Names a quota in a store. It follows from the quota's name and keys, so it outlives reloads and restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct QuotaId(pub u32);

impl QuotaId {
    fn of(description: &str) -> Self {
        Self(u32::from_be_bytes(*Sha256::digest(description).first_chunk().expect("a digest has 32 bytes")))
    }
}

pub(crate) const NAME_SYNTAX: &str = "a name is a letter, then up to 63 letters, digits, `_` and `-`";

/// Whether `name` can go into headers and metrics as it is.
pub fn is_name(name: &str) -> bool {
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    is_word && name.len() <= 64 && name.starts_with(|c: char| c.is_ascii_alphabetic())
}

/// The limits that one quota has under one plan, with their wording prepared.
#[derive(Debug)]
pub struct LimitSet {
    /// The quota's name in stores.
    pub id: QuotaId,
    /// The quota's name.
    pub name: String,
    /// The last key in the quota's `per`, or `global`.
    pub level: String,
    /// Whether it only reports what it would refuse.
    pub shadow: bool,
    /// The limits, no two with the same algorithm and period.
    pub limits: Vec<Limit>,
    /// Whether any limit is on requests in flight.
    pub limits_concurrency: bool,
    /// The answers by which the upstream says that the quota is used up.
    pub throttled_by: Option<AnswerMatch>,
    /// How the answer decides what a request costs, if it does.
    pub settle_rule: Option<SettleRule>,
    /// Which of its keys places it in a cluster's shard. Without one, all its counters share a shard.
    pub shard_key: Option<usize>,
    /// For each limit, what a refused caller is told.
    pub(crate) refusal_messages: Vec<RefusalMessage>,
    /// `RateLimit-Policy` for a claim of this quota alone, cached for each of the two drafts. It is `None` if it depends
    /// on the decision.
    pub(crate) policy_headers: [OnceLock<Option<HeaderValue>>; 2],
}

impl LimitSet {
    /// Checks `limits` for the quota `name`, which counts for each value of the keys `per`.
    pub fn new(name: &str, per: &[&str], limits: Vec<Limit>) -> Result<Self, InvalidLimit> {
        if !is_name(name) {
            return Err(InvalidLimit(NAME_SYNTAX.into()));
        }
        for (index, limit) in limits.iter().enumerate() {
            limit.validate()?;
            if let Some(duplicate) = limits[..index].iter().find(|other| other.shares_counter_with(limit)) {
                return Err(InvalidLimit(format!("{duplicate} and {limit} count the same thing; keep the lower one")));
            }
        }
        Ok(Self {
            id: QuotaId::of(&format!("{name}/{}", per.join("/"))),
            name: name.into(),
            level: per.last().copied().unwrap_or("global").into(),
            shadow: false,
            throttled_by: None,
            settle_rule: None,
            shard_key: (!per.is_empty()).then_some(0),
            limits_concurrency: limits.iter().any(|limit| limit.algorithm == Algorithm::InFlight),
            refusal_messages: limits
                .iter()
                .map(|limit| RefusalMessage::new(format!("The {name} limit of {limit} is used up.")))
                .collect(),
            limits,
            policy_headers: Default::default(),
        })
    }

    /// The limits of a limiter or a pacer that a program builds. One with no `name` is known in stores by its limits, so
    /// that two which differ never share their counters.
    pub fn keyed(name: Option<&str>, limits: Vec<Limit>) -> Result<Self, InvalidLimit> {
        let mut limit_set = Self::new(name.unwrap_or("default"), &["key"], limits)?;
        if name.is_none() {
            // This text names counters in Redis, so it must not change with the way that limits are displayed.
            let describe = |limit: &Limit| {
                format!("{} {} {} {}", limit.algorithm.name(), limit.quantity, limit.capacity, limit.seconds())
            };
            let mut limits: Vec<String> = limit_set.limits.iter().map(describe).collect();
            limits.sort_unstable();
            limit_set.id = QuotaId::of(&limits.join(","));
        }
        Ok(limit_set)
    }
}
