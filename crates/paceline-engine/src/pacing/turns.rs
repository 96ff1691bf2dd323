//! The scheduler, with a clock.
//!
//! Its timer is a thread, not a task: it belongs to no runtime, so callers on any number of runtimes share it, and it
//! sleeps without a time-out when nothing is due. It starts with the first deadline, so an engine that paces nothing has none.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use paceline_core::claim::{Claim, QuotaId};
use paceline_core::policy::Policy;
use paceline_core::schedule::{Arrival, Bounds, Paused, Scheduler, Ticket, TurnRefusal};
use paceline_core::time::{Mono, Now, Span};
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::Turn;
use crate::Clock;
use crate::clock::Timer;
#[cfg(feature = "redis")]
use crate::store::redis::{Confirmed, Denials, Store};

/// Turns that fall due within this are given together. The scheduler makes up for the lateness.
const SHORTEST_SLEEP: Span = Span(500);

pub(super) type TurnSender = oneshot::Sender<Result<Turn, TurnRefusal>>;

/// Gives out turns.
pub struct Turns(Arc<TimedScheduler>);

pub(super) struct TimedScheduler {
    state: Mutex<SchedulerState>,
    timer_wakeup: Condvar,
    clock: Clock,
    arrivals: AtomicU64,
    #[cfg(feature = "redis")]
    store: std::sync::OnceLock<Store>,
}

struct SchedulerState {
    scheduler: Scheduler<TurnSender>,
    /// When the timer thread wakes by itself.
    wakes_at: Option<Mono>,
    /// Keeps readings from different threads in order.
    latest: Mono,
    /// Whether the timer thread has started, or is not needed because the clock is a manual one.
    has_timer: bool,
    closed: bool,
}

impl Turns {
    /// A scheduler with nothing counted. Its timer thread ends when this is dropped.
    pub fn new(bounds: Bounds, clock: Clock) -> Self {
        let scheduler = Scheduler::new(bounds);
        let state =
            SchedulerState { scheduler, wakes_at: None, latest: Mono(0), has_timer: clock.is_manual(), closed: false };
        let timed_scheduler = Arc::new(TimedScheduler {
            state: state.into(),
            timer_wakeup: Condvar::new(),
            clock,
            arrivals: 0.into(),
            #[cfg(feature = "redis")]
            store: Default::default(),
        });
        timed_scheduler.clock.register_timer(Arc::downgrade(&timed_scheduler) as _);
        Self(timed_scheduler)
    }

    /// The same, for a policy's quotas.
    pub fn under(policy: &Policy, clock: Clock) -> Self {
        let turns = Self::new(Bounds::of(policy), clock);
        turns.with(|scheduler, now| scheduler.set_policy(policy, now));
        turns
    }

    /// Has `store` confirm each turn from now on.
    #[cfg(feature = "redis")]
    pub fn share(&self, store: Store) {
        store.follow(WeakTurns(Arc::downgrade(&self.0)));
        _ = self.0.store.set(store);
    }

    /// The time.
    pub fn now(&self) -> Now {
        self.0.clock.now()
    }

    /// Acts on the scheduler.
    pub fn with<R>(&self, act: impl FnOnce(&mut Scheduler<TurnSender>, Now) -> R) -> R {
        self.0.with(act)
    }

    /// The paused scopes. Those that `forget` picks lose all that was learned about them instead.
    pub fn paused(&self, forget: impl Fn(QuotaId, &str) -> bool) -> Vec<Paused> {
        (0..).map_while(|batch| self.with(|scheduler, now| scheduler.paused(batch, &forget, now))).flatten().collect()
    }

    pub(super) fn next_arrival(&self) -> u64 {
        self.0.arrivals.fetch_add(1, Relaxed)
    }

    /// Waits for a turn. Dropping the future gives up the place in line.
    pub(super) async fn take(
        &self,
        claim: &Claim<'_>,
        make_arrival: impl FnOnce(Mono) -> Arrival,
    ) -> Result<Turn, TurnRefusal> {
        #[cfg(feature = "redis")]
        if let Some(store) = self.0.store.get().filter(|_| !claim.parts.is_empty()) {
            return Box::pin(self.take_confirmed(store, claim, make_arrival(self.now().mono))).await;
        }
        self.take_local(claim, make_arrival).await
    }

