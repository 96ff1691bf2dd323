//! This module drives the core's scheduler, which does no I/O, with a lock, a clock and a timer.
//!
//! The timer is a thread instead of a task, so callers on any number of async runtimes can share one scheduler. The
//! thread starts at the first deadline, so an engine that paces nothing has no thread. While nothing is due, the thread
//! sleeps without a timeout.
//!
//! Turns are sent to their waiters only after the lock is released, because dropping an undelivered turn takes the
//! lock.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use paceline_core::claim::{Claim, QuotaId};
use paceline_core::policy::Policy;
use paceline_core::schedule::{Arrival, Bounds, PausedScope, Scheduler, Ticket, TurnRefusal};
use paceline_core::time::{Mono, Now, Span};
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use super::Turn;
use crate::Clock;
use crate::clock::Timer;
#[cfg(feature = "redis")]
use crate::store::redis::{Confirmation, Denials, RedisStore};

/// The timer's coalescing interval: turns that fall due within it are granted together. The scheduler compensates for
/// the lateness.
const SHORTEST_SLEEP: Span = Span(500);

/// The channel on which a waiter receives its turn or its refusal.
pub(super) type TurnSender = oneshot::Sender<Result<Turn, TurnRefusal>>;

/// The handle that grants turns. Dropping the handle stops the timer thread.
pub struct Turns(Arc<TimedScheduler>);

/// The scheduler and its timer, shared by [`Turns`], the timer thread and every [`Turn`].
pub(super) struct TimedScheduler {
    state: Mutex<SchedulerState>,
    timer_wakeup: Condvar,
    clock: Clock,
    /// The next request's sequence number, which orders waiters of equal urgency.
    arrivals: AtomicU64,
    #[cfg(feature = "redis")]
    store: std::sync::OnceLock<RedisStore>,
}

struct SchedulerState {
    scheduler: Scheduler<TurnSender>,
    /// The time at which the timer thread wakes without being notified.
    wakes_at: Option<Mono>,
    /// The latest time that the scheduler has seen. Clock readings are clamped to this time, because readings from
    /// different threads may be out of order.
    latest: Mono,
    /// Whether the timer thread has started, or is not needed because the clock is manual.
    has_timer: bool,
    /// Whether [`Turns`] has been dropped, which tells the timer thread to exit.
    closed: bool,
}

impl Turns {
    /// Creates a scheduler with no usage.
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

    /// Creates a scheduler with no usage, for a policy's quotas.
    pub fn for_policy(policy: &Policy, clock: Clock) -> Self {
        let turns = Self::new(Bounds::of(policy), clock);
        turns.with(|scheduler, now| scheduler.set_policy(policy, now));
        turns
    }

    /// Makes `store` confirm each turn from now on.
    #[cfg(feature = "redis")]
    pub fn share(&self, store: RedisStore) {
        store.register_pacer(WeakTurns(Arc::downgrade(&self.0)));
        _ = self.0.store.set(store);
    }

    /// The current time on the scheduler's clock.
    pub fn now(&self) -> Now {
        self.0.clock.now()
    }

    /// Runs `act` on the locked scheduler, and then delivers any turns that have been granted.
    pub fn with<R>(&self, act: impl FnOnce(&mut Scheduler<TurnSender>, Now) -> R) -> R {
        self.0.with(act)
    }

    /// Lists the paused scopes. The lock is released between batches of scopes.
    pub fn paused(&self) -> Vec<PausedScope> {
        (0..).map_while(|batch| self.with(|scheduler, now| scheduler.paused(batch, now))).flatten().collect()
    }

    /// Resets the scopes that `is_selected` picks: each loses its usage, its pause and its learned limits.
    pub fn reset_scopes(&self, is_selected: impl Fn(QuotaId, &str) -> bool) {
        let mut batch = 0;
        while self.with(|scheduler, now| scheduler.reset_scopes(batch, &is_selected, now)) {
            batch += 1;
        }
    }

    pub(super) fn next_arrival(&self) -> u64 {
        self.0.arrivals.fetch_add(1, Relaxed)
    }

    /// Waits for a turn. Dropping the future removes the request from the wait queue.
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

