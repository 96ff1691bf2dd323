//! Keeping a scope for a request that other nodes keep beating to it.
//!
//! A node that frees a place takes it again before another can ask. And a request that is dear, or needs two scopes,
//! finds cheaper ones always there first. So after a while its node has the store refuse the others until it is back.

use paceline_core::schedule::StoreSays;
use paceline_core::time::{Mono, Span};

/// Nobody knows when a place on another node will free, or when a node will come for what is kept for it.
pub(super) const ASK_EVERY: Span = Span::millis(20);
/// How long a request puts up with being kept waiting by the store.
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
    /// For each part, the longest that it has had no room for, if it has ever had none.
    longest_waits: Vec<Option<Span>>,
}

impl Rebuffs {
    pub fn until(deadline: Mono) -> Self {
        Self { deadline, first_at: None, longest_waits: Vec::new() }
    }

    /// Adds to `words` what is `kept` for other nodes. Returns the parts to keep for this one, and until when.
    pub(super) fn note(
        &mut self,
        words: &mut [StoreSays],
        kept: impl Iterator<Item = Option<Mono>>,
        one_turn: impl Fn(usize) -> Span,
        now: Mono,
    ) -> Vec<(usize, Mono)> {
        self.longest_waits.resize(words.len(), None);
        for (longest, word) in self.longest_waits.iter_mut().zip(&*words) {
            *longest = word.is_taken.then(|| word.ask_at - now).max(*longest);
        }
        let (first_at, mut insists) = (*self.first_at.get_or_insert(now), true);
        for (word, ask_at) in words.iter_mut().zip(kept).filter_map(|(word, kept)| Some((word, kept?))) {
            (word.is_taken, word.ask_at) = (true, word.ask_at.max(ask_at));
            // Two nodes that each kept what the other needs would wait for ever.
            insists = false;
        }
        let opens_at = |word: &StoreSays| word.ask_at.max(word.paused_until).max(now);
        let back_at = words.iter().map(opens_at).fold(now, Mono::max);
        insists &= back_at - first_at >= PATIENCE && back_at <= self.deadline;
        // A scope that has room stands idle for about one turn at most, and no longer than it has held this request up.
        let is_worth_it = |&part: &usize| {
            let idle = back_at - opens_at(&words[part]);
            self.longest_waits[part].is_some_and(|longest| idle <= longest.min(one_turn(part)) + GRACE)
        };
        let parts = (0..words.len()).filter(|_| insists).filter(is_worth_it);
        parts.map(|part| (part, back_at + GRACE)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Mono = Mono(1_000_000_000);

    /// The parts that are kept after a refusal `at` so many milliseconds, with each part's wait. Turns are 17 s apart.
    fn kept(rebuffs: &mut Rebuffs, at: u64, waits: [u64; 2]) -> Vec<usize> {
        let now = START + Span::millis(at);
        let mut words =
            waits.map(|wait| StoreSays { is_taken: wait > 0, ask_at: now + Span::millis(wait), paused_until: Mono(0) });
        rebuffs.note(&mut words, [None; 2].into_iter(), |_| Span::secs(17), now).iter().map(|kept| kept.0).collect()
    }

    fn rebuffs() -> Rebuffs {
        Rebuffs::until(START + Span::secs(30))
    }

    #[test]
    fn a_long_wait_is_kept_at_once_if_the_request_outlasts_it() {
        assert_eq!(kept(&mut rebuffs(), 0, [0, 20_000]), [1]);
        assert!(kept(&mut rebuffs(), 0, [0, 40_000]).is_empty() && kept(&mut rebuffs(), 0, [0, 100]).is_empty());
    }

    #[test]
    fn a_quick_scope_is_not_kept_through_the_wait_for_a_slow_one() {
        let mut rebuffs = rebuffs();
        assert_eq!(kept(&mut rebuffs, 0, [200, 6_000]), [1]);
        assert_eq!(kept(&mut rebuffs, 6_000, [200, 0]), [0, 1]);
    }

    #[test]
    fn two_scopes_that_are_free_in_turns_are_both_kept() {
        let mut rebuffs = rebuffs();
        assert_eq!(kept(&mut rebuffs, 0, [500, 1_500]), [1]);
        assert_eq!(kept(&mut rebuffs, 1_500, [1_000, 0]), [0, 1]);
    }
}
