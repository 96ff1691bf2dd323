//! A request for a turn, and the grant that satisfies it.
//!
//! A grant is a reservation: it records what was charged to each scope, so that the charges can be amended or undone
//! later. The grant's scopes stay pinned in memory until the grant is released.

use smallvec::SmallVec;

use super::{ScopeId, Ticket};
use crate::limit::Charges;
use crate::time::Mono;

/// A request for a turn.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// The request's position in line. No two waiters may have the same ticket.
    pub ticket: Ticket,
    /// The earliest time at which the request may be sent. A retry's backoff sets it.
    pub not_before: Mono,
    /// The latest time at which the request may be sent.
    pub deadline: Mono,
    /// The memory that the request holds while it waits, or `None` if the caller bounds its own waiters.
    pub bytes: Option<usize>,
    /// Whether the request is asking again because a shared store denied its last grant. Its claim's limits may be out
    /// of date by now, so they do not replace a scope's limits.
    pub was_denied: bool,
}

/// Permission to send one request. It must be handed back with [`Scheduler::release`](super::Scheduler::release).
#[derive(Debug)]
#[must_use]
pub struct Grant {
    /// The demand on the global scope, followed by one demand for each part of the claim.
    pub(super) demands: Demands,
    /// The charges made on the scopes' gates. Each charge's `part` is an index into `demands`.
    pub(super) charges: Charges,
    /// When the request departed, or when it was granted if it has not departed yet.
    pub(super) at: Mono,
    pub(super) departed: bool,
    /// Whether this is the turn that a backlog of queued messages is guaranteed.
    pub(super) was_owed: bool,
}

impl Grant {
    /// Returns the demand of each part of the claim, leaving out the demand on the global scope.
    pub(super) fn quota_demands(&self) -> &[Demand] {
        &self.demands[1..]
    }

    /// Returns whether writing of the request has begun.
    pub fn has_departed(&self) -> bool {
        self.departed
    }
}

pub(super) type Demands = SmallVec<[Demand; 3]>;

/// The units that one request needs from one scope.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    pub scope: ScopeId,
    pub units: u32,
    /// The units that the scope's gates count for the request now. They differ from `units` after an amendment.
    pub charged: u32,
    /// When the scope's spacing lets the next request follow this request.
    pub spaced_until: Mono,
    /// The scope's count of resets when the request was charged.
    pub resets: u16,
}

impl Demand {
    pub fn new(scope: ScopeId, units: u32) -> Self {
        Self { scope, units, charged: units, spaced_until: Mono(0), resets: 0 }
    }
}
