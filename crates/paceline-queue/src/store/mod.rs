//! What the queue needs of a database. Each method is atomic, and durable when it returns.

pub mod postgres;
pub mod sqlite;
mod watermark;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use ahash::HashMap;
use async_trait::async_trait;
use compact_str::CompactString;
use paceline_core::time::{Span, Wall};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::message::{
    Change, Idempotency, Lane, Message, NewMessage, Payload, Ready, Selection, Seq, Settlement, State, StoredThrottle,
};
use crate::reconcile::Event;

/// How many messages one round of tidying touches, so that it stalls no commit for long.
const SWEEP_BATCH: usize = 500;

/// The setting that says why the store may be older than what has been sent. While it is there, nothing is delivered.
pub const RESTORED: &str = "restored";

/// The store could not do it.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{cause}")]
pub struct StoreError {
    cause: String,
    /// Whether a new message may have been stored all the same, because the answer to its commit was lost.
    pub is_in_doubt: bool,
    /// Whether it may work once some space has been freed.
    may_lack_space: bool,
}

impl StoreError {
    fn new(cause: impl Into<String>) -> Self {
        Self { cause: cause.into(), is_in_doubt: false, may_lack_space: false }
    }
}

impl From<std::io::Error> for StoreError {
    fn from(error: std::io::Error) -> Self {
        Self::new(error.to_string())
    }
}

fn other_secret() -> StoreError {
    StoreError::new("it was sealed with another secret; set PACELINE_SECRET to the one that it was made with")
}

fn newer_format(found: i32, own: i32) -> StoreError {
    StoreError::new(format!("it has format version {found}, from a newer paceline; this one reads version {own}"))
}

/// Both databases' integers are signed.
fn to_micros(wall: Wall) -> i64 {
    wall.0.try_into().unwrap_or(i64::MAX)
}

/// What a store's methods return.
pub type Result<T> = std::result::Result<T, StoreError>;

/// The most that one account may have in line.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The messages.
    pub messages: u64,
    /// The bytes of their bodies, headers, paths and keys.
    pub bytes: u64,
}

impl Capacity {
    /// No bound.
    pub const UNLIMITED: Self = Self { messages: u64::MAX, bytes: u64::MAX };
}

/// What became of a new message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accepted {
    /// It is stored under this number.
    Stored(Seq),
    /// Its `Idempotency-Key` came before with the same request, which is stored under this number.
    Repeated(Seq),
    /// Its `Idempotency-Key` came before with another request.
    KeyReused,
    /// Its account has too many messages or bytes waiting.
    Full,
    /// The disk has no room for it.
    NoSpace,
}

/// What is known of an `Idempotency-Key`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IdempotencyState {
    /// It came before with another request.
    KeyReused,
    /// Its request is on its way.
    InProgress,
    /// Its request was on its way at a crash.
    Unknown,
    /// Its request got this answer, sealed.
    Answered(Vec<u8>),
    /// Its request was queued as this message.
    Queued(Seq),
}

/// A stored key: whether it came with the same request, its message, and its answer.
type StoredKey = (bool, Option<Seq>, Option<Vec<u8>>);

impl IdempotencyState {
    fn new(known: StoredKey) -> Self {
        match known {
            (true, None, None) => Self::InProgress,
            (true, None, Some(answer)) if answer.is_empty() => Self::Unknown,
            (true, None, Some(answer)) => Self::Answered(answer),
            (true, Some(seq), _) => Self::Queued(seq),
            (false, ..) => Self::KeyReused,
        }
    }
}

/// A message that is now `sending`.
#[derive(Debug)]
pub struct StartedAttempt {
    /// What to send.
    pub payload: Payload,
    /// Its lane now. A [`Rekey`] may have moved it since it was at the front.
    pub lane: i64,
    /// After this another node may have taken the lane over, so it must not be written.
    pub send_by: Option<Instant>,
}

/// The front of a lane.
#[derive(Debug, Default)]
pub struct Front {
    /// The messages that may go now, in the order in which they should.
    pub ready: Vec<Ready>,
    /// If fewer are ready than were asked for, when another will be.
    pub next_due: Option<Wall>,
    /// If fewer are ready than were asked for, whether any are parked.
    pub has_parked: bool,
}

