//! Messages, and the states that they pass through.
//!
//! These types are what the server, the drain and both stores exchange. [`Change::target_state`] defines the
//! transitions that operators and owners may ask for, so that both stores allow the same ones.

use std::fmt;
use std::str::FromStr;

use bytes::Bytes;
use compact_str::CompactString;
use paceline_core::claim::QuotaId;
use paceline_core::policy::{Policy, Side};
use paceline_core::time::Wall;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// A message's sequence number in its store. Later messages have higher numbers.
pub type Seq = i64;

/// Returns a time as the APIs show it: RFC 3339, in milliseconds.
pub fn timestamp(time: Wall) -> String {
    format!("{:.3}", jiff::Timestamp::from_microsecond(time.0 as i64).unwrap_or(jiff::Timestamp::MAX))
}

/// Returns when a message was accepted. A message's number is that time, made unique.
pub fn accepted_at(seq: Seq) -> Wall {
    Wall(seq.unsigned_abs())
}

/// The state of an accepted message. The stores keep the discriminants, which must therefore never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// The message is still to be sent.
    Waiting = 0,
    /// The request is being written, or its response is awaited.
    Sending = 1,
    /// The upstream accepted the message.
    Sent = 2,
    /// The upstream rejected the message.
    Failed = 3,
    /// The message's time ran out before it was sent.
    Expired = 4,
    /// The message was withdrawn.
    Cancelled = 5,
    /// The upstream may or may not have accepted the message.
    Unknown = 6,
}

impl State {
    /// Every state, in the order of the discriminants.
    pub const ALL: [Self; 7] =
        [Self::Waiting, Self::Sending, Self::Sent, Self::Failed, Self::Expired, Self::Cancelled, Self::Unknown];

    /// The state's name in the API.
    pub fn name(self) -> &'static str {
        ["waiting", "sending", "sent", "failed", "expired", "cancelled", "unknown"][self as usize]
    }

    /// Whether a message in this state is waiting or sending, so that the queue has more to do for it.
    pub fn is_in_backlog(self) -> bool {
        matches!(self, Self::Waiting | Self::Sending)
    }

    /// Whether a message in this state could yet be sent, and so needs its credential.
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
    /// The lane's id in the stores.
    pub fn id(&self) -> i64 {
        fingerprint(&[self.account.as_bytes(), self.route.as_bytes(), self.sender.as_bytes()])
    }
}

/// Returns the SHA-256 of some fields. Each field is prefixed with its length, so that its bounds count too.
pub fn digest(fields: &[&[u8]]) -> [u8; 32] {
    let mut hash = Sha256::new();
    for field in fields {
        hash.update((field.len() as u32).to_be_bytes());
        hash.update(field);
    }
    hash.finalize().into()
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
    /// When the key may be forgotten.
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
    /// What it costs each quota that has its own `cost`, by the quota's name. Its body is not at hand when its turn is asked for.
    pub costs: Vec<(CompactString, u32)>,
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
        had_limits && !route.paces_or_queues()
    }

    pub(crate) fn decode(bytes: &[u8]) -> postcard::Result<Self> {
        // The earlier formats end before the last two fields, and zero bytes there read as `None` and an empty list.
        postcard::from_bytes(bytes).or_else(|_| postcard::from_bytes(&[bytes, &[0, 0]].concat()))
    }
}

/// A message to store.
#[derive(Clone, Debug)]
pub struct NewMessage {
    /// The message's lane.
    pub lane: Lane,
    /// The message's method, path and keys.
    pub routing: Routing,
    /// The urgency, from 0, the most urgent, to 7.
    pub urgency: u8,
    /// The ordering key. Messages of a lane that have the same key go one at a time, in order.
    pub order: Option<CompactString>,
    /// The caller's own id for the message.
    pub external_id: Option<String>,
    /// The headers and the body to send.
    pub payload: Payload,
    /// When the message expires.
    pub expires: Wall,
    /// The message's `Idempotency-Key`.
    pub idempotency: Option<Idempotency>,
}

/// The headers and the body to send.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Payload {
    /// The query and the headers, sealed.
    pub sealed: Vec<u8>,
    /// The body.
    pub body: Bytes,
}

