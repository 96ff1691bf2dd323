//! Tracks the keys that are closest to a limit, for the dashboard.
//!
//! Scanning millions of counters would be too slow, so each thread keeps a small direct-mapped cache of the keys that
//! its own decisions found close to a limit. The result is approximate: of two keys that share a slot, only one is
//! shown.

use std::sync::Arc;

use compact_str::CompactString;
use paceline_core::claim::{LimitSet, Owner, Part};
use paceline_core::time::{Mono, Span};
use paceline_engine::Evaluation;

const SLOTS: usize = 64;
/// How long a key is shown after its last close decision.
const SHOWN_FOR: Span = Span::secs(300);
/// How long after its last close decision a key keeps its slot against a key that is no closer to a limit.
const KEPT_FOR: Span = Span::secs(5);

/// A key that was recently close to a limit.
#[derive(Clone)]
pub(crate) struct TightKey {
    pub limit_set: Arc<LimitSet>,
    pub key: CompactString,
    /// The limit's index in the limit set, or `None` if a shadow quota would have refused.
    pub limit: Option<usize>,
    /// The percentage of the limit that is used.
    pub used: u8,
    pub refusals: u64,
    /// The time of the key's last close decision.
    pub at: Mono,
}

/// A decision that refused a request, or that left half of a limit or more used. The fields are as in [`TightKey`].
pub(super) struct CloseDecision<'s> {
    part: &'s Part<'s>,
    limit: Option<usize>,
    used: u8,
    refused: bool,
}

/// Returns the part of a claim that is closest to its limit, if the decision was a close one.
pub(super) fn close_decision<'s>(Evaluation { claim, decision, .. }: &'s Evaluation) -> Option<CloseDecision<'s>> {
    let first_shadowed = decision.shadowed.trailing_zeros() as usize;
    if !decision.refused
        && let Some(part) = claim.parts.get(first_shadowed)
    {
        return Some(CloseDecision { part, limit: None, used: 100, refused: true });
    }
    let limit_status = decision.limit_status?;
    let remaining = u64::from(limit_status.remaining);
    let size = u64::from(limit_status.limit().burst());
    if !decision.refused && 2 * remaining > size {
        return None;
    }
    let part = claim.parts.iter().find(|part| std::ptr::eq(&**part.limit_set, limit_status.limit_set))?;
    let used = if decision.refused { 100 } else { (100 - 100 * remaining.min(size) / size) as u8 };
    Some(CloseDecision { part, limit: Some(limit_status.index as usize), used, refused: decision.refused })
}

/// One thread's cache. The slots are allocated at the first close decision.
#[derive(Default)]
pub(super) struct TightestKeys(Vec<Option<TightKey>>);

impl TightestKeys {
    /// Updates the key's entry, or takes over the slot if the key there is further from its limit or has been quiet.
    pub fn note(&mut self, CloseDecision { part, limit, used, refused }: CloseDecision, now: Mono) {
        self.0.resize(SLOTS, None);
        let hash = usize::from(Owner::named(&part.key, true).slot) ^ part.limit_set.id.0 as usize;
        let slot = &mut self.0[hash % SLOTS];
        if let Some(entry) = slot
            && entry.key == part.key
            && Arc::ptr_eq(&entry.limit_set, part.limit_set)
        {
            entry.limit = limit;
            entry.used = used;
            entry.at = now;
            entry.refusals += u64::from(refused);
            return;
        }
        if slot.as_ref().is_none_or(|other| other.used < used || now - other.at > KEPT_FOR) {
            *slot = Some(TightKey {
                limit_set: part.limit_set.clone(),
                key: part.key.clone(),
                limit,
                used,
                refusals: refused.into(),
                at: now,
            });
        }
    }

    pub fn recent(&self, now: Mono) -> Vec<TightKey> {
        self.0.iter().flatten().filter(|tight| now - tight.at < SHOWN_FOR).cloned().collect()
    }
}

/// Merges the threads' entries into one for each key, the closest to its limit first. A merged entry has the newest
/// usage, and the sum of the refusals.
pub(super) fn merge(mut all: Vec<TightKey>) -> Vec<TightKey> {
    // The times are compared in reverse, so that each key's newest entry comes first and survives `dedup_by`.
    all.sort_by(|a, b| (a.limit_set.id, &a.key, b.at).cmp(&(b.limit_set.id, &b.key, a.at)));
    all.dedup_by(|older, newer| {
        let is_same = (older.limit_set.id, &older.key) == (newer.limit_set.id, &newer.key);
        if is_same {
            newer.refusals += older.refusals;
        }
        is_same
    });
    all.sort_by_key(|tight| std::cmp::Reverse((tight.used, tight.refusals)));
    all
}
