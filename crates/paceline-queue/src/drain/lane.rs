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
use super::delivery::Start;
use super::{Drain, STORE_PAUSE, Transport};
use crate::message::{Lane, Ready};

/// The window grows to this for a lane that empties it quickly.
pub(super) const MAX_WINDOW: usize = 64;
/// How many messages may leave with no answer coming back, at first and at most. An upstream that hangs takes a whole
/// time-out to show it, and without this a minute's messages would all become unknown.
const FIRST_CREDIT: u32 = 8;
const MAX_CREDIT: u32 = 16;

const LINGER: Duration = Duration::from_secs(600);

pub(super) struct LaneState {
    pub id: i64,
    pub names: Lane,
    /// Open while the upstream fails this lane.
    pub outage: Breaker,
    pub account: Rc<AccountState>,
    /// Attempts in a row that were not answered.
    pub strikes: Cell<u32>,
    /// How many of its messages have become `unknown`.
    pub losses: Cell<u64>,
    /// Whether it is shown as held by its quotas.
    pub is_throttled: Cell<bool>,
    /// Whether the cause for which its messages were parked may have ended.
    pub must_unpark: Cell<bool>,
    credit: Cell<u32>,
    in_flight: Cell<u32>,
    /// The best urgency among the messages that became ready since the window was loaded.
    news: Cell<Option<u8>>,
    /// Whether the window may hold messages that are gone, or must be parked. Each would cost a turn.
    is_stale: Cell<bool>,
    stirred: Notify,
}

impl LaneState {
    pub fn new(id: i64, names: Lane, account: Rc<AccountState>) -> Self {
        Self {
            id,
            names,
            outage: Breaker::default(),
            account,
            strikes: Cell::new(0),
            losses: Cell::new(0),
            is_throttled: Cell::new(false),
            // Whatever parked its messages before is not known here.
            must_unpark: Cell::new(true),
            credit: Cell::new(FIRST_CREDIT),
            in_flight: Cell::new(0),
            news: Cell::new(None),
            is_stale: Cell::new(false),
            stirred: Notify::new(),
        }
    }

    /// Drops the window, and reads the lane's front again.
    pub fn look_again(&self) {
        self.is_stale.set(true);
        self.notify(Some(u8::MAX));
    }

    pub fn notify(&self, urgency: Option<u8>) {
        self.news.update(|news| news.into_iter().chain(urgency).min());
        self.stirred.notify_one();
    }

    /// The front is about to be read, and will show all that has happened so far.
    pub fn clear_news(&self) {
        self.news.set(None);
        self.is_stale.set(false);
    }

    /// After an operator's pause or resume.
    pub fn reconsider(&self) {
        self.outage.probe_now();
        self.account.probe_now();
        self.notify(None);
    }

    /// Two for each answer, so that a slow upstream is soon kept busy.
    pub fn earn_credit(&self) {
        self.credit.update(|credit| MAX_CREDIT.min(credit + 2));
        self.notify(None);
    }

    /// A message had left the line by the time of its turn.
    pub fn miss(&self) {
        self.is_stale.set(true);
        self.earn_credit();
    }

    pub fn depart(&self) {
        self.credit.update(|credit| credit.saturating_sub(1));
        self.in_flight.update(|count| count + 1);
    }

    pub fn land(&self) {
        self.in_flight.update(|count| count - 1);
        self.notify(None);
    }

    pub async fn all_landed(&self) {
        while self.in_flight.get() > 0 {
            self.stirred.notified().await;
        }
    }

    pub async fn stirred_or(&self, at: Option<Instant>) {
        match at {
            // Boxed, so that ten thousand lanes do not each carry a timer that few need.
            Some(at) => _ = Box::pin(tokio::time::timeout_at(at, self.stirred.notified())).await,
            None => self.stirred.notified().await,
        }
    }
}

pub(super) enum Launched {
    Gone,
    /// Its quotas have no room for about this long.
    Blocked(Duration),
    /// It left the pacer's line, and is still waiting in the store.
    Withdrawn,
}

