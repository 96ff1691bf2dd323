//! Removes a credential from an upstream's reply. Some upstreams echo a key that they refuse, and replies are stored
//! unencrypted and shown to operators.

use bytes::Bytes;
use http::HeaderValue;
use memchr::memmem;

/// A shorter key, or a shorter piece of a key, could match ordinary text.
const MIN_LENGTH: usize = 8;
const PLACEHOLDER: &[u8] = b"[credential]";

/// Replaces each occurrence of the credential's key in `body`. The body may be in any ASCII-compatible encoding, and may
/// have been cut off in the middle of the key.
pub(super) fn redact(body: &mut Bytes, credential: &HeaderValue) {
    // The key is the last word, after any scheme such as `Bearer`.
    let key = credential.as_bytes().rsplit(|&byte| byte == b' ').next().unwrap_or_default();
    let Some(prefix) = key.get(..MIN_LENGTH) else { return };
    let mut redacted = Vec::new();
    let mut copied = 0;
    let mut from = 0;
    while let Some(offset) = memmem::find(&body[from..], prefix) {
        let start = from + offset;
        let end = body.len().min(start + key.len());
        from = start + 1;
        if key.starts_with(&body[start..end]) {
            redacted.extend_from_slice(&body[copied..start]);
            redacted.extend_from_slice(PLACEHOLDER);
            copied = end;
            from = end;
        }
    }
    if copied > 0 {
        redacted.extend_from_slice(&body[copied..]);
        *body = redacted.into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn redacted(body: &'static [u8]) -> Bytes {
        let mut body = Bytes::from_static(body);
        redact(&mut body, &HeaderValue::from_static("Bearer sk-live-0123456789"));
        body
    }

    #[test]
    fn every_echo_is_replaced() {
        assert_eq!(redacted(b"sk-live-0123456789, sk-live-0123456789!"), "[credential], [credential]!");
    }

    #[test]
    fn a_body_that_is_not_utf8_is_redacted() {
        assert_eq!(redacted(b"cl\xe9 sk-live-0123456789"), &b"cl\xe9 [credential]"[..]);
    }

    #[test]
    fn a_key_that_is_cut_off_is_redacted() {
        assert_eq!(redacted(b"bad key sk-live-01234"), "bad key [credential]");
    }

    #[test]
    fn text_that_only_begins_like_the_key_stays() {
        assert_eq!(redacted(b"use sk-live-keys"), "use sk-live-keys");
    }
}
