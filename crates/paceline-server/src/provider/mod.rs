//! This module holds the providers' wire formats that a policy cannot describe: replies to a send, and webhooks.
//!
//! Keeping the formats here lets the engine and the queue stay independent of any provider.

pub mod ycloud;

use paceline_core::request::Fields;
use paceline_queue::drain::ProviderIds;
use serde_json::Value;

/// Extracts the ids of the message and of the sender's business from a provider's reply to a send.
///
/// The message's id is the field `id`, or else the id of the first entry in Meta's `messages`.
pub(crate) fn ids_from_send_reply(reply: &[u8]) -> ProviderIds {
    let Some(fields) = Fields::of(reply) else { return ProviderIds::default() };
    let message = fields.text("id").or_else(|| meta_message_id(&fields));
    ProviderIds { message, business: fields.text(ycloud::BUSINESS_FIELD) }
}

fn meta_message_id(fields: &Fields) -> Option<String> {
    let messages: Value = serde_json::from_str(fields.raw("messages")?).ok()?;
    messages.pointer("/0/id")?.as_str().map(String::from)
}
