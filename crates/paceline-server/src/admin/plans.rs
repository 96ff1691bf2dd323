//! The admin API's calls that give an account or a sender a plan while the gateway runs, and take it back.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use bytes::Bytes;
use http::StatusCode;
use paceline_core::plans::PlanSource;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::Routes;
use super::error::{AdminError, JsonResult, parse_body};
use super::usage::SubjectPath;
use crate::node::Node;
use crate::subject::Subject;

/// The plan to give.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct PlanRequest {
    /// The name of one of the policy's plans.
    plan: String,
}

/// The plan that an operator has given to one value of a key.
#[derive(Serialize, ToSchema)]
struct PlanAssignment {
    /// The key's name.
    key: String,
    /// The key's value, in the form that counters use.
    value: String,
    /// The plan's name, unless the plan was taken back.
    plan: Option<String>,
}

pub(super) fn routes() -> Routes {
    Routes::default().routes(routes!(give_plan, take_back_plan))
}

/// Gives a plan, which overrides any plan from the policy or the upstream.
#[utoipa::path(put, path = "/api/plans/{key}/{value}", params(SubjectPath), request_body = PlanRequest, responses(
    (status = OK, description = "The plan is in force and saved.", body = PlanAssignment),
))]
async fn give_plan(
    State(node): State<Arc<Node>>,
    Path(path): Path<SubjectPath>,
    body: Bytes,
) -> JsonResult<PlanAssignment> {
    let PlanRequest { plan } = parse_body(&body)?;
    set_plan(&node, path.resolve(&node)?, Some(plan)).await
}

/// Takes back a plan that was given through this API.
#[utoipa::path(delete, path = "/api/plans/{key}/{value}", params(SubjectPath), responses(
    (status = OK, description = "The plan is taken back.", body = PlanAssignment),
))]
async fn take_back_plan(State(node): State<Arc<Node>>, Path(path): Path<SubjectPath>) -> JsonResult<PlanAssignment> {
    set_plan(&node, path.resolve(&node)?, None).await
}

/// Puts the change in force, saves it, and then publishes it to the other nodes.
async fn set_plan(node: &Node, subject: Subject, plan: Option<String>) -> JsonResult<PlanAssignment> {
    let policy = &subject.policy;
    let key_name = subject.key_name();
    let unprocessable = |detail: String| Err(AdminError::new(StatusCode::UNPROCESSABLE_ENTITY, detail));
    if let Some(plan) = &plan {
        if !policy.plans.contains(plan) {
            return unprocessable(format!("There is no plan {plan:?}. The plans are: {}.", policy.plans.join(", ")));
        }
        if !policy.plan_applies_to(plan, subject.key) {
            return unprocessable(format!("No quota of the plan {plan} is counted by {key_name}."));
        }
    }
    let has_room = node.engine.plans.write().set(PlanSource::Operator, key_name, &subject.value, plan.as_deref());
    if !has_room {
        return unprocessable("Too many plans are given out.".into());
    }
    node.saves.save_now().await?;
    if let Some(store) = node.engine.store.get() {
        let unpublished = "The change is in force here, and reaches the other nodes when the shared counters are back.";
        store.publish().await.map_err(|_| AdminError::new(StatusCode::SERVICE_UNAVAILABLE, unpublished))?;
    }
    Ok(Json(PlanAssignment { key: key_name.into(), value: subject.value.to_string(), plan }))
}
