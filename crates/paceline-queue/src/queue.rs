//! The queue as the gateway sees it. [`Queue`] turns a request into a stored message, and holds the state that the
//! gateway's threads share with the drain.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;
use compact_str::CompactString;
use http::{Request, StatusCode};
use paceline_core::claim::QuotaId;
use paceline_core::classify::Classified;
use paceline_core::policy::ACCOUNT;
use paceline_core::policy::Policy;
use paceline_core::time::Wall;

use crate::Secret;
use crate::businesses::Businesses;
use crate::drain::{LaneStatus, Spares};
use crate::message::{
    Change, Idempotency, Lane, Message, NewMessage, Payload, Routing, Selection, State, StoredThrottle,
};
use crate::store::{Accepted, Backlog, Capacity, Filter, QueueStore, Result};

/// The most lanes in one call of the store, so that no call holds the store for long.
const LANES_AT_ONCE: usize = 500;
/// How many of a route's waiting messages are sampled, to tell whether a policy leaves them without a route.
const ROUTE_SAMPLE: usize = 20;

/// A store, its secret, and the state of its drain.
pub struct Queue {
    /// Where messages are kept.
    pub store: Box<dyn QueueStore>,
    /// The key that encrypts the messages' headers, and makes their ids.
    pub secret: Arc<Secret>,
    /// What is holding lanes back.
    pub lane_status: LaneStatus,
    /// The credentials that can replace a credential that has stopped working.
    pub spares: Spares,
    pub(crate) businesses: Businesses,
}

/// A request to be delivered later.
#[derive(Clone)]
pub struct Submission<'s> {
    /// The request as the upstream will get it.
    pub request: &'s Request<Bytes>,
    /// The request's route and keys.
    pub classified: &'s Classified<'s>,
    /// The account that sent the request.
    pub account: &'s str,
    /// From 0, the most urgent, to 7.
    pub urgency: u8,
    /// The caller's own id for the message.
    pub external_id: Option<String>,
    /// When the message expires.
    pub expires: Wall,
    /// The request's `Idempotency-Key`.
    pub idempotency: Option<Idempotency>,
}

impl Queue {
    /// Takes over a store, and reads the pauses that the store holds.
    pub async fn new(store: Box<dyn QueueStore>, secret: Secret) -> Result<Self> {
        let queue = Self {
            store,
            secret: secret.into(),
            lane_status: LaneStatus::default(),
            spares: Spares::default(),
            businesses: Businesses::default(),
        };
        queue.read_settings().await?;
        Ok(queue)
    }

    /// Stores a request. When this returns, the message is on disk.
    pub async fn accept(&self, submission: Submission<'_>) -> Result<Accepted> {
        let Submission { request, classified, account, urgency, external_id, expires, idempotency } = submission;
        let Classified { policy, route, .. } = *classified;
        let keys = classified.values.iter().filter(|(key, _)| *key != ACCOUNT);
        let keys = keys.map(|(key, value)| (policy.keys[*key].name.as_str().into(), value.clone())).collect();
        let message = NewMessage {
            lane: Lane { account: account.into(), route: route.pattern.as_str().into(), sender: classified.sender() },
            routing: Routing {
                method: request.method().as_str().into(),
                path: request.uri().path().into(),
                keys,
                had_limits: Some(route.paces_or_queues()),
                costs: classified
                    .costs
                    .iter()
                    .map(|&(quota, units)| (policy.quotas[quota].base.name.as_str().into(), units))
                    .collect(),
            },
            urgency,
            order: route.queue.as_ref().and_then(|queue| classified.value(queue.ordered_by?)).map(CompactString::from),
            external_id,
            payload: Payload {
                sealed: self.secret.seal_headers(account, request.uri().query().map(str::as_bytes), request.headers()),
                body: request.body().clone(),
            },
            expires,
            idempotency,
        };
        let capacity = Capacity { messages: policy.queue.max_waiting, bytes: policy.queue.max_waiting_bytes };
        self.store.accept(message, capacity).await
    }