/// Gives a message's sealed headers the new credential. `None` leaves the message as it is.
pub type Reseal = Arc<dyn Fn(&[u8]) -> Option<Vec<u8>> + Send + Sync>;

/// A change of credential for an account's messages.
#[derive(Clone)]
pub struct Rekey {
    /// Their account.
    pub from: CompactString,
    /// The new credential's account, which is the same one if accounts have names.
    pub to: CompactString,
    /// Seals their headers anew.
    pub reseal: Reseal,
}

/// What one batch of a [`Rekey`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RekeyBatch {
    /// How many messages it moved.
    pub moved: u64,
    /// How many it left, because they are on their way or must stay behind one that is.
    pub left: u64,
    /// Where the next batch begins. `None` after the last.
    pub next: Option<Seq>,
}

/// A lane that has messages in line.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backlog {
    /// The lane.
    pub lane: Lane,
    /// Its messages that are waiting or sending.
    pub messages: u64,
}

/// Which messages to list, newest first.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Their state.
    pub state: Option<State>,
    /// Their account and sender.
    pub lanes: Selection,
    /// The pattern of the route that accepted them.
    pub route: Option<String>,
    /// Their `externalId`.
    pub external_id: Option<String>,
    /// Only those before this one.
    pub before: Option<Seq>,
    /// The most to list.
    pub limit: usize,
}

/// How many messages are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// By the state's number.
    pub by_state: [u64; 7],
    /// When the oldest message in line was accepted.
    pub oldest: Option<Wall>,
    /// Whether the last write failed, or the disk is too full for new messages.
    pub is_failing: bool,
}

/// Tells the drain which lanes have news, and the best urgency among it.
#[derive(Default)]
pub struct LaneNotifier {
    lanes: Mutex<HashMap<i64, (Lane, u8)>>,
    wakeup: Notify,
}

impl LaneNotifier {
    fn notify(&self, news: impl IntoIterator<Item = (i64, Lane, u8)>) {
        let mut lanes = self.lanes.lock();
        for (id, lane, urgency) in news {
            let (_, best) = lanes.entry(id).or_insert((lane, urgency));
            *best = urgency.min(*best);
        }
        if !lanes.is_empty() {
            self.wakeup.notify_one();
        }
    }

    /// Waits for news.
    pub async fn notified(&self) -> HashMap<i64, (Lane, u8)> {
        // A ring may outlast the news that an earlier call has taken.
        while self.lanes.lock().is_empty() {
            self.wakeup.notified().await;
        }
        std::mem::take(&mut self.lanes.lock())
    }
}

/// A place to keep messages. What a dead process had `sending` becomes `unknown`, and its lanes are rung for.
#[async_trait]
pub trait QueueStore: Send + Sync {
    /// Rung when a lane may have a message to send that it did not have before.
    fn notifier(&self) -> &LaneNotifier;

    /// Adds a message, unless its account would then have more than `capacity` in line.
    async fn accept(&self, message: NewMessage, capacity: Capacity) -> Result<Accepted>;

    /// Up to `limit` messages of a lane that may go now.
    async fn front(&self, lane: i64, limit: usize) -> Result<Front>;

    /// Moves a message from `waiting` to `sending`. `None` if it has expired or been withdrawn meanwhile.
    async fn begin(&self, seq: Seq) -> Result<Option<StartedAttempt>>;

    /// Ends an attempt.
    async fn settle(&self, seq: Seq, settlement: Settlement) -> Result<()>;

    /// Keeps a waiting message out of the front until `not_before`. If it was parked, it no longer is.
    async fn defer(&self, seq: Seq, not_before: Wall) -> Result<()>;

    /// Lets the deferred messages of some lanes go at `until` at the latest, and rings for those lanes.
    async fn shorten_waits(&self, lanes: Vec<i64>, until: Wall) -> Result<()>;

    /// Keeps waiting messages out of the front for as long as it takes. Looking at the front then costs nothing for them.
    async fn park(&self, seqs: Vec<Seq>) -> Result<()>;

