//! Changes to the indexes that are waiting to be made, in a pile for each stretch of pages that they will touch.

use std::collections::BTreeSet;

use ahash::HashMap;

use crate::message::Seq;

/// Where a pile goes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Partition {
    Lane(i64),
    /// The fingerprints that begin with this byte.
    Aliases(i8),
}

impl Partition {
    pub fn of_alias(fingerprint: i64) -> Self {
        Self::Aliases((fingerprint >> 56) as i8)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum OpKind {
    Remove,
    /// With this urgency.
    Insert(u8),
    Alias,
}

/// One change, for one message.
#[derive(Clone, Copy)]
pub(super) struct IndexOp {
    pub kind: OpKind,
    /// The message's `ord`, or the alias.
    pub fingerprint: i64,
    pub seq: Seq,
    /// The number of the message or the ending that it could be written again from.
    pub log_seq: Seq,
}

struct PartitionBatch {
    /// Oldest first, and never none.
    ops: Vec<IndexOp>,
    /// The best urgency that the drain has been told of.
    notified_urgency: u8,
}

#[derive(Default)]
pub(super) struct PendingIndexWrites {
    partitions: HashMap<Partition, PartitionBatch>,
    by_age: BTreeSet<(Seq, Partition)>,
    count: usize,
    /// In this transaction, which may yet fail.
    taken: Vec<(Partition, Vec<IndexOp>)>,
}

impl PendingIndexWrites {
    /// How many slips there are.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The earliest stamp, and its drawer.
    pub fn oldest(&self) -> Option<(Seq, Partition)> {
        self.by_age.first().copied()
    }

    pub fn ops(&self, partition: Partition) -> &[IndexOp] {
        self.partitions.get(&partition).map_or(&[], |batch| &batch.ops)
    }

    /// Returns the size of its pile.
    pub fn add(&mut self, partition: Partition, op: IndexOp) -> usize {
        let batch = self.partitions.entry(partition).or_insert_with(|| {
            self.by_age.insert((op.log_seq, partition));
            PartitionBatch { ops: Vec::new(), notified_urgency: u8::MAX }
        });
        batch.ops.push(op);
        self.count += 1;
        batch.ops.len()
    }

    /// Whether a lane's newest message is news. It is not if one as urgent is in the same pile: the drain has heard of
    /// that, and cannot reach it without having all of them filed.
    pub fn needs_wakeup(&mut self, lane: i64, urgency: u8) -> bool {
        let Some(batch) = self.partitions.get_mut(&Partition::Lane(lane)) else { return true };
        let needs_wakeup = urgency < batch.notified_urgency;
        batch.notified_urgency = batch.notified_urgency.min(urgency);
        needs_wakeup
    }

    pub fn take(&mut self, partition: Partition) -> Vec<IndexOp> {
        let Some(PartitionBatch { ops, .. }) = self.partitions.remove(&partition) else { return Vec::new() };
        self.by_age.remove(&(ops[0].log_seq, partition));
        self.count -= ops.len();
        self.taken.push((partition, ops.clone()));
        ops
    }

    pub fn has_taken(&self) -> bool {
        !self.taken.is_empty()
    }

    pub fn commit(&mut self) {
        self.taken.clear();
    }

    /// Puts back what the transaction took, and drops what it added, which is all that is stamped after `last`.
    pub fn roll_back(&mut self, last: Seq) {
        let Self { partitions, taken, .. } = std::mem::take(self);
        for (partition, ops) in
            taken.into_iter().chain(partitions.into_iter().map(|(partition, batch)| (partition, batch.ops)))
        {
            ops.into_iter().filter(|op| op.log_seq <= last).for_each(|op| _ = self.add(partition, op));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_transaction_leaves_the_piles_as_they_were() {
        let (mut pending, [a, b, c]) = (PendingIndexWrites::default(), [1, 2, 3].map(Partition::Lane));
        let op = |seq| IndexOp { kind: OpKind::Insert(3), fingerprint: 0, seq, log_seq: seq };
        [(a, 1), (b, 2), (a, 3)].into_iter().for_each(|(partition, seq)| _ = pending.add(partition, op(seq)));
        pending.commit();

        pending.add(a, op(4));
        pending.take(a);
        [(a, 5), (b, 6), (c, 7)].into_iter().for_each(|(partition, seq)| _ = pending.add(partition, op(seq)));
        pending.roll_back(3);
        let seqs = |partition| pending.ops(partition).iter().map(|op| op.seq).collect::<Vec<_>>();
        assert_eq!([a, b, c].map(seqs), [vec![1, 3], vec![2], vec![]]);
        assert!(pending.count() == 3 && pending.oldest() == Some((1, a)));
    }
}