/// A message at the front of its lane, for which the drain may ask the pacer for a turn.
#[derive(Clone, Debug)]
pub struct Ready {
    /// The message's number.
    pub seq: Seq,
    /// The urgency, from 0, the most urgent, to 7.
    pub urgency: u8,
    /// The attempts so far.
    pub attempts: u32,
    /// The message's method, path and keys.
    pub routing: Routing,
}

/// What is known of a message's last attempt.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// The upstream's id for the message.
    pub provider_id: Option<String>,
    /// Why the message has not been sent, or how it was settled.
    pub note: Option<String>,
    /// The upstream's status and body.
    pub reply: Option<(u16, Bytes)>,
}

/// How an attempt ends.
#[derive(Clone, Debug)]
pub struct Settlement {
    /// The message's new state.
    pub state: State,
    /// The earliest time for the next attempt, if the new state is `waiting`.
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
    /// When the pause ends.
    pub until: Wall,
}

/// A stored message, as the APIs show it.
#[derive(Clone, Debug)]
pub struct Message {
    /// The message's number.
    pub seq: Seq,
    /// The message's lane.
    pub lane: Lane,
    /// The message's method, path and keys.
    pub routing: Routing,
    /// The message's state.
    pub state: State,
    /// The caller's own id for the message.
    pub external_id: Option<String>,
    /// When the message was accepted.
    pub created: Wall,
    /// When the message's state last changed.
    pub updated: Wall,
    /// The attempts so far.
    pub attempts: u32,
    /// Whether the message is set aside for a cause of its own, while the rest of its lane may go.
    pub is_parked: bool,
    /// The request's body. A message that is sent or cancelled loses its body when the disk is full.
    pub body: Bytes,
    /// What is known of the message's last attempt.
    pub receipt: Receipt,
}

/// What an operator or an owner does to a message.
#[derive(Clone, Debug)]
pub enum Change {
    /// Makes a failed, expired or unknown message wait again, with the given time as its new expiry.
    Retry(Wall),
    /// Cancels a message that is waiting, failed or expired.
    Cancel,
    /// Cancels a message only if it is waiting, so that a failure which came meanwhile stays visible.
    Withdraw,
    /// Cancels a failed message that its caller is sending again, so that an operator's retry cannot send it too.
    Supersede,
    /// Declares that an unknown message was sent or has failed, with the provider's id if that is known.
    Resolve(State, Option<String>),
}

/// What a [`Change`] writes into a message's receipt. The receipt's reply stays as it is.
#[derive(Clone, Copy)]
pub(crate) struct Annotation<'a> {
    pub provider_id: Option<&'a str>,
    pub note: &'static str,
}

impl Change {
    /// The note of a message that somebody has cancelled on purpose, and that a campaign must therefore not send again.
    pub const CANCELLED_NOTE: &str = "cancelled on request";

    /// The note of a message that [`Change::Supersede`] has cancelled.
    pub const SUPERSEDED_NOTE: &str = "refused, and replaced by a later request";

    /// Returns what the change writes into the message's receipt, if anything.
    pub(crate) fn annotation(&self) -> Option<Annotation<'_>> {
        match self {
            Self::Resolve(_, provider_id) => {
                Some(Annotation { provider_id: provider_id.as_deref(), note: "settled by an operator" })
            }
            Self::Cancel => Some(Annotation { provider_id: None, note: Self::CANCELLED_NOTE }),
            Self::Supersede => Some(Annotation { provider_id: None, note: Self::SUPERSEDED_NOTE }),
            Self::Retry(_) | Self::Withdraw => None,
        }
    }

    /// Returns the new state of a message that is in `from`, or `None` if the change does not apply to that state.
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

/// A set of lanes, for a pause or a filter. An absent field matches every value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Selection {
    /// The account.
    pub account: Option<String>,
    /// The sender.
    pub sender: Option<String>,
}

impl Selection {
    /// Whether this selection includes every lane that `account` and `sender` select.
    pub fn covers(&self, account: Option<&str>, sender: Option<&str>) -> bool {
        self.account.as_deref().is_none_or(|own| Some(own) == account)
            && self.sender.as_deref().is_none_or(|own| Some(own) == sender)
    }
}