    /// Waits for a turn that the local scheduler grants and the shared store then confirms. A request whose turn is not
    /// confirmed returns to its original position in the wait queue.
    #[cfg(feature = "redis")]
    async fn take_confirmed(
        &self,
        store: &RedisStore,
        claim: &Claim<'_>,
        mut arrival: Arrival,
    ) -> Result<Turn, TurnRefusal> {
        let mut denials = Denials::until(arrival.deadline);
        loop {
            let mut turn = self.take_local(claim, |_| arrival).await?;
            match store.confirm(&mut turn, claim, &mut denials).await {
                Confirmation::Yes(shared_turn) => return Ok(turn.confirmed(shared_turn)),
                Confirmation::NotYet => {
                    if let Some(refusal) = turn.give_back(arrival) {
                        return Err(refusal);
                    }
                }
                Confirmation::Unreachable => return Err(TurnRefusal::STORE_UNAVAILABLE),
            }
            arrival.was_denied = true;
        }
    }

    /// Waits for a turn from this node's scheduler. A request that need not wait allocates no channel.
    async fn take_local(
        &self,
        claim: &Claim<'_>,
        make_arrival: impl FnOnce(Mono) -> Arrival,
    ) -> Result<Turn, TurnRefusal> {
        let mut waiting = None;
        let immediate = self.with(|scheduler, now| {
            let arrival = make_arrival(now.mono);
            let enqueue = || {
                let (sender, receiver) = oneshot::channel();
                let guard = WaiterGuard { timed_scheduler: &self.0, ticket: Some(arrival.ticket) };
                waiting = Some((receiver, guard));
                sender
            };
            scheduler.arrive(claim, arrival, enqueue, now)
        });
        let Some((receiver, mut guard)) = waiting else {
            return immediate.expect("it is answered at once, or waits").map(|grant| Turn::new(self.0.clone(), grant));
        };
        let result = receiver.await.expect("every waiter is answered");
        guard.ticket = None;
        result
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.timer_wakeup.notify_one();
    }
}

impl TimedScheduler {
    /// Runs `act` on the locked scheduler, wakes or starts the timer thread if the next deadline has moved earlier, and
    /// delivers the turns and refusals that are ready.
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
            if !state.has_timer {
                state.has_timer = true;
                let timer = self.clone();
                let thread = std::thread::Builder::new().name("paceline-pace".into());
                thread.spawn(move || timer.run_timer()).expect("a thread can be started");
            }
        }
        let answers = state.scheduler.answers();
        // The lock is released first, because a turn whose waiter has gone is dropped, and dropping a turn takes the
        // lock.
        drop(state);
        for (sender, answer) in answers {
            _ = sender.send(answer.map(|grant| Turn::new(self.clone(), grant)));
        }
        result
    }

    /// Runs the timer thread, which advances the scheduler at each deadline until [`Turns`] is dropped.
    fn run_timer(self: Arc<Self>) {
        loop {
            self.with(Scheduler::advance);
            let mut state = self.state.lock();
            let now = self.clock.now().mono;
            state.wakes_at = state.scheduler.next_deadline().map(|deadline| deadline.max(now + SHORTEST_SLEEP));
            if state.closed {
                return;
            }
            match state.wakes_at {
                Some(at) => {
                    let timeout = (at - now).min(Span::secs(3_600));
                    self.timer_wakeup.wait_for(&mut state, timeout.into());
                }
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

/// A shared store's weak handle on a scheduler, through which the store resyncs paced usage after an outage.
#[cfg(feature = "redis")]
#[derive(Clone)]
pub(crate) struct WeakTurns(std::sync::Weak<TimedScheduler>);

#[cfg(feature = "redis")]
impl WeakTurns {
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }

    /// Returns the usage that the store may lack for one `batch` of scopes. Returns `None` past the last batch, or if
    /// the scheduler is gone.
    pub fn used(&self, batch: usize, since: Mono) -> Option<Vec<paceline_core::schedule::ScopeUsage>> {
        self.0.upgrade()?.with(|scheduler, now| scheduler.used(batch, since, now))
    }
}

/// A drop guard that removes a waiter from the wait queue if the waiter's future is dropped.
struct WaiterGuard<'t> {
    timed_scheduler: &'t Arc<TimedScheduler>,
    /// The waiter's ticket, or `None` once the waiter has been answered.
    ticket: Option<Ticket>,
}

impl Drop for WaiterGuard<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.timed_scheduler.with(|scheduler, now| scheduler.cancel(ticket, now));
        }
    }
}
