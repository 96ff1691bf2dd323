//! Prevents a paced request from being starved by the requests of other nodes.
//!
//! A node that frees a concurrency slot takes it again before another node can ask. Likewise, cheap requests always get
//! in ahead of a request that costs more or needs two scopes. After a request has waited for a while, its node
//! therefore places a hold on the scope, and Redis refuses the other nodes until the request has had its turn or the
//! hold expires.
//!
//! When holds compete, the oldest request wins. Otherwise the node nearest to Redis would always win.

use std::sync::Arc;

use paceline_core::schedule::StoreReply;
use paceline_core::time::{Mono, Now, Span, Wall};

use super::StoreState;
use super::inbox::Job;
use super::names::Scope;

/// The polling interval for waits of unknown length: for another node to free a slot, or to use its hold.
pub(super) const RETRY_EVERY: Span = Span::millis(20);
/// A request places holds only if its total wait will be at least this long.
const STARVATION_THRESHOLD: Span = Span::millis(250);
/// How long a hold outlasts the request's planned retry. Blocked nodes also ask again at least this often, so that they
/// notice a hold that was released early.
const GRACE: Span = Span::millis(250);

/// Asks Redis to refuse a scope to the other nodes, until a given time or until this node has had a turn.
#[derive(Clone, Copy)]
pub(super) struct HoldRequest {
    /// When the hold expires. `None` releases the hold.
    pub until: Option<Mono>,
    /// When Redis first refused the request, by the store's clock. The oldest request gets the hold.
    pub since: Wall,
    /// The refill time of one unit under the request's limits, by which the script detects that a limit has been
    /// raised.
    pub unit_turn: Span,
}

/// A hold as Redis reports it.
#[derive(Clone, Copy, Default)]
pub(super) struct StoredHold {
    /// The id of the node that has the hold.
    pub holder: u64,
    pub until: Mono,
    pub since: Wall,
}

impl StoredHold {
    /// Returns the hold if it belongs to a node other than `node` and has not expired.
    pub fn blocking(self, node: u64, now: Mono) -> Option<Self> {
        (self.holder != node && self.until > now).then_some(self)
    }

    /// Returns when a blocked node should ask again, which is ideally when the holder plans to retry.
    fn ask_at(self, now: Mono) -> Mono {
        (self.until - GRACE).clamp(now + RETRY_EVERY, now + GRACE)
    }
}

/// Releases a hold when its request ends, whether or not the request was served.
struct HoldGuard {
    state: Arc<StoreState>,
    scope: Scope,
    since: Wall,
}

impl Drop for HoldGuard {
    fn drop(&mut self) {
        let release = HoldRequest { until: None, since: self.since, unit_turn: Span::ZERO };
        self.state.inbox.submit(Job::Hold(self.scope.clone(), release));
    }
}

/// The history of the store's denials of one request, which decides when the request places holds.
pub(crate) struct Denials {
    deadline: Mono,
    /// The time of the first denial. The wall time is the store's.
    first_at: Option<Now>,
    /// For each part of the claim, the longest wait that a denial has named, or `None` if the part always had room.
    longest_waits: Vec<Option<Span>>,
    holds: Vec<HoldGuard>,
}

impl Denials {
    /// Starts an empty history for a request that gives up at `deadline`.
    pub fn until(deadline: Mono) -> Self {
        Self { deadline, first_at: None, longest_waits: Vec::new(), holds: Vec::new() }
    }

    /// Places or extends a hold on a scope that [`Self::note`] has chosen.
    pub(super) fn hold(&mut self, state: &Arc<StoreState>, scope: &Scope, until: Mono, unit_turn: Span) {
        let since = self.first_at.unwrap_or_default().wall;
        state.inbox.submit(Job::Hold(scope.clone(), HoldRequest { until: Some(until), since, unit_turn }));
        if self.holds.iter().all(|guard| guard.scope != *scope) {
            self.holds.push(HoldGuard { state: state.clone(), scope: scope.clone(), since });
        }
    }

