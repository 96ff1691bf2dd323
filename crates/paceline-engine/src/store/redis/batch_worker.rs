//! The store's thread: one round after another while it answers.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ahash::HashMap;
use futures_util::future::join_all;
use paceline_core::time::{Mono, Now, Span};
use redis::{ErrorKind, RedisError, RedisResult};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout_at};

use super::batch::{Batch, Waiter};
use super::call::{CallHeader, ClockPair, ScriptCall, ScriptReply};
use super::change_feed::ChangeFeed;
use super::connection::{Connection, Script, with_timeout};
use super::enforcing::{self, OwnedClaim};
use super::inbox::Job;
use super::leases::{LEASE, RENEW_EVERY};
use super::names::KeyNames;
use super::pacing::{SharedTurn, TurnRequest};
use super::{ConnectError, StoreBuilder, StoreState};
use crate::Clock;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("counters.lua")));

/// How often the bulletin is read, and how often a store that is away is tried.
const POLL_EVERY: Duration = Duration::from_millis(200);
const LEARNED_LIMITS_TTL: Span = Span::secs(600);

pub(super) struct BatchWorker {
    pub state: Arc<StoreState>,
    node: String,
    pub clock: Clock,
    pub clocks: ClockPair,
    change_feed: ChangeFeed,
    pub renewed_at: Mono,
}

pub(super) async fn connect(settings: &StoreBuilder) -> RedisResult<Connection> {
    let read = |path: &std::path::PathBuf| {
        std::fs::read(path).map_err(|error| std::io::Error::other(format!("cannot read {}: {error}", path.display())))
    };
    Connection::open(&settings.url, settings.ca_file.as_ref().map(read).transpose()?.as_deref()).await
}

impl BatchWorker {
    pub async fn start(settings: StoreBuilder) -> RedisResult<Self> {
        let connection = connect(&settings).await?;
        let names = KeyNames { name: settings.name.clone(), is_cluster: connection.is_cluster() };
        let (clock, runtime) = (settings.clock.clone().unwrap_or_default(), tokio::runtime::Handle::current());
        let node = fastrand::u64(1..1 << 48);
        let (inbox, resync, leases, refusal_cache, subscribers) = Default::default();
        let state = StoreState {
            settings,
            node,
            names,
            runtime,
            connection: connection.into(),
            inbox,
            amendments: Default::default(),
            resync,
            leases,
            refusal_cache,
            subscribers,
        };
        let (clocks, change_feed, renewed_at) = Default::default();
        let node = format!("{node:016x}");
        let mut batch_worker = Self { state: state.into(), node, clock, clocks, change_feed, renewed_at };
        batch_worker.poll().await?;
        batch_worker.state.inbox.set_open(true);
        Ok(batch_worker)
    }

    pub async fn run(mut self) {
        while let Err(error) = self.serve().await {
            let meanwhile =
                if self.state.settings.deny_on_failure { "requests are denied" } else { "this node decides alone" };
            tracing::error!(
                cause = ConnectError::from(error).with_cause(),
                "the shared counters are away; {meanwhile}"
            );
            self.state.inbox.set_open(false);
            while !self.state.inbox.is_closed() && self.recover().await.is_err() {
                sleep(POLL_EVERY).await;
            }
            tracing::info!("the shared counters are back");
        }
    }

    /// Until the store is closed, or fails.
    async fn serve(&mut self) -> RedisResult<()> {
        let (state, mut poll_at) = (self.state.clone(), Instant::now() + POLL_EVERY);
        while !state.inbox.is_closed() {
            _ = timeout_at(poll_at, state.inbox.notify.notified()).await;
            let (batch, publishers) = self.build_batch(state.inbox.take());
            self.send(batch, state.settings.timeout).await?;
            if poll_at <= Instant::now() || !publishers.is_empty() {
                poll_at = Instant::now() + POLL_EVERY;
                if self.poll().await? {
                    return Err((ErrorKind::Client, "the store has lost its data").into());
                }
                publishers.into_iter().for_each(|publisher| _ = publisher.send(()));
            }
        }
        Ok(())
    }

    fn connection(&self) -> Connection {
        self.state.connection.lock().clone()
    }

    /// Returns whether the store has lost its data.
    pub async fn poll(&mut self) -> RedisResult<bool> {
        let (wall, has_lost_data) = self.change_feed.exchange(&self.state, &self.connection(), &self.node).await?;
        let now = self.clock.now();
        self.clocks = ClockPair(if self.state.settings.clock.is_some() { now } else { Now { wall, ..now } });
        self.state.refusal_cache.evict_expired(now.mono);
        Ok(has_lost_data)
    }

