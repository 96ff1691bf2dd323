//! What the queue needs of a database, with one trait for each job.
//!
//! [`QueueStore`] joins the traits, so that the queue can hold SQLite or PostgreSQL behind one pointer. Each change is
//! atomic, and is durable when its method returns. The [crate's documentation](crate) defines lane, front, deferred
//! and parked.

use std::collections::BTreeMap;
use std::path::PathBuf;

use async_trait::async_trait;
use paceline_core::time::{Span, Wall};

use super::{
    Accepted, Backlog, Capacity, Counts, Filter, Front, IdempotencyState, LaneNotifier, Rekey, RekeyBatch, Result,
    StartedAttempt,
};
use crate::message::{Change, Idempotency, Message, NewMessage, Seq, Settlement, State, StoredThrottle};
use crate::reconcile::Event;

/// A database that can hold the whole queue.
///
/// When a process dies, the store marks the messages that it was `sending` as `unknown`, and tells the drain about its
/// lanes. SQLite does this at the next start, and PostgreSQL when the dead node's lease ends.
pub trait QueueStore:
    MessageStore + DeliveryStore + IdempotencyStore + SettingsStore + StoreMaintenance + ClusterMember + Send + Sync
{
}

/// Accepts messages, reads them, and applies the changes that come from outside the drain.
#[async_trait]
pub trait MessageStore: Sync {
    /// Adds a message, unless it repeats an idempotency key or its account would then have more messages or bytes
    /// waiting than `capacity` allows. The result says which happened.
    async fn accept(&self, message: NewMessage, capacity: Capacity) -> Result<Accepted>;

    /// Returns the messages with these sequence numbers, in the same order. A number that has no message is skipped.
    async fn get(&self, seqs: Vec<Seq>) -> Result<Vec<Message>>;

    /// Returns a page of messages, newest first.
    async fn list(&self, filter: Filter) -> Result<Vec<Message>>;

    /// Returns the encrypted headers of these messages. A sent or cancelled message has none, and is skipped.
    async fn sealed_headers(&self, seqs: Vec<Seq>) -> Result<Vec<(Seq, Vec<u8>)>>;

    /// Counts the messages in each state.
    async fn counts(&self) -> Result<Counts>;

    /// Returns the lanes that have messages waiting or sending.
    async fn backlogs(&self) -> Result<Vec<Backlog>>;

    /// Applies `change` to each message whose state allows it: see [`Change::target_state`]. Returns the state that
    /// each message was in before, or `None` if there is no such message.
    async fn change_all(&self, seqs: Vec<Seq>, change: Change) -> Result<Vec<Option<State>>>;

    /// Does [`MessageStore::change_all`] for one message.
    async fn change(&self, seq: Seq, change: Change) -> Result<Option<State>> {
        Ok(self.change_all(vec![seq], change).await?.pop().flatten())
    }

    /// Marks as sent the message that a webhook proves to have reached the provider. If that message may still be `sending`, the
    /// event is kept until the attempt ends.
    async fn apply_webhook(&self, event: Event) -> Result<()>;

    /// Gives a new API key, and that key's account, to one batch of an account's messages: those in `state` whose
    /// sequence numbers are above `after`. The result says where the next batch starts. The messages keep their order.
    async fn rekey(&self, rekey: Rekey, state: State, after: Seq) -> Result<RekeyBatch>;
}

/// Gives the drain the messages to send, and records how each attempt ends.
#[async_trait]
pub trait DeliveryStore {
    /// Returns the notifier that fires when a lane may have a new message to send.
    fn notifier(&self) -> &LaneNotifier;

    /// Peeks at up to `limit` of a lane's messages that may be sent now. [`DeliveryStore::begin`] claims a message.
    async fn front(&self, lane: i64, limit: usize) -> Result<Front>;

    /// Moves a message from `waiting` to `sending`. Returns `None` if the message may no longer be sent, for example
    /// because it has expired or been cancelled since it was at the front.
    async fn begin(&self, seq: Seq) -> Result<Option<StartedAttempt>>;

    /// Ends an attempt. The message gets a final state or returns to `waiting`, and any new throttles are stored.
    async fn settle(&self, seq: Seq, settlement: Settlement) -> Result<()>;

    /// Keeps a waiting message out of the front until `not_before`. This also unparks the message.
    async fn defer(&self, seq: Seq, not_before: Wall) -> Result<()>;

