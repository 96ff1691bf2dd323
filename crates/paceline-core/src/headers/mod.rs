//! Writes paceline's rate-limit headers, and reads an upstream's rate-limit headers and a caller's preferences.

mod prefer;
mod read;
mod write;

use http::HeaderName;
pub use prefer::RequestPreferences;
pub use read::{Advertised, Budget, Report};
pub use write::write;

/// The set of headers that reports the limit status to callers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// `RateLimit-Limit`, `-Remaining`, `-Reset` and `-Policy`.
    #[default]
    Draft06,
    /// Named policies, and one `RateLimit` field.
    Draft10,
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset`, the last as a delay in seconds.
    XRateLimit,
}

const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

/// Returns the suffix of a rate-limit header's name in any dialect, such as `-remaining` or the empty string. Returns
/// `None` for any other header.
fn field_of(name: &HeaderName) -> Option<&str> {
    let name = name.as_str();
    let field = ["ratelimit", "x-ratelimit", "x-rate-limit"].iter().find_map(|prefix| name.strip_prefix(prefix))?;
    (field.is_empty() || field.starts_with('-')).then_some(field)
}
