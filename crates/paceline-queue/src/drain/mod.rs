//! Delivers the stored messages to the upstream, at the pace that the policy allows.
//!
//! Each lane that has messages gets a task (`lane`), which asks the pacer for one turn at a time. Each attempt is a
//! task of its own (`delivery`, `exchange`), so a lane can have several messages in flight. All tasks run on one
//! thread, and share their state through `Rc` and `Cell`.
//!
//! A message is committed as `sending` before a byte of it is written, so a crash can never cause a repeat. The price
//! is that a message which gets no answer becomes `unknown`. The remaining modules keep that price low, and keep a
//! fault from holding up messages that the fault does not concern:
//!
//! - `attribution` decides whose fault a failed attempt is.
//! - `breaker` and `probe` stop the affected lanes, and find out when those lanes can go on.
//! - `outage`, `window` and `probe_budget` bound how many messages one outage can make `unknown`.
//! - `credentials`, `spares` and `parking` deal with messages that cannot be sent although their lane is healthy.
//! - `lane_status` shows operators what is holding each lane back.

mod attribution;
mod breaker;
mod credentials;
mod delivery;
mod exchange;
mod lane;
mod lane_status;
mod outage;
mod outage_record;
mod parking;
mod probe;
mod probe_budget;
mod redact;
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

/// How many deliveries may wait for room in the congestion window with a turn that they got at once. When the drain
/// cannot keep up, the other lanes wait before they ask the pacer, and so hold no turn and no delivery task meanwhile.
const MAX_PENDING_DELIVERIES: usize = 256;
/// How long to wait before calling the store again after a failure.
const STORE_RETRY_DELAY: Duration = Duration::from_secs(1);
/// The pause between two sweeps of the store, when the first has left no work or has failed.
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// The pause between two sweeps of the store, when the first has left more work.
const SWEEP_AGAIN_AFTER: Duration = Duration::from_millis(10);

/// How often to read what other nodes have changed. This bounds how late an operator's pause reaches this node.
const CATCH_UP_EVERY: Duration = Duration::from_millis(500);

/// The result of `auth.verify`, the policy's harmless call for checking a credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verification {
    /// The upstream accepts the credential.
    Accepted,
    /// The upstream answered 401.
    Unauthorized,
    /// The API itself refused the call with another status.
    Refused(StatusCode),
    /// The call's quota is spent, for about this long.
    Throttled(Span),
    /// The API did not answer.
    Failed,
}

/// The provider's ids, from its reply to a message that it has accepted.
#[derive(Default)]
pub struct ProviderIds {
    /// The message's id.
    pub message: Option<String>,
    /// The id of the business that the message's sender belongs to.
    pub business: Option<String>,
}

/// What the drain needs of the gateway: a way to call the upstream, and the state that the two share.
pub trait Transport: 'static {
    /// The body of the upstream's answers.
    type Body: http_body::Body<Data = Bytes> + Unpin;

    /// Returns the queue to drain.
    fn queue(&self) -> &Queue;
    /// Returns the policy in force.
    fn policy(&self) -> Arc<Policy>;
    /// Returns the engine, which has the pacer, the plans and the proven credentials.
    fn engine(&self) -> &Engine;
    /// Reads the provider's ids from its reply to an accepted message.
    fn ids_from_send_reply(&self, reply: &[u8]) -> ProviderIds;
    /// Reports an attempt and its duration, for the metrics.
    fn attempted(&self, policy: &Arc<Policy>, retry_state: &RetryState, took: Duration);
    /// Makes the call `auth.verify` with the credential in `headers`. Returns `None` if the policy has no such call.
    fn verify(&self, account: &str, headers: &HeaderMap) -> impl Future<Output = Option<Verification>>;
    /// Sends a request once. `departing` is called just before the request is written, and stops the write by returning
    /// false. The error has the outcome, and a description of its cause.
    fn send(
        &self,
        request: Request<Bytes>,
        departing: impl FnMut() -> bool,
    ) -> impl Future<Output = std::result::Result<Response<Body<Self::Body>>, (Outcome, String)>>;
}

/// The state that all of the drain's tasks share.
struct Drain<C> {
    transport: C,
    /// The lanes that have a task, by id.
    lanes: RefCell<HashMap<i64, Rc<LaneState>>>,
    /// The accounts that have such a lane or a refused credential, by name.
    accounts: RefCell<HashMap<CompactString, Weak<AccountState>>>,
    /// The routes whose loss has been logged under the current policy.
    lost_routes: RefCell<HashSet<CompactString>>,
    /// The permits that enforce [`MAX_PENDING_DELIVERIES`].
    pending_permits: Arc<Semaphore>,
    health: UpstreamHealth,
    /// The record of an outage that this node last stored or read.
    recorded_outage: RefCell<Option<String>>,
    stopping: CancellationToken,
}

