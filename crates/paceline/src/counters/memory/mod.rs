//! Counters in memory: a sharded table with one entry for all of a key's limits.

mod room;
mod saving;
mod shard;

use std::hash::{BuildHasher, Hasher};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use paceline_core::claim::{Claim, Owner, QuotaId};
use paceline_core::decision::Decision;
use paceline_core::limit::Usage;
use paceline_core::time::Now;
use parking_lot::{Mutex, MutexGuard};
use room::Room;
pub use saving::Saved;
use shard::{Entry, Shard};
use smallvec::SmallVec;

use crate::Clock;

/// Enough that growing, sweeping or saving one shard of five million keys holds its lock for about a millisecond.
pub const SHARDS: usize = 256;

/// How many keys one [`Memory::sweep`] looks at.
const SWEEP_BUDGET: usize = 400_000;

/// The table.
pub struct Memory {
    shards: Box<[Padded; SHARDS]>,
    hasher: KeyHasher,
    room: Room,
    clock: Clock,
    next_to_sweep: AtomicUsize,
}

/// Keeps two shards' locks off one cache line.
#[derive(Default)]
#[repr(align(128))]
struct Padded(Mutex<Shard>);

/// Seeded at random, because callers choose the keys.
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

/// From the middle of the hash: the table inside the shard uses both of its ends.
#[inline]
fn shard_of(hash: u64) -> usize {
    (hash >> 40) as usize % SHARDS
}

/// Where one part of a claim is counted.
#[derive(Default)]
struct Lookup {
    hash: u64,
    /// Its shard's place among those that are locked.
    lock: usize,
    entry: Option<usize>,
}

impl Memory {
    pub(super) fn new(max_keys: usize, clock: Clock) -> Self {
        let shards = Box::new(std::array::from_fn(|_| Padded::default()));
        Self { shards, hasher: KeyHasher::default(), room: Room::new(max_keys), clock, next_to_sweep: 0.into() }
    }

    /// The clock that it counts by.
    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    /// How many keys it holds.
    pub fn keys(&self) -> usize {
        self.shards.iter().map(|shard| shard.0.lock().entries.len()).sum()
    }

    /// Changes the bound on keys. Those that it already holds stay.
    pub fn set_max_keys(&self, max_keys: usize) {
        self.room.set_max(max_keys);
    }

