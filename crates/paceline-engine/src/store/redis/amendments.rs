//! Amends charges that are counted in Redis.
//!
//! An amendment is a delta, so unlike the totals that a node sends, it is not idempotent. Delivery is therefore at most
//! once: an amendment whose call fails is dropped. A lost refund stays unmade, but a lost debt is still counted on this
//! node, and the resync restores it.

use std::sync::Arc;

use paceline_core::claim::Part;
use paceline_core::limit::{Charge, Limit};
use paceline_core::time::Mono;

use super::StoreState;
use super::clock_pair::ClockPair;
use super::names::Scope;

/// A change to one earlier charge on one of a scope's counters.
#[derive(Clone)]
pub(super) struct Amendment {
    pub scope: Scope,
    pub target: AmendmentTarget,
    /// When the charge stops counting, by this node's clock.
    pub expires: Mono,
    /// The clock readings when Redis made the charge, or `None` if this node made the charge locally during an outage.
    pub clocks: Option<ClockPair>,
    /// The units to add, or to refund if negative.
    pub change: i64,
}

/// The counter that an amendment changes.
#[derive(Clone, Copy)]
pub(super) enum AmendmentTarget {
    Limit(Limit),
    /// The gap after a paced turn, at this many nanoseconds for a unit.
    Spacing(u64),
}

impl StoreState {
    /// Queues amendments for the next batch.
    pub(super) fn amend(&self, amendments: impl IntoIterator<Item = Amendment>) {
        self.amendments.lock().extend(amendments);
        self.inbox.notify.notify_one();
    }
}

/// The part of an enforced claim's receipt that is needed to amend its charges in Redis.
pub(crate) struct RedisReceipt {
    pub(super) state: Arc<StoreState>,
    /// The value for [`Amendment::clocks`].
    pub(super) clocks: Option<ClockPair>,
}

impl RedisReceipt {
    /// Adds `change` units to the `charges` of one part in Redis. The caller has already amended the replica.
    pub fn amend(&self, part: &Part, charges: &[Charge], change: i64) {
        let Self { state, clocks } = self;
        state.refusal_cache.clear();
        if !state.inbox.is_open() {
            state.resync.lock().note_changed_locally(part);
            // Redis has not seen this charge yet, and the resync will send the amended usage.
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
