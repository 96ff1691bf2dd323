//! The keys that are closest to a limit, as requests show them. Scanning millions of counters would cost more.

use std::sync::Arc;

use compact_str::CompactString;
use paceline_core::claim::{LimitSet, Owner, Part};
use paceline_core::time::{Mono, Span};
use paceline_engine::Evaluation;

const SLOTS: usize = 64;
/// How long a key is shown after its last request, and how long it keeps its slot from one that is no closer.
const SHOWN_FOR: Span = Span::secs(300);
const KEPT_FOR: Span = Span::secs(5);

#[derive(Clone)]
pub(crate) struct Tight {
    pub limit_set: Arc<LimitSet>,
    pub key: CompactString,
    /// The limit's place in the allowance, unless a shadow quota refused.
    pub limit: Option<usize>,
    /// The share of the limit that is used, in hundredths.
    pub used: u8,
    pub refusals: u64,
    pub at: Mono,
}

pub(super) struct CloseDecision<'s> {
    part: &'s Part<'s>,
    limit: Option<usize>,
    used: u8,
    refused: bool,
}

/// A decision that used half of a limit or more.
pub(super) fn close_decision<'s>(Evaluation { claim, decision, .. }: &'s Evaluation) -> Option<CloseDecision<'s>> {
    if let Some(part) = claim.parts.get(decision.shadowed.trailing_zeros() as usize).filter(|_| !decision.refused) {
        return Some(CloseDecision { part, limit: None, used: 100, refused: true });
    }
    let limit_status = decision.limit_status?;
    let (remaining, size) = (u64::from(limit_status.remaining), u64::from(limit_status.limit().burst()));
    let part = claim.parts.iter().find(|part| {
        (decision.refused || 2 * remaining <= size) && std::ptr::eq(&**part.limit_set, limit_status.limit_set)
    })?;
    let used = if decision.refused { 100 } else { (100 - 100 * remaining.min(size) / size) as u8 };
    Some(CloseDecision { part, limit: Some(limit_status.index as usize), used, refused: decision.refused })
}

#[derive(Default)]
pub(super) struct TightestKeys(Vec<Option<Tight>>);

impl TightestKeys {
    pub fn note(&mut self, CloseDecision { part, limit, used, refused }: CloseDecision, now: Mono) {
        self.0.resize(SLOTS, None);
        let slot =
            &mut self.0[(usize::from(Owner::named(&part.key, true).slot) ^ part.limit_set.id.0 as usize) % SLOTS];
        let earlier = match slot {
            Some(same) if same.key == part.key && Arc::ptr_eq(&same.limit_set, part.limit_set) => {
                (same.limit, same.used, same.at) = (limit, used, now);
                same.refusals += u64::from(refused);
                return;
            }
            other => other,
        };
        if earlier.as_ref().is_none_or(|other| other.used < used || now - other.at > KEPT_FOR) {
            *earlier = Some(Tight {
                limit_set: part.limit_set.clone(),
                key: part.key.clone(),
                limit,
                used,
                refusals: refused.into(),
                at: now,
            });
        }
    }

    pub fn recent(&self, now: Mono) -> Vec<Tight> {
        self.0.iter().flatten().filter(|tight| now - tight.at < SHOWN_FOR).cloned().collect()
    }
}

/// Makes one of what several threads have seen of the same key.
pub(super) fn merge(mut all: Vec<Tight>) -> Vec<Tight> {
    all.sort_by(|a, b| (a.limit_set.id, &a.key, b.at).cmp(&(b.limit_set.id, &b.key, a.at)));
    all.dedup_by(|older, newer| {
        let is_same = (older.limit_set.id, &older.key) == (newer.limit_set.id, &newer.key);
        newer.refusals += if is_same { older.refusals } else { 0 };
        is_same
    });
    all.sort_by_key(|tight| std::cmp::Reverse((tight.used, tight.refusals)));
    all
}
