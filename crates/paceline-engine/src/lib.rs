//! The engine: it admits a request under a policy, paces it, and settles its charge by the answer.
//!
//! It knows no transport. The gateway, the tower layers, the reqwest middleware and the queue's drain are adapters, which
//! give it a [`RequestView`] and, to be paced, a [`Sender`](pacing::Sender):
//!
//! ```text
//! let mut reservation = engine.admit(&policy, &mut request).await?;  // or a Denial
//! reservation.depart();                                              // dropped before this, it is given back
//! let mut answer = send(request).await;
//! reservation.settle(&mut answer);                                   // kept, changed to the true cost, or given back
//! ```
//!
//! Programs should depend on the `paceline` crate. This crate's API serves that one and the command, and changes with them.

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
