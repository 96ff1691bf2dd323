//! Groups the work of one batch into script calls.
//!
//! A script can reach only the keys of one Cluster slot, and only a bounded number of keys. A batch therefore has one
//! or more calls for each hash tag. A call's waiters are in the order of its claims, which is the order of the results
//! in the reply.

use ahash::HashMap;
use tokio::sync::oneshot;

use super::call::ScriptCall;
use super::claim_shape::ClaimShape;
use super::enforcing::ClaimOutcome;
use super::names::{KeyNames, Scope};
use super::owned_claim::OwnedClaim;
use super::pacing::TurnRequest;

/// The callers that wait for the result of one claim in a call.
pub(super) enum Waiter {
    Enforced {
        claim: OwnedClaim,
        shape: ClaimShape,
        /// How many times the claim is taken: once for each caller, or never if the callers only want a refresh.
        count: usize,
        callers: Vec<oneshot::Sender<ClaimOutcome>>,
    },
    Turn(TurnRequest),
}

/// A script call that has yet to be sent, with one waiter for each of its claims.
#[derive(Default)]
pub(super) struct PendingCall {
    pub call: ScriptCall,
    pub waiters: Vec<Waiter>,
}

/// The calls of one batch, by hash tag. The last call of each tag is still being filled.
#[derive(Default)]
pub(super) struct Batch(HashMap<Option<u16>, Vec<PendingCall>>);

impl Batch {
    /// Returns the call to which work on `scope` belongs, and starts a new call if the last is full.
    pub fn pending_call_for(&mut self, names: &KeyNames, scope: &Scope) -> &mut PendingCall {
        let calls = self.0.entry(names.tag(scope)).or_default();
        if calls.last().is_none_or(|last| last.call.is_full()) {
            calls.push(PendingCall::default());
        }
        calls.last_mut().expect("there is one now")
    }

    /// Works like [`Self::pending_call_for`], for work that has no waiter.
    pub fn call_for(&mut self, names: &KeyNames, scope: &Scope) -> &mut ScriptCall {
        &mut self.pending_call_for(names, scope).call
    }

    pub fn into_calls(self) -> impl Iterator<Item = PendingCall> {
        self.0.into_values().flatten()
    }
}
