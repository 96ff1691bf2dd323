//! This module defines a turn, which is the permit for one attempt of a paced request.
//!
//! A turn is a drop guard around the scheduler's grant. Dropping a turn always releases the grant, and also refunds the
//! charges if nothing was sent. A cancelled request therefore leaks no capacity.

use std::sync::Arc;

use paceline_core::judge::Judgement;
#[cfg(feature = "redis")]
use paceline_core::schedule::{Arrival, TurnRefusal};
use paceline_core::schedule::{Grant, Scheduler};
use paceline_core::time::{Now, Span};

use super::turns::{TimedScheduler, TurnSender};
use crate::BodyObserver;
use crate::meter::Amend;
#[cfg(feature = "redis")]
use crate::store::redis::SharedTurn;

/// A permit for one attempt, which is in flight until the turn is dropped. A turn that is dropped before it has
/// [departed](Self::depart) is refunded.
#[must_use]
pub struct Turn(Option<Box<TurnState>>);

/// The contents of a [`Turn`], which are moved out when the turn ends.
struct TurnState {
    timed_scheduler: Arc<TimedScheduler>,
    grant: Grant,
    is_cancelled: bool,
    /// The turn's charges in the shared store, once the store has confirmed the turn.
    #[cfg(feature = "redis")]
    shared_turn: Option<SharedTurn>,
}

impl Turn {
    pub(super) fn new(timed_scheduler: Arc<TimedScheduler>, grant: Grant) -> Self {
        Self(Some(Box::new(TurnState {
            timed_scheduler,
            grant,
            is_cancelled: false,
            #[cfg(feature = "redis")]
            shared_turn: None,
        })))
    }

    /// Records that the request is being written now.
    pub fn depart(&mut self) {
        self.with(|scheduler, grant, now| scheduler.depart(grant, now));
    }

    /// Marks the turn to be refunded when dropped, because nothing was sent after all.
    pub fn cancel(&mut self) {
        self.state().is_cancelled = true;
    }

    /// Returns, for each part of the claim, the time left of the pause that the upstream asked for.
    pub fn pauses(&mut self) -> Vec<Span> {
        self.with(|scheduler, grant, now| scheduler.pauses(grant).map(|until| until - now.mono).collect())
    }

    /// Passes an attempt's judgement to the scheduler and, through a shared store, to the other nodes.
    pub fn learn(&mut self, judgement: &Judgement) {
        #[cfg(feature = "redis")]
        if let Some(shared_turn) = self.state().shared_turn.take() {
            shared_turn.learn(self, judgement);
            self.state().shared_turn = Some(shared_turn);
            return;
        }
        self.with(|scheduler, grant, now| scheduler.learn(grant, judgement, now));
    }

    /// Attaches the charges that the shared store made for this turn.
    #[cfg(feature = "redis")]
    pub(super) fn confirmed(mut self, shared_turn: SharedTurn) -> Self {
        self.state().shared_turn = Some(shared_turn);
        self
    }

    /// Undoes a turn that the shared store did not confirm. Returns a refusal if the request's deadline has passed.
    #[cfg(feature = "redis")]
    pub(super) fn give_back(mut self, arrival: Arrival) -> Option<TurnRefusal> {
        let TurnState { timed_scheduler, mut grant, .. } = *self.0.take()?;
        timed_scheduler.with(|scheduler, now| {
            scheduler.refund(&mut grant, now);
            let refusal = scheduler.overdue(&grant, arrival, now);
            scheduler.release(grant, now);
            refusal
        })
    }

    fn state(&mut self) -> &mut TurnState {
        self.0.as_mut().expect("it is taken only when the turn ends")
    }

    /// Runs `act` on the locked scheduler and this turn's grant.
    pub(crate) fn with<R>(&mut self, act: impl FnOnce(&mut Scheduler<TurnSender>, &mut Grant, Now) -> R) -> R {
        let TurnState { timed_scheduler, grant, .. } = self.state();
        timed_scheduler.with(|scheduler, now| act(scheduler, grant, now))
    }
}

impl Amend for Turn {
    fn amend(&mut self, part: usize, units: u32) {
        // The shared store is amended first, because the local refund may wake a request that asks the store at once.
        #[cfg(feature = "redis")]
        if self.state().shared_turn.is_some()
            && !self.with(|scheduler, grant, _| scheduler.was_reset(grant, part))
            && let Some(shared_turn) = &mut self.state().shared_turn
        {
            shared_turn.amend(part, units);
        }
        self.with(|scheduler, grant, now| scheduler.amend(grant, part, units, now));
    }
}

impl BodyObserver for Turn {}

impl Drop for Turn {
    fn drop(&mut self) {
        let Some(state) = self.0.take() else { return };
        let was_sent = state.grant.has_departed() && !state.is_cancelled;
        #[cfg(feature = "redis")]
        if let Some(shared_turn) = state.shared_turn.filter(|_| was_sent) {
            shared_turn.keep();
        }
        let mut grant = state.grant;
        state.timed_scheduler.with(|scheduler, now| {
            if !was_sent {
                scheduler.refund(&mut grant, now);
            }
            scheduler.release(grant, now);
        });
    }
}
