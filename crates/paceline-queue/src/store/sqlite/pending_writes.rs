//! The buffer of deferred index writes, with a batch for each partition of the indexes.
//!
//! `index_flush` decides when the writes are applied. The buffer is transactional: after a rollback, it holds the
//! writes that it held when the transaction began.

use std::collections::BTreeSet;

use ahash::HashMap;

use crate::message::Seq;

/// A range of an index whose entries lie on neighbouring pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Partition {
    /// One lane's entries in the lane index.
    Lane(i64),
    /// The aliases whose fingerprints begin with this byte.
    Aliases(i8),
}

impl Partition {
    pub fn of_alias(fingerprint: i64) -> Self {
        Self::Aliases((fingerprint >> 56) as i8)
    }
}

/// What an [`IndexOp`] does.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum OpKind {
    /// Removes a message from the lane index.
    Remove,
    /// Inserts a message into the lane index, with this urgency.
    Insert(u8),
    /// Inserts an alias.
    Alias,
}

/// One deferred write to an index, for one message.
#[derive(Clone, Copy)]
pub(super) struct IndexOp {
    pub kind: OpKind,
    /// The message's `ord`, or the fingerprint of its alias.
    pub fingerprint: i64,
    pub seq: Seq,
    /// The sequence number of the message, or of the row of `endings`, from which recovery could rebuild this write.
    pub log_seq: Seq,
}

struct PartitionBatch {
    /// The writes, oldest first. There is always at least one.
    ops: Vec<IndexOp>,
    /// The highest urgency that the drain has been notified of for this batch.
    notified_urgency: u8,
}

#[derive(Default)]
pub(super) struct PendingIndexWrites {
    partitions: HashMap<Partition, PartitionBatch>,
    /// Each partition, after the `log_seq` of its oldest write.
    by_age: BTreeSet<(Seq, Partition)>,
    count: usize,
    /// The batches that the open transaction has flushed, which a rollback must put back.
    taken: Vec<(Partition, Vec<IndexOp>)>,
}

impl PendingIndexWrites {
    /// Returns the number of pending writes.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Returns the `log_seq` and the partition of the oldest write.
    pub fn oldest(&self) -> Option<(Seq, Partition)> {
        self.by_age.first().copied()
    }

    /// Returns the sequence number up to which the indexes are complete, or `None` if no write is pending.
    pub fn flushed_through(&self) -> Option<Seq> {
        self.oldest().map(|(log_seq, _)| log_seq - 1)
    }

    pub fn ops(&self, partition: Partition) -> &[IndexOp] {
        self.partitions.get(&partition).map_or(&[], |batch| &batch.ops)
    }

    /// Adds a write. Returns the size of the partition's batch.
    pub fn add(&mut self, partition: Partition, op: IndexOp) -> usize {
        let batch = self.partitions.entry(partition).or_insert_with(|| {
            self.by_age.insert((op.log_seq, partition));
            PartitionBatch { ops: Vec::new(), notified_urgency: u8::MAX }
        });
        batch.ops.push(op);
        self.count += 1;
        batch.ops.len()
    }

    /// Returns whether the drain must be woken for a lane's newest message. No wakeup is needed if the same batch holds
    /// a message that is at least as urgent: the drain has been notified of that message, and cannot reach it without
    /// flushing the whole batch.
    pub fn needs_wakeup(&mut self, lane: i64, urgency: u8) -> bool {
        let Some(batch) = self.partitions.get_mut(&Partition::Lane(lane)) else { return true };
        let needs_wakeup = urgency < batch.notified_urgency;
        batch.notified_urgency = batch.notified_urgency.min(urgency);
        needs_wakeup
    }

    /// Removes a partition's writes, for the caller to apply.
    pub fn take(&mut self, partition: Partition) -> Vec<IndexOp> {
        let Some(PartitionBatch { ops, .. }) = self.partitions.remove(&partition) else { return Vec::new() };
        self.by_age.remove(&(ops[0].log_seq, partition));
        self.count -= ops.len();
        self.taken.push((partition, ops.clone()));
        ops
    }

    /// Returns whether the open transaction has flushed anything.
    pub fn has_taken(&self) -> bool {
        !self.taken.is_empty()
    }

    pub fn commit(&mut self) {
        self.taken.clear();
    }

    /// Puts back the writes that the transaction took, and drops the writes that it added. `last_seq` is the latest
    /// sequence number from before the transaction.
    pub fn roll_back(&mut self, last_seq: Seq) {
        let Self { partitions, taken, .. } = std::mem::take(self);
        let untaken = partitions.into_iter().map(|(partition, batch)| (partition, batch.ops));
        for (partition, ops) in taken.into_iter().chain(untaken) {
            for op in ops {
                if op.log_seq <= last_seq {
                    self.add(partition, op);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_transaction_leaves_the_pending_writes_as_they_were() {
        let mut pending = PendingIndexWrites::default();
        let [a, b, c] = [1, 2, 3].map(Partition::Lane);
        let op = |seq| IndexOp { kind: OpKind::Insert(3), fingerprint: 0, seq, log_seq: seq };
        pending.add(a, op(1));
        pending.add(b, op(2));
        pending.add(a, op(3));
        pending.commit();

        pending.add(a, op(4));
        pending.take(a);
        pending.add(a, op(5));
        pending.add(b, op(6));
        pending.add(c, op(7));
        pending.roll_back(3);

        let seqs = |partition| pending.ops(partition).iter().map(|op| op.seq).collect::<Vec<_>>();
        assert_eq!(seqs(a), [1, 3]);
        assert_eq!(seqs(b), [2]);
        assert!(seqs(c).is_empty());
        assert_eq!(pending.count(), 3);
        assert_eq!(pending.oldest(), Some((1, a)));
    }
}
