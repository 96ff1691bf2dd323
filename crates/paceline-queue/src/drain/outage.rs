//! Telling an outage of the upstream from a fault of one message, and keeping it from using up the backlog.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering::Relaxed;

use ahash::HashMap;
use paceline_core::time::{Mono, Span};
use tokio::sync::{Mutex, Notify};
use tokio::time::Instant;

use super::LaneStatus;
use super::breaker::{Breaker, WaiterGuard};
use super::probe_budget::ProbeBudget;
use super::window::{CongestionWindow, WindowEntry};
use crate::message::Seq;

/// How recent an acceptance must be to show that a refusal is a message's own. It outlasts the longest backoff.
const EVIDENCE_WINDOW: Span = Span::secs(35);
const REFUSAL_RETENTION: Span = Span::secs(600);

/// What the drain knows of the upstream as a whole.
#[derive(Default)]
pub(super) struct UpstreamHealth {
    window: RefCell<CongestionWindow>,
    /// Deliveries wait here, in order, for room in the window.
    wait_queue: Mutex<()>,
    waiter_count: Cell<usize>,
    slot_freed: Notify,
    /// Open during an outage, for the lanes that have not been failing by themselves.
    pub outage: Breaker,
    /// The same for the lanes that have. They probe apart, so that a few broken senders do not keep the others waiting.
    pub outage_for_failing_lanes: Breaker,
    pub budget: RefCell<ProbeBudget>,
    /// When each message last got a refusal that may have come from an ingress.
    refusals: RefCell<HashMap<Seq, Mono>>,
    /// When the upstream last accepted a message that it had so refused.
    flapped_at: Cell<Option<Mono>>,
}

/// A message's place in the window, which it leaves when this is dropped.
pub(super) struct WindowSlot<'h> {
    health: &'h UpstreamHealth,
    entry: WindowEntry,
    is_probe: bool,
}

impl Drop for WindowSlot<'_> {
    fn drop(&mut self) {
        self.health.window.borrow_mut().leave();
        self.health.slot_freed.notify_one();
    }
}

impl UpstreamHealth {
    /// Waits for room in the window. A probe needs none, since breakers let only one go at a time.
    pub async fn slot(&self, is_probe: bool) -> WindowSlot<'_> {
        if self.waiter_count.get() == 0 {
            self.window.borrow_mut().shrink_to_use();
        }
        if !is_probe {
            let _waiting = WaiterGuard::new(&self.waiter_count);
            let _first_in_queue = self.wait_queue.lock().await;
            while self.outage.is_open() || !self.window.borrow().has_room() {
                self.slot_freed.notified().await;
            }
        }
        WindowSlot { health: self, entry: self.window.borrow_mut().enter(), is_probe }
    }

    /// The API itself has answered. Returns whether that ends an outage.
    pub fn note_answer(&self, slot: &WindowSlot, sent_at: Instant) -> bool {
        self.window.borrow_mut().note_answer(slot.entry);
        self.outage_for_failing_lanes.close(sent_at);
        let has_ended = self.outage.close(sent_at);
        if !self.outage.is_open() {
            self.budget.take();
        }
        has_ended
    }

    /// The API has not answered. Returns whether that begins an outage.
    pub fn note_failure(&self, slot: &WindowSlot, lane: i64, may_have_arrived: bool) -> bool {
        if may_have_arrived {
            self.budget.borrow_mut().note_loss(slot.is_probe, Instant::now());
        }
        let mut window = self.window.borrow_mut();
        window.note_failure(slot.entry, lane);
        window.shows_an_outage() && self.outage_for_failing_lanes.trip() & self.outage.trip()
    }

    /// An operator wants a probe now, whatever it may cost.
    pub fn probe_now(&self) {
        self.budget.borrow_mut().override_once();
        self.outage.probe_now();
        self.outage_for_failing_lanes.probe_now();
    }

    /// Whether a message has been refused, perhaps by an ingress.
    pub fn has_refused(&self, seq: Seq) -> bool {
        self.refusals.borrow().contains_key(&seq)
    }

    /// A message's last refusal proves nothing, because the upstream refuses a harmless call too.
    pub fn forget_refusal(&self, seq: Seq) {
        self.refusals.borrow_mut().remove(&seq);
    }

    /// If the message had been refused, that was an ingress's doing, and so may the next refusals be.
    pub fn note_message_accepted(&self, seq: Seq, now: Mono) {
        if self.refusals.borrow_mut().remove(&seq).is_some() {
            self.flapped_at.set(Some(now));
        }
    }

    fn has_acceptance_since_refusal(&self, seq: Seq, lane_status: &LaneStatus, now: Mono) -> bool {
        let accepted_at = lane_status.accepted_at();
        now - accepted_at < EVIDENCE_WINDOW && self.refusals.borrow().get(&seq).is_some_and(|&at| at < accepted_at)
    }

    /// Notes a refusal that may have come from an ingress, and returns whether it is the message's own after all.
    ///
    /// One refusal beside an acceptance proves nothing, since an outage may begin or end between the two. So it takes
    /// two refusals, with an acceptance between them, and no sign of an ingress that comes and goes.
    pub fn is_own_refusal(&self, seq: Seq, lane_status: &LaneStatus, now: Mono) -> bool {
        let is_flapping = self.flapped_at.get().is_some_and(|at| now - at < EVIDENCE_WINDOW);
        let is_own = !is_flapping && self.has_acceptance_since_refusal(seq, lane_status, now);
        self.refusals.borrow_mut().insert(seq, now);
        lane_status.wants_acceptances.store(true, Relaxed);
        is_own
    }

    pub fn forget_old_refusals(&self, lane_status: &LaneStatus, now: Mono) {
        let mut refusals = self.refusals.borrow_mut();
        refusals.retain(|_, at| now - *at < REFUSAL_RETENTION);
        lane_status.wants_acceptances.store(!refusals.is_empty(), Relaxed);
    }
}
