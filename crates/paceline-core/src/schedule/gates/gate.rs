//! A gate is one limit and its counter, with safety margins for what a client cannot know about the upstream.
//!
//! A client does not know exactly when a request arrives, or exactly when the upstream's fixed window ends. A gate
//! resolves both doubts on the safe side: a request sent near the end of a fixed window is counted in that window and
//! again in the next.

use crate::limit::{Algorithm, Counter, Limit};
use crate::time::{Mono, Now, Span, Wall};

/// A fixed window's boundary, as the upstream reported it.
#[derive(Clone, Copy)]
pub(super) struct Boundary {
    /// A moment at which one of the upstream's windows ends.
    pub at: Mono,
    /// When the gate adopted this boundary.
    pub adopted_at: Mono,
}

pub(super) struct Gate {
    pub limit: Limit,
    pub counter: Counter,
    /// For a fixed window, the upstream's boundary. Until that is known, windows are aligned to the wall clock.
    pub boundary: Option<Boundary>,
    /// For a fixed window, the units sent so near the window's end that the upstream may count them in the next window.
    pub straddling: u32,
}

impl Gate {
    pub fn is_sliding(&self) -> bool {
        self.limit.algorithm == Algorithm::SlidingWindow
    }

    /// Returns the allowance for network jitter. It is under a hundredth of the period, so that 99% of the rate
    /// remains.
    pub fn margin(&self) -> Span {
        Span(self.limit.period.0 / 128).min(Span::millis(500))
    }

    /// Returns how near the end of a fixed window a request may be counted in the next window. The `Reset` header is in
    /// whole seconds, so the upstream's boundary may be a second before the gate's.
    pub fn boundary_uncertainty(&self) -> Span {
        (Span::SECOND + self.margin()).min(Span(self.limit.period.0 / 2))
    }

    /// Brings the counter up to `now`. When a fixed window has ended, its straddling units are carried into the next.
    pub fn advance(&mut self, now: Now) {
        let Counter::Window { ends, .. } = self.counter else {
            self.counter.advance(&self.limit, now);
            return;
        };
        if ends > now.mono {
            return;
        }
        // A counter aligns its windows to the wall time that it is given. Shifting that time makes the new window end
        // at the upstream's boundary if that is known, and otherwise one margin after the wall clock's boundary.
        let wall = match self.boundary {
            Some(boundary) => Wall((now.mono - boundary.at).0),
            None => now.wall - self.margin(),
        };
        self.counter.advance(&self.limit, Now { mono: now.mono, wall });
        let straddling = std::mem::take(&mut self.straddling);
        let is_next_window = now.mono - ends < self.limit.period;
        if is_next_window {
            self.counter.charge(&self.limit, straddling, now.mono);
        }
    }
}
