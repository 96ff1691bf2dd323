//! Settling an unknown message by the provider's word, and never by a guess.

use paceline_core::request::{Fields, phone};
use serde::{Deserialize, Serialize};

use crate::message::{Message, Seq, State};

/// The provider's word that it has a message. Whatever status it reports, it proves that the message arrived.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// A part of the path that such messages are sent to.
    pub endpoint: String,
    /// The provider's id for it.
    pub provider_id: String,
    /// The caller's name for it.
    pub external_id: String,
    /// Its sender, if that kind of message has one.
    pub sender: Option<String>,
    /// The names of its recipient.
    pub recipients: Vec<String>,
}

/// What an event proves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// That this message was sent.
    Settles(Seq),
    /// Nothing yet: it may be about a message whose answer is still awaited.
    NotYet,
    /// Nothing.
    Nothing,
}

/// More messages than this with one `externalId` are not told apart.
pub const MAX_WITH_EXTERNAL_ID: usize = 1_000;

impl Event {
    /// `by_external_id` are the messages that have its `externalId`.
    pub fn proof(&self, by_external_id: &[Message]) -> Proof {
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
            by_external_id.iter().filter(may_have_arrived).filter(|m| could_be_about(self, m)).collect();
        match candidates[..] {
            _ if candidates.iter().any(|message| message.state == State::Sending) => Proof::NotYet,
            [only] if only.state == State::Unknown => Proof::Settles(only.seq),
            _ => Proof::Nothing,
        }
    }
}

/// Whether `message` has the event's endpoint, sender and recipient.
fn could_be_about(event: &Event, message: &Message) -> bool {
    let Some(fields) = Fields::of(&message.body) else { return false };
    let address = |text: &str| {
        let bare = text.rsplit('<').next().unwrap_or(text).trim().trim_end_matches('>');
        phone(bare).unwrap_or_else(|| bare.to_lowercase().into())
    };
    let to = fields.text("to").or_else(|| fields.text("recipient")).unwrap_or_default();
    message.routing.path.to_ascii_lowercase().contains(&event.endpoint)
        && event
            .sender
            .as_deref()
            .is_none_or(|sender| fields.text("from").is_some_and(|from| address(&from) == address(sender)))
        && to.split(',').any(|to| event.recipients.iter().any(|recipient| address(recipient) == address(to)))
}
