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

pub(super) type Reply = oneshot::Sender<Result<Turn, TurnRefusal>>;

/// Gives out turns.
pub struct Turns(Arc<SharedScheduler>);

pub(super) struct SharedScheduler {
    state: Mutex<State>,
    alarm: Condvar,
    clock: Clock,
    arrivals: AtomicU64,
    #[cfg(feature = "redis")]
    store: std::sync::OnceLock<Store>,
}

struct State {
    scheduler: Scheduler<Reply>,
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
        let state = State { scheduler, wakes_at: None, latest: Mono(0), has_timer: clock.is_manual(), closed: false };
        let shared = Arc::new(SharedScheduler {
            state: state.into(),
            alarm: Condvar::new(),
            clock,
            arrivals: 0.into(),
            #[cfg(feature = "redis")]
            store: Default::default(),
        });
        shared.clock.drive(Arc::downgrade(&shared) as _);
        Self(shared)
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
    pub fn with<R>(&self, act: impl FnOnce(&mut Scheduler<Reply>, Now) -> R) -> R {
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
    pub(super) async fn take(&self, claim: &Claim<'_>, ask: impl FnOnce(Mono) -> Arrival) -> Result<Turn, TurnRefusal> {
        #[cfg(feature = "redis")]
        if let Some(store) = self.0.store.get().filter(|_| !claim.parts.is_empty()) {
            return Box::pin(self.take_with_others(store, claim, ask(self.now().mono))).await;
        }
        self.take_here(claim, ask).await
    }

    /// A turn that the store does not confirm goes back to its place in line.
    #[cfg(feature = "redis")]
    async fn take_with_others(
        &self,
        store: &Store,
        claim: &Claim<'_>,
        mut arrival: Arrival,
    ) -> Result<Turn, TurnRefusal> {
        let mut denials = Denials::until(arrival.deadline);
        loop {
            let mut turn = self.take_here(claim, |_| arrival).await?;
            match store.confirm(&mut turn, claim, &mut denials).await {
                Confirmed::Yes(with_others) => return Ok(turn.confirmed(with_others)),
                Confirmed::NotYet => turn.give_back(arrival).map_or(Ok(()), Err)?,
                Confirmed::Unreachable => return Err(TurnRefusal::STORE_AWAY),
            }
            arrival.is_back = true;
        }
    }

    async fn take_here(&self, claim: &Claim<'_>, ask: impl FnOnce(Mono) -> Arrival) -> Result<Turn, TurnRefusal> {
        let mut waiting = None;
        let at_once = self.with(|scheduler, now| {
            let arrival = ask(now.mono);
            let reply = || {
                let (reply, answer) = oneshot::channel();
                waiting = Some((answer, InLine(&self.0, Some(arrival.ticket))));
                reply
            };
            scheduler.arrive(claim, arrival, reply, now)
        });
        let Some((answer, mut in_line)) = waiting else {
            return at_once.expect("it is answered at once, or waits").map(|grant| Turn::new(self.0.clone(), grant));
        };
        let answer = answer.await.expect("every waiter is answered");
        in_line.1 = None;
        answer
    }
}

impl Drop for Turns {
    fn drop(&mut self) {
        self.0.state.lock().closed = true;
        self.0.alarm.notify_one();
    }
}

impl SharedScheduler {
    pub(super) fn with<R>(self: &Arc<Self>, act: impl FnOnce(&mut Scheduler<Reply>, Now) -> R) -> R {
        let mut state = self.state.lock();
        let now = self.clock.now().not_before(state.latest);
        state.latest = now.mono;
        let result = act(&mut state.scheduler, now);
        if let Some(deadline) = state.scheduler.next_deadline()
            && state.wakes_at.is_none_or(|wakes_at| deadline + SHORTEST_SLEEP < wakes_at)
        {
            state.wakes_at = Some(deadline);
            self.alarm.notify_one();
            if !std::mem::replace(&mut state.has_timer, true) {
                let timer = self.clone();
                let thread = std::thread::Builder::new().name("paceline-pace".into());
                thread.spawn(move || timer.keep_time()).expect("a thread can be started");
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

    fn keep_time(self: Arc<Self>) {
        loop {
            self.with(Scheduler::advance);
            let mut state = self.state.lock();
            let now = self.clock.now().mono;
            state.wakes_at = state.scheduler.next_deadline().map(|deadline| deadline.max(now + SHORTEST_SLEEP));
            match state.wakes_at {
                _ if state.closed => return,
                Some(at) => _ = self.alarm.wait_for(&mut state, (at - now).min(Span::secs(3_600)).into()),
                None => self.alarm.wait(&mut state),
            }
        }
    }
}

impl Timer for SharedScheduler {
    fn time_has_passed(self: Arc<Self>) {
        self.with(Scheduler::advance);
    }
}

/// What a store knows of a pacer that uses it.
#[cfg(feature = "redis")]
#[derive(Clone)]
pub(crate) struct WeakTurns(std::sync::Weak<SharedScheduler>);

#[cfg(feature = "redis")]
impl WeakTurns {
    pub fn is_alive(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn used(&self, batch: usize, since: Mono) -> Option<Vec<paceline_core::schedule::Used>> {
        self.0.upgrade()?.with(|scheduler, now| scheduler.used(batch, since, now))
    }
}

struct InLine<'t>(&'t Arc<SharedScheduler>, Option<Ticket>);

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.1 {
            self.0.with(|scheduler, now| scheduler.cancel(ticket, now));
        }
    }
}
