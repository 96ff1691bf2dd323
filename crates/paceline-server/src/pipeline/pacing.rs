//! This module forwards a paced request, which waits for its turn and may be retried.
//!
//! The engine's retry driver decides when each attempt is made, and [`Forwarder`] makes the attempts. An
//! `Idempotency-Key` is recorded before an attempt is sent, and is freed only if no attempt can have had an effect.

use http::request::Parts;
use http::{Request, Response};
use paceline_core::judge::{Attempt, Judge, Judgement, Outcome};
use paceline_core::problem::{Problem, ProblemKind};
use paceline_engine::pacing::{NoReply, Sender, Turn, retry_policy};
use paceline_engine::{Evaluation, Reservation};

use super::Exchange;
use super::idempotency::RequestKey;
use super::responses::with_outcome;
use crate::upstream::{Body, SentAttempt};

impl Exchange<'_> {
    /// Forwards the request in its turn, and returns the last attempt's response. An error means that nothing was sent.
    pub(super) async fn forward_paced(
        &mut self,
        reservation: &Reservation<'_>,
    ) -> Result<Response<Body>, Problem<'static>> {
        let Evaluation { request, account, .. } = &reservation.evaluation;
        let engine = &self.connection_state.worker.node.engine;
        // The body is read first, so that a retry can resend it, and so that a slow client wastes no turn.
        self.buffer().await?;
        let request_key = if self.policy.upstream.honours_idempotency {
            None
        } else {
            self.request_key(account, self.body.as_bytes())?
        };
        if let Some(request_key) = &request_key
            && let Some(first) = self.replay_if_repeated(account, request_key).await
        {
            return Ok(first);
        }

        let retry_policy =
            retry_policy(request, &self.head.method, &self.head.headers, self.body.as_bytes().map(|bytes| bytes.len()));
        let mut retry_state = engine.pace(request, self.head.method.clone(), retry_policy);
        retry_state.negotiate_encoding(&mut self.head.headers);
        let (head, body) = self.take_upstream_request().into_parts();
        let mut sender = Forwarder {
            exchange: self,
            reservation,
            head,
            body,
            request_key: request_key.as_ref(),
            is_recorded: false,
            was_sent: false,
            is_in_doubt: false,
        };
        let result = retry_state.run(&mut sender).await;
        let Forwarder { head, body, is_recorded, .. } = sender;
        let (sent, turn) = match result {
            Ok((Forwarded::Sent(sent), turn)) => (sent, turn),
            Ok((Forwarded::Replayed(first), _)) => return Ok(first),
            Err(NoReply::Abandoned) => {
                return Err(Problem::new(ProblemKind::RequestTimeout, "The caller has hung up."));
            }
            Err(NoReply::Refused(refusal)) => {
                self.body = body;
                return Ok(with_outcome(self.reject(&refusal.problem()), Outcome::NotSent));
            }
        };

        self.record.paced(&retry_state);
        let mut response = with_outcome(self.client_response(sent.result), retry_state.attempts.outcome);
        // The plan header is removed before the response is stored, so that a replay does not show the header.
        engine.apply_plan_header(request, &account.name, response.headers_mut());
        if response.status().is_success() {
            self.learn_business(request, account, head.uri.path(), &mut response).await;
        }
        if let Some(turn) = turn.filter(|_| self.upstream_status.is_some()) {
            retry_state.hold(turn, &mut response);
        }
        if let Some(request_key) = request_key.as_ref().filter(|_| is_recorded) {
            self.store_response(account, request_key, &mut response).await;
        }
        Ok(response)
    }
}

/// Makes the attempts of one paced request, and keeps its reservation and `Idempotency-Key` in step with the attempts.
struct Forwarder<'f, 'x, 'p> {
    exchange: &'f Exchange<'x>,
    reservation: &'f Reservation<'p>,
    head: Parts,
    body: Body,
    request_key: Option<&'f RequestKey>,
    /// Whether the store has the key as in progress.
    is_recorded: bool,
    /// Whether any attempt may have reached the upstream.
    was_sent: bool,
    /// Whether any attempt has had an unknown outcome.
    is_in_doubt: bool,
}

/// What came of one turn.
enum Forwarded {
    Sent(SentAttempt),
    /// Another request recorded the same `Idempotency-Key` while this request waited, so nothing was sent.
    Replayed(Response<Body>),
}

impl Sender for Forwarder<'_, '_, '_> {
    type Reply = Forwarded;

    async fn send(&mut self, turn: &mut Turn, judge: Judge<'_, '_>) -> Forwarded {
        let Self { exchange, reservation, .. } = *self;
        // The key is recorded only now, so that a crash while the request waits leaves the key free.
        if let Some(request_key) = self.request_key.filter(|_| !self.is_recorded) {
            if let Some(first) = exchange.record_key(&reservation.evaluation.account, request_key).await {
                return Forwarded::Replayed(first);
            }
            self.is_recorded = true;
        }
        let body = match self.body.as_bytes() {
            Some(bytes) => Body::from(bytes.clone()),
            None => std::mem::take(&mut self.body),
        };
        let request = Request::from_parts(self.head.clone(), body);
        let depart = || {
            turn.depart();
            reservation.depart();
        };
        let connection_state = exchange.connection_state;
        let sent = SentAttempt::send(
            &connection_state.worker.pool,
            request,
            &exchange.policy.upstream,
            connection_state,
            judge,
            depart,
        )
        .await;
        self.was_sent |= !matches!(sent.attempt(), Attempt::NotSent);
        if !self.was_sent {
            reservation.return_unsent();
        }
        Forwarded::Sent(sent)
    }

    fn attempt(reply: &Forwarded) -> Option<Attempt<'_>> {
        match reply {
            Forwarded::Sent(sent) => Some(sent.attempt()),
            Forwarded::Replayed(_) => None,
        }
    }

    async fn unless_abandoned<T>(&mut self, turn: impl Future<Output = T>) -> Option<T> {
        match &self.exchange.client_gone {
            Some(client_gone) => client_gone.run_until_cancelled(turn).await,
            None => Some(turn.await),
        }
    }

    async fn on_judged(&mut self, judgement: &Judgement) {
        self.is_in_doubt |= judgement.outcome == Outcome::Unknown;
        let had_no_effect = match judgement.outcome {
            Outcome::NotSent => true,
            Outcome::Refused => judgement.throttle.is_none() || self.exchange.route.retry_throttled,
            Outcome::Succeeded | Outcome::Unknown => false,
        };
        if let Some(request_key) = self.request_key.filter(|_| self.is_recorded && had_no_effect && !self.is_in_doubt) {
            self.is_recorded = false;
            self.exchange.free_key(request_key).await;
        }
    }
}
