//! This module generates and validates request ids, which match a response to its lines in the log.
//!
//! An id holds only characters that need no escaping in a header, in JSON or in a log.

use http::HeaderValue;

/// The id of one request. A generated id is `req_` and 24 random hex digits. Ids are not secret.
#[derive(Clone, Debug)]
pub struct RequestId(HeaderValue);

impl RequestId {
    /// Generates an id.
    pub fn random() -> Self {
        let mut text = *b"req_000000000000000000000000";
        hex::encode_to_slice(&fastrand::u128(..).to_le_bytes()[..12], &mut text[4..]).expect("24 digits fit");
        Self(HeaderValue::from_bytes(&text).expect("hex is valid in a header"))
    }

    /// Adopts the id that a proxy in front gave the request, if the id is safe to log.
    pub fn given(value: &HeaderValue) -> Option<Self> {
        let is_plain = value.as_bytes().iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:=".contains(byte));
        (is_plain && (1..=128).contains(&value.len())).then(|| Self(value.clone()))
    }

    /// The id as bytes, which need no escaping in JSON.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        self.0.to_str().unwrap_or_default()
    }
}

impl From<RequestId> for HeaderValue {
    fn from(id: RequestId) -> Self {
        id.0
    }
}
