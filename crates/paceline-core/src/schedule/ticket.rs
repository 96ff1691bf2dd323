//! The order in which requests get their turns.
//!
//! The order is strict priority, and first in, first out within one priority. A ticket packs both into one integer, so
//! that the lower of two tickets always goes first.

/// Whether a request comes straight from a waiting caller or from the message queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// The request's caller is waiting for the response.
    Direct,
    /// The request is a queued message, and it competes with direct requests by urgency.
    Queued,
    /// The request is a queued message, and it goes behind every direct request whatever its urgency.
    QueuedBehindDirect,
}

/// A position in line, ordered by rank and then by arrival. A request keeps its ticket through its retries.
///
/// From the highest bit down, a ticket holds the rank, the arrival number, and a bit that marks a queued message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

const URGENCIES: u8 = 8;
const RANK_SHIFT: u32 = 59;
const BELOW_RANK: u64 = (1 << RANK_SHIFT) - 1;

impl Ticket {
    /// The number of ranks: one for promoted requests, one for each urgency, and one for each urgency of the class
    /// [`Class::QueuedBehindDirect`].
    pub(super) const RANKS: usize = 1 + 2 * URGENCIES as usize;

    /// The lowest possible ticket, for use as the start of a range.
    pub(super) const FIRST: Self = Self(0);

    /// Creates the ticket of a direct request. `urgency` is 0 to 7, and `arrival` is the request's sequence number.
    pub fn new(urgency: u8, arrival: u64) -> Self {
        Self::in_class(Class::Direct, urgency, arrival)
    }

    pub(super) fn in_class(class: Class, urgency: u8, arrival: u64) -> Self {
        let first_rank = if class == Class::QueuedBehindDirect { 1 + URGENCIES } else { 1 };
        let rank = u64::from(first_rank + urgency.min(URGENCIES - 1));
        let arrival_bits = (arrival << 1) & BELOW_RANK;
        let queued_bit = u64::from(class != Class::Direct);
        Self(rank << RANK_SHIFT | arrival_bits | queued_bit)
    }

    pub(super) fn rank(self) -> usize {
        (self.0 >> RANK_SHIFT) as usize
    }

    pub(super) fn is_queued(self) -> bool {
        self.0 & 1 == 1
    }

    /// Returns the same request's ticket at rank 0, which is ahead of every ticket that is not promoted.
    pub(super) fn promoted(self) -> Self {
        Self(self.0 & BELOW_RANK)
    }

    pub(super) fn is_promoted(self) -> bool {
        self.rank() == 0
    }
}