    fn build_batch(&mut self, jobs: Vec<Job>) -> (Batch, Vec<oneshot::Sender<()>>) {
        let (names, now, mut batch, mut publishers) =
            (&self.state.names, self.clock.now().mono, Batch::default(), Vec::new());
        let renew = now - self.renewed_at >= RENEW_EVERY;
        self.renewed_at = if renew { now } else { self.renewed_at };
        for (scope, units) in self.state.leases.take_updates(renew) {
            batch.call_for(names, &scope).0.lease(names, &scope, units);
        }
        self.add_amendments(&mut batch);

        #[expect(clippy::mutable_key_type, reason = "a claim is hashed by its keys and limits, which are fixed")]
        let mut claims = HashMap::<(OwnedClaim, bool), Vec<_>>::default();
        for job in jobs {
            match job {
                Job::Take(_, reply) if reply.is_closed() => {}
                Job::Take(claim, reply) => claims.entry((claim, true)).or_default().push(reply),
                Job::Refresh(claim, reply) => claims.entry((claim, false)).or_default().push(reply),
                Job::Turn(request) if request.reply.is_closed() => {}
                Job::Turn(request) => {
                    let (call, waiting) = batch.call_for(names, &request.scopes[0]);
                    call.claim(names, &request.shape, &request.scopes, 1);
                    waiting.push(Waiter::Turn(request));
                }
                Job::Pause(scope, until) => {
                    batch.call_for(names, &scope).0.pause(names, &scope, self.clocks.to_store(until))
                }
                Job::Hold(scope, hold) => batch.call_for(names, &scope).0.hold(names, &scope, hold, self.clocks),
                Job::ShareLearned(scope, learned) => {
                    batch.call_for(names, &scope).0.learned(names, &scope, &learned, LEARNED_LIMITS_TTL)
                }
                Job::Publish(reply) => publishers.push(reply),
            }
        }
        for ((claim, takes), replies) in claims {
            let (shape, scopes, count) = (claim.shape(), claim.scopes(), if takes { replies.len() } else { 0 });
            self.state.resync.lock().note_enforced(&claim.counters, &claim.borrowed());
            let (call, waiting) = batch.call_for(names, &scopes[0]);
            call.claim(names, &shape, &scopes, count);
            waiting.push(Waiter::Enforced(claim, shape, count, replies));
        }
        (batch, publishers)
    }

    /// The script makes a call's amendments before it takes that call's claims.
    pub fn add_amendments(&self, batch: &mut Batch) {
        let names = &self.state.names;
        for amendment in std::mem::take(&mut *self.state.amendments.lock()) {
            batch.call_for(names, &amendment.scope).0.amend(names, &amendment, self.clocks);
        }
    }

    /// Makes the calls side by side, and answers those who wait for each as it returns.
    pub async fn send(&self, batch: Batch, timeout: Duration) -> RedisResult<()> {
        let (now, connection) = (self.clock.now(), self.connection());
        let header = CallHeader {
            node: &self.node,
            lease: LEASE,
            deadline: self.clocks.to_store(now.mono + timeout.into()),
            now: self.state.settings.clock.as_ref().map(|_| now.wall),
        };
        let make = async |(call, waiting): (ScriptCall, Vec<Waiter>)| {
            let (keys, argument) = call.finish(&header);
            let values = with_timeout(timeout, connection.run(&SCRIPT, &keys, &argument)).await?;
            let reply = ScriptReply::new(values, self.clock.now().mono);
            let answered =
                reply.and_then(|mut reply| waiting.into_iter().try_for_each(|waiter| self.answer(waiter, &mut reply)));
            answered.ok_or_else(|| RedisError::from((ErrorKind::Client, "a call reached the store too late")))
        };
        join_all(batch.0.into_values().flatten().map(make)).await.into_iter().collect()
    }

    fn answer(&self, waiting: Waiter, reply: &mut ScriptReply) -> Option<()> {
        match waiting {
            Waiter::Enforced(claim, shape, count, callers) => {
                let outcome = enforcing::decide(&self.state, claim, count, reply.next_result(&shape)?);
                callers.into_iter().zip(outcome).for_each(|(caller, outcome)| _ = caller.send(outcome));
            }
            Waiter::Turn(TurnRequest { shape, scopes, reply: caller }) => {
                let found = reply.next_result(&shape)?;
                let turn = (found.admitted > 0).then(|| SharedTurn::charged(&self.state, &shape, scopes, &found));
                _ = caller.send((found, turn));
            }
        }
        Some(())
    }
}
