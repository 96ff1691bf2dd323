//! The calls of one round, and who waits for their answers.

use ahash::HashMap;
use tokio::sync::oneshot;

use super::call::{Call, ClaimShape};
use super::enforcing::{Decided, OwnedClaim};
use super::names::{Names, Scope};
use super::pacing::TurnWanted;

/// Who waits for one claim of a call.
pub(super) enum Waiting {
    /// The claim, its form, how many of it are taken, and their callers.
    Takes(OwnedClaim, ClaimShape, usize, Vec<oneshot::Sender<Decided>>),
    Turn(TurnWanted),
}

/// A round's calls: for each tag, the last one is still being filled.
#[derive(Default)]
pub(super) struct Calls(pub HashMap<Option<u16>, Vec<(Call, Vec<Waiting>)>>);

impl Calls {
    pub fn with(&mut self, names: &Names, scope: &Scope) -> &mut (Call, Vec<Waiting>) {
        let calls = self.0.entry(names.tag(scope)).or_default();
        if calls.last().is_none_or(|(call, _)| call.is_full()) {
            calls.push(Default::default());
        }
        calls.last_mut().expect("there is one now")
    }
}
