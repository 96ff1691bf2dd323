//! The counters in memory, kept in a hash table with lock striping.
//!
//! Every enforced request passes through this table, so it is split into shards that each have their own lock, and one
//! entry holds all of a key's limits. A claim holds the locks of all its keys while it is checked and charged, which
//! makes the claim atomic. Locks are taken in ascending order, so claims cannot deadlock.

mod key_budget;
mod persistence;
#[cfg(feature = "redis")]
mod replica;
mod resets;
mod shard;
mod sweeper;

use std::hash::{BuildHasher, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use compact_str::CompactString;
use key_budget::KeyBudget;
use paceline_core::claim::{Claim, Owner, Part, QuotaId};
use paceline_core::decision::{Decision, LimitStatus};
use paceline_core::limit::{Charge, Charges, Usage};
use paceline_core::policy::{Policy, Refills};
use paceline_core::time::Now;
use parking_lot::{Mutex, MutexGuard, RwLock};
pub use persistence::SavedKey;
#[cfg(feature = "redis")]
pub(crate) use replica::{KeyCapacity, KeyUsage};
use shard::{Entry, Shard};
use smallvec::SmallVec;

use crate::Clock;

/// The number of shards. With five million keys in the table, growing, sweeping or saving one shard holds its lock for
/// about a millisecond.
pub const SHARDS: usize = 256;

/// The number of keys after which one [`CounterTable::sweep`] starts no further shard.
const SWEEP_BUDGET: usize = 400_000;

/// The sharded table of counters.
pub struct CounterTable {
    shards: Box<[PaddedShard; SHARDS]>,
    hasher: KeyHasher,
    key_budget: KeyBudget,
    /// The policy's refill rates, which keep a bucket from being swept early after its rate is lowered.
    refills: RwLock<Refills>,
    clock: Clock,
    /// The shard at which the next sweep resumes, modulo [`SHARDS`].
    next_to_sweep: AtomicUsize,
    pub(super) resets: resets::ResetLog,
}

/// A shard that is aligned so that no two locks share a cache line, which prevents false sharing.
#[derive(Default)]
#[repr(align(128))]
struct PaddedShard(Mutex<Shard>);

/// The hasher for keys. Callers choose the keys, so it is seeded at random against hash flooding.
#[derive(Default)]
struct KeyHasher(ahash::RandomState);

impl KeyHasher {
    #[inline]
    fn hash(&self, quota: QuotaId, key: &str) -> u64 {
        let mut hasher = self.0.build_hasher();
        hasher.write_u32(quota.0);
        hasher.write(key.as_bytes());
        hasher.finish()
    }
}

/// Picks a shard by the middle bits of the hash, because the shard's own hash table uses the high and the low bits.
#[inline]
fn shard_of(hash: u64) -> usize {
    (hash >> 40) as usize % SHARDS
}

impl CounterTable {
    pub(super) fn new(max_keys: usize, clock: Clock) -> Arc<Self> {
        let shards = Box::new(std::array::from_fn(|_| PaddedShard::default()));
        let memory = Arc::new(Self {
            shards,
            hasher: KeyHasher::default(),
            key_budget: KeyBudget::new(max_keys),
            refills: RwLock::default(),
            resets: resets::ResetLog::default(),
            clock,
            next_to_sweep: 0.into(),
        });
        sweeper::register(&memory);
        memory
    }

    /// Returns the clock that the counters use.
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// Returns the number of keys in the table.
    pub fn keys(&self) -> usize {
        self.shards.iter().map(|shard| shard.0.lock().entries.len()).sum()
    }

    /// Applies a policy's bound on keys and its refill rates. Existing keys stay, even if they exceed the new bound.
    pub fn set_policy(&self, policy: &Policy) {
        self.key_budget.set_max(policy.server.max_keys);
        *self.refills.write() = Refills::of(policy);
    }

    #[inline]
    fn lock(&self, hash: u64) -> MutexGuard<'_, Shard> {
        self.shards[shard_of(hash)].0.lock()
    }

    /// Takes a claim's `parts`, all or nothing, and records the charges in `charges` if that is given.
    ///
    /// Nearly every claim has one part, on a key that is already in the table. That fast path is inlined, builds no
    /// lists, and keeps its decision in registers.
    #[inline(always)]
    pub(super) fn take<'p, K: AsRef<str>>(
        &self,
        owner: Owner,
        parts: &[Part<'p, K>],
        charges: Option<&mut Charges>,
    ) -> Decision<'p> {
        if let [part @ Part { limit_set, key, .. }] = parts {
            let hash = self.hasher.hash(limit_set.id, key.as_ref());
            let shard = &mut *self.lock(hash);
            if let Some(position) = shard.find(hash, limit_set.id, key.as_ref()) {
                let now = self.clock.now().not_before(shard.latest);
                let mut checked = CheckedClaim { decision: Decision::default(), owner, charges, now };
                shard.latest = now.mono;
                checked.decision.check(0, part, &mut shard.entries[position].usage, now);
                checked.apply(0, part, shard, position, &self.key_budget);
                return checked.decision;
            }
        }
        // The result is copied field by field. Returning it whole would force the fast path's decision out of registers
        // and into memory too, which costs a fifth of that path's time.
        let Decision { refused, limit_status, wait, shadowed } = self.take_general(owner, parts, charges);
        let limit_status = limit_status.map(|LimitStatus { limit_set, index, remaining, reset }| LimitStatus {
            limit_set,
            index,
            remaining,
            reset,
        });
        Decision { refused, limit_status, wait, shadowed }
    }

    /// Takes any claim, including one that has several parts or a new key. It checks every part before it charges any.
    #[inline(never)]
    fn take_general<'p, K: AsRef<str>>(
        &self,
        owner: Owner,
        parts: &[Part<'p, K>],
        charges: Option<&mut Charges>,
    ) -> Decision<'p> {
        let hash = |part: &Part<K>| self.hasher.hash(part.limit_set.id, part.key.as_ref());
        let hashes: SmallVec<[u64; 4]> = parts.iter().map(hash).collect();
        let mut shards: SmallVec<[usize; 4]> = hashes.iter().copied().map(shard_of).collect();
        // Shards are always locked in ascending order, so that two claims cannot deadlock.
        shards.sort_unstable();
        shards.dedup();
        let lock_of = |index: usize| shards.partition_point(|&shard| shard < shard_of(hashes[index]));
        let mut locks: SmallVec<[_; 4]> = shards.iter().map(|&shard| self.shards[shard].0.lock()).collect();
        let now = locks.iter().fold(self.clock.now(), |now, shard| now.not_before(shard.latest));

        let mut decision = Decision::default();
        let mut known = SmallVec::<[_; 4]>::new();
        let mut new = SmallVec::<[_; 2]>::new();
        for (index, part @ Part { limit_set, key, .. }) in parts.iter().enumerate() {
            let shard = &mut *locks[lock_of(index)];
            shard.latest = now.mono;
            if let Some(position) = shard.find(hashes[index], limit_set.id, key.as_ref()) {
                decision.check(index, part, &mut shard.entries[position].usage, now);
                known.push((index, position));
            } else if !limit_set.limits.is_empty() {
                let mut entry = Entry::new(limit_set.id, key.as_ref().into(), owner);
                decision.check(index, part, &mut entry.usage, now);
                new.push((index, entry));
            }
        }
        if decision.refused {
            new.clear();
        } else if !new.is_empty() && !self.key_budget.try_add(owner, new.len()) {
            // A shadow quota never refuses a claim, so without room its new keys go uncounted.
            if new.iter().any(|(index, _)| !parts[*index].limit_set.shadow) {
                return Decision::key_budget_exceeded();
            }
            new.clear();
        }

        let mut checked = CheckedClaim { decision, owner, charges, now };
        for (index, position) in known {
            checked.apply(index, &parts[index], &mut locks[lock_of(index)], position, &self.key_budget);
        }
        // New entries come last, because an insertion may evict an entry and so invalidate the positions in `known`.
        for (index, entry) in new {
            let shard = &mut *locks[lock_of(index)];
            let position = shard.insert(hashes[index], entry, &self.hasher);
            shard.mark_changed(position, now.mono);
            checked.apply(index, &parts[index], shard, position, &self.key_budget);
        }
        checked.decision
    }

    /// Adds `change` units to the `charges` that were made for one part of a claim.
    pub(super) fn amend(&self, part: &Part, owner: Owner, charges: &[Charge], change: i64) {
        let quota = part.limit_set.id;
        let hash = self.hasher.hash(quota, &part.key);
        let shard = &mut *self.lock(hash);
        let position = match shard.find(hash, quota, &part.key) {
            Some(position) => position,
            None if change < 0 => return,
            // The reservation was so small that its key has been swept, but the true cost still counts.
            None => {
                self.key_budget.add(owner, 1);
                shard.insert(hash, Entry::new(quota, part.key.clone(), owner), &self.hasher)
            }
        };
        let now = self.clock.now().not_before(shard.latest);
        shard.latest = now.mono;
        for charge in charges {
            let full_at = shard.entries[position].usage.amend(charge, change, now);
            shard.mark_changed(position, full_at);
            if let Some(logged_at) = charge.logged_at() {
                // The journal's copy of the sliding log is stale from this charge on, so that part is saved again.
                shard.saved_at = shard.saved_at.min(logged_at);
            }
        }
    }

    /// Calls `act` with the locked shard and the position of a key's entry, if the table has the key.
    fn with_entry(&self, quota: QuotaId, key: &str, act: impl FnOnce(&mut Shard, usize)) {
        let hash = self.hasher.hash(quota, key);
        let mut shard = self.lock(hash);
        if let Some(position) = shard.find(hash, quota, key) {
            act(&mut shard, position);
        }
    }

    /// Releases `cost` units that a key had in flight.
    pub(super) fn release(&self, quota: QuotaId, key: &str, cost: u32) {
        self.with_entry(quota, key, |shard, position| shard.entries[position].usage.release(cost));
    }

    /// Protects a claim's counters from eviction, now that the upstream has accepted the claim's credential.
    pub fn protect_counters(&self, claim: &Claim) {
        let owner = Owner { proven: true, ..claim.owner };
        for part in &claim.parts {
            self.with_entry(part.limit_set.id, &part.key, |shard, position| {
                shard.promote(position, owner, &self.key_budget)
            });
        }
    }

    /// Returns the quota, the key and a copy of the usage for up to `limit` of the keys that `wanted` selects.
    pub fn find(&self, wanted: impl Fn(QuotaId, &str) -> bool, limit: usize) -> Vec<(QuotaId, CompactString, Usage)> {
        let mut found = Vec::new();
        for shard in self.shards.iter() {
            let shard = shard.0.lock();
            let entries =
                shard.entries.iter().filter(|entry| wanted(entry.quota, &entry.key)).take(limit - found.len());
            found.extend(entries.map(|entry| (entry.quota, entry.key.clone(), entry.usage.clone())));
        }
        found
    }

    /// Clears the usage of the keys that `wanted` selects, apart from their units in flight.
    pub fn reset(&self, wanted: impl Fn(QuotaId, &str) -> bool + Send + Sync + 'static) {
        let wanted = Arc::new(wanted);
        self.resets.record(wanted.clone());
        for shard in self.shards.iter() {
            let shard = &mut *shard.0.lock();
            for position in 0..shard.entries.len() {
                let entry = &mut shard.entries[position];
                if wanted(entry.quota, &entry.key) {
                    entry.usage.clear();
                    entry.replaces_saved = shard.unsaved.is_some();
                    shard.mark_changed(position, shard.latest);
                }
            }
        }
    }

    /// Removes the keys whose counters are full again. One call does a bounded amount of work, and the next call
    /// resumes at the following shard.
    pub fn sweep(&self) {
        let now = self.clock.now().mono;
        let mut seen = 0;
        for _ in 0..SHARDS {
            let mut shard = self.shards[self.next_to_sweep.fetch_add(1, Relaxed) % SHARDS].0.lock();
            seen += shard.entries.len();
            shard.sweep(now, self);
            if seen >= SWEEP_BUDGET {
                break;
            }
        }
    }
}

