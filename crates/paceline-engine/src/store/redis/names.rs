//! The store's keys: `paceline:1:NAME:e:{SHARD}QUOTA:KIND:VALUES`, with `p` for `e` where the quota is paced.
//!
//! The values come last, so that nothing in them can be taken for another part, or for a Cluster's hash tag.

use compact_str::CompactString;
use paceline_core::claim::{KEY_SEPARATOR, Owner, Part, QuotaId};

/// The format of the keys and of what they hold.
pub(super) const FORMAT: u32 = 1;

/// One script call reaches one slot. So keys use only this many, which lets claims share calls and still fills some
/// sixteen shards evenly.
const TAGS: u16 = 64;

/// One quota for one set of key values.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Scope {
    pub is_paced: bool,
    pub quota: QuotaId,
    pub shard_key: Option<usize>,
    pub key: CompactString,
}

impl Scope {
    pub fn of(Part { limit_set, key, .. }: &Part, is_paced: bool) -> Self {
        Self { is_paced, quota: limit_set.id, shard_key: limit_set.shard_key, key: key.clone() }
    }
}

/// Which of a scope's keys.
#[derive(Clone, Copy)]
pub(super) enum KeyKind {
    Counters,
    Log { seconds: u32 },
    Leases,
    LearnedLimits,
}

#[derive(Clone)]
pub(super) struct KeyNames {
    pub name: String,
    pub is_cluster: bool,
}

impl KeyNames {
    /// Scopes with the same tag can be in one call.
    pub fn tag(&self, scope: &Scope) -> Option<u16> {
        let value = || scope.key.split(KEY_SEPARATOR).nth(scope.shard_key?);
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

    /// The header, which every format has under the same name; the entries; and their revisions.
    pub fn change_feed(&self) -> [String; 3] {
        let name = &self.name;
        let own = |what| format!("paceline:{FORMAT}:{{{name}}}:{what}");
        [format!("paceline:{{{name}}}:format"), own("entries"), own("revisions")]
    }

    /// Matches at least the keys that have `value` among their values.
    pub fn pattern(&self, value: &str) -> String {
        let escaped: String =
            value.chars().flat_map(|c| ['\\', c].into_iter().skip(usize::from(!c.is_ascii()))).collect();
        format!("paceline:{FORMAT}:{}:*{escaped}*", self.name)
    }
}

/// A key's scope, without its `shard_key`, and whether it holds leases.
pub(super) fn parse(key: &str) -> Option<(Scope, bool)> {
    let [side, quota, kind, values] = key.splitn(7, ':').skip(3).collect::<Vec<_>>().try_into().ok()?;
    let quota = QuotaId(u32::from_str_radix(quota.rsplit('}').next()?, 16).ok()?);
    Some((Scope { is_paced: side == "p", quota, shard_key: None, key: values.into() }, kind == "f"))
}
