//! Computes a request's cost for a quota that has its own `cost`.

use http::HeaderName;
use http::header::CONTENT_LENGTH;

use super::RequestParts;
use crate::policy::{Cost, CostSource, CostTerm, Policy, Side};
use crate::problem::{Problem, ProblemKind};
use crate::request::json::{JsonValue, JsonValues};
use crate::request::parse_units;

impl Cost {
    /// Returns the sum of the terms. `json` holds the values that the route's pointers found in the body.
    pub(super) fn read(
        &self,
        policy: &Policy,
        request_parts: &RequestParts,
        json: Option<&JsonValues>,
    ) -> Result<u32, Problem<'static>> {
        let mut sum = 0_u32;
        for CostTerm { source, default } in &self.0 {
            let missing = || Problem::new(ProblemKind::KeyMissing, format!("The request's cost needs {source}."));
            let units = source.read(policy, request_parts, json)?.or(*default).ok_or_else(missing)?;
            sum = sum.saturating_add(units);
        }
        Ok(sum)
    }
}

impl CostSource {
    /// Returns the units of one term, or `None` if the request lacks the term's source.
    fn read(
        &self,
        policy: &Policy,
        request_parts: &RequestParts,
        json: Option<&JsonValues>,
    ) -> Result<Option<u32>, Problem<'static>> {
        let at = |pointer| json.map_or(&JsonValue::Absent, |values| values.at(pointer));
        let units = match self {
            Self::Fixed(units) => *units,
            Self::Json(pointer) => match *at(pointer) {
                JsonValue::Absent | JsonValue::Null => return Ok(None),
                JsonValue::Integer(number) if number >= 0 => number.try_into().unwrap_or(u32::MAX),
                JsonValue::Float(number) if number >= 0.0 => number.ceil() as u32,
                _ => return Err(invalid(format!("The field {pointer} of the JSON body must be a number, 0 or more."))),
            },
            Self::Length(pointer) => match *at(pointer) {
                JsonValue::Absent | JsonValue::Null => return Ok(None),
                JsonValue::Array(length) => length.try_into().unwrap_or(u32::MAX),
                _ => return Err(invalid(format!("The field {pointer} of the JSON body must be an array."))),
            },
            Self::Header(name) => return in_header(name, request_parts),
            Self::BodyBytes(bytes) => {
                body_size(policy, request_parts)?.div_ceil((*bytes).into()).try_into().unwrap_or(u32::MAX)
            }
        };
        Ok(Some(units))
    }
}

fn invalid(message: String) -> Problem<'static> {
    Problem::new(ProblemKind::KeyInvalid, message)
}

fn in_header(name: &HeaderName, request_parts: &RequestParts) -> Result<Option<u32>, Problem<'static>> {
    let mut values = request_parts.head.headers.get_all(name).iter();
    let Some(value) = values.next() else { return Ok(None) };
    match value.to_str().ok().and_then(parse_units) {
        Some(units) if values.next().is_none() => Ok(Some(units)),
        _ => Err(invalid(format!("The header {name} must be one number, 0 or more."))),
    }
}

/// Returns the size of the body. A body with a `Content-Length` need not be buffered, and so may be of any size.
fn body_size(policy: &Policy, request_parts: &RequestParts) -> Result<u64, Problem<'static>> {
    // On the owner's side, compression would let a caller evade the quota. On the caller's side, a low estimate is
    // harmless.
    if policy.side == Side::Owner {
        super::refuse_compressed(request_parts.head)?;
    }
    let declared =
        request_parts.head.headers.get(CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.trim().parse().ok());
    request_parts.body.map(|body| body.len() as u64).or(declared).ok_or_else(|| super::body_too_large(policy))
}
