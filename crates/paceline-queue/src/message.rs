//! Messages, and the states that they pass through.

use std::fmt;
use std::str::FromStr;

use bytes::Bytes;
use compact_str::CompactString;
use paceline_core::claim::QuotaId;
use paceline_core::policy::{Policy, Side};
use paceline_core::time::Wall;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A message's number in its store. Later messages have higher ones.
pub type Seq = i64;

/// When a message was accepted. Its number is that time, made unique.
pub fn accepted_at(seq: Seq) -> Wall {
    Wall(seq.unsigned_abs())
}

/// Every accepted message is in exactly one. Stores keep the numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// It is still to be sent.
    Waiting = 0,
    /// It is being written, or its answer is awaited.
    Sending = 1,
    /// The upstream took it.
    Sent = 2,
    /// The upstream turned it down.
    Failed = 3,
    /// Its time ran out before it was sent.
    Expired = 4,
    /// It was withdrawn.
    Cancelled = 5,
    /// The upstream may or may not have taken it.
    Unknown = 6,
}

impl State {
    /// In the order of their numbers.
    pub const ALL: [Self; 7] =
        [Self::Waiting, Self::Sending, Self::Sent, Self::Failed, Self::Expired, Self::Cancelled, Self::Unknown];

    /// Its name in the API.
    pub fn name(self) -> &'static str {
        ["waiting", "sending", "sent", "failed", "expired", "cancelled", "unknown"][self as usize]
    }

    /// Whether the queue has more to do for it by itself.
    pub fn is_in_backlog(self) -> bool {
        matches!(self, Self::Waiting | Self::Sending)
    }

    /// Whether it could yet be sent, and so needs its credential.
    pub fn needs_headers(self) -> bool {
        !matches!(self, Self::Sent | Self::Cancelled)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for State {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|state| state.name() == name);
        found.ok_or_else(|| format!("the states are {}", Self::ALL.map(Self::name).join(", ")))
    }
}

/// The messages that drain together: one sender's, on one route.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Lane {
    /// The account.
    pub account: CompactString,
    /// The route's pattern.
    pub route: CompactString,
    /// The values of the keys, besides the account, that the route's rate is counted by.
    pub sender: CompactString,
}

impl Lane {
    /// Its number in stores.
    pub fn id(&self) -> i64 {
        fingerprint(&[self.account.as_bytes(), self.route.as_bytes(), self.sender.as_bytes()])
    }
}

/// The SHA-256 of some fields, with their bounds.
pub fn digest(fields: &[&[u8]]) -> [u8; 32] {
    let add = |hash: Sha256, field: &&[u8]| hash.chain_update((field.len() as u32).to_be_bytes()).chain_update(field);
    fields.iter().fold(Sha256::new(), add).finalize().into()
}

/// Eight bytes of [`digest`], for indexes.
pub(crate) fn fingerprint(fields: &[&[u8]]) -> i64 {
    i64::from_be_bytes(*digest(fields).first_chunk().expect("it has 32 bytes"))
}

/// An `Idempotency-Key`, and the request that it came with.
#[derive(Clone, Copy, Debug)]
pub struct Idempotency {
    /// A digest of the account and the key.
    pub key: [u8; 32],
    /// A digest of the request.
    pub request: [u8; 32],
    /// When it may be forgotten.
    pub expires: Wall,
}

/// What the pacer must know of a message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routing {
    /// The method.
    pub method: CompactString,
    /// The path, without its query.
    pub path: String,
    /// The keys' names and values.
    pub keys: Vec<(CompactString, CompactString)>,
    /// Whether its route queued or paced when it was accepted. Format versions 1 and 2 did not record that.
    pub had_limits: Option<bool>,
}

impl Routing {
    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_extend(self, Vec::with_capacity(128)).expect("text always serialises")
    }

    /// Whether it was accepted under limits, by the route with this `pattern`, and would have none under `policy`.
    pub(crate) fn has_lost_its_route(&self, pattern: &str, policy: &Policy) -> bool {
        let route = policy.route_of_stored(&self.method.parse().unwrap_or_default(), &self.path);
        // A caller may also queue a request that has no limits, which an owner's policy cannot do.
        let had_limits = self.had_limits.unwrap_or(policy.side == Side::Owner || route.pattern != pattern);
        had_limits && !route.holds_back()
    }

    pub(crate) fn decode(bytes: &[u8]) -> postcard::Result<Self> {
        // The earlier formats end before the last field, and a zero byte there reads as `None`.
        postcard::from_bytes(bytes).or_else(|_| postcard::from_bytes(&[bytes, &[0]].concat()))
    }
}

/// A message to store.
#[derive(Clone, Debug)]
pub struct NewMessage {
    /// Its lane.
    pub lane: Lane,
    /// Its method, path and keys.
    pub routing: Routing,
    /// From 0, the most urgent, to 7.
    pub urgency: u8,
    /// Messages of a lane that have the same value go one at a time, in order.
    pub order: Option<CompactString>,
    /// The caller's own name for it.
    pub external_id: Option<String>,
    /// What is sent.
    pub payload: Payload,
    /// When it expires.
    pub expires: Wall,
    /// Its `Idempotency-Key`.
    pub idempotency: Option<Idempotency>,
}

