//! The worker thread, which sends one batch after another to Redis.
//!
//! Only one batch is in flight at a time, and the jobs that arrive meanwhile form the next, so batches grow with the
//! load. Equal claims in a batch are coalesced into one claim with a count. Any failure starts an outage, which lasts
//! until `recovery.rs` has reconnected and resynced.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ahash::HashMap;
use futures_util::future::join_all;
use paceline_core::time::{Mono, Now, Span};
use redis::{ErrorKind, RedisError, RedisResult};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout_at};

use super::batch::{Batch, PendingCall, Waiter};
use super::call::CallHeader;
use super::change_feed::ChangeFeed;
use super::clock_pair::ClockPair;
use super::connection::{Connection, Script, with_timeout};
use super::enforcing;
use super::inbox::Job;
use super::leases::{LEASE, RENEW_EVERY};
use super::names::KeyNames;
use super::owned_claim::OwnedClaim;
use super::pacing::TurnRequest;
use super::reply::ScriptReply;
use super::shared_turn::SharedTurn;
use super::{ConnectError, StoreBuilder, StoreState};
use crate::Clock;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("counters.lua")));

/// The interval between polls of the change feed, and between attempts to recover from an outage.
const POLL_EVERY: Duration = Duration::from_millis(200);
/// How long Redis keeps the limits that a node has learned.
const LEARNED_LIMITS_TTL: Span = Span::secs(600);

pub(super) struct BatchWorker {
    pub state: Arc<StoreState>,
    /// This node's id in hexadecimal, as the scripts take it.
    node: String,
    pub clock: Clock,
    /// The readings of this node's clock and the store's clock at the last poll.
    pub clocks: ClockPair,
    change_feed: ChangeFeed,
    /// When the leases were last renewed.
    pub renewed_at: Mono,
}

/// Opens a connection. The file of certificate authorities is read again each time.
pub(super) async fn connect(settings: &StoreBuilder) -> RedisResult<Connection> {
    let read = |path: &std::path::PathBuf| {
        std::fs::read(path).map_err(|error| std::io::Error::other(format!("cannot read {}: {error}", path.display())))
    };
    let authorities = settings.ca_file.as_ref().map(read).transpose()?;
    Connection::open(&settings.url, authorities.as_deref()).await
}

impl BatchWorker {
    /// Connects, and polls once, which checks the store's format and reads its clock.
    pub async fn start(settings: StoreBuilder) -> RedisResult<Self> {
        let connection = connect(&settings).await?;
        let names = KeyNames { name: settings.name.clone(), is_cluster: connection.is_cluster() };
        let clock = settings.clock.clone().unwrap_or_default();
        let node = fastrand::u64(1..1 << 48);
        let state = StoreState {
            settings,
            node,
            names,
            runtime: tokio::runtime::Handle::current(),
            connection: connection.into(),
            inbox: Default::default(),
            amendments: Default::default(),
            resync: Default::default(),
            leases: Default::default(),
            refusal_cache: Default::default(),
            subscribers: Default::default(),
        };
        let mut batch_worker = Self {
            state: state.into(),
            node: format!("{node:016x}"),
            clock,
            clocks: ClockPair::default(),
            change_feed: ChangeFeed::default(),
            renewed_at: Mono(0),
        };
        batch_worker.poll().await?;
        batch_worker.state.inbox.set_open(true);
        Ok(batch_worker)
    }

    /// Serves jobs, and recovers from each outage, until the store is dropped.
    pub async fn run(mut self) {
        while let Err(error) = self.serve().await {
            let meanwhile =
                if self.state.settings.deny_on_failure { "requests are denied" } else { "this node decides alone" };
            tracing::error!(
                cause = ConnectError::from(error).with_cause(),
                "the shared counters are away; {meanwhile}"
            );
            self.state.inbox.set_open(false);
            while !self.state.inbox.is_shut_down() {
                if self.recover().await.is_ok() {
                    tracing::info!("the shared counters are back");
                    break;
                }
                sleep(POLL_EVERY).await;
            }
        }
    }

    /// Sends batches and polls the change feed, until the store is dropped or a call fails.
    async fn serve(&mut self) -> RedisResult<()> {
        let state = self.state.clone();
        let mut poll_at = Instant::now() + POLL_EVERY;
        while !state.inbox.is_shut_down() {
            _ = timeout_at(poll_at, state.inbox.notify.notified()).await;
            let (batch, publishers) = self.build_batch(state.inbox.take());
            self.send(batch, state.settings.timeout).await?;
            if poll_at <= Instant::now() || !publishers.is_empty() {
                poll_at = Instant::now() + POLL_EVERY;
                let has_lost_data = self.poll().await?;
                if has_lost_data {
                    return Err((ErrorKind::Client, "the store has lost its data").into());
                }
                for publisher in publishers {
                    _ = publisher.send(());
                }
            }
        }
        Ok(())
    }

    fn connection(&self) -> Connection {
        self.state.connection.lock().clone()
    }

    /// Exchanges the change feed and reads the store's clock. Returns whether the store has lost its data.
    pub async fn poll(&mut self) -> RedisResult<bool> {
        let (wall, has_lost_data) = self.change_feed.exchange(&self.state, &self.connection(), &self.node).await?;
        let now = self.clock.now();
        self.clocks = ClockPair(if self.state.settings.clock.is_some() { now } else { Now { wall, ..now } });
        self.state.refusal_cache.evict_expired(now.mono);
        Ok(has_lost_data)
    }

