//! This module stores a request in the queue and answers at once, so that the drain can send the request later.
//!
//! The caller is told that a message is accepted only after the store has committed the message. The reservation is
//! refunded unless a new message was stored, or may have been.

use http::header::{ACCEPT_ENCODING, LOCATION};
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode};
use paceline_core::classify::{Account, Classified};
use paceline_core::headers::RequestPreferences;
use paceline_core::judge::Outcome;
use paceline_core::policy::{Route, Side};
use paceline_core::problem::{Problem, ProblemKind};
use paceline_core::request::Fields;
use paceline_core::time::Span;
use paceline_engine::pacing::MAX_ERROR_BODY;
use paceline_engine::{Evaluation, Reservation};
use paceline_queue::Submission;
use paceline_queue::message::{Seq, accepted_at};
use paceline_queue::store::{Accepted, IdempotencyState, StoreError, StoreErrorKind};
use serde_json::json;

use super::lazy_timeout::lazy_timeout;
use super::local_api::MESSAGES;
use super::replay::mark_replayed;
use super::responses::{json_response, with_outcome};
use super::{Exchange, idempotency};
use crate::metrics::RequestOutcome;
use crate::provider::ycloud;
use crate::upstream::{Body, join_cookies};

/// The most bytes in a searchable `externalId`. A longer id is still sent to the upstream.
const MAX_EXTERNAL_ID: usize = 256;

