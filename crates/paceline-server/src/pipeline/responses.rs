//! This module builds the responses that paceline writes itself, so that every error has the policy's shape.
//!
//! Where a client could doubt whether its request had an effect, the `Paceline-Outcome` header tells it.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use paceline_core::judge::{OUTCOME_HEADER, Outcome};
use paceline_core::policy::Side;
use paceline_core::problem::{Problem, ProblemKind};

use super::Exchange;
use crate::metrics::RequestOutcome;
use crate::upstream::{Body, SendError};

impl Exchange<'_> {
    /// Renders a problem in the policy's error format.
    pub(super) fn error_response(&self, problem: &Problem) -> Response<Body> {
        self.policy.responses.error(problem, self.id.as_bytes()).map(Body::from)
    }

    /// Rejects a request that was not sent, and records the rejection for the metrics.
    ///
    /// A 5xx, or any error on the caller's side, could be taken for the upstream's, so it is marked as not sent.
    pub(super) fn reject(&mut self, problem: &Problem) -> Response<Body> {
        self.record.outcome = if problem.status() == StatusCode::TOO_MANY_REQUESTS {
            RequestOutcome::Refused
        } else {
            RequestOutcome::Rejected
        };
        let needs_outcome = self.policy.side == Side::Caller || problem.status().is_server_error();
        if needs_outcome {
            with_outcome(self.error_response(problem), Outcome::NotSent)
        } else {
            self.error_response(problem)
        }
    }
}

pub(super) fn json_response(status: StatusCode, body: impl Into<Bytes>) -> Response<Body> {
    let mut response = Response::new(Body::from(body.into()));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Adds the `Paceline-Outcome` header, if the outcome has a value for that header.
pub(super) fn with_outcome(mut response: Response<Body>, outcome: Outcome) -> Response<Body> {
    if let Some(value) = outcome.header() {
        response.headers_mut().insert(&OUTCOME_HEADER, value);
    }
    response
}

/// Returns the 502 or 504 for an attempt that got no response.
pub(super) fn gateway_problem(failure: &SendError) -> Problem<'static> {
    match (failure.maybe_sent, failure.timed_out) {
        (false, _) => {
            Problem::new(ProblemKind::BadGateway, "The upstream could not be reached. The request was not sent.")
        }
        (true, false) => {
            Problem::new(ProblemKind::BadGateway, "The upstream gave no answer. It may have acted on the request.")
        }
        (true, true) => {
            Problem::new(ProblemKind::GatewayTimeout, "The upstream did not answer in time. It may still act.")
        }
    }
}
