//! Reading the parts of a request, so that no way of spelling one makes it another.
//!
//! Nothing here knows a policy. [`crate::policy`] uses these readers to check a file, and [`crate::classify`] to apply it.

pub(crate) mod address;
pub(crate) mod credential;
mod fields;
pub(crate) mod json;
pub(crate) mod path;
mod phone;
pub(crate) mod router;

pub use credential::{DIGEST_PREFIX, shorten};
pub use fields::Fields;
pub use path::below;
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
