//! The provider-specific parsing that a policy file cannot configure: replies to a send, and webhooks.
//!
//! Two WhatsApp providers are known. YCloud has a module, because the gateway imitates its replies and reads its webhooks.
//! Of Meta's Cloud API, only the message id in a reply is read. Keeping the formats here lets the engine and the queue stay
//! independent of any provider.

pub mod ycloud;

use paceline_core::request::Fields;
use paceline_queue::drain::ProviderIds;
use serde_json::Value;

/// Extracts the ids from any provider's reply to a send. A reply that is not JSON, or lacks a field, gives no such id.
///
/// The message's id is `{"id": "…"}` for YCloud and most other APIs, and `{"messages": [{"id": "…"}]}` for Meta. It
/// links later webhooks to the message. Only YCloud names the sender's WhatsApp Business Account, which the gateway
/// repeats when it answers for a queued message.
pub(crate) fn ids_from_send_reply(reply: &[u8]) -> ProviderIds {
    let Some(fields) = Fields::of(reply) else { return ProviderIds::default() };
    let message = fields.text("id").or_else(|| meta_message_id(&fields));
    ProviderIds { message, business: fields.text(ycloud::BUSINESS_FIELD) }
}

fn meta_message_id(fields: &Fields) -> Option<String> {
    let messages: Value = serde_json::from_str(fields.raw("messages")?).ok()?;
    messages.pointer("/0/id")?.as_str().map(String::from)
}
