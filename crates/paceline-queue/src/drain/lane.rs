//! The task that drains one lane. It prefetches messages from the store, and launches their deliveries in order.
//!
//! The task launches a message only after the previous message has its turn, so a lane takes up one place in the
//! pacer's line however long its backlog is. Credit-based flow control bounds how many of the lane's messages are in
//! flight without an answer. The prefetched messages are only a cache, because the store checks each message again when
//! its attempt begins.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use paceline_core::headers::RequestPreferences;
use tokio::sync::{Notify, oneshot};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use super::breaker::Breaker;
use super::credentials::AccountState;
use super::delivery::LaneSignal;
use super::{Drain, STORE_RETRY_DELAY, Transport};
use crate::message::{Lane, Ready};

/// The most messages to read from the store at once. The number doubles while a lane uses them up within a second.
pub(super) const MAX_PREFETCH: usize = 64;
/// How many messages a new lane may send before an answer comes back. An upstream that hangs takes a whole timeout to
/// show the fault, and without a limit every message sent in that time would become `unknown`.
const FIRST_CREDIT: u32 = 8;
/// The most messages that a lane may send with no answer coming back.
const MAX_CREDIT: u32 = 16;

/// How long the task of an idle lane stays alive to remember failures, and how often it checks on parked messages.
const LINGER: Duration = Duration::from_secs(600);

/// The state that a lane's task shares with its deliveries and with the dispatcher.
pub(super) struct LaneState {
    pub id: i64,
    /// The lane's account, route and sender.
    pub names: Lane,
    /// The breaker that is open while the upstream fails this lane's messages.
    pub breaker: Breaker,
    pub account: Rc<AccountState>,
    /// How many attempts in a row the API has not answered.
    pub consecutive_failures: Cell<u32>,
    /// How many of the lane's unanswered attempts may have reached the upstream.
    pub losses: Cell<u64>,
    /// Whether the lane is shown as held by its quotas.
    pub is_throttled: Cell<bool>,
    /// Whether the cause for which the lane's messages were parked may have ended.
    pub must_unpark: Cell<bool>,
    /// How many more messages the lane may send before an answer comes back. A lane with nothing in flight may always
    /// send one.
    credit: Cell<u32>,
    in_flight: Cell<u32>,
    /// The highest urgency (the lowest number) among the messages that became ready since the front was read.
    new_urgency: Cell<Option<u8>>,
    /// Whether prefetched messages may have left the backlog, or may need parking. Each such message would waste a
    /// turn.
    is_stale: Cell<bool>,
    /// Wakes the lane's task.
    changed: Notify,
}

impl LaneState {
    pub fn new(id: i64, names: Lane, account: Rc<AccountState>) -> Self {
        Self {
            id,
            names,
            breaker: Breaker::default(),
            account,
            consecutive_failures: Cell::new(0),
            losses: Cell::new(0),
            is_throttled: Cell::new(false),
            // An earlier task or process may have parked messages, for a cause that this task does not know.
            must_unpark: Cell::new(true),
            credit: Cell::new(FIRST_CREDIT),
            in_flight: Cell::new(0),
            new_urgency: Cell::new(None),
            is_stale: Cell::new(false),
            changed: Notify::new(),
        }
    }

    /// Makes the lane's task drop its prefetched messages, and read the front again.
    pub fn invalidate_prefetch(&self) {
        self.is_stale.set(true);
        // Any urgency ends the wait of an idle lane, and this one outranks no message.
        self.notify(Some(u8::MAX));
    }

    /// Wakes the lane's task. `urgency` is that of a message that has become ready, if there is one.
    pub fn notify(&self, urgency: Option<u8>) {
        self.new_urgency.update(|new_urgency| new_urgency.into_iter().chain(urgency).min());
        self.changed.notify_one();
    }

    /// Clears the notifications. Call this just before reading the front, which will show all changes so far.
    pub fn mark_fresh(&self) {
        self.new_urgency.set(None);
        self.is_stale.set(false);
    }

    /// Makes the lane's and the account's probes due at once, after an operator's pause or resume.
    pub fn probe_now(&self) {
        self.breaker.probe_now();
        self.account.probe_now();
        self.notify(None);
    }

    /// Adds two credits for an answer, so that the lane soon keeps a slow upstream busy.
    pub fn earn_credit(&self) {
        self.credit.update(|credit| MAX_CREDIT.min(credit + 2));
        self.notify(None);
    }

    /// Records that a prefetched message could not be sent when its turn came, and gives the lane credit for it.
    pub fn note_stale_message(&self) {
        self.is_stale.set(true);
        self.earn_credit();
    }

    pub fn begin_attempt(&self) {
        self.credit.update(|credit| credit.saturating_sub(1));
        self.in_flight.update(|count| count + 1);
    }

    pub fn end_attempt(&self) {
        self.in_flight.update(|count| count - 1);
        self.notify(None);
    }

    pub async fn all_attempts_ended(&self) {
        while self.in_flight.get() > 0 {
            self.changed.notified().await;
        }
    }

    /// Waits until the lane is notified, or until the deadline if there is one.
    pub async fn notified_or_deadline(&self, deadline: Option<Instant>) {
        match deadline {
            Some(deadline) => {
                // The future is boxed, so that ten thousand lanes do not each carry a timer that few need.
                _ = Box::pin(tokio::time::timeout_at(deadline, self.changed.notified())).await;
            }
            None => self.changed.notified().await,
        }
    }
}