impl<C: Transport> Drain<C> {
    pub(super) async fn drain_lane(self: Rc<Self>, lane: Rc<LaneState>) {
        let (mut window, mut size, mut loaded_at) = (VecDeque::<Ready>::new(), 1, Instant::now());
        while !self.stopping.is_cancelled() {
            if window.front().is_some_and(|head| self.must_reconsider(&lane, head.urgency)) {
                window.clear();
            }
            let must_wait = lane.in_flight.get() > 0 && (lane.credit.get() == 0 || self.open_breaker(&lane).is_some());
            if must_wait || self.transport.queue().lane_status.is_paused(&lane.names) {
                lane.stirred_or(None).await;
            } else if let Some(breaker) = self.open_breaker(&lane) {
                window.clear();
                if !Box::pin(self.probe(&lane, breaker)).await {
                    break;
                }
            } else if let Some(head) = window.pop_front() {
                match self.launch(&lane, head, false).await {
                    Launched::Gone => {}
                    Launched::Blocked(wait) => {
                        // The message may be cancelled meanwhile, and a cheaper one behind it may then have room.
                        window.clear();
                        size = 1;
                        lane.stirred_or(Some(Instant::now() + wait)).await;
                    }
                    Launched::Withdrawn => window.clear(),
                }
            } else {
                size = if loaded_at.elapsed() < Duration::from_secs(1) {
                    MAX_WINDOW.min(2 * size)
                } else {
                    (size / 2).max(2)
                };
                loaded_at = Instant::now();
                let Some(ready) = self.load(&lane, size).await else { break };
                window = ready.into();
            }
        }
        self.retire(&lane);
    }

    /// Whether a message of `urgency` is no longer the one to send.
    fn must_reconsider(&self, lane: &LaneState, urgency: u8) -> bool {
        let is_held = self.stopping.is_cancelled() || self.transport.queue().lane_status.is_paused(&lane.names);
        is_held || lane.is_stale.get() || lane.news.get().is_some_and(|best| best < urgency)
    }

    /// The front of the lane, or nothing after waiting for news. `None` when the lane has no messages left.
    pub(super) async fn load(&self, lane: &LaneState, size: usize) -> Option<Vec<Ready>> {
        let Ok(front) = self.front(lane, size).await else {
            sleep(STORE_PAUSE).await;
            return Some(Vec::new());
        };
        if !front.ready.is_empty() {
            return Some(self.screen(lane, front.ready).await);
        }
        if !front.has_parked {
            self.transport.queue().lane_status.set_parked(lane.id, None);
        }
        let due = front.next_due.map(|due| {
            Instant::now() + Duration::from(due - self.transport.engine().now().wall).min(Duration::from_secs(3_600))
        });
        // With light traffic a lane is often empty, and must not forget that its last attempts failed.
        let lingers_until = (lane.strikes.get() > 0 || lane.account.halt.is_open()).then(|| Instant::now() + LINGER);
        while lane.news.get().is_none() && !self.stopping.is_cancelled() {
            match due {
                None if lane.in_flight.get() > 0 => {
                    lane.stirred_or(None).await;
                    break;
                }
                None if front.has_parked => {
                    // Parked messages may expire or be cancelled meanwhile, which is no news to the lane.
                    lane.stirred_or(Some(Instant::now() + LINGER)).await;
                    break;
                }
                None if lingers_until.is_none_or(|until| until <= Instant::now()) => return None,
                Some(due) if due <= Instant::now() => break,
                _ => lane.stirred_or(due.or(lingers_until)).await,
            }
        }
        Some(Vec::new())
    }

    /// Starts a delivery, and waits until it has its turn.
    pub(super) async fn launch(self: &Rc<Self>, lane: &Rc<LaneState>, head: Ready, is_probe: bool) -> Launched {
        let urgency = head.urgency;
        let is_off = || self.must_reconsider(lane, urgency) || !is_probe && self.open_breaker(lane).is_some();
        let called_off = async || {
            while !is_off() {
                lane.stirred.notified().await;
            }
        };
        let early = tokio::select! {
            biased;
            () = called_off() => return Launched::Withdrawn,
            // An urgent message does not wait behind other lanes before it asks for a turn.
            () = async {}, if urgency < RequestPreferences::QUEUED_URGENCY => None,
            early = self.early.clone().acquire_owned() => early.ok(),
        };
        let (started, start) = oneshot::channel();
        spawn_local(self.clone().deliver(lane.clone(), head, is_probe, early, started));
        let start = tokio::select! {
            biased;
            start = start => start,
            () = called_off() => return Launched::Withdrawn,
        };
        if let Ok(Start::Blocked(wait)) = start { Launched::Blocked(wait) } else { Launched::Gone }
    }
}
