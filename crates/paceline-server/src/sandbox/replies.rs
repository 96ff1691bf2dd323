//! This module builds the sandbox's replies and errors in the shapes of YCloud's API, so that real clients can parse
//! them.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use serde_json::{Map, Value, json};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Channel {
    Email,
    Sms,
    Voice,
    WhatsApp,
}

impl Channel {
    /// Returns the fields that a request must have as strings.
    fn required(self) -> &'static [&'static str] {
        match self {
            Self::Email => &["from", "to", "subject", "content"],
            Self::Sms => &["to", "text"],
            Self::Voice => &["to", "verificationCode"],
            Self::WhatsApp => &["from", "type"],
        }
    }

    /// Returns the fields of a request that the reply leaves out.
    fn not_echoed(self) -> &'static [&'static str] {
        match self {
            Self::Email => &["content", "variables"],
            Self::Sms => &["signature"],
            Self::Voice => &[],
            Self::WhatsApp => &["category", "ttlSeconds", "useDirectSend", "filterUnsubscribed", "filterBlocked"],
        }
    }

    /// Validates a send, and returns its reply: the request's fields, and the fields that the API adds.
    pub fn reply(self, body: &[u8], id: &str) -> Result<Value, SandboxError> {
        let mut fields: Map<String, Value> = serde_json::from_slice(body).map_err(|error| {
            SandboxError::bad_request("BAD_REQUEST", format!("The body is not a JSON object: {error}."))
        })?;
        for name in ["from", "to"] {
            if let Some(number) = fields.get_mut(name).filter(|value| value.is_u64()) {
                *number = number.to_string().into();
            }
        }
        let has = |name: &str| fields.get(name).is_some_and(Value::is_string);
        let no_recipient = (!has("to") && !has("recipient")).then_some(&"to");
        if let Some(name) = self.required().iter().find(|name| !has(name)).or(no_recipient) {
            return Err(SandboxError::bad_request(
                "PARAM_MISSING",
                format!("The field {name} is required, as a string."),
            ));
        }
        fields.retain(|name, value| !value.is_null() && !self.not_echoed().contains(&name.as_str()));

        let mut reply = Value::Object(fields);
        reply["id"] = id.into();
        reply["createTime"] = format!("{:.3}", jiff::Timestamp::now()).into();
        match self {
            Self::Email => expand_mailboxes(&mut reply),
            Self::Sms | Self::Voice => reply["status"] = "accepted".into(),
            Self::WhatsApp => {
                reply["status"] = "accepted".into();
                reply["wabaId"] = "sandbox".into();
            }
        }
        Ok(reply)
    }
}

/// Replaces an email's address strings, which a request has, with the mailbox objects that a reply has.
fn expand_mailboxes(email: &mut Value) {
    email["from"] = mailbox(email["from"].as_str().unwrap_or_default());
    for name in ["to", "cc", "bcc", "replyTo"] {
        if let Some(list) = email.get(name).and_then(Value::as_str) {
            email[name] = list.split(',').map(mailbox).collect();
        }
    }
}

/// Parses `Name <address>`, or a bare address.
fn mailbox(text: &str) -> Value {
    match text.trim().strip_suffix('>').and_then(|text| text.rsplit_once('<')) {
        Some((name, address)) => json!({ "name": name.trim(), "address": address }),
        None => json!({ "address": text.trim() }),
    }
}

/// An error's status, and the `error` object of its body.
pub(super) struct SandboxError(StatusCode, Value);

impl SandboxError {
    fn bad_request(code: &str, message: String) -> Self {
        Self(StatusCode::BAD_REQUEST, json!({ "code": code, "message": message }))
    }

    pub fn not_found(message: &str) -> Self {
        Self(StatusCode::NOT_FOUND, json!({ "code": "NOT_FOUND", "message": message }))
    }

    pub fn throttled() -> Self {
        let message = "This number is over its throughput.";
        let meta = json!({ "code": "130429", "message": message });
        Self(
            StatusCode::TOO_MANY_REQUESTS,
            json!({ "code": "TOO_MANY_REQUESTS", "message": message, "whatsappApiError": meta }),
        )
    }
}

impl IntoResponse for SandboxError {
    fn into_response(self) -> Response {
        let Self(status, mut error) = self;
        error["status"] = status.as_u16().into();
        (status, Json(json!({ "error": error }))).into_response()
    }
}
