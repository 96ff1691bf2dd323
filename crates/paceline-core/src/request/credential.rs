//! Digests of credentials. Past this module and the header that carries it, a credential exists only as a digest.

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use compact_str::CompactString;
use sha2::{Digest, Sha256};

/// Begins the name of an account that is known only by its key.
pub const DIGEST_PREFIX: &str = "key_";

pub(crate) const SECRET_WORDS: [&str; 7] = ["auth", "key", "token", "secret", "cookie", "session", "password"];

/// Servers differ in how strictly they decode, and a second spelling of a key must not be a second account.
pub(crate) const LENIENT_BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_allow_trailing_bits(true)
        .with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// The SHA-256 of the key in a header's value. A key is the same key under `Bearer`, and as half of `Basic`.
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

/// Half of the digest: nobody can find a second key for 128 bits.
pub(crate) fn digest_name(digest: &[u8; 32]) -> CompactString {
    CompactString::from(DIGEST_PREFIX) + &hex::encode(&digest[..16])
}

/// A digest that stands for a value too long to keep.
pub fn shorten(value: &str) -> CompactString {
    digest_name(&digest(value.as_bytes(), false))
}

/// Whether a header or a parameter with this name is likely to hold a secret.
pub(crate) fn names_a_secret(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    SECRET_WORDS.iter().any(|word| name.contains(word))
}
