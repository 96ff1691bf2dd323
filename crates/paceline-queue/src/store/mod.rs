//! Durable storage for the queue: SQLite for a single node, and PostgreSQL for several.
//!
//! The rest of the crate sees only [`QueueStore`] and the types in this module, and one suite of tests runs against
//! both databases.
//!
//! A *lane* holds one sender's messages on one route. Its *backlog* is the messages that are waiting or sending, and
//! its *front* is the messages that may be sent now. A waiting message stays out of the front while it is *held* behind
//! an earlier message with the same ordering key, *deferred* until a time, or *parked* indefinitely.

mod error;
mod notifier;
pub mod postgres;
pub mod sqlite;
mod traits;
mod watermark;

use std::sync::Arc;
use std::time::Instant;

use compact_str::CompactString;
pub use error::{StoreError, StoreErrorKind};
pub use notifier::LaneNotifier;
use paceline_core::time::Wall;
pub use traits::{
    ClusterMember, DeliveryStore, IdempotencyStore, MessageStore, QueueStore, SettingsStore, StoreMaintenance,
};

use crate::message::{Lane, Payload, Ready, Selection, Seq, State};

/// How many messages one step of a bulk operation touches, so that the step stalls no commit for long.
const SWEEP_BATCH: usize = 500;

/// The setting that says why the store may be older than what has been sent. While it is set, nothing is delivered.
pub const RESTORED: &str = "restored";

/// Converts a time to its stored form. Both databases' integers are signed.
fn to_micros(wall: Wall) -> i64 {
    wall.0.try_into().unwrap_or(i64::MAX)
}

/// What a store's methods return.
pub type Result<T> = std::result::Result<T, StoreError>;

/// The largest backlog that one account may have.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The number of messages.
    pub messages: u64,
    /// The bytes of the messages' bodies, headers, paths and keys.
    pub bytes: u64,
}

impl Capacity {
    /// No bound.
    pub const UNLIMITED: Self = Self { messages: u64::MAX, bytes: u64::MAX };
}

/// What became of a new message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accepted {
    /// The message is stored under this number.
    Stored(Seq),
    /// The `Idempotency-Key` came before with the same request, which is stored under this number.
    Repeated(Seq),
    /// The `Idempotency-Key` came before with another request.
    KeyReused,
    /// The account has too many messages or bytes in its backlog.
    Full,
    /// The disk has no room for the message.
    NoSpace,
}

/// What is known of an `Idempotency-Key`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum IdempotencyState {
    /// The key came before with another request.
    KeyReused,
    /// The key's request is in flight.
    InProgress,
    /// The key's request was in flight at a crash.
    Unknown,
    /// The key's request got this response, which is sealed.
    Answered(Vec<u8>),
    /// The key's request was queued as this message.
    Queued(Seq),
}

/// A row of the table `idempotency`, compared with the request that now bears its key.
struct StoredKey {
    is_same_request: bool,
    seq: Option<Seq>,
    /// The sealed response to a live request. It is empty if the outcome is unknown.
    response: Option<Vec<u8>>,
}

impl StoredKey {
    fn into_state(self) -> IdempotencyState {
        if !self.is_same_request {
            return IdempotencyState::KeyReused;
        }
        match (self.seq, self.response) {
            (Some(seq), _) => IdempotencyState::Queued(seq),
            (None, None) => IdempotencyState::InProgress,
            (None, Some(response)) if response.is_empty() => IdempotencyState::Unknown,
            (None, Some(response)) => IdempotencyState::Answered(response),
        }
    }
}

/// A message that is now `sending`.
#[derive(Debug)]
pub struct StartedAttempt {
    /// What to send.
    pub payload: Payload,
    /// The message's current lane. A [`Rekey`] may have moved the message since it was at the front.
    pub lane: i64,
    /// The deadline for writing the request. After the deadline, another node may have taken the lane over.
    pub send_by: Option<Instant>,
}

/// The front of a lane.
#[derive(Debug, Default)]
pub struct Front {
    /// The messages that may be sent now, in the order in which to send them.
    pub ready: Vec<Ready>,
    /// When the next deferred message is due. It is set only if fewer messages are ready than were asked for.
    pub next_due: Option<Wall>,
    /// Whether the lane has parked messages. It is set only if fewer messages are ready than were asked for.
    pub has_parked: bool,
}

/// Puts the new credential into a message's sealed headers. A result of `None` leaves the message as it is.
pub type Reseal = Arc<dyn Fn(&[u8]) -> Option<Vec<u8>> + Send + Sync>;

/// A change of credential for an account's messages.
#[derive(Clone)]
pub struct Rekey {
    /// The account that owns the messages now.
    pub from: CompactString,
    /// The new credential's account. It equals `from` if the policy names its accounts.
    pub to: CompactString,
    /// The function that seals each message's headers anew.
    pub reseal: Reseal,
}

/// What one batch of a [`Rekey`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RekeyBatch {
    /// How many messages the batch moved.
    pub moved: u64,
    /// How many messages the batch skipped, because they are in flight or are held behind another message.
    pub left: u64,
    /// Where the next batch begins, or `None` after the last batch.
    pub next: Option<Seq>,
}

/// A lane that has messages waiting or sending.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backlog {
    /// The lane.
    pub lane: Lane,
    /// How many of the lane's messages are waiting or sending.
    pub messages: u64,
}

/// Which messages to list, newest first.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// The messages' state.
    pub state: Option<State>,
    /// The messages' account and sender.
    pub lanes: Selection,
    /// The pattern of the route that accepted the messages.
    pub route: Option<String>,
    /// The messages' `externalId`.
    pub external_id: Option<String>,
    /// The paging cursor: only messages with lower numbers are listed.
    pub before: Option<Seq>,
    /// The most messages to list.
    pub limit: usize,
}

/// How many messages are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// The counts, indexed by the state's number.
    pub by_state: [u64; 7],
    /// When the oldest message that is waiting or sending was accepted.
    pub oldest: Option<Wall>,
    /// Whether the last write failed, or the disk is too full for new messages.
    pub is_failing: bool,
}
