//! Parses and normalises the parts of a request, so that a caller cannot evade a limit by spelling a request
//! differently.
//!
//! These parsers do not depend on a policy. [`crate::policy`] uses them to validate a policy file, and
//! [`crate::classify`] uses them to apply the policy.

pub(crate) mod address;
pub(crate) mod credential;
mod fields;
pub(crate) mod json;
pub(crate) mod path;
mod phone;
pub(crate) mod router;

pub use credential::{DIGEST_PREFIX, shorten};
pub use fields::Fields;
pub use path::segments_under;
pub use phone::{mask_phone, phone};

/// The most bytes in a key's value. It bounds the memory of a counter.
pub const MAX_VALUE: usize = 256;

/// Reads a count of units from a header or a JSON number. A fraction rounds up, and a huge count saturates.
pub(crate) fn parse_units(text: &str) -> Option<u32> {
    let text = text.trim();
    // Rust would also read `inf`, `NaN` and a sign.
    let number: f64 = text.parse().ok().filter(|_| text.starts_with(|c: char| c.is_ascii_digit()))?;
    Some(number.ceil() as u32)
}