/// What is sent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Payload {
    /// The query and the headers, sealed.
    pub sealed: Vec<u8>,
    /// The body.
    pub body: Bytes,
}

/// A message whose turn may be asked for.
#[derive(Clone, Debug)]
pub struct Ready {
    /// Its number.
    pub seq: Seq,
    /// From 0, the most urgent, to 7.
    pub urgency: u8,
    /// The attempts so far.
    pub attempts: u32,
    /// Its method, path and keys.
    pub routing: Routing,
}

/// What is known of a message's last attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// The upstream's id for it.
    pub provider_id: Option<String>,
    /// Why it is not sent, or how it was settled.
    pub note: Option<String>,
    /// The upstream's status and body.
    pub reply: Option<(u16, Bytes)>,
}

/// How an attempt ends.
#[derive(Clone, Debug)]
pub struct Settlement {
    /// The message's new state.
    pub state: State,
    /// For one that waits again, until when.
    pub not_before: Wall,
    /// What is known of the attempt.
    pub receipt: Receipt,
    /// The pauses that the upstream asked for, which must outlast a restart.
    pub throttles: Vec<StoredThrottle>,
}

/// A scope that the upstream has paused.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredThrottle {
    /// The quota.
    pub quota: QuotaId,
    /// The keys' values.
    pub key: CompactString,
    /// Until when.
    pub until: Wall,
}

/// A message as it is shown.
#[derive(Clone, Debug)]
pub struct Message {
    /// Its number.
    pub seq: Seq,
    /// Its lane.
    pub lane: Lane,
    /// Its method, path and keys.
    pub routing: Routing,
    /// Its state.
    pub state: State,
    /// The caller's own name for it.
    pub external_id: Option<String>,
    /// When it was accepted.
    pub created: Wall,
    /// When its state last changed.
    pub updated: Wall,
    /// The attempts so far.
    pub attempts: u32,
    /// Whether it is set aside for a cause of its own, while the rest of its lane may go.
    pub is_parked: bool,
    /// The request's body. A message that is sent or cancelled loses it when the disk is full.
    pub body: Bytes,
    /// What is known of its last attempt.
    pub receipt: Receipt,
}

/// What an operator or an owner does to a message.
#[derive(Clone, Debug)]
pub enum Change {
    /// Puts a failed, expired or unknown message back in line, until the given time.
    Retry(Wall),
    /// Cancels a message that is waiting, failed or expired.
    Cancel,
    /// Cancels a message only if it is waiting, so that a failure that came meanwhile stays to be seen.
    Withdraw,
    /// Cancels a failed message whose `Idempotency-Key` has come again, so that only the repeat can be sent.
    Supersede,
    /// Says that an unknown message was sent or has failed.
    Resolve(State, Option<String>),
}

impl Change {
    /// The note of a message that somebody has cancelled on purpose, and that a campaign must therefore not send again.
    pub const CANCELLED_NOTE: &str = "cancelled on request";

    /// The note of a message that [`Change::Supersede`] has cancelled.
    pub const SUPERSEDED_NOTE: &str = "refused, and replaced by a later request with its Idempotency-Key";

    /// The provider's id and the note that replace those of the message's receipt. The reply stays.
    pub(crate) fn annotation(&self) -> Option<(Option<&str>, &'static str)> {
        match self {
            Self::Resolve(_, provider_id) => Some((provider_id.as_deref(), "settled by an operator")),
            Self::Cancel => Some((None, Self::CANCELLED_NOTE)),
            Self::Supersede => Some((None, Self::SUPERSEDED_NOTE)),
            Self::Retry(_) | Self::Withdraw => None,
        }
    }

    /// The state that it leads to, if it applies to a message in `from`.
    pub fn target_state(&self, from: State) -> Option<State> {
        match (self, from) {
            (Self::Retry(_), State::Failed | State::Expired | State::Unknown) => Some(State::Waiting),
            (Self::Cancel, State::Waiting | State::Failed | State::Expired) => Some(State::Cancelled),
            (Self::Withdraw, State::Waiting) | (Self::Supersede, State::Failed) => Some(State::Cancelled),
            (&Self::Resolve(state @ (State::Sent | State::Failed), _), State::Unknown) => Some(state),
            _ => None,
        }
    }
}

/// The lanes that an operator has paused. An absent field stands for all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    /// The account.
    pub account: Option<String>,
    /// The sender.
    pub sender: Option<String>,
}

impl Selection {
    /// Whether it takes in all that `account` and `sender` do.
    pub fn covers(&self, account: Option<&str>, sender: Option<&str>) -> bool {
        self.account.as_deref().is_none_or(|own| Some(own) == account)
            && self.sender.as_deref().is_none_or(|own| Some(own) == sender)
    }
}