    /// Builds a batch from `jobs`, the lease updates and the amendments. Also returns the callers that wait for an
    /// exchange of the change feed.
    fn build_batch(&mut self, jobs: Vec<Job>) -> (Batch, Vec<oneshot::Sender<()>>) {
        let names = &self.state.names;
        let now = self.clock.now().mono;
        let mut batch = Batch::default();
        let mut publishers = Vec::new();

        let renew = now - self.renewed_at >= RENEW_EVERY;
        if renew {
            self.renewed_at = now;
        }
        for (scope, units) in self.state.leases.take_updates(renew) {
            batch.call_for(names, &scope).lease(names, &scope, units);
        }
        self.add_amendments(&mut batch);

        // Callers are grouped by their claim, and by whether the claim is to be charged or only refreshed.
        #[expect(clippy::mutable_key_type, reason = "a claim is hashed by its keys and limits, which are fixed")]
        let mut claims = HashMap::<(OwnedClaim, bool), Vec<_>>::default();
        for job in jobs {
            match job {
                Job::Take(_, reply) if reply.is_closed() => {}
                Job::Take(claim, reply) => claims.entry((claim, true)).or_default().push(reply),
                Job::Refresh(claim, reply) => claims.entry((claim, false)).or_default().push(reply),
                Job::Turn(request) if request.reply.is_closed() => {}
                Job::Turn(request) => {
                    let PendingCall { call, waiters } = batch.pending_call_for(names, &request.scopes[0]);
                    call.claim(names, &request.shape, &request.scopes, 1);
                    waiters.push(Waiter::Turn(request));
                }
                Job::Pause(scope, until) => {
                    batch.call_for(names, &scope).pause(names, &scope, self.clocks.to_store(until));
                }
                Job::Hold(scope, hold) => batch.call_for(names, &scope).hold(names, &scope, hold, self.clocks),
                Job::ShareLearned(scope, learned) => {
                    batch.call_for(names, &scope).learned(names, &scope, &learned, LEARNED_LIMITS_TTL);
                }
                Job::Publish(reply) => publishers.push(reply),
            }
        }
        for ((claim, is_charged), callers) in claims {
            let shape = claim.shape();
            let scopes = claim.scopes();
            let count = if is_charged { callers.len() } else { 0 };
            self.state.resync.lock().note_enforced(&claim.counters, &claim.borrowed());
            let PendingCall { call, waiters } = batch.pending_call_for(names, &scopes[0]);
            call.claim(names, &shape, &scopes, count);
            waiters.push(Waiter::Enforced { claim, shape, count, callers });
        }
        (batch, publishers)
    }

    /// Moves the queued amendments into `batch`. The script applies a call's amendments before it takes the call's
    /// claims.
    pub fn add_amendments(&self, batch: &mut Batch) {
        let names = &self.state.names;
        for amendment in std::mem::take(&mut *self.state.amendments.lock()) {
            batch.call_for(names, &amendment.scope).amend(names, &amendment, self.clocks);
        }
    }

    /// Runs the batch's calls concurrently, and answers each call's waiters as soon as that call returns.
    pub async fn send(&self, batch: Batch, timeout: Duration) -> RedisResult<()> {
        let now = self.clock.now();
        let connection = self.connection();
        let header = CallHeader {
            node: &self.node,
            lease: LEASE,
            deadline: self.clocks.to_store(now.mono + timeout.into()),
            now: self.state.settings.clock.as_ref().map(|_| now.wall),
        };
        let run_call = async |PendingCall { call, waiters }: PendingCall| -> RedisResult<()> {
            let too_late = || RedisError::from((ErrorKind::Client, "a call reached the store too late"));
            let (keys, argument) = call.finish(&header);
            let values = with_timeout(timeout, connection.run(&SCRIPT, &keys, &argument)).await?;
            let mut reply = ScriptReply::new(values, self.clock.now().mono).ok_or_else(too_late)?;
            for waiter in waiters {
                self.answer(waiter, &mut reply).ok_or_else(too_late)?;
            }
            Ok(())
        };
        join_all(batch.into_calls().map(run_call)).await.into_iter().collect()
    }

    /// Answers a waiter from the next result in `reply`, or returns `None` if the reply is malformed. If a caller has
    /// gone, its answer is dropped here, which refunds the charge.
    fn answer(&self, waiter: Waiter, reply: &mut ScriptReply) -> Option<()> {
        match waiter {
            Waiter::Enforced { claim, shape, count, callers } => {
                let outcomes = enforcing::decide(&self.state, claim, count, reply.next_result(&shape)?);
                for (caller, outcome) in callers.into_iter().zip(outcomes) {
                    _ = caller.send(outcome);
                }
            }
            Waiter::Turn(TurnRequest { shape, scopes, reply: caller }) => {
                let result = reply.next_result(&shape)?;
                let turn = if result.admitted > 0 {
                    Some(SharedTurn::charged(&self.state, &shape, scopes, &result))
                } else {
                    None
                };
                _ = caller.send((result, turn));
            }
        }
        Some(())
    }
}
