//! The queue as the gateway sees it: requests in, messages out.

use std::sync::Arc;

use bytes::Bytes;
use compact_str::CompactString;
use http::{HeaderMap, HeaderName, HeaderValue, Request};
use paceline_core::classify::Classified;
use paceline_core::policy::ACCOUNT;
use paceline_core::time::Wall;
use serde_json::{Value, json};

use crate::Secret;
use crate::drain::Board;
use crate::message::{Idempotency, Lane, Message, NewMessage, Payload, Routing, Selection};
use crate::store::{Accepted, Result, Store};
use crate::ycloud::timestamp;

/// A store, its secret, and the state of its drain.
pub struct Queue {
    /// Where messages are kept.
    pub store: Box<dyn Store>,
    /// What seals their headers, and makes their ids.
    pub secret: Secret,
    /// What is holding lanes back.
    pub board: Arc<Board>,
}

/// A request to be delivered later.
pub struct Submission<'s> {
    /// The request as the upstream will get it.
    pub request: Request<Bytes>,
    /// Its route and keys.
    pub classified: &'s Classified<'s>,
    /// Its account.
    pub account: &'s str,
    /// From 0, the most urgent, to 7.
    pub urgency: u8,
    /// The caller's own name for it.
    pub external_id: Option<String>,
    /// When it expires.
    pub expires: Wall,
    /// Its `Idempotency-Key`.
    pub idempotency: Option<Idempotency>,
}

impl Queue {
    /// Takes over a store, with the pauses that it has.
    pub async fn new(store: Box<dyn Store>, secret: Secret) -> Result<Self> {
        let board = Arc::new(Board::default());
        *board.paused.write() = store.paused().await?;
        Ok(Self { store, secret, board })
    }

    /// Stores a request. When this returns, it is on disk.
    pub async fn accept(&self, submission: Submission<'_>) -> Result<Accepted> {
        let Submission { request, classified, account, urgency, external_id, expires, idempotency } = submission;
        let (policy, route, (head, body)) = (classified.policy, classified.route, request.into_parts());
        let rate = policy.rate_quota(route);
        let sender: Vec<&str> = rate
            .iter()
            .flat_map(|quota| &quota.per)
            .filter(|&&key| key != ACCOUNT)
            .filter_map(|&key| classified.value(key))
            .collect();
        let keys = classified.values.iter().filter(|(key, _)| *key != ACCOUNT);
        let keys = keys.map(|(key, value)| (policy.keys[*key].name.as_str().into(), value.clone())).collect();
        let message = NewMessage {
            lane: Lane {
                account: account.into(),
                route: route.pattern.as_str().into(),
                sender: sender.join(" ").into(),
            },
            routing: Routing { method: head.method.as_str().into(), path: head.uri.path().into(), keys },
            urgency,
            order: route.queue.as_ref().and_then(|queue| classified.value(queue.ordered_by?)).map(CompactString::from),
            external_id,
            payload: Payload { sealed: self.seal(account, head.uri.query().map(str::as_bytes), &head.headers), body },
            expires,
            idempotency,
        };
        self.store.accept(message, policy.queue.max_waiting).await
    }

    /// Seals headers together with some other bytes: a request's query, or a response's status and body.
    pub fn seal(&self, account: &str, other: Option<&[u8]>, headers: &HeaderMap) -> Vec<u8> {
        let headers: Vec<(&str, &[u8])> =
            headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())).collect();
        let plain = postcard::to_extend(&(other, headers), Vec::with_capacity(512)).expect("bytes always serialise");
        self.secret.seal(account, &plain)
    }

    /// What [`Queue::seal`] was given; `None` if it is damaged.
    pub fn unseal(&self, account: &str, sealed: &[u8]) -> Option<(Option<Vec<u8>>, HeaderMap)> {
        type Plain<'p> = (Option<&'p [u8]>, Vec<(&'p str, &'p [u8])>);
        let plain = self.secret.open(account, sealed)?;
        let (other, headers): Plain = postcard::from_bytes(&plain).ok()?;
        let header = |(name, value): (&str, &[u8])| {
            Some((HeaderName::try_from(name).ok()?, HeaderValue::from_bytes(value).ok()?))
        };
        Some((other.map(Into::into), headers.into_iter().map(header).collect::<Option<_>>()?))
    }

    /// The message with an id.
    pub async fn find(&self, id: &str) -> Result<Option<Message>> {
        let Some(seq) = self.secret.seq(id) else { return Ok(None) };
        Ok(self.store.get(vec![seq]).await?.pop())
    }

    /// Pauses lanes, or resumes all that `selection` covers. Resuming also cuts short the wait for a probe.
    pub async fn set_paused(&self, selection: Selection, paused: bool) -> Result<()> {
        let _one_at_a_time = self.board.changing.lock().await;
        loop {
            let before = self.store.paused().await?;
            let others =
                before.iter().filter(|other| !selection.covers(other.account.as_deref(), other.sender.as_deref()));
            let after: Vec<Selection> = others.chain(paused.then_some(&selection)).cloned().collect();
            if self.store.set_paused(&before, &after).await? {
                *self.board.paused.write() = after;
                self.board.changed.notify_one();
                return Ok(());
            }
        }
    }

    /// Follows the pauses and holds on other nodes.
    pub(crate) async fn catch_up(&self) -> Result<()> {
        let _one_at_a_time = self.board.changing.lock().await;
        let paused = self.store.paused().await?;
        if std::mem::replace(&mut *self.board.paused.write(), paused.clone()) != paused {
            self.board.changed.notify_one();
        }
        self.board.set_elsewhere(&self.store.compare_holds(self.board.own_holds()).await?);
        Ok(())
    }

    /// A message as lists show it.
    pub fn show_briefly(&self, message: &Message) -> Value {
        let Message { lane, receipt, state, .. } = message;
        json!({
            "id": self.secret.id(message.seq),
            "status": state,
            "route": lane.route,
            "sender": lane.sender,
            "externalId": message.external_id,
            "createTime": timestamp(message.created),
            "updateTime": timestamp(message.updated),
            "attempts": message.attempts,
            "providerId": receipt.provider_id,
            "note": receipt.note,
            "heldBy": state.is_in_line().then(|| self.board.hold(lane)).flatten(),
        })
    }

    /// A message as its owner sees it.
    pub fn show(&self, message: &Message) -> Value {
        let mut shown = self.show_briefly(message);
        shown["response"] = message
            .receipt
            .reply
            .as_ref()
            .map(|(status, body)| json!({ "status": status, "body": json_or_text(body) }))
            .into();
        shown
    }

    /// A message as an operator sees it.
    pub fn show_whole(&self, message: &Message) -> Value {
        let (mut shown, Routing { method, path, .. }) = (self.show(message), &message.routing);
        shown["account"] = message.lane.account.as_str().into();
        shown["request"] = json!({ "method": method, "path": path, "body": json_or_text(&message.body) });
        shown
    }
}

fn json_or_text(body: &[u8]) -> Value {
    serde_json::from_slice(body).unwrap_or_else(|_| String::from_utf8_lossy(body).into())
}
