//! The names of the keys in Redis.
//!
//! A scope's keys have the form `paceline:1:NAME:e:{TAG}QUOTA:KIND:VALUES`, with `p` in place of `e` if the quota is
//! paced and not enforced. Only a Cluster's keys have the hash tag. Callers choose the values, so the values come last,
//! where nothing in them can be mistaken for another field or for the hash tag.

use compact_str::CompactString;
use paceline_core::claim::{KEY_SEPARATOR, Owner, Part, QuotaId};

/// The format version of the keys and of their contents.
pub(super) const FORMAT: u32 = 1;

/// The number of distinct hash tags. A script call can reach only one Cluster slot, so few tags let more claims share a
/// call. This many still spread evenly over about sixteen shards.
const TAGS: u16 = 64;

/// One quota for one set of key values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Scope {
    pub is_paced: bool,
    pub quota: QuotaId,
    /// The index of the value in `key` that selects the hash tag.
    pub shard_key: Option<usize>,
    pub key: CompactString,
}

impl Scope {
    pub fn of(Part { limit_set, key, .. }: &Part, is_paced: bool) -> Self {
        Self { is_paced, quota: limit_set.id, shard_key: limit_set.shard_key, key: key.clone() }
    }
}

/// The Redis keys that one scope can have.
#[derive(Clone, Copy)]
pub(super) enum KeyKind {
    /// A string with the buckets and fixed windows, and a paced scope's spacing, pause and hold.
    Counters,
    /// A list with the charges in one sliding window.
    Log { seconds: u32 },
    /// A hash with each node's units in flight.
    Leases,
    /// A string with the limits that a node has learned from the upstream.
    LearnedLimits,
}

/// Builds the names of one store's keys.
#[derive(Clone)]
pub(super) struct KeyNames {
    pub name: String,
    pub is_cluster: bool,
}

impl KeyNames {
    /// Returns a scope's hash tag, or `None` outside a Cluster. Scopes with the same tag can share a script call.
    pub fn tag(&self, scope: &Scope) -> Option<u16> {
        let value = || scope.key.split(KEY_SEPARATOR).nth(scope.shard_key?);
        // The owner's slot is used only as a hash that is the same on every node.
        self.is_cluster.then(|| Owner::named(value().unwrap_or_default(), true).slot % TAGS)
    }

    pub fn key(&self, scope: &Scope, kind: KeyKind) -> String {
        let tag = self.tag(scope).map(|tag| format!("{{{tag}}}")).unwrap_or_default();
        let kind = match kind {
            KeyKind::Counters => CompactString::const_new("c"),
            KeyKind::Log { seconds } => compact_str::format_compact!("s{seconds}"),
            KeyKind::Leases => CompactString::const_new("f"),
            KeyKind::LearnedLimits => CompactString::const_new("l"),
        };
        let side = if scope.is_paced { 'p' } else { 'e' };
        format!("paceline:{FORMAT}:{}:{side}:{tag}{:08x}:{kind}:{}", self.name, scope.quota.0, scope.key)
    }

    /// Returns the change feed's keys: the header, the entries and their revisions. The header's name has no format
    /// version, so that a node can detect a newer format.
    pub fn change_feed(&self) -> [String; 3] {
        let name = &self.name;
        let versioned = |suffix| format!("paceline:{FORMAT}:{{{name}}}:{suffix}");
        [format!("paceline:{{{name}}}:format"), versioned("entries"), versioned("revisions")]
    }

    /// Returns a `SCAN` pattern that matches every key with `value` among its values. The pattern may match other keys.
    pub fn pattern(&self, value: &str) -> String {
        let mut escaped = String::new();
        for character in value.chars() {
            if character.is_ascii() {
                escaped.push('\\');
            }
            escaped.push(character);
        }
        format!("paceline:{FORMAT}:{}:*{escaped}*", self.name)
    }
}

/// The information in a key's name.
pub(super) struct ParsedKey {
    /// The key's scope. Its `shard_key` is `None`, because the name does not record that.
    pub scope: Scope,
    pub holds_leases: bool,
}

/// Parses a name that [`KeyNames::key`] built.
pub(super) fn parse(key: &str) -> Option<ParsedKey> {
    let [side, quota, kind, values] = key.splitn(7, ':').skip(3).collect::<Vec<_>>().try_into().ok()?;
    let quota = QuotaId(u32::from_str_radix(quota.rsplit('}').next()?, 16).ok()?);
    let scope = Scope { is_paced: side == "p", quota, shard_key: None, key: values.into() };
    Some(ParsedKey { scope, holds_leases: kind == "f" })
}