    #[inline]
    fn lock(&self, hash: u64) -> MutexGuard<'_, Shard> {
        self.shards[shard_of(hash)].0.lock()
    }

    #[inline]
    pub(super) fn take<'p>(&self, claim: &Claim<'p>) -> Decision<'p> {
        let [part] = &*claim.parts else { return self.take_several(claim) };
        let hash = self.hasher.hash(part.allowance.id, &part.key);
        let now = self.clock.now();
        self.decide(claim, &mut [Lookup { hash, ..Lookup::default() }], &mut [self.lock(hash)], now)
    }

    fn take_several<'p>(&self, claim: &Claim<'p>) -> Decision<'p> {
        let hashes: SmallVec<[u64; 4]> = claim.parts.iter().map(|p| self.hasher.hash(p.allowance.id, &p.key)).collect();
        let mut shards: SmallVec<[usize; 4]> = hashes.iter().copied().map(shard_of).collect();
        // Always in one order, so that two claims cannot deadlock.
        shards.sort_unstable();
        shards.dedup();
        let lookup = |&hash: &u64| Lookup { hash, lock: shards.partition_point(|&s| s < shard_of(hash)), entry: None };
        let mut lookups: SmallVec<[Lookup; 4]> = hashes.iter().map(lookup).collect();
        let now = self.clock.now();
        let mut locks: SmallVec<[_; 4]> = shards.iter().map(|&shard| self.shards[shard].0.lock()).collect();
        self.decide(claim, &mut lookups, &mut locks, now)
    }

    /// Inlined, so that for the usual claim of one part the loops compile away.
    #[inline(always)]
    fn decide<'p>(
        &self,
        claim: &Claim<'p>,
        lookups: &mut [Lookup],
        locks: &mut [MutexGuard<Shard>],
        now: Now,
    ) -> Decision<'p> {
        let now = locks.iter().fold(now, |now, shard| now.not_before(shard.latest));
        let (mut decision, mut new_keys) = (Decision::default(), 0);
        for (index, (lookup, part)) in lookups.iter_mut().zip(&claim.parts).enumerate() {
            let shard = &mut *locks[lookup.lock];
            shard.latest = now.mono;
            lookup.entry = shard.find(lookup.hash, part.allowance.id, &part.key);
            match lookup.entry {
                Some(entry) => decision.check(index, part.allowance, &mut shard.entries[entry].usage, claim.cost, now),
                None if part.allowance.limits.is_empty() => {}
                None => {
                    new_keys += 1;
                    check_unused(&mut decision, index, claim, now);
                }
            }
        }

        for (index, (lookup, part)) in lookups.iter().zip(&claim.parts).enumerate() {
            match lookup.entry {
                // After a limit is lowered, the wait outlasts the time at which the key was to be whole.
                Some(entry) if decision.refused => {
                    locks[lookup.lock].entries[entry].keep_until(now.mono + decision.wait)
                }
                _ if decision.refused => {}
                _ if index == 0 && new_keys > 0 && !self.room.take(claim.owner, new_keys) => {
                    return Decision::no_room();
                }
                Some(entry) if decision.charges(index) => {
                    let shard = &mut *locks[lookup.lock];
                    let whole_at =
                        decision.charge(part.allowance, &mut shard.entries[entry].usage, claim.cost, now.mono);
                    shard.changed(entry, whole_at);
                    shard.adopt(entry, claim.owner, &self.room);
                }
                _ => {}
            }
        }
        if new_keys > 0 && !decision.refused {
            self.add_keys(&mut decision, claim, lookups, locks, now);
        }
        decision
    }

    /// Comes last, because adding an entry may evict one that a lookup points at.
    #[inline(never)]
    fn add_keys<'p>(
        &self,
        decision: &mut Decision<'p>,
        claim: &Claim<'p>,
        lookups: &[Lookup],
        locks: &mut [MutexGuard<Shard>],
        now: Now,
    ) {
        for (index, (lookup, part)) in lookups.iter().zip(&claim.parts).enumerate() {
            if lookup.entry.is_some() || part.allowance.limits.is_empty() {
                continue;
            }
            let mut entry = Entry::new(part.allowance.id, part.key.clone(), claim.owner);
            entry.usage.advance(&part.allowance.limits, now);
            let cost = if decision.charges(index) { claim.cost } else { 0 };
            let whole_at = decision.charge(part.allowance, &mut entry.usage, cost, now.mono);
            let shard = &mut *locks[lookup.lock];
            let entry = shard.insert(lookup.hash, entry, &self.hasher);
            shard.changed(entry, whole_at);
        }
    }

    fn with_entry(&self, quota: QuotaId, key: &str, act: impl FnOnce(&mut Shard, usize)) {
        let hash = self.hasher.hash(quota, key);
        let mut shard = self.lock(hash);
        if let Some(entry) = shard.find(hash, quota, key) {
            act(&mut shard, entry);
        }
    }

    pub(super) fn release(&self, quota: QuotaId, key: &str, cost: u32) {
        self.with_entry(quota, key, |shard, entry| shard.entries[entry].usage.release(cost));
    }

    /// Moves a claim's counters out of reach of eviction, now that its credential has proved good.
    pub fn vouch(&self, claim: &Claim) {
        let owner = Owner { proven: true, ..claim.owner };
        for part in &claim.parts {
            self.with_entry(part.allowance.id, &part.key, |shard, entry| shard.adopt(entry, owner, &self.room));
        }
    }

    /// Drops the keys that are whole again, from as many shards as one short run allows.
    pub fn sweep(&self) {
        let (now, mut seen) = (self.clock.now().mono, 0);
        for _ in 0..SHARDS {
            let mut shard = self.shards[self.next_to_sweep.fetch_add(1, Relaxed) % SHARDS].0.lock();
            seen += shard.entries.len();
            shard.sweep(now, &self.hasher, &self.room);
            if seen >= SWEEP_BUDGET {
                break;
            }
        }
    }
}

/// A key with no entry refuses only a cost that can never fit.
#[inline(never)]
fn check_unused<'p>(decision: &mut Decision<'p>, index: usize, claim: &Claim<'p>, now: Now) {
    let allowance = claim.parts[index].allowance;
    if allowance.limits.iter().any(|limit| limit.burst() < claim.cost) {
        decision.check(index, allowance, &mut Usage::default(), claim.cost, now);
    }
}
