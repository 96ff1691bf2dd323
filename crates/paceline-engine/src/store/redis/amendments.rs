//! Amending charges in the store. An amendment is a difference, so unlike everything else that a node tells the store it
//! must not be said twice: one whose call fails is dropped, which can only leave a refund unmade.

use std::sync::Arc;

use paceline_core::claim::Part;
use paceline_core::limit::{Charge, Limit};
use paceline_core::time::Mono;

use super::StoreState;
use super::call::ClockPair;
use super::names::Scope;

/// A change to one earlier charge on one of a scope's counters.
#[derive(Clone)]
pub(super) struct Amendment {
    pub scope: Scope,
    pub target: AmendmentTarget,
    /// When the charge stops counting, by this node's clock.
    pub expires: Mono,
    /// How the clocks stood when the store made the charge. `None` if this node made it alone, in an outage.
    pub clocks: Option<ClockPair>,
    /// The units to add, or to give back.
    pub change: i64,
}

#[derive(Clone, Copy)]
pub(super) enum AmendmentTarget {
    Limit(Limit),
    /// The gap after a paced turn, at this many nanoseconds for a unit.
    Spacing(u64),
}

impl StoreState {
    pub(super) fn amend(&self, amendments: impl IntoIterator<Item = Amendment>) {
        self.amendments.lock().extend(amendments);
        self.inbox.notify.notify_one();
    }
}

/// The store's side of a receipt for an enforced claim.
pub(crate) struct RedisReceipt {
    pub(super) state: Arc<StoreState>,
    /// As in [`Amendment`].
    pub(super) clocks: Option<ClockPair>,
}

impl RedisReceipt {
    /// Has the store add `change` units to the `charges` of one part. This node's copy has been amended already.
    pub fn amend(&self, part: &Part, charges: &[Charge], change: i64) {
        let Self { state, clocks } = self;
        state.refusal_cache.clear();
        if !state.inbox.is_open() {
            state.resync.lock().note_changed_locally(part);
            // The store knows nothing of this charge yet, and will be handed the amended usage.
            if clocks.is_none() {
                return;
            }
        }
        state.amend(charges.iter().map(|charge| Amendment {
            scope: Scope::of(part, false),
            target: AmendmentTarget::Limit(charge.limit),
            expires: charge.expires,
            clocks: *clocks,
            change,
        }));
    }
}
