//! Request ids.

use http::HeaderValue;

/// `req_` and 24 random hex digits. It tells requests apart, and is no secret.
#[derive(Clone, Debug)]
pub struct RequestId(HeaderValue);

impl RequestId {
    /// A new id.
    pub fn random() -> Self {
        let mut text = *b"req_000000000000000000000000";
        hex::encode_to_slice(&fastrand::u128(..).to_le_bytes()[..12], &mut text[4..]).expect("24 digits fit");
        Self(HeaderValue::from_bytes(&text).expect("hex is valid in a header"))
    }

    /// The id that a proxy in front gave the request, if it is fit for a log.
    pub fn given(value: &HeaderValue) -> Option<Self> {
        let is_plain = value.as_bytes().iter().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:=".contains(byte));
        (is_plain && (1..=128).contains(&value.len())).then(|| Self(value.clone()))
    }

    /// As bytes, which JSON needs no escapes for.
    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }

    /// As text.
    pub fn as_str(&self) -> &str {
        self.0.to_str().unwrap_or_default()
    }
}

impl From<RequestId> for HeaderValue {
    fn from(id: RequestId) -> Self {
        id.0
    }
}