    /// Makes the deferred messages of some lanes due at `until` at the latest, and notifies the drain of those lanes.
    async fn shorten_waits(&self, lanes: Vec<i64>, until: Wall) -> Result<()>;

    /// Keeps waiting messages out of the front indefinitely, for example while their credential is refused. Parked
    /// messages add nothing to the cost of reading the front.
    async fn park(&self, seqs: Vec<Seq>) -> Result<()>;

    /// Unparks one batch of a lane's messages. Returns whether more may be parked.
    async fn unpark(&self, lane: i64) -> Result<bool>;
}

/// Remembers idempotency keys, both of queued messages and of live requests, which are forwarded without queueing.
///
/// A key is stored as a SHA-256 digest of the `Idempotency-Key` header and of its caller's identity.
#[async_trait]
pub trait IdempotencyStore {
    /// Returns the state of a key, or `None` if the key is new. With `record`, a new key is stored as in progress, and
    /// without it this is only a look-up.
    async fn begin_idempotent(&self, idempotency: Idempotency, record: bool) -> Result<Option<IdempotencyState>>;

    /// Stores the encrypted response for a key that is in progress. Without a response, frees the key.
    async fn finish_idempotent(&self, key: [u8; 32], response: Option<Vec<u8>>) -> Result<()>;

    /// Returns, for each key, the sequence number of the message that was accepted with that key.
    async fn accepted_with(&self, keys: Vec<[u8; 32]>) -> Result<Vec<Option<Seq>>>;

    /// Frees a key, if the key still belongs to the message `seq`.
    async fn free_key(&self, key: [u8; 32], seq: Seq) -> Result<()>;
}

/// Keeps what steers the drain and must outlast a restart: settings, throttles, and facts about accounts and senders.
#[async_trait]
pub trait SettingsStore {
    /// Returns the values of the named settings. A setting that has no value is left out.
    async fn settings(&self, names: &[&'static str]) -> Result<BTreeMap<String, String>>;

    /// Compares and swaps a setting, where `None` stands for no value. Returns false, and changes nothing, if the value
    /// is no longer `before`.
    async fn swap_setting(&self, name: &'static str, before: Option<String>, after: Option<String>) -> Result<bool>;

    /// Returns the upstream's throttles that have not ended. [`DeliveryStore::settle`] stores them.
    async fn throttles(&self) -> Result<Vec<StoredThrottle>>;

    /// Ends each of these throttles at its `until` at the latest.
    async fn shorten_throttles(&self, throttles: Vec<StoredThrottle>) -> Result<()>;

    /// Returns the accounts that have had a message queued, and no message answered with 401 since. After a restart
    /// they may queue again without a check of their credential.
    async fn proven_accounts(&self) -> Result<Vec<String>>;

    /// Records the provider's id for the business that owns a sender, such as a WhatsApp Business Account. `sender` is
    /// a 64-bit fingerprint.
    async fn set_business(&self, sender: i64, business: String) -> Result<()>;

    /// Returns the senders and businesses that [`SettingsStore::set_business`] has recorded at or after `since`.
    async fn businesses(&self, since: Wall) -> Result<Vec<(i64, String)>>;
}

/// Cleans the store up, copies it, and shuts it down.
#[async_trait]
pub trait StoreMaintenance: Sync {
    /// Expires one batch of messages whose time to live has passed, and deletes one batch of messages that finished
    /// more than `retention` ago. Returns whether more work may be due.
    async fn sweep(&self, retention: Span) -> Result<bool>;

    /// Writes a copy of the store to a new file, marked as [`RESTORED`](super::RESTORED). Returns false if the store
    /// is not kept in a file.
    async fn back_up(&self, _path: PathBuf) -> Result<bool> {
        Ok(false)
    }

    /// Shuts down cleanly, so that the next start has no index to rebuild and no lease to wait for. Nothing may be
    /// accepted or sent afterwards.
    async fn close(&self);
}

/// Coordinates the nodes that share a store. Each lane is drained by one node, which owns the lane for as long as it
/// renews its lease. The default methods suit a store that has a single node.
#[async_trait]
pub trait ClusterMember: Sync {
    /// Publishes why this node's lanes are stopped, and returns what the other nodes have published. The text is the
    /// JSON of [`LaneStatus`](crate::drain::LaneStatus), which the store does not read.
    async fn exchange_holds(&self, _own: String) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Hands this node's lanes to the other nodes. This node must have nothing `sending`, and may go on accepting.
    async fn hand_over_lanes(&self) {}
}
