//! What a request asks of the counters.

use std::sync::Arc;

use compact_str::CompactString;
use http::HeaderValue;
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use crate::headers::{self, Dialect};
use crate::limit::{Algorithm, InvalidLimit, Limit};
use crate::policy::BodyMatch;
use crate::problem::Wording;
use crate::time::Span;

/// A cost, and the counters that it touches. It is taken all or not at all.
#[derive(Clone, Debug)]
pub struct Claim<'p> {
    /// The units to take from every limit.
    pub cost: u32,
    /// Who answers for the counters that it creates.
    pub owner: Owner,
    /// One part for each quota that applies.
    pub parts: SmallVec<[Part<'p>; 2]>,
}

/// One quota's share of a claim.
#[derive(Clone, Debug)]
pub struct Part<'p, K = CompactString> {
    /// The quota's limits, under the plan in force.
    pub allowance: &'p Arc<Allowance>,
    /// The values of the quota's keys, joined by [`KEY_SEPARATOR`].
    pub key: K,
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
pub fn has_room(max: usize, total: usize, held: usize, more: usize) -> bool {
    total + more <= max || held + more <= max.saturating_add(max.div_ceil(10)).saturating_sub(total)
}

/// Names a quota in a store. It follows from the quota's name and keys, so it outlives reloads and restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct QuotaId(pub u32);

pub(crate) const NAME_FORM: &str = "a name is a letter, then up to 63 letters, digits, `_` and `-`";

/// Whether `name` can go into headers and metrics as it is.
pub fn is_name(name: &str) -> bool {
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    is_word && name.len() <= 64 && name.starts_with(|c: char| c.is_ascii_alphabetic())
}

/// The limits that one quota has under one plan, with their wording prepared.
#[derive(Debug)]
pub struct Allowance {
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
    /// The error bodies by which the upstream says that it is used up, and the least wait after one.
    pub throttled_by: Option<(BodyMatch, Span)>,
    /// Which of its keys places it in a cluster's shard. Without one, all its counters share a shard.
    pub shard_key: Option<usize>,
    /// For each limit, what a refused caller is told.
    pub(crate) refusals: Vec<Wording>,
    /// `RateLimit-Policy` for a claim of this quota alone, unless that depends on the decision.
    pub(crate) policy_header: Option<(Dialect, HeaderValue)>,
}

impl Allowance {
    /// Checks `limits` for the quota `name`, which counts for each value of the keys `per`.
    pub fn new(name: &str, per: &[&str], limits: Vec<Limit>, dialect: Dialect) -> Result<Self, InvalidLimit> {
        if !is_name(name) {
            return Err(InvalidLimit(NAME_FORM.into()));
        }
        for (index, limit) in limits.iter().enumerate() {
            limit.validate()?;
            if let Some(twin) = limits[..index].iter().find(|other| other.shares_counter_with(limit)) {
                return Err(InvalidLimit(format!("{twin} and {limit} count the same thing; keep the lower one")));
            }
        }
        let digest = Sha256::digest(format!("{name}/{}", per.join("/")));
        let mut allowance = Self {
            id: QuotaId(u32::from_be_bytes([digest[0], digest[1], digest[2], digest[3]])),
            name: name.into(),
            level: per.last().copied().unwrap_or("global").into(),
            shadow: false,
            throttled_by: None,
            shard_key: (!per.is_empty()).then_some(0),
            limits_concurrency: limits.iter().any(|limit| limit.algorithm == Algorithm::InFlight),
            refusals: limits
                .iter()
                .map(|limit| Wording::new(format!("The {name} limit of {limit} is used up.")))
                .collect(),
            limits,
            policy_header: None,
        };
        allowance.policy_header = headers::prepare_policy(&allowance, dialect).map(|value| (dialect, value));
        Ok(allowance)
    }
}
