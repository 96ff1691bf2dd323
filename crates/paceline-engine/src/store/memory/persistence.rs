//! Handing the table to a journal, a shard at a time, and taking it back.

use compact_str::CompactString;
use paceline_core::claim::{Owner, QuotaId};
use paceline_core::limit::Counter;
use paceline_core::time::{Mono, Now, Span};
use serde::{Deserialize, Serialize};

use super::{Entry, Memory};

/// A change to one key. Its fields are part of the state file's format.
#[derive(Debug, Serialize, Deserialize)]
pub struct Saved {
    quota: QuotaId,
    key: CompactString,
    owner: (u16, bool),
    full_at: Mono,
    replaces: bool,
    counters: smallvec::SmallVec<[Counter; 2]>,
}

impl Saved {
    fn of(entry: &Entry, since: Mono) -> Self {
        Self {
            quota: entry.quota,
            key: entry.key.clone(),
            owner: (entry.owner.slot, entry.owner.proven),
            full_at: entry.full_at(),
            replaces: entry.replaces_saved,
            counters: entry.usage.changes_since(since).collect(),
        }
    }
}

impl Memory {
    /// What changed in a shard since the last call and, if asked, all that it holds at that same moment.
    pub fn save(&self, shard: usize, everything: bool) -> (Vec<Saved>, Vec<Saved>) {
        let shard = &mut *self.shards[shard].0.lock();
        let mut changes = Vec::new();
        for position in shard.unsaved.replace(Vec::new()).unwrap_or_default() {
            if let Some(entry) = shard.entries.get_mut(position as usize).filter(|entry| entry.unsaved) {
                changes.push(Saved::of(entry, shard.saved_at));
                (entry.unsaved, entry.replaces_saved) = (false, false);
            }
        }
        shard.saved_at = shard.latest;
        let all = shard.entries.iter().take_while(|_| everything).map(|entry| Saved::of(entry, Mono(0))).collect();
        (changes, all)
    }

    /// Replays a change that was saved at `then`. `setback` is how far the date has been set back since.
    pub fn restore(&self, saved: Saved, then: Now, setback: Span, now: Now) {
        let offset = |clocks: Now| i128::from(clocks.wall.0) - i128::from(clocks.mono.0);
        let by = offset(then) - offset(now) - i128::from(setback.0);
        let shift = |time: Mono| Mono((i128::from(time.0) + by).clamp(0, u64::MAX.into()) as u64);

        let hash = self.hasher.hash(saved.quota, &saved.key);
        let owner = Owner { slot: saved.owner.0, proven: saved.owner.1 };
        let full_at = self.refills.read().full_at(saved.quota, &saved.counters, saved.full_at);
        let mut shard = self.lock(hash);
        let position = match shard.find(hash, saved.quota, &saved.key) {
            Some(position) => position,
            None if shift(full_at) <= now.mono => return,
            None => {
                self.key_budget.add(owner, 1);
                shard.insert(hash, Entry::new(saved.quota, saved.key, owner), &self.hasher)
            }
        };
        shard.promote(position, owner, &self.key_budget);
        let entry = &mut shard.entries[position];
        if saved.replaces {
            entry.usage.clear();
        }
        saved.counters.iter().for_each(|counter| entry.usage.restore(counter, shift, now));
        entry.keep_until(shift(saved.full_at).max(entry.usage.last_window_end()));
    }
}
