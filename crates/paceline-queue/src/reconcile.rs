//! Reconciles `unknown` messages with the provider's webhooks, so that an operator need not settle each by hand.
//!
//! An event does not carry paceline's id for a message, so it is matched by `externalId`, endpoint, sender and
//! recipient. An event settles a message only if exactly one message matches. An ambiguous event settles nothing,
//! because a wrong guess would mark a lost message as sent.

use compact_str::CompactString;
use paceline_core::request::{Fields, phone};
use serde::{Deserialize, Serialize};

use crate::message::{Message, Seq, State};

/// The provider's report about a message. Whatever status an event reports, it proves that the message arrived.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// A part of the path that such messages are sent to.
    pub endpoint: String,
    /// The provider's id for the message.
    pub provider_id: String,
    /// The caller's `externalId` for the message.
    pub external_id: String,
    /// The message's sender, if that kind of message has one.
    pub sender: Option<String>,
    /// The addresses by which the event names the message's recipient.
    pub recipients: Vec<String>,
}

/// What an event proves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// The event proves that this message was sent.
    Settles(Seq),
    /// The event may be about a message that is still `sending`, and must be checked again when that attempt ends.
    NotYet,
    /// The event settles no message.
    Nothing,
}

/// An event settles nothing if this many messages, or more, share its `externalId`.
pub const MAX_WITH_EXTERNAL_ID: usize = 1_000;

impl Event {
    /// Works out what this event proves, given the messages that have the event's `externalId`.
    pub fn proof(&self, by_external_id: &[Message]) -> Proof {
        // If a message already has the provider's id, the event is about that message, which needs no settling.
        let is_claimed =
            by_external_id.iter().any(|message| message.receipt.provider_id.as_ref() == Some(&self.provider_id));
        if is_claimed || by_external_id.len() >= MAX_WITH_EXTERNAL_ID {
            return Proof::Nothing;
        }
        let may_have_arrived = |message: &&Message| match message.state {
            State::Sending | State::Unknown => true,
            State::Sent => message.receipt.provider_id.is_none(),
            _ => false,
        };
        let candidates: Vec<&Message> =
            by_external_id.iter().filter(may_have_arrived).filter(|message| could_be_about(self, message)).collect();
        if candidates.iter().any(|message| message.state == State::Sending) {
            return Proof::NotYet;
        }
        match candidates[..] {
            [only] if only.state == State::Unknown => Proof::Settles(only.seq),
            _ => Proof::Nothing,
        }
    }
}

/// Whether `message` has the event's endpoint, sender and recipient.
fn could_be_about(event: &Event, message: &Message) -> bool {
    let Some(fields) = Fields::of(&message.body) else { return false };
    if !message.routing.path.to_ascii_lowercase().contains(&event.endpoint) {
        return false;
    }
    if let Some(sender) = &event.sender
        && fields.text("from").is_none_or(|from| normalize_address(&from) != normalize_address(sender))
    {
        return false;
    }
    let recipients = fields.text("to").or_else(|| fields.text("recipient")).unwrap_or_default();
    let is_in_event = |to: &str| event.recipients.iter().any(|other| normalize_address(other) == normalize_address(to));
    recipients.split(',').any(is_in_event)
}

/// Returns the canonical form of a phone number or an email address, without any display name as in `Name <address>`.
fn normalize_address(text: &str) -> CompactString {
    let bare = text.rsplit('<').next().unwrap_or(text).trim().trim_end_matches('>');
    phone(bare).unwrap_or_else(|| bare.to_lowercase().into())
}