    /// Records a denial, and returns the index of each part to hold, with the time at which its hold should expire.
    ///
    /// `other_holds` has each part's hold by another node, if any, and `verdicts` are updated to respect those holds.
    /// `one_turn` gives the refill time of a part's cost. The wall time of `at` is the store's.
    pub(super) fn note(
        &mut self,
        verdicts: &mut [StoreReply],
        other_holds: impl Iterator<Item = Option<StoredHold>>,
        one_turn: impl Fn(usize) -> Span,
        at: Now,
    ) -> Vec<(usize, Mono)> {
        let first_at = *self.first_at.get_or_insert(at);
        let now = at.mono;
        let mut should_hold = true;
        self.longest_waits.resize(verdicts.len(), None);
        for ((verdict, hold), longest) in verdicts.iter_mut().zip(other_holds).zip(&mut self.longest_waits) {
            verdict.is_denied |= hold.is_some();
            if verdict.is_denied {
                *longest = Some(verdict.ask_at - now).max(*longest);
            }
            if let Some(hold) = hold {
                // The younger request yields. Otherwise two nodes that each held a scope that the other needs would
                // deadlock.
                let is_older = first_at.wall < hold.since;
                verdict.ask_at = verdict.ask_at.max(if is_older { now + RETRY_EVERY } else { hold.ask_at(now) });
                should_hold &= is_older;
            }
        }
        let opens_at = |verdict: &StoreReply| verdict.ask_at.max(verdict.paused_until).max(now);
        let retry_at = verdicts.iter().map(opens_at).fold(now, Mono::max);
        should_hold &= retry_at - first_at.mono >= STARVATION_THRESHOLD && retry_at <= self.deadline;
        if !should_hold {
            return Vec::new();
        }
        // A hold leaves a scope idle while the request waits for its other scopes. That idle time may be about one turn
        // at most, and no longer than this scope has ever made the request wait.
        let is_worth_it = |&part: &usize| {
            let idle = retry_at - opens_at(&verdicts[part]);
            self.longest_waits[part].is_some_and(|longest| idle <= longest.min(one_turn(part)) + GRACE)
        };
        let parts = (0..verdicts.len()).filter(is_worth_it);
        parts.map(|part| (part, retry_at + GRACE)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Mono = Mono(1_000_000_000);

    /// Records a denial `at` so many milliseconds after the start, with each part's wait in milliseconds, and returns
    /// the parts to hold. Turns are 17 s apart.
    fn held_parts(denials: &mut Denials, at: u64, waits: [u64; 2]) -> Vec<usize> {
        let now = START + Span::millis(at);
        let mut verdicts = waits.map(|wait| StoreReply {
            is_denied: wait > 0,
            ask_at: now + Span::millis(wait),
            paused_until: Mono(0),
        });
        let at = Now { mono: now, wall: Wall(now.0) };
        let holds = denials.note(&mut verdicts, [None; 2].into_iter(), |_| Span::secs(17), at);
        holds.into_iter().map(|(part, _)| part).collect()
    }

    fn denials() -> Denials {
        Denials::until(START + Span::secs(30))
    }

    #[test]
    fn a_long_wait_is_held_at_once_if_the_request_outlasts_it() {
        assert_eq!(held_parts(&mut denials(), 0, [0, 20_000]), [1]);
    }

    #[test]
    fn a_wait_past_the_deadline_places_no_hold() {
        assert!(held_parts(&mut denials(), 0, [0, 40_000]).is_empty());
    }

    #[test]
    fn a_short_wait_places_no_hold() {
        assert!(held_parts(&mut denials(), 0, [0, 100]).is_empty());
    }

    #[test]
    fn a_quick_scope_is_not_held_through_the_wait_for_a_slow_one() {
        let mut denials = denials();
        assert_eq!(held_parts(&mut denials, 0, [200, 6_000]), [1]);
        assert_eq!(held_parts(&mut denials, 6_000, [200, 0]), [0, 1]);
    }

    #[test]
    fn two_scopes_that_are_free_alternately_are_both_held() {
        let mut denials = denials();
        assert_eq!(held_parts(&mut denials, 0, [500, 1_500]), [1]);
        assert_eq!(held_parts(&mut denials, 1_500, [1_000, 0]), [0, 1]);
    }
}
