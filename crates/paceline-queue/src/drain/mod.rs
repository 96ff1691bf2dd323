//! Delivering what is stored: a task for each lane that has messages, each asking the pacer for one turn at a time.

mod attribution;
mod breaker;
mod credentials;
mod delivery;
mod lane;
mod lane_status;
mod outage;
mod parking;
mod probe;
mod probe_budget;
mod spares;
mod window;

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use ahash::{HashMap, HashSet};
use bytes::Bytes;
use compact_str::CompactString;
use credentials::AccountState;
use http::{HeaderMap, Request, Response, StatusCode};
use lane::LaneState;
pub use lane_status::{Hold, LaneStatus};
use outage::UpstreamHealth;
use paceline_core::claim::{Claim, Owner, Part};
use paceline_core::judge::Outcome;
use paceline_core::policy::Policy;
use paceline_core::time::Span;
use paceline_engine::pacing::RetryState;
use paceline_engine::{Body, Engine};
pub use spares::Spares;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio_util::sync::CancellationToken;

use crate::Queue;
use crate::message::Lane;
use crate::store::Result;

/// How many messages may wait for room at the upstream with a turn that they got at once. When the drain cannot keep up,
/// the other lanes wait before they ask, and so hold no turn and no task meanwhile.
const MAX_PENDING_DELIVERIES: usize = 256;
/// How long to wait before asking a store again that has failed.
const STORE_RETRY_DELAY: Duration = Duration::from_secs(1);

/// How late an operator's pause may reach the other nodes.
const CATCH_UP_EVERY: Duration = Duration::from_millis(500);

/// What came of the policy's harmless call, `auth.verify`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verification {
    /// The upstream accepts the credential.
    Accepted,
    /// It does not know the credential.
    Unauthorized,
    /// The API itself turned the call down for another reason.
    Refused(StatusCode),
    /// The call's quota is spent, for about this long.
    Throttled(Span),
    /// The API did not answer.
    Failed,
}

/// What the provider calls the things in its reply to a send.
#[derive(Default)]
pub struct ProviderIds {
    /// The message's id.
    pub message: Option<String>,
    /// The id of its sender's business.
    pub business: Option<String>,
}

/// The drain's way to the upstream, and to the rest of the gateway.
pub trait Transport: 'static {
    /// The body of the upstream's answers.
    type Body: http_body::Body<Data = Bytes> + Unpin;

    /// The queue.
    fn queue(&self) -> &Queue;
    /// The policy in force.
    fn policy(&self) -> Arc<Policy>;
    /// The pacer, the plans, and the proven credentials.
    fn engine(&self) -> &Engine;
    /// Reads the provider's reply to a message that it has accepted.
    fn ids_in(&self, reply: &[u8]) -> ProviderIds;
    /// Hears of each attempt, and how long it took.
    fn attempted(&self, policy: &Arc<Policy>, retry_state: &RetryState, took: Duration);
    /// Makes the call `auth.verify` with the credential in `headers`. `None` if the policy has no such call.
    fn verify(&self, account: &str, headers: &HeaderMap) -> impl Future<Output = Option<Verification>>;
    /// Sends a request once, if `departing` agrees just before it is written. The error is the outcome and its cause.
    fn send(
        &self,
        request: Request<Bytes>,
        departing: impl FnMut() -> bool,
    ) -> impl Future<Output = std::result::Result<Response<Body<Self::Body>>, (Outcome, String)>>;
}

struct Drain<C> {
    transport: C,
    lanes: RefCell<HashMap<i64, Rc<LaneState>>>,
    accounts: RefCell<HashMap<CompactString, Weak<AccountState>>>,
    /// The routes whose loss has been logged under this policy.
    lost_routes: RefCell<HashSet<CompactString>>,
    pending_permits: Arc<Semaphore>,
    health: UpstreamHealth,
    stopping: CancellationToken,
}

