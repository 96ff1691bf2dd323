//! Tracks the health of the upstream as a whole, so that an outage stops the drain before it uses up the backlog.
//!
//! Every attempt takes a slot in one congestion window. When enough attempts of several lanes go unanswered, the
//! upstream's circuit breakers open, and only probes are sent until the API answers again.
//!
//! An ingress in front of the API complicates this. While the ingress has lost its routes, it answers with 403, 404 or
//! 408, which look like refusals of single messages. Such a refusal counts as a failure of the upstream until there is
//! evidence that the upstream accepts other requests.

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

/// How long an acceptance, or a sign of a flapping ingress, counts as evidence. This outlasts the longest backoff.
const EVIDENCE_WINDOW: Span = Span::secs(35);
/// How long a message's refusal is remembered.
const REFUSAL_RETENTION: Span = Span::secs(600);

/// What the drain knows of the upstream as a whole.
#[derive(Default)]
pub(super) struct UpstreamHealth {
    window: RefCell<CongestionWindow>,
    /// A fair lock, on which deliveries wait in order for room in the window.
    wait_queue: Mutex<()>,
    waiter_count: Cell<usize>,
    slot_freed: Notify,
    /// The breaker that is open during an outage, for the lanes whose own breaker is closed.
    pub outage: Breaker,
    /// The breaker that is open during an outage, for the lanes whose own breaker is open too. These lanes probe
    /// separately, so that a few broken senders do not keep the others waiting.
    pub outage_for_failing_lanes: Breaker,
    pub budget: RefCell<ProbeBudget>,
    /// When each message last got a refusal that may have come from an ingress.
    refusals: RefCell<HashMap<Seq, Mono>>,
    /// When the upstream last accepted a message in `refusals`, which shows that an ingress comes and goes.
    flapped_at: Cell<Option<Mono>>,
}

/// A message's slot in the congestion window. Dropping the slot frees it.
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
    /// Waits until the window has room and there is no outage. A probe does not wait, because each breaker lets only
    /// one probe through at a time.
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

    /// Records that the API itself has answered. Returns true if the answer ends an outage.
    pub fn note_answer(&self, slot: &WindowSlot, sent_at: Instant) -> bool {
        self.window.borrow_mut().note_answer(slot.entry);
        self.outage_for_failing_lanes.close(sent_at);
        let has_ended = self.outage.close(sent_at);
        if !self.outage.is_open() {
            self.budget.take();
        }
        has_ended
    }

    /// Records that the API has not answered. Returns true if the failure begins an outage.
    pub fn note_failure(&self, slot: &WindowSlot, lane: i64, may_have_arrived: bool) -> bool {
        if may_have_arrived {
            self.budget.borrow_mut().note_loss(slot.is_probe, Instant::now());
        }
        let mut window = self.window.borrow_mut();
        window.note_failure(slot.entry, lane);
        if !window.shows_an_outage() {
            return false;
        }
        let tripped_for_failing_lanes = self.outage_for_failing_lanes.trip();
        let tripped = self.outage.trip();
        tripped_for_failing_lanes && tripped
    }

    /// Allows a probe at once, even past the budget, because an operator has asked for one.
    pub fn probe_now(&self) {
        self.budget.borrow_mut().override_once();
        self.outage.probe_now();
        self.outage_for_failing_lanes.probe_now();
    }

    /// Whether a message has been refused, perhaps by an ingress.
    pub fn has_refused(&self, seq: Seq) -> bool {
        self.refusals.borrow().contains_key(&seq)
    }

    /// Forgets a message's last refusal, which proves nothing if the upstream fails a harmless call too.
    pub fn forget_refusal(&self, seq: Seq) {
        self.refusals.borrow_mut().remove(&seq);
    }

    /// Records that the upstream has accepted a message. If the message had been refused, that refusal came from an
    /// ingress, and the next refusals may too.
    pub fn note_message_accepted(&self, seq: Seq, now: Mono) {
        if self.refusals.borrow_mut().remove(&seq).is_some() {
            self.flapped_at.set(Some(now));
        }
    }

    /// Whether the upstream has recently accepted a request that was sent after this message's last refusal.
    fn has_acceptance_since_refusal(&self, seq: Seq, lane_status: &LaneStatus, now: Mono) -> bool {
        let accepted_at = lane_status.accepted_at();
        now - accepted_at < EVIDENCE_WINDOW && self.refusals.borrow().get(&seq).is_some_and(|&at| at < accepted_at)
    }

    /// Records a refusal that may have come from an ingress, and returns true if the message itself is to blame.
    ///
    /// One refusal next to an acceptance proves nothing, since an outage may begin or end between the two. Blame takes
    /// two refusals with an acceptance between them, and no recent sign of a flapping ingress.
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