/// Drains the queue until `stopping` is cancelled, and then waits until the messages in flight are settled.
///
/// This function must run on a local runtime, because it calls [`spawn_local`].
pub async fn run(transport: impl Transport, stopping: CancellationToken) {
    let drain = Rc::new(Drain {
        transport,
        lanes: RefCell::default(),
        accounts: RefCell::default(),
        lost_routes: RefCell::default(),
        pending_permits: Arc::new(Semaphore::new(MAX_PENDING_DELIVERIES)),
        health: UpstreamHealth::default(),
        recorded_outage: RefCell::default(),
        stopping,
    });
    drain.stopping.run_until_cancelled(drain.resume_outage()).await;
    let background_loops = async { tokio::join!(drain.dispatch(), drain.sweep_store(), drain.catch_up()) };
    drain.stopping.run_until_cancelled(background_loops).await;
    for lane in drain.lanes.borrow().values() {
        lane.notify(None);
    }
    // Each task holds a reference to the drain, so a count of one means that all tasks have ended.
    while Rc::strong_count(&drain) > 1 {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    drain.record_outage().await;
    drain.transport.queue().store.hand_over_lanes().await;
}

/// Loads what the store remembers from before a restart: the senders' businesses, the pauses that the upstream asked
/// for, and the accounts whose credentials are proven.
pub async fn restore(queue: &Queue, policy: &Policy, engine: &Engine) -> Result<()> {
    let now = engine.now().wall;
    queue.read_businesses(now).await?;
    for throttle in queue.store.throttles().await? {
        let Some(quota) = policy.quotas.iter().find(|quota| quota.base.id == throttle.quota) else { continue };
        let claim = Claim::single(Owner::named("", true), Part::new(&quota.base, throttle.key, 0));
        engine.turns.with(|scheduler, now| scheduler.pause(&claim, now.mono + (throttle.until - now.wall), now));
    }
    for account in queue.store.proven_accounts().await? {
        engine.mark_proven(&account);
    }
    Ok(())
}

impl<C: Transport> Drain<C> {
    /// Passes events on to the lanes: new messages, an operator's pause or resume, and a reload of the policy.
    async fn dispatch(self: &Rc<Self>) {
        let queue = self.transport.queue();
        loop {
            tokio::select! {
                wakeups = queue.store.notifier().notified() => {
                    for (id, (lane, urgency)) in wakeups {
                        self.wake(id, lane, urgency);
                    }
                }
                () = queue.lane_status.pauses_changed.notified() => {
                    self.health.probe_now();
                    for lane in self.lanes.borrow().values() {
                        lane.probe_now();
                    }
                }
                () = queue.lane_status.reloaded.notified() => {
                    self.lost_routes.take();
                    self.unpark_lanes(|_| true);
                }
            }
        }
    }

    /// Tells a lane that it has a new message, and starts the lane's task if none is running.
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

    /// Forgets a lane whose task is ending, and clears the lane's holds.
    fn retire(&self, lane: &LaneState) {
        self.lanes.borrow_mut().remove(&lane.id);
        let lane_status = &self.transport.queue().lane_status;
        lane_status.set_stopped(lane.id, None);
        lane_status.set_parked(lane.id, None);
        lane_status.set_throttled(lane.id, None);
        self.release_account(&lane.account);
    }

    /// Forgets an account, if the caller holds the last reference to the account's state.
    fn release_account(&self, account: &Rc<AccountState>) {
        if Rc::strong_count(account) == 1 {
            self.accounts.borrow_mut().remove(&account.name);
            self.transport.queue().lane_status.set_halted(&account.name, None);
        }
    }

    /// Makes the selected lanes read their fronts again, so that they notice an open breaker or a refused credential.
    fn invalidate_lanes(&self, is_selected: impl Fn(&Lane) -> bool) {
        for lane in self.lanes.borrow().values().filter(|lane| is_selected(&lane.names)) {
            lane.invalidate_prefetch();
        }
    }

    /// Periodically forgets old refusals, records an outage, and reads what other nodes have changed.
    async fn catch_up(&self) {
        loop {
            tokio::time::sleep(CATCH_UP_EVERY).await;
            let queue = self.transport.queue();
            let now = self.transport.engine().now();
            self.health.forget_old_refusals(&queue.lane_status, now.mono);
            self.record_outage().await;
            // After a failure, the next iteration tries again.
            _ = queue.catch_up(now.wall).await;
        }
    }

    /// Periodically expires overdue messages, and deletes those that have outlived the retention period.
    async fn sweep_store(&self) {
        loop {
            let has_more = self.transport.queue().store.sweep(self.transport.policy().queue.retention).await;
            let pause = if matches!(has_more, Ok(true)) { SWEEP_AGAIN_AFTER } else { SWEEP_EVERY };
            tokio::time::sleep(pause).await;
        }
    }
}
