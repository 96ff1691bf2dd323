//! This module writes replies in YCloud's format, and reads YCloud's webhooks.
//!
//! The gateway answers for a queued message before YCloud has seen it. Those replies imitate YCloud's own, so that
//! YCloud's SDKs work unchanged.

use paceline_core::request::Fields;
use paceline_core::time::{Span, Wall};
use paceline_queue::message::{Message, State, timestamp};
use paceline_queue::reconcile::Event;
use ring::hmac;
use serde_json::Value;

/// The provider's name in a policy's `reply`.
pub const NAME: &str = "ycloud";
/// The header that signs a webhook.
pub const SIGNATURE_HEADER: &str = "ycloud-signature";
/// How far a signature's timestamp may be from the present. The bound limits replay attacks.
const TOLERANCE: Span = Span::secs(300);

/// The field of a WhatsApp message that names the sender's business account.
pub const BUSINESS_FIELD: &str = "wabaId";

/// Whether a path belongs to the WhatsApp part of the API.
pub fn is_whatsapp(path: &str) -> bool {
    path.as_bytes().windows(b"/whatsapp/".len()).any(|part| part.eq_ignore_ascii_case(b"/whatsapp/"))
}

/// Builds a reply from the request's `fields` and the fields that the API adds. Only WhatsApp has a `business`.
pub fn reply(fields: &Fields, id: &str, created: Wall, business: Option<&str>, status: &[(&str, &str)]) -> Vec<u8> {
    let created = timestamp(created);
    let mut added = vec![("id", id), ("createTime", &created)];
    if let Some(business) = business {
        added.push((BUSINESS_FIELD, business));
    }
    added.extend_from_slice(status);
    // A request may give a phone number as a JSON number, but a reply always gives a string.
    for name in ["from", "to"] {
        if let Some(number) = fields.raw(name).filter(|raw| raw.parse::<u64>().is_ok()) {
            added.push((name, number));
        }
    }
    fields.with(&added)
}

/// Builds the reply to a look-up of a stored message, with paceline's state mapped to one of YCloud's statuses.
pub fn status_reply(id: &str, message: &Message, business: Option<&str>) -> Option<Vec<u8>> {
    let state = message.state.name().to_ascii_uppercase();
    let code = message.receipt.note.as_deref().filter(|_| message.state == State::Failed).unwrap_or(&state);
    let status: &[_] = match message.state {
        State::Waiting | State::Sending | State::Unknown => &[("status", "accepted")],
        State::Sent => &[("status", "sent")],
        State::Failed | State::Expired | State::Cancelled => &[("status", "failed"), ("errorCode", code)],
    };
    Some(reply(&Fields::of(&message.body)?, id, message.created, business, status))
}

/// Whether `signature`, which is `t=SECONDS,s=HEX`, is recent and signs `body`.
pub fn is_signed(secret: &str, signature: &str, body: &[u8], now: Wall) -> bool {
    let field = |name| signature.split(',').find_map(|field| field.trim().strip_prefix(name));
    let Some(time) = field("t=") else { return false };
    let Some(Ok(tag)) = field("s=").map(hex::decode) else { return false };
    let is_recent = time
        .parse()
        .map(|seconds| Wall(0) + Span::secs(seconds))
        .is_ok_and(|then| (now - then).max(then - now) <= TOLERANCE);
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    is_recent && hmac::verify(&key, &[time.as_bytes(), b".", body].concat(), &tag).is_ok()
}

/// Where one type of webhook keeps the facts that identify a message.
struct WebhookSchema {
    /// The field of the webhook that holds the message.
    object: &'static str,
    /// The endpoint through which such a message is sent.
    endpoint: &'static str,
    id_field: &'static str,
    recipient_fields: &'static [&'static str],
}

impl WebhookSchema {
    fn of(event_type: &str) -> Option<Self> {
        Some(match event_type {
            "whatsapp.message.updated" => Self {
                object: "whatsappMessage",
                endpoint: "/whatsapp/messages",
                id_field: "id",
                recipient_fields: &["to", "recipient"],
            },
            "sms.message.updated" => {
                Self { object: "sms", endpoint: "/sms", id_field: "id", recipient_fields: &["to"] }
            }
            "voice.message.updated" => {
                Self { object: "voice", endpoint: "/voices", id_field: "id", recipient_fields: &["to"] }
            }
            "email.delivery.updated" => Self {
                object: "emailDelivery",
                endpoint: "/emails",
                id_field: "emailId",
                recipient_fields: &["recipientAddress"],
            },
            _ => return None,
        })
    }
}

/// Parses a webhook. Returns `None` if the webhook does not say enough to identify a message.
pub fn event(body: &[u8]) -> Option<Event> {
    let body: Value = serde_json::from_slice(body).ok()?;
    let WebhookSchema { object, endpoint, id_field, recipient_fields } = WebhookSchema::of(body["type"].as_str()?)?;
    let text = |name: &str| body[object][name].as_str().filter(|text| !text.is_empty()).map(String::from);
    Some(Event {
        endpoint: endpoint.into(),
        provider_id: text(id_field)?,
        external_id: text("externalId")?,
        sender: if object == "whatsappMessage" { Some(text("from")?) } else { None },
        recipients: recipient_fields.iter().filter_map(|name| text(name)).collect(),
    })
}