/// A claim whose parts have all been checked, and whose decision is being applied to their entries.
struct CheckedClaim<'p, 'c> {
    decision: Decision<'p>,
    owner: Owner,
    charges: Option<&'c mut Charges>,
    now: Now,
}

impl<'p> CheckedClaim<'p, '_> {
    /// Applies the decision to the entry at `position`, which belongs to the claim's part number `index`.
    #[inline(always)]
    fn apply<K>(
        &mut self,
        index: usize,
        part: &Part<'p, K>,
        shard: &mut Shard,
        position: usize,
        key_budget: &KeyBudget,
    ) {
        let entry = &mut shard.entries[position];
        if self.decision.charges(index) {
            let full_at = self.decision.charge(part, &mut entry.usage, self.now.mono);
            if let Some(charges) = &mut self.charges {
                entry.usage.record_charges(index, &part.limit_set.limits, self.now.mono, charges);
            }
            let is_unproven = !entry.owner.proven;
            shard.mark_changed(position, full_at);
            if is_unproven {
                shard.promote(position, self.owner, key_budget);
            }
        } else if !self.decision.can_never_fit() {
            // After a limit is lowered, the wait can outlast the entry's `full_at`, and a sweep must not end it early.
            entry.keep_until(self.now.mono + self.decision.wait);
        }
    }
}
