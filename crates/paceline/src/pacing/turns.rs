//! The scheduler, with a clock.
//!
//! Its timer is a thread, not a task: it belongs to no runtime, so callers on any number of runtimes share it, and it
//! sleeps without a time-out when nothing is due.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use paceline_core::claim::{Claim, QuotaId};
use paceline_core::judge::Judgement;
use paceline_core::schedule::{Arrival, Bounds, Grant, Paused, Refusal, Scheduler, Ticket};
use paceline_core::time::{Mono, Now, Span};
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;

use crate::Clock;
#[cfg(feature = "redis")]
use crate::redis::{Confirmed, SharedTurn, Store};

/// Turns that fall due within this are given together. The scheduler makes up for the lateness.
const SHORTEST_SLEEP: Span = Span(500);

type Reply = oneshot::Sender<Result<Turn, Refusal>>;

/// Gives out turns.
pub struct Turns(Arc<Shared>);

struct Shared {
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
    closed: bool,
}

impl Turns {
    /// Starts the timer thread, which ends when this is dropped.
    pub fn new(bounds: Bounds) -> Self {
        let state = State { scheduler: Scheduler::new(bounds), wakes_at: None, latest: Mono(0), closed: false };
        let shared = Arc::new(Shared {
            state: state.into(),
            alarm: Condvar::new(),
            clock: Clock::default(),
            arrivals: 0.into(),
            #[cfg(feature = "redis")]
            store: Default::default(),
        });
        let timer = shared.clone();
        std::thread::Builder::new()
            .name("paceline-pace".into())
            .spawn(move || timer.keep_time())
            .expect("a thread can be started");
        Self(shared)
    }

    /// Has `store` confirm each turn from now on.
    #[cfg(feature = "redis")]
    pub fn share(&self, store: Store) {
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
    pub(super) async fn take(&self, claim: &Claim<'_>, ask: impl FnOnce(Mono) -> Arrival) -> Result<Turn, Refusal> {
        #[cfg(feature = "redis")]
        if let Some(store) = self.0.store.get().filter(|_| !claim.parts.is_empty()) {
            return Box::pin(self.take_with_others(store, claim, ask(self.now().mono))).await;
        }
        self.take_here(claim, ask).await
    }

    /// A turn that the store does not confirm goes back to its place in line.
    #[cfg(feature = "redis")]
    async fn take_with_others(&self, store: &Store, claim: &Claim<'_>, arrival: Arrival) -> Result<Turn, Refusal> {
        loop {
            let mut turn = self.take_here(claim, |_| arrival).await?;
            let confirmed = store.confirm(&mut turn, claim).await;
            if let Confirmed::Yes(shared) = confirmed {
                turn.held().with_others = Some(shared);
                return Ok(turn);
            }
            turn.with(|scheduler, grant, _| scheduler.take_back(grant));
            if matches!(confirmed, Confirmed::Unreachable) {
                return Err(Refusal::STORE_AWAY);
            }
            if let Some(refusal) = turn.with(|scheduler, grant, now| scheduler.overdue(grant, arrival, now)) {
                return Err(refusal);
            }
        }
    }

    async fn take_here(&self, claim: &Claim<'_>, ask: impl FnOnce(Mono) -> Arrival) -> Result<Turn, Refusal> {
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
            return at_once.expect("it is answered at once, or waits").map(|grant| self.0.turn(grant));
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

impl Shared {
    fn with<R>(self: &Arc<Self>, act: impl FnOnce(&mut Scheduler<Reply>, Now) -> R) -> R {
        let mut state = self.state.lock();
        let now = self.clock.now().not_before(state.latest);
        state.latest = now.mono;
        let result = act(&mut state.scheduler, now);
        if let Some(deadline) = state.scheduler.next_deadline()
            && state.wakes_at.is_none_or(|wakes_at| deadline + SHORTEST_SLEEP < wakes_at)
        {
            state.wakes_at = Some(deadline);
            self.alarm.notify_one();
        }
        let answers = state.scheduler.answers();
        // A turn that nobody receives is dropped, which takes the lock.
        drop(state);
        for (reply, answer) in answers {
            _ = reply.send(answer.map(|grant| self.turn(grant)));
        }
        result
    }

    fn turn(self: &Arc<Self>, grant: Grant) -> Turn {
        Turn(Some(Box::new(Held {
            shared: self.clone(),
            grant,
            #[cfg(feature = "redis")]
            with_others: None,
        })))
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

struct InLine<'t>(&'t Arc<Shared>, Option<Ticket>);

impl Drop for InLine<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.1 {
            self.0.with(|scheduler, now| scheduler.cancel(ticket, now));
        }
    }
}

/// Leave to make one call. The call is in flight until this is dropped.
#[must_use]
pub struct Turn(Option<Box<Held>>);

struct Held {
    shared: Arc<Shared>,
    grant: Grant,
    #[cfg(feature = "redis")]
    with_others: Option<SharedTurn>,
}

impl Turn {
    fn held(&mut self) -> &mut Held {
        self.0.as_mut().expect("it is taken only when dropped")
    }

    pub(crate) fn with<R>(&mut self, act: impl FnOnce(&mut Scheduler<Reply>, &mut Grant, Now) -> R) -> R {
        let Held { shared, grant, .. } = self.held();
        shared.with(|scheduler, now| act(scheduler, grant, now))
    }

    /// Says that the request is being written now.
    #[doc(hidden)]
    pub fn depart(&mut self) {
        self.with(|scheduler, grant, now| scheduler.depart(grant, now));
    }

    /// For each part of the claim, how long the upstream has said that it must wait.
    #[doc(hidden)]
    pub fn pauses(&mut self) -> Vec<Span> {
        self.with(|scheduler, grant, now| scheduler.pauses(grant).map(|until| until - now.mono).collect())
    }

    pub(super) fn learn(&mut self, judgement: &Judgement) {
        #[cfg(feature = "redis")]
        if let Some(with_others) = self.held().with_others.take() {
            with_others.learn(self, judgement);
            return self.held().with_others = Some(with_others);
        }
        self.with(|scheduler, grant, now| scheduler.learn(grant, judgement, now));
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if let Some(Held { shared, grant, .. }) = self.0.take().map(|held| *held) {
            shared.with(|scheduler, now| scheduler.release(grant, now));
        }
    }
}

impl std::fmt::Debug for Turn {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Turn").finish_non_exhaustive()
    }
}