    /// Puts the first of a lane's parked messages back. Returns whether there may be more.
    async fn unpark(&self, lane: i64) -> Result<bool>;

    /// The sealed headers of those of the messages that still have them.
    async fn sealed_headers(&self, seqs: Vec<Seq>) -> Result<Vec<(Seq, Vec<u8>)>>;

    /// Applies `rekey` to a batch of the messages in `state` that come `after` a number. They keep their order.
    async fn rekey(&self, rekey: Rekey, state: State, after: Seq) -> Result<RekeyBatch>;

    /// Returns the state that each message was in; `None` if there is no such message. See [`Change::target_state`].
    async fn change_all(&self, seqs: Vec<Seq>, change: Change) -> Result<Vec<Option<State>>>;

    /// [`QueueStore::change_all`] for one message.
    async fn change(&self, seq: Seq, change: Change) -> Result<Option<State>> {
        Ok(self.change_all(vec![seq], change).await?.pop().flatten())
    }

    /// Settles the message that an event proves was sent, now or as soon as its attempt ends.
    async fn apply_webhook(&self, event: Event) -> Result<()>;

    /// Expires and deletes some of what is due. Returns whether more is.
    async fn sweep(&self, retention: Span) -> Result<bool>;

    /// Those of the messages that exist.
    async fn get(&self, seqs: Vec<Seq>) -> Result<Vec<Message>>;

    /// A page of messages.
    async fn list(&self, filter: Filter) -> Result<Vec<Message>>;

    /// How many messages are in each state.
    async fn counts(&self) -> Result<Counts>;

    /// The lanes that have messages in line.
    async fn backlogs(&self) -> Result<Vec<Backlog>>;

    /// The upstream's pauses that have not ended.
    async fn throttles(&self) -> Result<Vec<StoredThrottle>>;

    /// Ends each of these pauses at its `until` at the latest.
    async fn shorten_throttles(&self, throttles: Vec<StoredThrottle>) -> Result<()>;

    /// The accounts that have had a message accepted, and none answered with 401 since.
    async fn proven_accounts(&self) -> Result<Vec<String>>;

    /// The message that was accepted with each of these idempotency keys.
    async fn accepted_with(&self, keys: Vec<[u8; 32]>) -> Result<Vec<Option<Seq>>>;

    /// Frees an idempotency key, if it is still that of the message `seq`.
    async fn free_key(&self, key: [u8; 32], seq: Seq) -> Result<()>;

    /// Those of the named settings that have a value. They steer the whole queue, as operators' pauses do.
    async fn settings(&self, names: &[&'static str]) -> Result<BTreeMap<String, String>>;

    /// Replaces a setting, where `None` is its absence. Returns false, and changes nothing, if it is no longer `before`.
    async fn swap_setting(&self, name: &'static str, before: Option<String>, after: Option<String>) -> Result<bool>;

    /// Notes the provider's id for the business that a sender belongs to. `sender` is a fingerprint.
    async fn set_business(&self, sender: i64, business: String) -> Result<()>;

    /// What [`QueueStore::set_business`] has been told `since` then.
    async fn businesses(&self, since: Wall) -> Result<Vec<(i64, String)>>;

    /// Writes a copy of the store to a new file, marked as [`RESTORED`]. Returns false if it is not a store of that kind.
    async fn back_up(&self, _path: PathBuf) -> Result<bool> {
        Ok(false)
    }

    /// What is known of a live request's key. If nothing is and `record` is set, it is recorded as in progress.
    async fn begin_idempotent(&self, idempotency: Idempotency, record: bool) -> Result<Option<IdempotencyState>>;

    /// Gives a key that is in progress its sealed answer, or with `None` frees it.
    async fn finish_idempotent(&self, key: [u8; 32], answer: Option<Vec<u8>>) -> Result<()>;

    /// Tells the other nodes what is holding this one's lanes back, and returns what they have told.
    async fn exchange_holds(&self, _own: String) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// Hands this node's lanes to the others. It has nothing `sending`, and still accepts.
    async fn hand_over_lanes(&self) {}

    /// Ends this node's lease at once, and does what it has put off. Nothing is accepted or sent afterwards.
    async fn close(&self) {}
}
