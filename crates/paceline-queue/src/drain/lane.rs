//! One lane's task: a small window of its messages, handed to the pacer one after another.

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

/// The window grows to this for a lane that empties it quickly.
pub(super) const MAX_PREFETCH: usize = 64;
/// How many messages may leave with no answer coming back, at first and at most. An upstream that hangs takes a whole
/// time-out to show it, and without this a minute's messages would all become unknown.
const FIRST_CREDIT: u32 = 8;
const MAX_CREDIT: u32 = 16;

const LINGER: Duration = Duration::from_secs(600);

pub(super) struct LaneState {
    pub id: i64,
    pub names: Lane,
    /// Open while the upstream fails this lane.
    pub breaker: Breaker,
    pub account: Rc<AccountState>,
    /// Attempts in a row that were not answered.
    pub consecutive_failures: Cell<u32>,
    /// How many of its messages have become `unknown`.
    pub losses: Cell<u64>,
    /// Whether it is shown as held by its quotas.
    pub is_throttled: Cell<bool>,
    /// Whether the cause for which its messages were parked may have ended.
    pub must_unpark: Cell<bool>,
    credit: Cell<u32>,
    in_flight: Cell<u32>,
    /// The best urgency among the messages that became ready since the window was loaded.
    new_urgency: Cell<Option<u8>>,
    /// Whether the window may hold messages that are gone, or must be parked. Each would cost a turn.
    is_stale: Cell<bool>,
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
            // Whatever parked its messages before is not known here.
            must_unpark: Cell::new(true),
            credit: Cell::new(FIRST_CREDIT),
            in_flight: Cell::new(0),
            new_urgency: Cell::new(None),
            is_stale: Cell::new(false),
            changed: Notify::new(),
        }
    }

    /// Drops the window, and reads the lane's front again.
    pub fn invalidate_prefetch(&self) {
        self.is_stale.set(true);
        self.notify(Some(u8::MAX));
    }

    pub fn notify(&self, urgency: Option<u8>) {
        self.new_urgency.update(|new_urgency| new_urgency.into_iter().chain(urgency).min());
        self.changed.notify_one();
    }

    /// The front is about to be read, and will show all that has happened so far.
    pub fn mark_fresh(&self) {
        self.new_urgency.set(None);
        self.is_stale.set(false);
    }

    /// After an operator's pause or resume.
    pub fn probe_now(&self) {
        self.breaker.probe_now();
        self.account.probe_now();
        self.notify(None);
    }

    /// Two for each answer, so that a slow upstream is soon kept busy.
    pub fn earn_credit(&self) {
        self.credit.update(|credit| MAX_CREDIT.min(credit + 2));
        self.notify(None);
    }

    /// A message had left the line by the time of its turn.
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

    pub async fn notified_or_deadline(&self, at: Option<Instant>) {
        match at {
            // Boxed, so that ten thousand lanes do not each carry a timer that few need.
            Some(at) => _ = Box::pin(tokio::time::timeout_at(at, self.changed.notified())).await,
            None => self.changed.notified().await,
        }
    }
}

pub(super) enum LaunchOutcome {
    Continue,
    /// Its quotas have no room for about this long.
    Blocked(Duration),
    /// It left the pacer's line, and is still waiting in the store.
    Withdrawn,
}

impl<C: Transport> Drain<C> {
    pub(super) async fn drain_lane(self: Rc<Self>, lane: Rc<LaneState>) {
        let (mut prefetched, mut prefetch_size, mut loaded_at) = (VecDeque::<Ready>::new(), 1, Instant::now());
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

    /// Whether a message of `urgency` is no longer the one to send.
    fn should_withdraw(&self, lane: &LaneState, urgency: u8) -> bool {
        let is_held = self.stopping.is_cancelled() || self.transport.queue().lane_status.is_paused(&lane.names);
        is_held || lane.is_stale.get() || lane.new_urgency.get().is_some_and(|best| best < urgency)
    }

    /// The front of the lane, or nothing after waiting for news. `None` when the lane has no messages left.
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
        // With light traffic a lane is often empty, and must not forget that its last attempts failed.
        let lingers_until =
            (lane.consecutive_failures.get() > 0 || lane.account.halt.is_open()).then(|| Instant::now() + LINGER);
        while lane.new_urgency.get().is_none() && !self.stopping.is_cancelled() {
            match due {
                None if lane.in_flight.get() > 0 => {
                    lane.notified_or_deadline(None).await;
                    break;
                }
                None if front.has_parked => {
                    // Parked messages may expire or be cancelled meanwhile, which is no news to the lane.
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

    /// Starts a delivery, and waits until it has its turn.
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
