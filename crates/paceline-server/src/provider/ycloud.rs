//! YCloud's wire shapes: the answer to a queued send, and webhooks.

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
const TOLERANCE: Span = Span::secs(300);

/// The field of a WhatsApp message that names the sender's business account.
pub const BUSINESS_FIELD: &str = "wabaId";

/// Whether a path is one of those that send a WhatsApp message.
pub fn is_whatsapp(path: &str) -> bool {
    path.as_bytes().windows(b"/whatsapp/".len()).any(|part| part.eq_ignore_ascii_case(b"/whatsapp/"))
}

/// The request's `fields` with those that the API adds. `business` is given for a WhatsApp message alone.
pub fn reply(fields: &Fields, id: &str, created: Wall, business: Option<&str>, status: &[(&str, &str)]) -> Vec<u8> {
    let created = timestamp(created);
    let mut added = vec![("id", id), ("createTime", &created)];
    added.extend(business.map(|business| (BUSINESS_FIELD, business)));
    added.extend_from_slice(status);
    // A request may spell a phone number as a JSON number, but the reply's are strings.
    for name in ["from", "to"] {
        let number = fields.raw(name).filter(|raw| raw.parse::<u64>().is_ok());
        added.extend(number.map(|number| (name, number)));
    }
    fields.with(&added)
}

/// A stored message, in the states that YCloud's own have.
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
    let (Some(time), Some(Ok(tag))) = (field("t="), field("s=").map(hex::decode)) else { return false };
    let is_recent = time
        .parse()
        .map(|seconds| Wall(0) + Span::secs(seconds))
        .is_ok_and(|then| (now - then).max(then - now) <= TOLERANCE);
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    is_recent && hmac::verify(&key, &[time.as_bytes(), b".", body].concat(), &tag).is_ok()
}

/// What a webhook says of a message, if it says enough to recognise one.
pub fn event(body: &[u8]) -> Option<Event> {
    let body: Value = serde_json::from_slice(body).ok()?;
    let (object, endpoint, id, recipients): (_, _, _, &[_]) = match body["type"].as_str()? {
        "whatsapp.message.updated" => ("whatsappMessage", "/whatsapp/messages", "id", &["to", "recipient"]),
        "sms.message.updated" => ("sms", "/sms", "id", &["to"]),
        "voice.message.updated" => ("voice", "/voices", "id", &["to"]),
        "email.delivery.updated" => ("emailDelivery", "/emails", "emailId", &["recipientAddress"]),
        _ => return None,
    };
    let text = |name: &str| body[object][name].as_str().filter(|text| !text.is_empty()).map(String::from);
    Some(Event {
        endpoint: endpoint.into(),
        provider_id: text(id)?,
        external_id: text("externalId")?,
        sender: if object == "whatsappMessage" { Some(text("from")?) } else { None },
        recipients: recipients.iter().filter_map(|name| text(name)).collect(),
    })
}
