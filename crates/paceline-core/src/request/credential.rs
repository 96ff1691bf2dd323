//! Hashes credentials, so that counters, logs and metrics refer to a credential only by its digest.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use compact_str::CompactString;
use sha2::{Digest, Sha256};

/// The prefix of the name of an account that is identified only by its key's digest.
pub const DIGEST_PREFIX: &str = "key_";

/// Substrings that mark the name of a header or a parameter as likely to hold a secret.
pub(crate) const SECRET_WORDS: [&str; 7] = ["auth", "key", "token", "secret", "cookie", "session", "password"];

/// A Base64 decoder that tolerates missing padding and trailing bits. Some servers accept those variants, and a second
/// encoding of a key must not become a second account.
pub(crate) const LENIENT_BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Returns the SHA-256 of the key in a header's value. With `has_scheme`, a key has the same digest whether it is sent
/// bare, after `Bearer`, or as the only non-empty half of a `Basic` pair.
pub(crate) fn digest(value: &[u8], has_scheme: bool) -> [u8; 32] {
    let value = value.trim_ascii();
    let (scheme, rest) = value.split_at(value.iter().position(u8::is_ascii_whitespace).unwrap_or(0));
    if has_scheme && scheme.eq_ignore_ascii_case(b"bearer") {
        return Sha256::digest(rest.trim_ascii()).into();
    }
    if has_scheme
        && scheme.eq_ignore_ascii_case(b"basic")
        && let Ok(pair) = LENIENT_BASE64.decode(rest.trim_ascii())
    {
        return Sha256::digest(pair.strip_suffix(b":").or(pair.strip_prefix(b":")).unwrap_or(&pair)).into();
    }
    Sha256::digest(value).into()
}

/// Formats a digest as a name. The first 128 bits are enough to resist a second-preimage search.
pub(crate) fn digest_name(digest: &[u8; 32]) -> CompactString {
    CompactString::from(DIGEST_PREFIX) + &hex::encode(&digest[..16])
}

/// Returns a digest to use in place of a value that is too long to keep.
pub fn shorten(value: &str) -> CompactString {
    digest_name(&digest(value.as_bytes(), false))
}

/// Returns whether a header or a parameter with this name is likely to hold a secret.
pub(crate) fn names_a_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    SECRET_WORDS.iter().any(|word| name.contains(word))
}
