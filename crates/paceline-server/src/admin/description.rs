//! The parts of the OpenAPI description that all calls share. Each call's own part is generated from its handler.

use utoipa::OpenApi as _;
use utoipa::openapi::security::{HttpAuthScheme, HttpBuilder, SecurityScheme};
use utoipa::openapi::{Content, OpenApi, Ref, ResponseBuilder};

use super::error::{PROBLEM_JSON, ProblemBody};

#[derive(utoipa::OpenApi)]
#[openapi(
    info(title = "paceline admin API", version = "1", description = "Operates one paceline gateway and its queue."),
    security(("token" = []), ()),
    components(schemas(ProblemBody))
)]
struct AdminApi;

/// Completes the description of `calls` with the token, and with the problem that any call may answer.
pub(super) fn complete(calls: OpenApi) -> OpenApi {
    let mut description = AdminApi::openapi().merge_from(calls);
    let token =
        HttpBuilder::new().scheme(HttpAuthScheme::Bearer).description(Some("PACELINE_ADMIN_TOKEN, if it is set."));
    description.components.get_or_insert_default().add_security_scheme("token", SecurityScheme::Http(token.build()));
    let problem = ResponseBuilder::new()
        .description("Why the call failed.")
        .content(PROBLEM_JSON, Content::new(Some(Ref::from_schema_name("Problem"))))
        .build();
    for path in description.paths.paths.values_mut() {
        for operation in [&mut path.get, &mut path.put, &mut path.post, &mut path.delete].into_iter().flatten() {
            operation.responses.responses.insert("default".into(), problem.clone().into());
        }
    }
    description
}
