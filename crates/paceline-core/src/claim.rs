//! Defines the claim, which lists the counters that a request touches and the units that it takes from each.
//!
//! The limiter and the scheduler see only claims, so neither needs to know how a request is parsed.

use std::sync::{Arc, OnceLock};

use compact_str::CompactString;
use http::HeaderValue;
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use crate::answer::{AnswerMatch, SettleRule};
use crate::limit::{Algorithm, InvalidLimit, Limit};
use crate::problem::RefusalMessage;

/// The units that a request takes from each of its quotas. A claim is admitted or refused atomically.
#[derive(Clone, Debug)]
pub struct Claim<'p> {
    /// The owner whose key budget pays for any counters that the claim creates.
    pub owner: Owner,
    /// One part for each quota that applies.
    pub parts: SmallVec<[Part<'p>; 2]>,
}

impl<'p> Claim<'p> {
    /// Creates a claim on a single quota.
    pub fn single(owner: Owner, part: Part<'p>) -> Self {
        Self { owner, parts: [part].into_iter().collect() }
    }

    /// Returns whether the upstream's answer determines the final cost of any part.
    pub fn has_settle_rules(&self) -> bool {
        self.parts.iter().any(|part| part.limit_set.settle_rule.is_some())
    }

    /// Caps each part's cost at the most that its limits ever admit. A caller's cost is only an estimate, so refusing
    /// an oversized request is left to the provider.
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
    /// Creates a part of `cost` units. The cost is an estimate if the quota has a settle rule.
    #[inline]
    pub fn new(limit_set: &'p Arc<LimitSet>, key: K, cost: u32) -> Self {
        Self { limit_set, key, cost, is_estimate: limit_set.settle_rule.is_some() }
    }

    /// Returns whether the part's cost exceeds the burst of any of its limits.
    pub fn can_never_fit(&self) -> bool {
        self.limit_set.limits.iter().any(|limit| limit.burst() < self.cost)
    }
}

/// The separator between the values in [`Part::key`]. No value contains this character.
pub const KEY_SEPARATOR: char = '\u{1f}';

/// The account that a counter is attributed to, so that the key budget can be shared fairly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    /// A hash of the account's name, which is the same in every process.
    pub slot: u16,
    /// Whether the credential is known to be valid. The counters of an unproven owner can be evicted.
    pub proven: bool,
}

impl Owner {
    /// Creates the owner called `name`, hashing the name with FNV-1a.
    #[inline]
    pub fn named(name: &str, proven: bool) -> Self {
        let fnv = name.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        Self { slot: (fnv >> 16 ^ fnv) as u16, proven }
    }
}

/// Returns whether an owner that has `owned` of a table's `total` keys may insert `added` more.
///
/// A proven owner's live keys are never evicted, so a full table must refuse some claims, and it refuses the largest
/// owners first. Beyond `max` there is a reserve of 10%, which is open only to owners that have fewer keys than the
/// reserve has left.
#[inline]
pub fn fits_key_budget(max: usize, total: usize, owned: usize, added: usize) -> bool {
    total + added <= max || owned + added <= max.saturating_add(max.div_ceil(10)).saturating_sub(total)
}

/// The identifier of a quota in a store. It is a hash of the quota's name and key names, so it is stable across reloads
/// and restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct QuotaId(pub u32);

impl QuotaId {
    fn of(description: &str) -> Self {
        Self(u32::from_be_bytes(*Sha256::digest(description).first_chunk().expect("a digest has 32 bytes")))
    }
}

/// The error message for a name that [`is_name`] rejects.
pub(crate) const NAME_SYNTAX: &str = "a name is a letter, then up to 63 letters, digits, `_` and `-`";

/// Returns whether `name` can be used in headers and metrics without escaping.
pub fn is_name(name: &str) -> bool {
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    is_word && name.len() <= 64 && name.starts_with(|c: char| c.is_ascii_alphabetic())
}

/// The limits of one quota under one plan, with cached refusal messages and headers.
#[derive(Debug)]
pub struct LimitSet {
    /// The quota's identifier in stores.
    pub id: QuotaId,
    /// The quota's name.
    pub name: String,
    /// The last key in the quota's `per`, or `global`.
    pub level: String,
    /// Whether the quota is in shadow mode, in which refusals are reported but not enforced.
    pub shadow: bool,
    /// The limits, no two with the same algorithm and period.
    pub limits: Vec<Limit>,
    /// Whether any limit is on requests in flight.
    pub limits_concurrency: bool,
    /// The answers with which the upstream signals that the quota is used up.
    pub throttled_by: Option<AnswerMatch>,
    /// The rule that derives a request's final cost from the upstream's answer, if there is one.
    pub settle_rule: Option<SettleRule>,
    /// The position in `per` of the key that selects the cluster shard. With `None`, all counters share one shard.
    pub shard_key: Option<usize>,
    /// The message of each limit's 429.
    pub(crate) refusal_messages: Vec<RefusalMessage>,
    /// The cached `RateLimit-Policy` header for a claim of this quota alone, for each of the two drafts. An entry is
    /// `None` if the header depends on the decision.
    pub(crate) policy_headers: [OnceLock<Option<HeaderValue>>; 2],
}

impl LimitSet {
    /// Validates `limits` and builds the limit set of the quota `name`, which is counted by the keys `per`.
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

    /// Builds the limit set for a limiter or a pacer that is configured in code. Without a `name`, the identifier is
    /// derived from the limits, so that differently configured limiters never share counters.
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
