//! One lane's task: a small window of its messages, handed to the pacer one after another.

use std::cell::Cell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use paceline_core::headers::Wishes;
use tokio::sync::{Notify, oneshot};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, sleep_until};

use super::breaker::Breaker;
use super::delivery::Start;
use super::{Courier, Drain, STORE_PAUSE};
use crate::message::{Lane, Ready};

/// The window grows to this for a lane that empties it quickly.
const MAX_WINDOW: usize = 64;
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
    /// Open while the upstream refuses the account.
    pub halt: Rc<Breaker>,
    /// Attempts in a row that were not answered.
    pub strikes: Cell<u32>,
    credit: Cell<u32>,
    in_flight: Cell<u32>,
    /// The best urgency among the messages that became ready since the window was loaded.
    news: Cell<Option<u8>>,
    /// Whether a message of the window has turned out to be gone. Others may be, and each would cost a turn.
    is_stale: Cell<bool>,
    stirred: Notify,
}

impl LaneState {
    pub fn new(id: i64, names: Lane, halt: Rc<Breaker>) -> Self {
        let (outage, strikes, in_flight, news, is_stale, stirred) = Default::default();
        Self { id, names, outage, halt, strikes, credit: FIRST_CREDIT.into(), in_flight, news, is_stale, stirred }
    }

    pub fn stir(&self, urgency: Option<u8>) {
        self.news.update(|news| news.into_iter().chain(urgency).min());
        self.stirred.notify_one();
    }

    /// After an operator's pause or resume.
    pub fn reconsider(&self) {
        self.outage.probe_now();
        self.halt.probe_now();
        self.stir(None);
    }

    /// Two for each answer, so that a slow upstream is soon kept busy.
    pub fn earn_credit(&self) {
        self.credit.update(|credit| MAX_CREDIT.min(credit + 2));
        self.stir(None);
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
        self.stir(None);
    }

    fn open_breaker(&self) -> Option<&Breaker> {
        [&*self.halt, &self.outage].into_iter().find(|breaker| breaker.next_probe().is_some())
    }

    async fn stirred_or(&self, at: Option<Instant>) {
        match at {
            // Boxed, so that ten thousand lanes do not each carry a timer that few need.
            Some(at) => _ = Box::pin(tokio::time::timeout_at(at, self.stirred.notified())).await,
            None => self.stirred.notified().await,
        }
    }
}

enum Launched {
    Gone,
    Blocked(Ready),
    /// It left the pacer's line, and is still waiting in the store.
    Withdrawn,
}

impl<C: Courier> Drain<C> {
    pub(super) async fn drain_lane(self: Rc<Self>, lane: Rc<LaneState>) {
        let (mut window, mut size, mut loaded_at) = (VecDeque::<Ready>::new(), 1, Instant::now());
        while !self.stopping.is_cancelled() {
            if window.front().is_some_and(|head| self.must_reconsider(&lane, head.urgency)) {
                window.clear();
            }
            let must_wait = lane.in_flight.get() > 0 && (lane.credit.get() == 0 || lane.open_breaker().is_some());
            if must_wait || self.courier.queue().board.is_paused(&lane.names) {
                lane.stirred_or(None).await;
            } else if let Some(breaker) = lane.open_breaker() {
                window.clear();
                if !Box::pin(self.probe(&lane, breaker)).await {
                    break;
                }
            } else if let Some(head) = window.pop_front() {
                match self.launch(&lane, head, false).await {
                    Launched::Gone => {}
                    Launched::Blocked(head) => window.push_front(head),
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
        let is_held = self.stopping.is_cancelled() || self.courier.queue().board.is_paused(&lane.names);
        is_held || lane.is_stale.get() || lane.news.get().is_some_and(|best| best < urgency)
    }

    /// The front of the lane, or nothing after waiting for news. `None` when the lane has no messages left.
    async fn load(&self, lane: &LaneState, size: usize) -> Option<Vec<Ready>> {
        lane.news.set(None);
        lane.is_stale.set(false);
        let Ok(front) = self.courier.queue().store.front(lane.id, size).await else {
            sleep(STORE_PAUSE).await;
            return Some(Vec::new());
        };
        let due = front.next_due.map(|due| {
            Instant::now() + Duration::from(due - self.courier.turns().now().wall).min(Duration::from_secs(3_600))
        });
        // With light traffic a lane is often empty, and must not forget that its last attempts failed.
        let lingers_until = (lane.strikes.get() > 0 || lane.open_breaker().is_some()).then(|| Instant::now() + LINGER);
        while front.ready.is_empty() && lane.news.get().is_none() && !self.stopping.is_cancelled() {
            match due {
                None if lane.in_flight.get() > 0 => {
                    lane.stirred_or(None).await;
                    break;
                }
                None if lingers_until.is_none_or(|until| until <= Instant::now()) => return None,
                Some(due) if due <= Instant::now() => break,
                _ => lane.stirred_or(due.or(lingers_until)).await,
            }
        }
        Some(front.ready)
    }

    /// Starts a delivery, and waits until it has its turn.
    async fn launch(self: &Rc<Self>, lane: &Rc<LaneState>, head: Ready, is_probe: bool) -> Launched {
        let urgency = head.urgency;
        let is_off = || self.must_reconsider(lane, urgency) || !is_probe && lane.open_breaker().is_some();
        let called_off = async || {
            while !is_off() {
                lane.stirred.notified().await;
            }
        };
        let early = tokio::select! {
            biased;
            () = called_off() => return Launched::Withdrawn,
            // An urgent message does not wait behind other lanes before it asks for a turn.
            () = async {}, if urgency < Wishes::QUEUED_URGENCY => None,
            early = self.early.clone().acquire_owned() => early.ok(),
        };
        let (started, start) = oneshot::channel();
        spawn_local(self.clone().deliver(lane.clone(), head, early, started));
        let start = tokio::select! {
            biased;
            start = start => start,
            () = called_off() => return Launched::Withdrawn,
        };
        let Ok(Start::Blocked(head, wait)) = start else { return Launched::Gone };
        lane.stirred_or(Some(Instant::now() + wait)).await;
        Launched::Blocked(head)
    }

    /// One round of an open breaker: wait, call `auth.verify`, then send one message. False when the lane is empty.
    async fn probe(self: &Rc<Self>, lane: &Rc<LaneState>, breaker: &Breaker) -> bool {
        // First, because a lane with nothing ready must not keep the account's other lanes from probing.
        let Some(mut ready) = self.load(lane, 1).await else { return false };
        let Some(head) = ready.pop() else { return true };
        let turn = async {
            let prober = breaker.prober.lock().await;
            while let Some(at) = breaker.next_probe().filter(|&at| at > Instant::now()) {
                tokio::select! {
                    () = sleep_until(at) => {}
                    () = breaker.hurried.notified() => {}
                }
            }
            prober
        };
        let Some(_prober) = self.stopping.run_until_cancelled(turn).await else { return true };
        if breaker.next_probe().is_none() || self.courier.queue().board.is_paused(&lane.names) {
            return true;
        }
        if self.stopping.run_until_cancelled(self.verify(lane, &head)).await == Some(true) {
            self.launch(lane, head, true).await;
            while lane.in_flight.get() > 0 {
                lane.stirred_or(None).await;
            }
        }
        breaker.back_off();
        true
    }
}
