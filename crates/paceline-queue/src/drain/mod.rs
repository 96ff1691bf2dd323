//! Delivering what is stored: a task for each lane that has messages, each asking the pacer for one turn at a time.

mod board;
mod breaker;
mod delivery;
mod lane;

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use ahash::HashMap;
pub use board::{Board, Hold};
use breaker::Breaker;
use bytes::Bytes;
use compact_str::CompactString;
use http::{Request, Response};
use lane::LaneState;
use paceline::Policy;
use paceline::engine::{Course, Enforcer, Turns};
use paceline_core::claim::{Claim, Owner, Part};
use paceline_core::judge::Outcome;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio_util::sync::CancellationToken;

use crate::Queue;
use crate::message::Lane;
use crate::store::Result;

/// How many messages may be between their turn and their first byte. One commit then opens no more connections than
/// this, and a crash during it leaves no more unknown.
const MAX_DEPARTING: usize = 256;
/// How many messages may wait for one of those places with a turn that they got at once. When the drain cannot keep up,
/// the other lanes wait before they ask, and so hold no turn and no task meanwhile.
const MAX_EARLY: usize = 256;
/// How long to wait before asking a store again that has failed.
const STORE_PAUSE: Duration = Duration::from_secs(1);

/// How late an operator's pause may reach the other nodes.
const CATCH_UP_EVERY: Duration = Duration::from_millis(500);

/// The drain's way to the upstream, and to the rest of the gateway.
pub trait Courier: 'static {
    /// The queue.
    fn queue(&self) -> &Queue;
    /// The policy in force.
    fn policy(&self) -> Arc<Policy>;
    /// The pacer.
    fn turns(&self) -> &Turns;
    /// The plans, and the proven credentials.
    fn enforcer(&self) -> &Enforcer;
    /// Hears of each attempt, and how long it took.
    fn attempted(&self, policy: &Arc<Policy>, course: &Course, took: Duration);
    /// Sends a request once, if `departing` agrees just before it is written. The error is the outcome and its cause.
    fn send(
        &self,
        request: Request<Bytes>,
        departing: impl FnMut() -> bool,
    ) -> impl Future<Output = std::result::Result<Response<Bytes>, (Outcome, String)>>;
}

struct Drain<C> {
    courier: C,
    lanes: RefCell<HashMap<i64, Rc<LaneState>>>,
    accounts: RefCell<HashMap<CompactString, Weak<Breaker>>>,
    early: Arc<Semaphore>,
    departing: Semaphore,
    stopping: CancellationToken,
}

/// Drains until `stopping`, and then until the messages on their way are settled. It needs a local runtime.
pub async fn run(courier: impl Courier, stopping: CancellationToken) {
    let (lanes, accounts) = Default::default();
    let (early, departing) = (Semaphore::new(MAX_EARLY).into(), Semaphore::new(MAX_DEPARTING));
    let drain = Rc::new(Drain { courier, lanes, accounts, early, departing, stopping });
    drain.stopping.run_until_cancelled(async { tokio::join!(drain.dispatch(), drain.tidy(), drain.catch_up()) }).await;
    drain.lanes.borrow().values().for_each(|lane| lane.stir(None));
    // Each task holds a reference.
    while Rc::strong_count(&drain) > 1 {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    drain.courier.queue().store.resign().await;
}

/// Gives the pacer back the pauses that the upstream asked for before a restart, and the enforcer the credentials
/// that have been good for a message.
pub async fn restore(queue: &Queue, policy: &Policy, turns: &Turns, enforcer: &Enforcer) -> Result<()> {
    for throttle in queue.store.throttles().await? {
        let Some(quota) = policy.quotas.iter().find(|quota| quota.base.id == throttle.quota) else { continue };
        let parts = [Part { allowance: &quota.base, key: throttle.key }].into_iter().collect();
        let claim = Claim { cost: 1, owner: Owner::named("", true), parts };
        turns.with(|scheduler, now| scheduler.pause(&claim, now.mono + (throttle.until - now.wall), now));
    }
    queue.store.proven().await?.iter().for_each(|account| enforcer.prove(account));
    Ok(())
}

impl<C: Courier> Drain<C> {
    async fn dispatch(self: &Rc<Self>) {
        let queue = self.courier.queue();
        loop {
            tokio::select! {
                news = queue.store.bell().heard() => news.into_iter().for_each(|(id, (lane, urgency))| self.wake(id, lane, urgency)),
                () = queue.board.changed.notified() => self.lanes.borrow().values().for_each(|lane| lane.reconsider()),
            }
        }
    }

    fn wake(self: &Rc<Self>, id: i64, lane: Lane, urgency: u8) {
        let start = || {
            let mut accounts = self.accounts.borrow_mut();
            let halt = accounts.get(&lane.account).and_then(Weak::upgrade).unwrap_or_default();
            accounts.insert(lane.account.clone(), Rc::downgrade(&halt));
            let state = Rc::new(LaneState::new(id, lane, halt));
            spawn_local(self.clone().drain_lane(state.clone()));
            state
        };
        self.lanes.borrow_mut().entry(id).or_insert_with(start).stir(Some(urgency));
    }

    fn retire(&self, lane: &LaneState) {
        self.lanes.borrow_mut().remove(&lane.id);
        let board = &self.courier.queue().board;
        board.set_stopped(lane.id, None);
        if Rc::strong_count(&lane.halt) == 1 {
            self.accounts.borrow_mut().remove(&lane.names.account);
            board.set_halted(&lane.names.account, None);
        }
    }

    async fn catch_up(&self) {
        loop {
            tokio::time::sleep(CATCH_UP_EVERY).await;
            _ = self.courier.queue().catch_up().await;
        }
    }

    async fn tidy(&self) {
        loop {
            let has_more = self.courier.queue().store.tidy(self.courier.policy().queue.retention).await;
            tokio::time::sleep(if matches!(has_more, Ok(true)) { Duration::from_millis(10) } else { STORE_PAUSE })
                .await;
        }
    }
}