/// What a lane learns from launching a delivery.
pub(super) enum LaunchOutcome {
    /// The message is being sent or was set aside, and the lane may go on to its next message.
    Continue,
    /// The lane's quotas have no room for about this long.
    Blocked(Duration),
    /// The lane took the message out of the pacer's line. The message is still waiting in the store.
    Withdrawn,
}

impl<C: Transport> Drain<C> {
    /// Runs a lane until it has no messages left, or the drain stops.
    pub(super) async fn drain_lane(self: Rc<Self>, lane: Rc<LaneState>) {
        let mut prefetched = VecDeque::<Ready>::new();
        let mut prefetch_size = 1;
        let mut loaded_at = Instant::now();
        while !self.stopping.is_cancelled() {
            if prefetched.front().is_some_and(|head| self.should_withdraw(&lane, head.urgency)) {
                prefetched.clear();
            }
            let must_wait = lane.in_flight.get() > 0 && (lane.credit.get() == 0 || self.open_breaker(&lane).is_some());
            if must_wait || self.transport.queue().lane_status.is_paused(&lane.names) {
                lane.notified_or_deadline(None).await;
            } else if let Some(breaker) = self.open_breaker(&lane) {
                prefetched.clear();
                if !Box::pin(self.probe(&lane, breaker)).await {
                    break;
                }
            } else if let Some(head) = prefetched.pop_front() {
                match self.launch(&lane, head, false).await {
                    LaunchOutcome::Continue => {}
                    LaunchOutcome::Blocked(wait) => {
                        // The message may be cancelled meanwhile, and a cheaper one behind it may then have room.
                        prefetched.clear();
                        prefetch_size = 1;
                        lane.notified_or_deadline(Some(Instant::now() + wait)).await;
                    }
                    LaunchOutcome::Withdrawn => prefetched.clear(),
                }
            } else {
                prefetch_size = if loaded_at.elapsed() < Duration::from_secs(1) {
                    MAX_PREFETCH.min(2 * prefetch_size)
                } else {
                    (prefetch_size / 2).max(2)
                };
                loaded_at = Instant::now();
                let Some(ready) = self.load(&lane, prefetch_size).await else { break };
                prefetched = ready.into();
            }
        }
        self.retire(&lane);
    }

    /// Whether a prefetched message of this `urgency` should no longer be the next to be sent.
    fn should_withdraw(&self, lane: &LaneState, urgency: u8) -> bool {
        let is_held = self.stopping.is_cancelled() || self.transport.queue().lane_status.is_paused(&lane.names);
        is_held || lane.is_stale.get() || lane.new_urgency.get().is_some_and(|best| best < urgency)
    }

    /// Returns the sendable messages at the lane's front. If the front is empty, waits for a change and then returns an
    /// empty list. Returns `None` if the lane has no messages left.
    pub(super) async fn load(&self, lane: &LaneState, prefetch_size: usize) -> Option<Vec<Ready>> {
        let Ok(front) = self.front(lane, prefetch_size).await else {
            sleep(STORE_RETRY_DELAY).await;
            return Some(Vec::new());
        };
        if !front.ready.is_empty() {
            return Some(self.park_unsendable(lane, front.ready).await);
        }
        if !front.has_parked {
            self.transport.queue().lane_status.set_parked(lane.id, None);
        }
        let due = front.next_due.map(|due| {
            Instant::now() + Duration::from(due - self.transport.engine().now().wall).min(Duration::from_secs(3_600))
        });
        // With light traffic a lane is often empty. Its task stays alive, so that recent failures are not forgotten.
        let lingers_until =
            (lane.consecutive_failures.get() > 0 || lane.account.halt.is_open()).then(|| Instant::now() + LINGER);
        while lane.new_urgency.get().is_none() && !self.stopping.is_cancelled() {
            match due {
                None if lane.in_flight.get() > 0 => {
                    lane.notified_or_deadline(None).await;
                    break;
                }
                None if front.has_parked => {
                    // Parked messages may expire or be cancelled meanwhile, and the lane is not notified of that.
                    lane.notified_or_deadline(Some(Instant::now() + LINGER)).await;
                    break;
                }
                None if lingers_until.is_none_or(|until| until <= Instant::now()) => return None,
                Some(due) if due <= Instant::now() => break,
                _ => lane.notified_or_deadline(due.or(lingers_until)).await,
            }
        }
        Some(Vec::new())
    }

    /// Spawns the delivery of `head`, and waits until that delivery signals the lane or has to be withdrawn.
    pub(super) async fn launch(self: &Rc<Self>, lane: &Rc<LaneState>, head: Ready, is_probe: bool) -> LaunchOutcome {
        let urgency = head.urgency;
        let is_withdrawn = || self.should_withdraw(lane, urgency) || !is_probe && self.open_breaker(lane).is_some();
        let withdrawn = async || {
            while !is_withdrawn() {
                lane.changed.notified().await;
            }
        };
        let pending_permit = tokio::select! {
            biased;
            () = withdrawn() => return LaunchOutcome::Withdrawn,
            // An urgent message does not wait behind other lanes before it asks for a turn.
            () = async {}, if urgency < RequestPreferences::QUEUED_URGENCY => None,
            pending_permit = self.pending_permits.clone().acquire_owned() => pending_permit.ok(),
        };
        let (signal_sender, signal) = oneshot::channel();
        spawn_local(self.clone().deliver(lane.clone(), head, is_probe, pending_permit, signal_sender));
        let signal = tokio::select! {
            biased;
            signal = signal => signal,
            () = withdrawn() => return LaunchOutcome::Withdrawn,
        };
        if let Ok(LaneSignal::Blocked(wait)) = signal { LaunchOutcome::Blocked(wait) } else { LaunchOutcome::Continue }
    }
}
