//! Keeping a scope for a request that other nodes keep beating to it.
//!
//! A node that frees a place takes it again before another can ask. And a request that is dear, or needs two scopes,
//! finds cheaper ones always there first. So after a while its node has the store refuse the others until it is back.
//! Of several such requests the oldest wins, or the node nearest to the store always would.

use std::sync::Arc;

use paceline_core::schedule::StoreSays;
use paceline_core::time::{Mono, Now, Span, Wall};

use super::StoreState;
use super::inbox::Job;
use super::names::Scope;

/// Nobody knows when a place on another node will free, or when a node will come for what is kept for it.
pub(super) const RETRY_EVERY: Span = Span::millis(20);
/// How long a request puts up with being kept waiting by the store.
const STARVATION_THRESHOLD: Span = Span::millis(250);
/// How late it may be for what is kept, and how soon the others notice if its caller hangs up.
const GRACE: Span = Span::millis(250);

/// Has other nodes refused until then, or until this one has had a turn.
#[derive(Clone, Copy)]
pub(super) struct HoldRequest {
    /// `None` lets the scope go.
    pub until: Option<Mono>,
    /// When the store first refused the request, by its own clock. The oldest request has the scope kept.
    pub since: Wall,
    /// Tells the store when the limits have been raised.
    pub unit_turn: Span,
}

/// A [`Keep`] as the store has it.
#[derive(Clone, Copy, Default)]
pub(super) struct StoredHold {
    pub holder: u64,
    pub until: Mono,
    pub since: Wall,
}

impl StoredHold {
    /// Itself, if it keeps `node` out.
    pub fn blocking(self, node: u64, now: Mono) -> Option<Self> {
        (self.holder != node && self.until > now).then_some(self)
    }

    fn ask_at(self, now: Mono) -> Mono {
        (self.until - GRACE).clamp(now + RETRY_EVERY, now + GRACE)
    }
}

/// Lets a scope go when its request ends, whether served or not.
struct HoldGuard(Arc<StoreState>, Scope, Wall);

impl Drop for HoldGuard {
    fn drop(&mut self) {
        let Self(state, scope, since) = self;
        state.inbox.submit(Job::Hold(scope.clone(), HoldRequest { until: None, since: *since, unit_turn: Span::ZERO }));
    }
}

/// The store's refusals of one request.
pub(crate) struct Denials {
    deadline: Mono,
    first_at: Option<Now>,
    /// For each part, the longest that it has had no room for, if it has ever had none.
    longest_waits: Vec<Option<Span>>,
    holds: Vec<HoldGuard>,
}

impl Denials {
    pub fn until(deadline: Mono) -> Self {
        Self { deadline, first_at: None, longest_waits: Vec::new(), holds: Vec::new() }
    }

    /// Keeps a scope that [`Self::note`] has named.
    pub(super) fn hold(&mut self, state: &Arc<StoreState>, scope: &Scope, until: Mono, unit_turn: Span) {
        let since = self.first_at.unwrap_or_default().wall;
        state.inbox.submit(Job::Hold(scope.clone(), HoldRequest { until: Some(until), since, unit_turn }));
        if self.holds.iter().all(|HoldGuard(_, held, _)| held != scope) {
            self.holds.push(HoldGuard(state.clone(), scope.clone(), since));
        }
    }

    /// Adds to `words` what is `kept` for other nodes. Returns the parts to keep for this one, and until when.
    /// The wall time of `at` is the store's.
    pub(super) fn note(
        &mut self,
        verdicts: &mut [StoreSays],
        hold: impl Iterator<Item = Option<StoredHold>>,
        one_turn: impl Fn(usize) -> Span,
        at: Now,
    ) -> Vec<(usize, Mono)> {
        let (first_at, now, mut should_hold) = (*self.first_at.get_or_insert(at), at.mono, true);
        self.longest_waits.resize(verdicts.len(), None);
        for ((verdict, hold), longest) in verdicts.iter_mut().zip(hold).zip(&mut self.longest_waits) {
            verdict.is_taken |= hold.is_some();
            *longest = verdict.is_taken.then(|| verdict.ask_at - now).max(*longest);
            if let Some(hold) = hold {
                // The younger gives way, or two nodes that each kept what the other needs would wait for ever.
                let is_older = first_at.wall < hold.since;
                verdict.ask_at = verdict.ask_at.max(if is_older { now + RETRY_EVERY } else { hold.ask_at(now) });
                should_hold &= is_older;
            }
        }
        let opens_at = |verdict: &StoreSays| verdict.ask_at.max(verdict.paused_until).max(now);
        let retry_at = verdicts.iter().map(opens_at).fold(now, Mono::max);
        should_hold &= retry_at - first_at.mono >= STARVATION_THRESHOLD && retry_at <= self.deadline;
        // A scope that has room stands idle for about one turn at most, and no longer than it has held this request up.
        let is_worth_it = |&part: &usize| {
            let idle = retry_at - opens_at(&verdicts[part]);
            self.longest_waits[part].is_some_and(|longest| idle <= longest.min(one_turn(part)) + GRACE)
        };
        let parts = (0..verdicts.len()).filter(|_| should_hold).filter(is_worth_it);
        parts.map(|part| (part, retry_at + GRACE)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Mono = Mono(1_000_000_000);

    /// The parts that are kept after a refusal `at` so many milliseconds, with each part's wait. Turns are 17 s apart.
    fn hold(denials: &mut Denials, at: u64, waits: [u64; 2]) -> Vec<usize> {
        let now = START + Span::millis(at);
        let mut verdicts =
            waits.map(|wait| StoreSays { is_taken: wait > 0, ask_at: now + Span::millis(wait), paused_until: Mono(0) });
        let at = Now { mono: now, wall: Wall(now.0) };
        denials.note(&mut verdicts, [None; 2].into_iter(), |_| Span::secs(17), at).iter().map(|hold| hold.0).collect()
    }

    fn denials() -> Denials {
        Denials::until(START + Span::secs(30))
    }

    #[test]
    fn a_long_wait_is_kept_at_once_if_the_request_outlasts_it() {
        assert_eq!(hold(&mut denials(), 0, [0, 20_000]), [1]);
        assert!(hold(&mut denials(), 0, [0, 40_000]).is_empty() && hold(&mut denials(), 0, [0, 100]).is_empty());
    }

    #[test]
    fn a_quick_scope_is_not_kept_through_the_wait_for_a_slow_one() {
        let mut denials = denials();
        assert_eq!(hold(&mut denials, 0, [200, 6_000]), [1]);
        assert_eq!(hold(&mut denials, 6_000, [200, 0]), [0, 1]);
    }

    #[test]
    fn two_scopes_that_are_free_in_turns_are_both_kept() {
        let mut denials = denials();
        assert_eq!(hold(&mut denials, 0, [500, 1_500]), [1]);
        assert_eq!(hold(&mut denials, 1_500, [1_000, 0]), [0, 1]);
    }
}