    /// Frees an idempotency key whose message the upstream has refused, and returns whether it did. `is_final` says
    /// whether a refusal with this status and body shows that nothing happened. The message is cancelled first, so that
    /// an operator's retry and the caller's repeat cannot both be sent.
    pub async fn free_key_if_refused(
        &self,
        key: [u8; 32],
        is_final: impl Fn(StatusCode, &[u8]) -> bool,
    ) -> Result<bool> {
        let Some(seq) = self.store.accepted_with(vec![key]).await?.pop().flatten() else { return Ok(false) };
        let Some(Message { state, receipt, .. }) = self.store.get(vec![seq]).await?.pop() else { return Ok(false) };
        let was_refused = receipt.reply.as_ref().is_some_and(|(status, body)| {
            StatusCode::from_u16(*status).is_ok_and(|status| status.is_client_error() && is_final(status, body))
        });
        if state == State::Failed && was_refused {
            self.store.change(seq, Change::Supersede).await?;
        }
        // The message is read again, because a retry or a twin of this request may have come first.
        let note = self.store.get(vec![seq]).await?.pop().and_then(|message| message.receipt.note);
        let is_superseded = note.as_deref() == Some(Change::SUPERSEDED_NOTE);
        if is_superseded {
            self.store.free_key(key, seq).await?;
        }
        Ok(is_superseded)
    }

    /// Finds the message that has a public id.
    pub async fn find(&self, id: &str) -> Result<Option<Message>> {
        let Some(seq) = self.secret.seq(id) else { return Ok(None) };
        Ok(self.store.get(vec![seq]).await?.pop())
    }

    /// Makes the stored pauses that `is_throttle` selects end by `until`, and likewise the waits of the messages in the
    /// lanes that `is_lane` selects. If another pause still covers a released message, the pacer holds it again.
    pub async fn shorten_pauses(
        &self,
        until: Wall,
        is_throttle: impl Fn(QuotaId, &str) -> bool,
        is_lane: impl Fn(&Lane) -> bool,
    ) -> Result<()> {
        let mut throttles = self.store.throttles().await?;
        throttles.retain(|throttle| throttle.until > until && is_throttle(throttle.quota, &throttle.key));
        let shortened = throttles.into_iter().map(|throttle| StoredThrottle { until, ..throttle });
        self.store.shorten_throttles(shortened.collect()).await?;

        let backlogs = self.store.backlogs().await?;
        let lanes: Vec<i64> =
            backlogs.iter().map(|backlog| &backlog.lane).filter(|lane| is_lane(lane)).map(Lane::id).collect();
        for chunk in lanes.chunks(LANES_AT_ONCE) {
            self.store.shorten_waits(chunk.into(), until).await?;
        }
        Ok(())
    }

    /// The routes whose stored messages `policy` neither queues nor paces, each with the size of its backlog.
    pub async fn routes_lost_under(&self, policy: &Policy) -> Result<Vec<(CompactString, u64)>> {
        let mut by_route = BTreeMap::<CompactString, (Lane, u64)>::new();
        for Backlog { lane, messages } in self.store.backlogs().await? {
            by_route.entry(lane.route.clone()).or_insert((lane, 0)).1 += messages;
        }
        let mut lost = Vec::new();
        for (route, (lane, messages)) in by_route {
            let sample = self.store.list(Filter {
                state: Some(State::Waiting),
                lanes: Selection { account: Some(lane.account.into()), sender: Some(lane.sender.into()) },
                route: Some(route.to_string()),
                limit: ROUTE_SAMPLE,
                ..Filter::default()
            });
            if sample.await?.iter().any(|message| message.routing.has_lost_its_route(&route, policy)) {
                lost.push((route, messages));
            }
        }
        Ok(lost)
    }

    /// Reads the pauses, businesses and holds that other nodes have stored, and publishes this node's holds.
    pub(crate) async fn catch_up(&self, now: Wall) -> Result<()> {
        self.read_settings().await?;
        self.read_businesses(now).await?;
        self.lane_status.set_other_nodes_holds(&self.store.exchange_holds(self.lane_status.own_holds()).await?);
        Ok(())
    }
}
