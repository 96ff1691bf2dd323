//! The store's thread: one round after another while it answers.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use ahash::HashMap;
use futures_util::future::join_all;
use paceline_core::time::{Mono, Now, Span};
use redis::{ErrorKind, RedisError, RedisResult};
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, timeout_at};

use super::call::{Call, Clocks, Heading, Reply};
use super::calls::{Calls, Waiting};
use super::change_feed::ChangeFeed;
use super::connection::{Connection, Script, within};
use super::enforcing::{self, OwnedClaim};
use super::inbox::Job;
use super::leases::{LEASE, RENEW_EVERY};
use super::names::Names;
use super::pacing::{SharedTurn, TurnWanted};
use super::{ConnectError, StoreBuilder, StoreState};
use crate::Clock;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("counters.lua")));

/// How often the bulletin is read, and how often a store that is away is tried.
const POLL_EVERY: Duration = Duration::from_millis(200);
const LESSON_KEPT_FOR: Span = Span::secs(600);

pub(super) struct BatchWorker {
    pub shared: Arc<StoreState>,
    node: String,
    pub clock: Clock,
    pub clocks: Clocks,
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
        let names = Names { name: settings.name.clone(), is_cluster: connection.is_cluster() };
        let (clock, runtime) = (settings.clock.clone().unwrap_or_default(), tokio::runtime::Handle::current());
        let node = fastrand::u64(1..1 << 48);
        let (inbox, resync, leases, refusals, subscribers) = Default::default();
        let shared = StoreState {
            settings,
            node,
            names,
            runtime,
            connection: connection.into(),
            inbox,
            amendments: Default::default(),
            resync,
            leases,
            refusals,
            subscribers,
        };
        let (clocks, change_feed, renewed_at) = Default::default();
        let node = format!("{node:016x}");
        let mut batch_worker = Self { shared: shared.into(), node, clock, clocks, change_feed, renewed_at };
        batch_worker.poll().await?;
        batch_worker.shared.inbox.set_open(true);
        Ok(batch_worker)
    }

    pub async fn run(mut self) {
        while let Err(error) = self.serve().await {
            let meanwhile =
                if self.shared.settings.deny_on_failure { "requests are denied" } else { "this node decides alone" };
            tracing::error!(
                cause = ConnectError::from(error).with_cause(),
                "the shared counters are away; {meanwhile}"
            );
            self.shared.inbox.set_open(false);
            while !self.shared.inbox.is_closed() && self.come_back().await.is_err() {
                sleep(POLL_EVERY).await;
            }
            tracing::info!("the shared counters are back");
        }
    }

    /// Until the store is closed, or fails.
    async fn serve(&mut self) -> RedisResult<()> {
        let (shared, mut poll_at) = (self.shared.clone(), Instant::now() + POLL_EVERY);
        while !shared.inbox.is_closed() {
            _ = timeout_at(poll_at, shared.inbox.bell.notified()).await;
            let (calls, publishers) = self.gather(shared.inbox.take());
            self.send(calls, shared.settings.timeout).await?;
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
        self.shared.connection.lock().clone()
    }

    /// Returns whether the store has lost its data.
    pub async fn poll(&mut self) -> RedisResult<bool> {
        let (wall, has_lost_data) = self.change_feed.exchange(&self.shared, &self.connection(), &self.node).await?;
        let now = self.clock.now();
        self.clocks = Clocks(if self.shared.settings.clock.is_some() { now } else { Now { wall, ..now } });
        self.shared.refusals.forget_old(now.mono);
        Ok(has_lost_data)
    }

    fn gather(&mut self, jobs: Vec<Job>) -> (Calls, Vec<oneshot::Sender<()>>) {
        let (names, now, mut calls, mut publishers) =
            (&self.shared.names, self.clock.now().mono, Calls::default(), Vec::new());
        let renew = now - self.renewed_at >= RENEW_EVERY;
        self.renewed_at = if renew { now } else { self.renewed_at };
        for (scope, units) in self.shared.leases.to_tell(renew) {
            calls.with(names, &scope).0.lease(names, &scope, units);
        }
        self.gather_amendments(&mut calls);

        #[expect(clippy::mutable_key_type, reason = "a claim is hashed by its keys and limits, which are fixed")]
        let mut claims = HashMap::<(OwnedClaim, bool), Vec<_>>::default();
        for job in jobs {
            match job {
                Job::Take(_, reply) if reply.is_closed() => {}
                Job::Take(claim, reply) => claims.entry((claim, true)).or_default().push(reply),
                Job::Look(claim, reply) => claims.entry((claim, false)).or_default().push(reply),
                Job::Turn(wanted) if wanted.reply.is_closed() => {}
                Job::Turn(wanted) => {
                    let (call, waiting) = calls.with(names, &wanted.scopes[0]);
                    call.claim(names, &wanted.shape, &wanted.scopes, 1);
                    waiting.push(Waiting::Turn(wanted));
                }
                Job::Pause(scope, until) => calls.with(names, &scope).0.pause(names, &scope, self.clocks.there(until)),
                Job::Keep(scope, keep) => calls.with(names, &scope).0.keep(names, &scope, keep, self.clocks),
                Job::Teach(scope, learned) => {
                    calls.with(names, &scope).0.learned(names, &scope, &learned, LESSON_KEPT_FOR)
                }
                Job::Publish(reply) => publishers.push(reply),
            }
        }
        for ((claim, takes), replies) in claims {
            let (shape, scopes, count) = (claim.shape(), claim.scopes(), if takes { replies.len() } else { 0 });
            self.shared.resync.lock().note_enforced(&claim.counters, &claim.borrowed());
            let (call, waiting) = calls.with(names, &scopes[0]);
            call.claim(names, &shape, &scopes, count);
            waiting.push(Waiting::Takes(claim, shape, count, replies));
        }
        (calls, publishers)
    }

    /// The script makes a call's amendments before it takes that call's claims.
    pub fn gather_amendments(&self, calls: &mut Calls) {
        let names = &self.shared.names;
        for amendment in std::mem::take(&mut *self.shared.amendments.lock()) {
            calls.with(names, &amendment.scope).0.amend(names, &amendment, self.clocks);
        }
    }

    /// Makes the calls side by side, and answers those who wait for each as it returns.
    pub async fn send(&self, calls: Calls, timeout: Duration) -> RedisResult<()> {
        let (now, connection) = (self.clock.now(), self.connection());
        let heading = Heading {
            node: &self.node,
            lease: LEASE,
            deadline: self.clocks.there(now.mono + timeout.into()),
            now: self.shared.settings.clock.as_ref().map(|_| now.wall),
        };
        let make = async |(call, waiting): (Call, Vec<Waiting>)| {
            let (keys, argument) = call.finish(&heading);
            let values = within(timeout, connection.run(&SCRIPT, &keys, &argument)).await?;
            let reply = Reply::new(values, self.clock.now().mono);
            let answered =
                reply.and_then(|mut reply| waiting.into_iter().try_for_each(|who| self.answer(who, &mut reply)));
            answered.ok_or_else(|| RedisError::from((ErrorKind::Client, "a call reached the store too late")))
        };
        join_all(calls.0.into_values().flatten().map(make)).await.into_iter().collect()
    }

    fn answer(&self, waiting: Waiting, reply: &mut Reply) -> Option<()> {
        match waiting {
            Waiting::Takes(claim, shape, count, callers) => {
                let decided = enforcing::decide(&self.shared, claim, count, reply.found(&shape)?);
                callers.into_iter().zip(decided).for_each(|(caller, decided)| _ = caller.send(decided));
            }
            Waiting::Turn(TurnWanted { shape, scopes, reply: caller }) => {
                let found = reply.found(&shape)?;
                let turn = (found.admitted > 0).then(|| SharedTurn::charged(&self.shared, &shape, scopes, &found));
                _ = caller.send((found, turn));
            }
        }
        Some(())
    }
}