/// Drains until `stopping`, and then until the messages on their way are settled. It needs a local runtime.
pub async fn run(transport: impl Transport, stopping: CancellationToken) {
    let (lanes, accounts, lost_routes, health) = Default::default();
    let pending_permits = Semaphore::new(MAX_PENDING_DELIVERIES).into();
    let drain = Rc::new(Drain { transport, lanes, accounts, lost_routes, pending_permits, health, stopping });
    drain
        .stopping
        .run_until_cancelled(async { tokio::join!(drain.dispatch(), drain.sweep_store(), drain.catch_up()) })
        .await;
    drain.lanes.borrow().values().for_each(|lane| lane.notify(None));
    // Each task holds a reference.
    while Rc::strong_count(&drain) > 1 {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    drain.transport.queue().store.hand_over_lanes().await;
}

/// Gives the pacer back the pauses that the upstream asked for before a restart, and the engine the credentials
/// that have been good for a message.
pub async fn restore(queue: &Queue, policy: &Policy, engine: &Engine) -> Result<()> {
    let now = engine.now().wall;
    queue.read_businesses(now).await?;
    for throttle in queue.store.throttles().await? {
        let Some(quota) = policy.quotas.iter().find(|quota| quota.base.id == throttle.quota) else { continue };
        let claim = Claim::single(Owner::named("", true), Part::new(&quota.base, throttle.key, 0));
        engine.turns.with(|scheduler, now| scheduler.pause(&claim, now.mono + (throttle.until - now.wall), now));
    }
    queue.store.proven_accounts().await?.iter().for_each(|account| engine.prove(account));
    Ok(())
}

impl<C: Transport> Drain<C> {
    async fn dispatch(self: &Rc<Self>) {
        let queue = self.transport.queue();
        loop {
            tokio::select! {
                wakeups = queue.store.notifier().notified() => wakeups.into_iter().for_each(|(id, (lane, urgency))| self.wake(id, lane, urgency)),
                () = queue.lane_status.changed.notified() => {
                    self.health.probe_now();
                    self.lanes.borrow().values().for_each(|lane| lane.probe_now());
                }
                () = queue.lane_status.reloaded.notified() => {
                    self.lost_routes.take();
                    self.unpark_lanes(|_| true);
                }
            }
        }
    }

    fn wake(self: &Rc<Self>, id: i64, lane: Lane, urgency: u8) {
        let start = || {
            let mut accounts = self.accounts.borrow_mut();
            let known = accounts.get(&lane.account).and_then(Weak::upgrade);
            let account = known.unwrap_or_else(|| AccountState::new(lane.account.clone()).into());
            accounts.insert(lane.account.clone(), Rc::downgrade(&account));
            let state = Rc::new(LaneState::new(id, lane, account));
            spawn_local(self.clone().drain_lane(state.clone()));
            state
        };
        self.lanes.borrow_mut().entry(id).or_insert_with(start).notify(Some(urgency));
    }

    fn retire(&self, lane: &LaneState) {
        self.lanes.borrow_mut().remove(&lane.id);
        let lane_status = &self.transport.queue().lane_status;
        lane_status.set_stopped(lane.id, None);
        lane_status.set_parked(lane.id, None);
        lane_status.set_throttled(lane.id, None);
        self.release_account(&lane.account);
    }

    /// Forgets an account, if the caller holds the last reference to it.
    fn release_account(&self, account: &Rc<AccountState>) {
        if Rc::strong_count(account) == 1 {
            self.accounts.borrow_mut().remove(&account.name);
            self.transport.queue().lane_status.set_halted(&account.name, None);
        }
    }

    /// Wakes the lanes that `is_meant` picks, so that they see a breaker that has opened or a credential that is refused.
    fn invalidate_lanes(&self, is_selected: impl Fn(&Lane) -> bool) {
        self.lanes
            .borrow()
            .values()
            .filter(|lane| is_selected(&lane.names))
            .for_each(|lane| lane.invalidate_prefetch());
    }

    async fn catch_up(&self) {
        loop {
            tokio::time::sleep(CATCH_UP_EVERY).await;
            let (queue, now) = (self.transport.queue(), self.transport.engine().now());
            self.health.forget_old_refusals(&queue.lane_status, now.mono);
            _ = queue.catch_up(now.wall).await;
        }
    }

    async fn sweep_store(&self) {
        loop {
            let has_more = self.transport.queue().store.sweep(self.transport.policy().queue.retention).await;
            tokio::time::sleep(if matches!(has_more, Ok(true)) {
                Duration::from_millis(10)
            } else {
                STORE_RETRY_DELAY
            })
            .await;
        }
    }
}
