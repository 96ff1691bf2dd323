//! The providers' wire shapes that a policy cannot describe: their replies to a send, and their webhooks.
//!
//! Apart from the sandbox, which imitates these providers, no other code knows any provider.

pub mod ycloud;

use paceline_core::request::Fields;
use paceline_queue::drain::ProviderIds;
use serde_json::Value;

/// What a provider's reply to a send calls the message, which is `id` or the first of Meta's `messages`, and its sender's
/// business.
pub(crate) fn ids_in(reply: &[u8]) -> ProviderIds {
    let Some(fields) = Fields::of(reply) else { return ProviderIds::default() };
    let of_meta =
        || Some(serde_json::from_str::<Value>(fields.raw("messages")?).ok()?.pointer("/0/id")?.as_str()?.into());
    ProviderIds { message: fields.text("id").or_else(of_meta), business: fields.text(ycloud::BUSINESS_FIELD) }
}
