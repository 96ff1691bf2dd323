//! A negative cache of refusals, so that a caller who is over a limit does not cost a round trip for each request.
//!
//! A refusal stays true until its wait is over, unless a charge is refunded or an operator resets the key. This node
//! clears the cache on its own amendments and on any reset. It cannot see another node's refunds, so entries expire
//! quickly.

use ahash::HashMap;
use paceline_core::decision::OwnedDecision;
use paceline_core::time::{Mono, Span};
use parking_lot::Mutex;

use super::owned_claim::OwnedClaim;

const REFUSAL_TTL: Span = Span::SECOND;

/// Recent refusals, each with the time at which it was made.
#[derive(Default)]
pub(super) struct RefusalCache(Mutex<HashMap<OwnedClaim, (OwnedDecision, Mono)>>);

impl RefusalCache {
    /// Returns the cached refusal of `claim`, with its wait reduced by the time that has passed.
    pub fn get(&self, claim: &OwnedClaim, now: Mono) -> Option<OwnedDecision> {
        let (refusal, at) = *self.0.lock().get(claim)?;
        let age = now - at;
        if age < REFUSAL_TTL { refusal.after(age) } else { None }
    }

    pub fn insert(&self, claim: OwnedClaim, refusal: OwnedDecision, now: Mono) {
        self.0.lock().insert(claim, (refusal, now));
    }

    pub fn evict_expired(&self, now: Mono) {
        self.0.lock().retain(|_, (_, at)| now - *at < REFUSAL_TTL);
    }

    pub fn clear(&self) {
        self.0.lock().clear();
    }
}
