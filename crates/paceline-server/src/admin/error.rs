//! The admin API's errors, which are RFC 9457 problems, and the parsing of its request bodies.

use axum::Json;
use axum::response::{IntoResponse, Response};
use http::StatusCode;
use http::header::CONTENT_TYPE;
use paceline_engine::store::redis::Unreachable;
use paceline_queue::store::StoreError;
use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::ToSchema;

pub(super) const PROBLEM_JSON: &str = "application/problem+json";

/// The result of a call that answers with JSON.
pub(super) type JsonResult<T> = Result<Json<T>, AdminError>;

/// Why a call failed.
pub(super) struct AdminError {
    status: StatusCode,
    detail: String,
}

/// An RFC 9457 problem.
#[derive(Serialize, ToSchema)]
#[schema(as = Problem)]
pub(super) struct ProblemBody {
    /// The reason phrase of the status.
    title: &'static str,
    /// The HTTP status.
    status: u16,
    /// The cause, in a sentence for the operator.
    detail: String,
}

impl AdminError {
    pub fn new(status: StatusCode, detail: impl Into<String>) -> Self {
        Self { status, detail: detail.into() }
    }
}

impl From<StoreError> for AdminError {
    fn from(error: StoreError) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, format!("The queue cannot be used just now: {error}."))
    }
}

impl From<Unreachable> for AdminError {
    fn from(_: Unreachable) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, "The shared counters cannot be reached just now.")
    }
}

/// The only I/O that a call does itself is to save a change in the state folder.
impl From<std::io::Error> for AdminError {
    fn from(error: std::io::Error) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, format!("The change is in force, but cannot be saved yet: {error}."))
    }
}

impl IntoResponse for AdminError {
    fn into_response(self) -> Response {
        let title = self.status.canonical_reason().unwrap_or_default();
        let body = ProblemBody { title, status: self.status.as_u16(), detail: self.detail };
        (self.status, [(CONTENT_TYPE, PROBLEM_JSON)], Json(body)).into_response()
    }
}

/// Parses a body as JSON whatever its `Content-Type`, because `curl -d` labels it as a form. An empty body is `{}`.
pub(super) fn parse_body<T: DeserializeOwned>(body: &[u8]) -> Result<T, AdminError> {
    serde_json::from_slice(if body.is_empty() { b"{}" } else { body }).map_err(|error| {
        AdminError::new(StatusCode::BAD_REQUEST, format!("The body is not what this call takes: {error}."))
    })
}
