//! The calls of one round, and who waits for their answers.

use ahash::HashMap;
use tokio::sync::oneshot;

use super::call::{ClaimShape, ScriptCall};
use super::enforcing::{ClaimOutcome, OwnedClaim};
use super::names::{KeyNames, Scope};
use super::pacing::TurnRequest;

/// Who waits for one claim of a call.
pub(super) enum Waiter {
    /// The claim, its form, how many of it are taken, and their callers.
    Enforced(OwnedClaim, ClaimShape, usize, Vec<oneshot::Sender<ClaimOutcome>>),
    Turn(TurnRequest),
}

/// A round's calls: for each tag, the last one is still being filled.
#[derive(Default)]
pub(super) struct Batch(pub HashMap<Option<u16>, Vec<(ScriptCall, Vec<Waiter>)>>);

impl Batch {
    pub fn call_for(&mut self, names: &KeyNames, scope: &Scope) -> &mut (ScriptCall, Vec<Waiter>) {
        let calls = self.0.entry(names.tag(scope)).or_default();
        if calls.last().is_none_or(|(call, _)| call.is_full()) {
            calls.push(Default::default());
        }
        calls.last_mut().expect("there is one now")
    }
}
