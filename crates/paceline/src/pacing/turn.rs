//! One turn, which is handed back when it is dropped.

use std::sync::Arc;

use paceline_core::judge::Judgement;
#[cfg(feature = "redis")]
use paceline_core::schedule::{Arrival, Refusal};
use paceline_core::schedule::{Grant, Scheduler};
use paceline_core::time::{Now, Span};

use super::turns::{Reply, Shared};
#[cfg(feature = "redis")]
use crate::redis::SharedTurn;

/// Leave to make one call. The call is in flight until this is dropped.
#[must_use]
pub struct Turn(Option<Box<Held>>);

struct Held {
    shared: Arc<Shared>,
    grant: Grant,
    /// Whether its charges are undone when it is dropped, as they are until it reaches its caller.
    is_refundable: bool,
    #[cfg(feature = "redis")]
    with_others: Option<SharedTurn>,
}

impl Turn {
    pub(super) fn new(shared: Arc<Shared>, grant: Grant) -> Self {
        Self(Some(Box::new(Held {
            shared,
            grant,
            is_refundable: true,
            #[cfg(feature = "redis")]
            with_others: None,
        })))
    }

    pub(super) fn handed_over(mut self) -> Self {
        self.held().is_refundable = false;
        self
    }

    /// Ends a turn in which nothing was sent, and undoes its charges on this node.
    #[doc(hidden)]
    pub fn refund(mut self) {
        self.held().is_refundable = true;
    }

    #[cfg(feature = "redis")]
    pub(super) fn confirmed(mut self, with_others: SharedTurn) -> Self {
        self.held().with_others = Some(with_others);
        self
    }

    /// Undoes a turn that the store did not confirm. Returns the refusal, if its request's time is up.
    #[cfg(feature = "redis")]
    pub(super) fn give_back(self, arrival: Arrival) -> Option<Refusal> {
        self.handed_over().with(|scheduler, grant, now| {
            scheduler.take_back(grant);
            scheduler.overdue(grant, arrival, now)
        })
    }

    fn held(&mut self) -> &mut Held {
        self.0.as_mut().expect("it is taken only when dropped")
    }

    pub(crate) fn with<R>(&mut self, act: impl FnOnce(&mut Scheduler<Reply>, &mut Grant, Now) -> R) -> R {
        let Held { shared, grant, .. } = self.held();
        shared.with(|scheduler, now| act(scheduler, grant, now))
    }

    /// Says that the request is being written now.
    #[doc(hidden)]
    pub fn depart(&mut self) {
        self.with(|scheduler, grant, now| scheduler.depart(grant, now));
    }

    /// For each part of the claim, how long the upstream has said that it must wait.
    #[doc(hidden)]
    pub fn pauses(&mut self) -> Vec<Span> {
        self.with(|scheduler, grant, now| scheduler.pauses(grant).map(|until| until - now.mono).collect())
    }

    pub(super) fn learn(&mut self, judgement: &Judgement) {
        #[cfg(feature = "redis")]
        if let Some(with_others) = self.held().with_others.take() {
            with_others.learn(self, judgement);
            return self.held().with_others = Some(with_others);
        }
        self.with(|scheduler, grant, now| scheduler.learn(grant, judgement, now));
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(Held { shared, grant, is_refundable, .. }) = self.0.take().map(|held| *held) {
            shared.with(|scheduler, now| {
                if is_refundable {
                    scheduler.take_back(&grant);
                }
                scheduler.release(grant, now);
            });
        }
    }
}

impl std::fmt::Debug for Turn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Turn").finish_non_exhaustive()
    }
}