impl Exchange<'_> {
    pub(super) fn should_queue(&self, route: &Route) -> bool {
        match self.policy.side {
            Side::Owner => route.queue.is_some(),
            Side::Caller => RequestPreferences::read(&self.head.headers).respond_async,
        }
    }

    /// Rejects a malformed request before a call to the upstream is spent on checking its credential.
    async fn validate_for_queue(&mut self, route: &Route) -> Result<(), Problem<'static>> {
        let body = self.whole_body().await?;
        let starts_an_object = body.trim_ascii_start().starts_with(b"{");
        // If the route reads a key from the body, classification has already parsed the whole body.
        if self.has_ycloud_reply(route) && !(route.parses_body() && starts_an_object) && Fields::of(&body).is_none() {
            return Err(Problem::new(ProblemKind::BadRequest, "The body must be a JSON object."));
        }
        idempotency::parse_key(&self.head.headers)?;
        ttl(&self.head.headers)?;
        Ok(())
    }

    /// Stores the request as a message, and returns the response that acknowledges the message.
    pub(super) async fn enqueue(&mut self, reservation: &Reservation<'_>) -> Result<Response<Body>, Problem<'static>> {
        let Evaluation { request, account, .. } = &reservation.evaluation;
        self.validate_for_queue(request.route).await?;
        self.verify_credential(request.route, account).await?;
        let node = &self.connection_state.worker.node;
        let settings = &self.policy.queue;
        let body = self.whole_body().await?;
        let fields = Fields::of(&body);
        let request_key = self.request_key(account, Some(&body))?;
        let is_whatsapp = ycloud::is_whatsapp(self.head.uri.path());
        let urgency = request.route.urgency(RequestPreferences::read(&self.head.headers));
        let expires =
            node.engine.now().wall + ttl(&self.head.headers)?.map_or(settings.ttl, |ttl| ttl.min(settings.ttl));
        let external_id =
            fields.as_ref().and_then(|fields| fields.text("externalId")).filter(|id| id.len() <= MAX_EXTERNAL_ID);

        let earlier = match &request_key {
            Some(request_key) => self.find_earlier_request(request_key).await.map_err(unavailable)?,
            None => None,
        };

        let mut outgoing = self.take_upstream_request().map(|_| body.clone());
        // The queue has met the caller's preferences for waiting, and the drain must be able to read the response.
        RequestPreferences::remove_applied(outgoing.headers_mut());
        outgoing.headers_mut().remove(ACCEPT_ENCODING);
        // The store does not keep the HTTP version, so cookies are stored in the form that every version accepts.
        join_cookies(outgoing.headers_mut());
        let submission = Submission {
            request: &outgoing,
            classified: request,
            account: &account.name,
            urgency,
            external_id,
            expires,
            idempotency: request_key.as_ref().map(|request_key| request_key.current),
        };
        // If the caller hangs up during the commit, the message is stored all the same.
        reservation.depart();
        let accepted = match earlier {
            Some((IdempotencyState::Queued(seq), _)) => Ok(Accepted::Repeated(seq)),
            Some(_) => Ok(Accepted::KeyReused),
            None => self.accept(submission).await,
        };
        let is_in_doubt = accepted.as_ref().is_err_and(|error| error.kind() == StoreErrorKind::InDoubt);
        if !is_in_doubt && !matches!(accepted, Ok(Accepted::Stored(_))) {
            reservation.return_unsent();
        }
        let seq = match accepted {
            Err(_) if is_in_doubt => {
                let message = "The queue's store failed while this was being stored. It may yet be sent.";
                return Ok(with_outcome(
                    self.reject(&Problem::new(ProblemKind::Unavailable, message)),
                    Outcome::Unknown,
                ));
            }
            Err(error) => return Err(unavailable(error)),
            Ok(Accepted::Stored(seq) | Accepted::Repeated(seq)) => seq,
            Ok(Accepted::KeyReused) => return Err(idempotency::key_reused()),
            Ok(Accepted::Full) => {
                let messages = settings.max_waiting;
                let bytes = settings.max_waiting_bytes;
                let message =
                    format!("This account may have {messages} messages or {bytes} bytes waiting, and no more.");
                return Err(Problem::new(ProblemKind::TooManyRequests, message)
                    .at_level("account")
                    .retry_after(Span::SECOND));
            }
            Ok(Accepted::NoSpace) => {
                return Err(
                    Problem::new(ProblemKind::Unavailable, "The queue's disk is full.").retry_after(Span::SECOND)
                );
            }
        };

        self.record.outcome = RequestOutcome::Queued;
        let response = match fields.filter(|_| self.has_ycloud_reply(request.route)) {
            Some(fields) => {
                let business =
                    is_whatsapp.then(|| node.queue.business(&account.name, &request.sender()).unwrap_or_default());
                let id = node.queue.secret.id(seq);
                let body =
                    ycloud::reply(&fields, &id, accepted_at(seq), business.as_deref(), &[("status", "accepted")]);
                json_response(StatusCode::OK, body)
            }
            None => {
                let status_at = request.route.queue.as_ref().and_then(|queue| queue.status_at.as_deref());
                self.queued_response(seq, status_at.filter(|_| self.policy.side == Side::Owner))
            }
        };
        Ok(if matches!(accepted, Ok(Accepted::Repeated(_))) { mark_replayed(response) } else { response })
    }

    /// Stores a message. The store detects a repeated key as it inserts, so a new key costs no separate look-up.
    async fn accept(&self, submission: Submission<'_>) -> Result<Accepted, StoreError> {
        let queue = &self.connection_state.worker.node.queue;
        let accepted = queue.accept(submission.clone()).await?;
        if let (Accepted::Repeated(_) | Accepted::KeyReused, Some(idempotency)) = (accepted, submission.idempotency)
            && self.free_key_if_refused(idempotency.key).await?
        {
            return queue.accept(submission).await;
        }
        Ok(accepted)
    }

    /// Returns the 202 for a queued message, with a `Location` at which its status can be read.
    pub(super) fn queued_response(&self, seq: Seq, status_at: Option<&str>) -> Response<Body> {
        let id = self.connection_state.worker.node.queue.secret.id(seq);
        let mut response = json_response(StatusCode::ACCEPTED, json!({ "id": id, "status": "waiting" }).to_string());
        let location = match status_at {
            Some(path) => self.connection_state.worker.pool.target.client_path(path).replace("{id}", &id),
            None => format!("{MESSAGES}/{id}"),
        };
        if let Ok(location) = HeaderValue::try_from(location) {
            response.headers_mut().insert(LOCATION, location);
        }
        response
    }

    /// Learns a sender's `wabaId` from the response to a direct send, unless the id is known already.
    ///
    /// Later changes of the id are learned from the responses that the drain gets.
    pub(super) async fn learn_business(
        &self,
        request: &Classified<'_>,
        account: &Account,
        path: &str,
        response: &mut Response<Body>,
    ) {
        if !(self.policy.replies_as(ycloud::NAME) && self.head.method == Method::POST && ycloud::is_whatsapp(path)) {
            return;
        }
        let queue = &self.connection_state.worker.node.queue;
        let sender = request.sender();
        if queue.business(&account.name, &sender).is_none() {
            let body = lazy_timeout(self.policy.upstream.timeout, response.body_mut().peek(MAX_ERROR_BODY))
                .await
                .unwrap_or_default();
            if let Some(business) = Fields::of(&body).and_then(|fields| fields.text(ycloud::BUSINESS_FIELD)) {
                queue.note_business(&account.name, &sender, business).await;
            }
        }
    }

    fn has_ycloud_reply(&self, route: &Route) -> bool {
        self.policy.side == Side::Owner && route.queue.as_ref().is_some_and(|queue| queue.reply == Some(ycloud::NAME))
    }
}

/// Parses the `Paceline-Ttl` header, which shortens how long a message may wait.
fn ttl(headers: &HeaderMap) -> Result<Option<Span>, Problem<'static>> {
    let seconds =
        |value: &HeaderValue| value.to_str().ok()?.parse().ok().filter(|&seconds| seconds > 0).map(Span::secs);
    let malformed =
        || Problem::new(ProblemKind::KeyInvalid, "Paceline-Ttl must be a whole number of seconds, 1 or more.");
    headers.get("paceline-ttl").map(|value| seconds(value).ok_or_else(malformed)).transpose()
}

/// Returns the 503 for a failure of the queue's store.
pub(super) fn unavailable(error: StoreError) -> Problem<'static> {
    // The cause goes only to the log, because it may name the database.
    tracing::debug!(%error, "the queue cannot be used");
    Problem::new(ProblemKind::Unavailable, "The queue cannot be used just now.").retry_after(Span::SECOND)
}
