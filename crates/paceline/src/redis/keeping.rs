//! Keeping a scope for a request that other nodes keep beating to it.
//!
//! A node that frees a place takes it again before another can ask. And a request that is dear, or needs two scopes,
//! finds cheaper ones always there first. So after a while its node has the store refuse the others until it is back.

use paceline_core::schedule::StoreSays;
use paceline_core::time::{Mono, Span};

/// Nobody knows when a place on another node will free, or when a node will come for what is kept for it.
pub(super) const ASK_EVERY: Span = Span::millis(20);
/// How long a request puts up with being refused.
const PATIENCE: Span = Span::millis(250);
/// How late it may be for what is kept. It is all that the others lose if its caller hangs up.
const GRACE: Span = Span::millis(250);

/// The node that a scope is kept for, and until when.
#[derive(Clone, Copy, Default)]
pub(super) struct Kept(pub u64, pub Mono);

impl Kept {
    /// When `node` should ask again, if it is kept for another.
    pub fn against(self, node: u64, now: Mono) -> Option<Mono> {
        let Self(keeper, until) = self;
        (keeper != node && until > now).then(|| (until - GRACE).max(now + ASK_EVERY))
    }
}

/// The store's refusals of one request.
pub(crate) struct Rebuffs {
    deadline: Mono,
    first_at: Option<Mono>,
    /// The parts that had no room the last time.
    taken: Vec<usize>,
}

impl Rebuffs {
    pub fn until(deadline: Mono) -> Self {
        Self { deadline, first_at: None, taken: Vec::new() }
    }

    /// Adds to `words` what is `kept` for other nodes. Returns the parts to keep for this one, and until when.
    pub(super) fn note(
        &mut self,
        words: &mut [StoreSays],
        kept: impl Iterator<Item = Option<Mono>>,
        one_turn: impl Fn(usize) -> Span,
        now: Mono,
    ) -> Vec<(usize, Mono)> {
        let taken_before =
            std::mem::replace(&mut self.taken, (0..words.len()).filter(|&p| words[p].is_taken).collect());
        let mut insists = now - *self.first_at.get_or_insert(now) >= PATIENCE;
        for (word, ask_at) in words.iter_mut().zip(kept).filter_map(|(word, kept)| Some((word, kept?))) {
            (word.is_taken, word.ask_at) = (true, word.ask_at.max(ask_at));
            // Two nodes that each kept what the other needs would wait for ever.
            insists = false;
        }
        let back_at = words.iter().map(|word| word.ask_at.max(word.paused_until)).fold(now, Mono::max);
        // A scope is not kept for a wait that would cost it more than about one turn.
        let is_worth_it = |part: &usize| {
            (self.taken.contains(part) || taken_before.contains(part)) && back_at - now <= one_turn(*part) + GRACE
        };
        let parts = (0..words.len()).filter(|_| insists && back_at <= self.deadline).filter(is_worth_it);
        parts.map(|part| (part, back_at + GRACE)).collect()
    }
}
