//! The engine admits a request under a policy, paces the request, and settles its charge by the upstream's response.
//!
//! The engine knows no transport, so that these steps are written only once. The gateway, the tower layers, the reqwest
//! middleware and the queue's drain are adapters. An adapter gives the engine a [`RequestView`] and, for a paced
//! request, a [`Sender`](pacing::Sender):
//!
//! ```text
//! let mut reservation = engine.admit(&policy, &mut request).await?;  // The error is a Denial.
//! reservation.depart();                                              // A drop before this call is a refund.
//! let mut answer = send(request).await;
//! reservation.settle(&mut answer);                                   // The charge is kept, corrected or refunded.
//! ```
//!
//! Programs should depend on the `paceline` crate instead. This crate's API is internal to that crate and the
//! `paceline` command, and changes with them.

mod body;
mod clock;
mod engine;
pub mod identity;
pub mod meter;
pub mod pacing;
mod policy_file;
mod request_id;
mod reservation;
pub mod store;

pub use body::{Body, BodyObserver};
pub use clock::Clock;
pub use engine::{Denial, Engine, RequestView};
pub use policy_file::{LoadError, load_policy, parse_policy};
pub use request_id::RequestId;
pub use reservation::{Evaluation, Reservation};