    /// A turn that the store does not confirm goes back to its place in line.
    #[cfg(feature = "redis")]
    async fn take_confirmed(
        &self,
        store: &Store,
        claim: &Claim<'_>,
        mut arrival: Arrival,
    ) -> Result<Turn, TurnRefusal> {
        let mut denials = Denials::until(arrival.deadline);
        loop {
            let mut turn = self.take_local(claim, |_| arrival).await?;
            match store.confirm(&mut turn, claim, &mut denials).await {
                Confirmed::Yes(shared_turn) => return Ok(turn.confirmed(shared_turn)),
                Confirmed::NotYet => turn.give_back(arrival).map_or(Ok(()), Err)?,
                Confirmed::Unreachable => return Err(TurnRefusal::STORE_AWAY),
            }
            arrival.is_back = true;
        }
    }

    async fn take_local(
        &self,
        claim: &Claim<'_>,
        make_arrival: impl FnOnce(Mono) -> Arrival,
    ) -> Result<Turn, TurnRefusal> {
        let mut waiting = None;
        let immediate = self.with(|scheduler, now| {
            let arrival = make_arrival(now.mono);
            let reply = || {
                let (reply, answer) = oneshot::channel();
                waiting = Some((answer, WaiterGuard(&self.0, Some(arrival.ticket))));
                reply
            };
            scheduler.arrive(claim, arrival, reply, now)
        });
        let Some((answer, mut guard)) = waiting else {
            return immediate.expect("it is answered at once, or waits").map(|grant| Turn::new(self.0.clone(), grant));
        };
        let answer = answer.await.expect("every waiter is answered");
        guard.1 = None;
        answer
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.timer_wakeup.notify_one();
    }
}

impl TimedScheduler {
    pub(super) fn with<R>(self: &Arc<Self>, act: impl FnOnce(&mut Scheduler<TurnSender>, Now) -> R) -> R {
        let mut state = self.state.lock();
        let now = self.clock.now().not_before(state.latest);
        state.latest = now.mono;
        let result = act(&mut state.scheduler, now);
        if let Some(deadline) = state.scheduler.next_deadline()
            && state.wakes_at.is_none_or(|wakes_at| deadline + SHORTEST_SLEEP < wakes_at)
        {
            state.wakes_at = Some(deadline);
            self.timer_wakeup.notify_one();
            if !std::mem::replace(&mut state.has_timer, true) {
                let timer = self.clone();
                let thread = std::thread::Builder::new().name("paceline-pace".into());
                thread.spawn(move || timer.run_timer()).expect("a thread can be started");
            }
        }
        let answers = state.scheduler.answers();
        // A turn that nobody receives is dropped, which takes the lock.
        drop(state);
        for (reply, answer) in answers {
            _ = reply.send(answer.map(|grant| Turn::new(self.clone(), grant)));
        }
        result
    }

    fn run_timer(self: Arc<Self>) {
        loop {
            self.with(Scheduler::advance);
            let mut state = self.state.lock();
            let now = self.clock.now().mono;
            state.wakes_at = state.scheduler.next_deadline().map(|deadline| deadline.max(now + SHORTEST_SLEEP));
            match state.wakes_at {
                _ if state.closed => return,
                Some(at) => _ = self.timer_wakeup.wait_for(&mut state, (at - now).min(Span::secs(3_600)).into()),
                None => self.timer_wakeup.wait(&mut state),
            }
        }
    }
}

impl Timer for TimedScheduler {
    fn on_clock_moved(self: Arc<Self>) {
        self.with(Scheduler::advance);
    }
}

/// What a store knows of a pacer that uses it.
#[cfg(feature = "redis")]
#[derive(Clone)]
pub(crate) struct WeakTurns(std::sync::Weak<TimedScheduler>);

#[cfg(feature = "redis")]
impl WeakTurns {
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn used(&self, batch: usize, since: Mono) -> Option<Vec<paceline_core::schedule::Used>> {
        self.0.upgrade()?.with(|scheduler, now| scheduler.used(batch, since, now))
    }
}

struct WaiterGuard<'t>(&'t Arc<TimedScheduler>, Option<Ticket>);

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.1 {
            self.0.with(|scheduler, now| scheduler.cancel(ticket, now));
        }
    }
}
