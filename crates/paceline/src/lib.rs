//! A rate limiter for both sides of a 429.
//!
//! ```
//! use paceline::{Limit, Limiter};
//! use std::time::Duration;
//!
//! let limiter = Limiter::builder()
//!     .limit("2/s".parse()?)
//!     .limit(Limit::fixed_window(10_000, Duration::from_secs(3600)))
//!     .build()?;
//!
//! assert!(limiter.check("alice").is_admitted());
//! assert!(limiter.check("alice").is_admitted());
//! let third = limiter.check("alice");
//! assert!(!third.is_admitted() && third.retry_after() <= Duration::from_millis(500));
//! assert!(limiter.check("bob").is_admitted());
//! # Ok::<(), paceline::InvalidLimit>(())
//! ```
//!
//! | To | Use |
//! |---|---|
//! | decide for a key | [`Limiter`] |
//! | protect an axum, hyper or tonic service | [`tower::LimitLayer`], or [`tower::PolicyLayer`] with a policy file |
//! | stay inside another's limit | [`Pacer`] for any async call, or [`reqwest::Pace`] with the feature `reqwest` |
//! | share any of these between nodes | [`redis::Store`], with the feature `redis` |
//! | test without sleeping | [`Clock::manual`] |

mod body;
mod clock;
mod counters;
mod enforcer;
mod limiter;
mod limits;
mod pacing;
mod policy_file;
mod proven;
#[cfg(feature = "redis")]
pub mod redis;
mod request_id;
#[cfg(feature = "reqwest")]
pub mod reqwest;
#[cfg(feature = "tower")]
pub mod tower;

pub use body::Body;
pub use clock::Clock;
#[cfg(feature = "redis")]
pub use limiter::SharedLimiter;
pub use limiter::{Limiter, LimiterBuilder, Verdict};
pub use paceline_core::headers::Dialect;
pub use paceline_core::judge::Outcome;
pub use paceline_core::limit::{Algorithm, InvalidLimit, Limit};
pub use paceline_core::policy::{Policy, PolicyError};
pub use pacing::{Call, NoTurn, Pacer, PacerBuilder, Tried, Turn};
pub use policy_file::{LoadError, load_policy, parse_policy};

/// What the gateway is assembled from. It changes with the gateway, without notice.
#[doc(hidden)]
pub mod engine {
    pub use crate::counters::{Counters, Permit, SHARDS, Saved};
    pub use crate::enforcer::{Enforced, Enforcer, KnownCaller};
    pub use crate::pacing::{Course, MAX_ERROR_BODY, Turns, terms, wants_plain_errors};
    pub use crate::request_id::RequestId;
}
