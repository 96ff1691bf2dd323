//! The order in which requests get their turns.

/// Whether a request's caller is waiting for it, or it comes from a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Its caller is waiting.
    Direct,
    /// It is queued, and its urgency is compared with that of direct requests.
    Queued,
    /// It is queued, and goes behind every direct request, however urgent it is.
    QueuedBehindDirect,
}

/// A place in line: by rank, then by arrival. A request keeps its ticket through its retries.
///
/// From the highest bit down, it holds the rank, the number of the arrival, and whether the request is queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ticket(u64);

const URGENCIES: u8 = 8;
const RANK_SHIFT: u32 = 59;
const BELOW_RANK: u64 = (1 << RANK_SHIFT) - 1;

impl Ticket {
    /// One rank for promoted requests, one for each urgency, and one for each urgency behind direct requests.
    pub(super) const RANKS: usize = 1 + 2 * URGENCIES as usize;

    /// No ticket comes before this one.
    pub(super) const FIRST: Self = Self(0);

    /// The ticket of the `arrival`th request, which is direct, and whose urgency is 0 to 7.
    pub fn new(urgency: u8, arrival: u64) -> Self {
        Self::in_class(Class::Direct, urgency, arrival)
    }

    pub(super) fn in_class(class: Class, urgency: u8, arrival: u64) -> Self {
        let first_rank = if class == Class::QueuedBehindDirect { 1 + URGENCIES } else { 1 };
        let rank = u64::from(first_rank + urgency.min(URGENCIES - 1));
        Self(rank << RANK_SHIFT | (arrival << 1) & BELOW_RANK | u64::from(class != Class::Direct))
    }

    pub(super) fn rank(self) -> usize {
        (self.0 >> RANK_SHIFT) as usize
    }

    pub(super) fn is_queued(self) -> bool {
        self.0 & 1 == 1
    }

    /// The same request, ahead of all that are not promoted.
    pub(super) fn promoted(self) -> Self {
        Self(self.0 & BELOW_RANK)
    }
}
