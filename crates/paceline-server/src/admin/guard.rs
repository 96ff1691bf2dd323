//! Access control for the admin listener.
//!
//! Without a token the listener is on loopback, where the danger is a web page in the operator's browser: a page that
//! posts to the listener (CSRF), or whose host name has been pointed at 127.0.0.1 (DNS rebinding). The checks on
//! `Origin` and `Host` stop both.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use constant_time_eq::constant_time_eq;
use http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use http::uri::Authority;
use http::{HeaderMap, HeaderName, StatusCode};

use super::AdminError;

/// The middleware that lets only authorised requests through.
pub(super) async fn check(State(token): State<Option<Arc<str>>>, request: Request, next: Next) -> Response {
    match refusal(token.as_deref(), request.headers()) {
        // The page holds no data, and is what asks a person for the token.
        Some(refusal) if token.is_some() && request.uri().path() == "/" => {
            (refusal.status(), [(WWW_AUTHENTICATE, "Bearer")], super::dashboard::page()).into_response()
        }
        Some(refusal) => refusal,
        None => next.run(request).await,
    }
}

/// Returns the response for a request that is not authorised.
fn refusal(token: Option<&str>, headers: &HeaderMap) -> Option<Response> {
    let header = |name: HeaderName| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let Some(token) = token else {
        let host = header(HOST).unwrap_or_default();
        let is_own =
            is_loopback(host) && header(ORIGIN).is_none_or(|origin| origin.strip_prefix("http://") == Some(host));
        let message = "Without PACELINE_ADMIN_TOKEN, the admin listener answers only requests from and for localhost.";
        return (!is_own).then(|| AdminError::new(StatusCode::FORBIDDEN, message).into_response());
    };
    let given = header(AUTHORIZATION)
        .and_then(|value| value.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let is_right = given.is_some_and(|(_, given)| constant_time_eq(given.trim().as_bytes(), token.as_bytes()));
    let refusal = AdminError::new(StatusCode::UNAUTHORIZED, "This needs `Authorization: Bearer` with the admin token.");
    (!is_right).then(|| ([(WWW_AUTHENTICATE, "Bearer")], refusal).into_response())
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let name = authority.host().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    })
}
