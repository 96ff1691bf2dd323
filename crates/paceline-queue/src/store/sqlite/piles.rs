//! Changes to the indexes that are waiting to be made, in a pile for each stretch of pages that they will touch.

use std::collections::BTreeSet;

use ahash::HashMap;

use crate::message::Seq;

/// Where a pile goes.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Drawer {
    Lane(i64),
    /// The fingerprints that begin with this byte.
    Aliases(i8),
}

impl Drawer {
    pub fn of_alias(fingerprint: i64) -> Self {
        Self::Aliases((fingerprint >> 56) as i8)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Errand {
    Leave,
    /// With this urgency.
    Join(u8),
    Alias,
}

/// One change, for one message.
#[derive(Clone, Copy)]
pub(super) struct Slip {
    pub errand: Errand,
    /// The message's `ord`, or the alias.
    pub fingerprint: i64,
    pub seq: Seq,
    /// The number of the message or the ending that it could be written again from.
    pub stamp: Seq,
}

struct Pile {
    /// Oldest first, and never none.
    slips: Vec<Slip>,
    /// The best urgency that the drain has been told of.
    told: u8,
}

#[derive(Default)]
pub(super) struct Piles {
    piles: HashMap<Drawer, Pile>,
    by_age: BTreeSet<(Seq, Drawer)>,
    count: usize,
    /// In this transaction, which may yet fail.
    taken: Vec<(Drawer, Vec<Slip>)>,
}

impl Piles {
    /// How many slips there are.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The earliest stamp, and its drawer.
    pub fn oldest(&self) -> Option<(Seq, Drawer)> {
        self.by_age.first().copied()
    }

    pub fn slips(&self, drawer: Drawer) -> &[Slip] {
        self.piles.get(&drawer).map_or(&[], |pile| &pile.slips)
    }

    /// Returns the size of its pile.
    pub fn add(&mut self, drawer: Drawer, slip: Slip) -> usize {
        let pile = self.piles.entry(drawer).or_insert_with(|| {
            self.by_age.insert((slip.stamp, drawer));
            Pile { slips: Vec::new(), told: u8::MAX }
        });
        pile.slips.push(slip);
        self.count += 1;
        pile.slips.len()
    }

    /// Whether a lane's newest message is news. It is not if one as urgent is in the same pile: the drain has heard of
    /// that, and cannot reach it without having all of them filed.
    pub fn is_news(&mut self, lane: i64, urgency: u8) -> bool {
        let Some(pile) = self.piles.get_mut(&Drawer::Lane(lane)) else { return true };
        let is_news = urgency < pile.told;
        pile.told = pile.told.min(urgency);
        is_news
    }

    pub fn take(&mut self, drawer: Drawer) -> Vec<Slip> {
        let Some(Pile { slips, .. }) = self.piles.remove(&drawer) else { return Vec::new() };
        self.by_age.remove(&(slips[0].stamp, drawer));
        self.count -= slips.len();
        self.taken.push((drawer, slips.clone()));
        slips
    }

    pub fn has_taken(&self) -> bool {
        !self.taken.is_empty()
    }

    pub fn commit(&mut self) {
        self.taken.clear();
    }

    /// Puts back what the transaction took, and drops what it added, which is all that is stamped after `last`.
    pub fn roll_back(&mut self, last: Seq) {
        let Self { piles, taken, .. } = std::mem::take(self);
        for (drawer, slips) in taken.into_iter().chain(piles.into_iter().map(|(drawer, pile)| (drawer, pile.slips))) {
            slips.into_iter().filter(|slip| slip.stamp <= last).for_each(|slip| _ = self.add(drawer, slip));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_transaction_leaves_the_piles_as_they_were() {
        let (mut piles, [a, b, c]) = (Piles::default(), [1, 2, 3].map(Drawer::Lane));
        let slip = |seq| Slip { errand: Errand::Join(3), fingerprint: 0, seq, stamp: seq };
        [(a, 1), (b, 2), (a, 3)].into_iter().for_each(|(drawer, seq)| _ = piles.add(drawer, slip(seq)));
        piles.commit();

        piles.add(a, slip(4));
        piles.take(a);
        [(a, 5), (b, 6), (c, 7)].into_iter().for_each(|(drawer, seq)| _ = piles.add(drawer, slip(seq)));
        piles.roll_back(3);
        let seqs = |drawer| piles.slips(drawer).iter().map(|slip| slip.seq).collect::<Vec<_>>();
        assert_eq!([a, b, c].map(seqs), [vec![1, 3], vec![2], vec![]]);
        assert!(piles.count() == 3 && piles.oldest() == Some((1, a)));
    }
}
