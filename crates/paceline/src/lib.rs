//! This crate is a rate limiter for both sides of a 429: it enforces a service's own limits, and paces calls to stay
//! inside another service's limits.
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
//! | charge an estimate, and settle it later | [`Limiter::reserve`] |
//! | protect an axum, hyper or tonic service | [`tower::LimitLayer`], or [`tower::PolicyLayer`] with a policy file |
//! | stay inside an upstream's limit | [`Pacer`] for any async call, or [`reqwest::Pace`] with the feature `reqwest` |
//! | share any of these between nodes | [`redis::Store`], with the feature `redis` |
//! | test without sleeping | [`Clock::manual`] |

mod body;
mod clock;
mod limiter;
mod limits;
mod pacer;
mod policy;
#[cfg(feature = "redis")]
pub mod redis;
#[cfg(feature = "reqwest")]
pub mod reqwest;
mod reservation;
#[cfg(feature = "tower")]
pub mod tower;
mod verdict;

pub use body::Body;
pub use clock::Clock;
#[cfg(feature = "redis")]
pub use limiter::SharedLimiter;
pub use limiter::{Limiter, LimiterBuilder};
pub use paceline_core::headers::Dialect;
pub use paceline_core::judge::Outcome;
pub use paceline_core::limit::{Algorithm, InvalidLimit, Limit};
pub use paceline_core::policy::PolicyError;
pub use paceline_engine::LoadError;
pub use pacer::{Call, NoTurn, Pacer, PacerBuilder, Tried, Turn};
pub use policy::{Policy, load_policy, parse_policy};
pub use reservation::Reservation;
pub use verdict::Verdict;
