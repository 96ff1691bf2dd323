//! One attempt at one message: get the turn, commit `sending`, write, and commit what came of it.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode};
use paceline::engine::Course;
use paceline::{Policy, Turn};
use paceline_core::claim::Allowance;
use paceline_core::classify::{Classified, mask_phone};
use paceline_core::judge::{Attempt, Judgement, Outcome, Retries};
use paceline_core::policy::{ACCOUNT, Upstream};
use paceline_core::schedule::{Step, Terms};
use paceline_core::time::Span;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, SemaphorePermit, oneshot};
use tokio::time::{Instant, sleep};

use super::lane::LaneState;
use super::{Courier, Drain, STORE_PAUSE};
use crate::message::{Payload, Ready, Receipt, Seq, Settlement, State, StoredThrottle};
use crate::store::Begun;

static MESSAGE_ID: HeaderName = HeaderName::from_static("paceline-message-id");

/// A longer wait is not spent in the pacer's line, where it would hold up the rest of the lane.
const MAX_WAIT: Span = Span::secs(2);
const SHORT_WAIT: Span = Span::millis(20);
/// How long a message whose key was revoked stands aside, for those that came with the account's other keys.
const STAND_ASIDE: Span = Span::secs(300);
/// Attempts in a row without an answer that stop a lane.
const STRIKES: u32 = 3;

/// What a delivery tells its lane.
pub(super) enum Start {
    /// The lane may go on to its next message.
    Next,
    /// The whole lane has to wait about this long.
    Blocked(Ready, Duration),
}

type Answer = Result<Response<Bytes>, (Outcome, String)>;

impl<C: Courier> Drain<C> {
    pub(super) async fn deliver(
        self: Rc<Self>,
        lane: Rc<LaneState>,
        message: Ready,
        mut early: Option<OwnedSemaphorePermit>,
        mut started: oneshot::Sender<Start>,
    ) {
        let (policy, routing) = (self.courier.policy(), &message.routing);
        let method: Method = routing.method.parse().unwrap_or_default();
        let request = policy.reclassify(&method, &routing.path, &lane.names.account, &routing.keys);
        let unknown = request.route.is_idempotent(&method) && message.attempts + 1 < policy.upstream.max_attempts;
        let retries = Retries { throttled: request.route.retry_throttled, unknown };
        let terms =
            Terms { urgency: message.urgency, retries, max_attempts: u32::MAX, max_wait: MAX_WAIT, bytes: None };
        let mut course =
            Course::under_policy(self.courier.turns(), &request, &self.courier.enforcer().plans, method.clone(), terms);
        course.attempts.made = message.attempts;

        // A wait that concerns one recipient is spent in the store, where it holds up nobody else.
        let (turns, claim) = (self.courier.turns(), &course.claim);
        let own_parts = claim.parts.iter().filter(|part| is_about_one_recipient(part.allowance, &request));
        let own_wait =
            own_parts.map(|part| turns.with(|scheduler, now| scheduler.wait_for(part, claim.cost, now))).max();
        let turn = match own_wait.filter(|&wait| wait > SHORT_WAIT) {
            Some(wait) => Err((wait, true)),
            None => tokio::select! {
                biased;
                () = started.closed() => return,
                turn = course.turn() => turn.map_err(|refusal| {
                    (refusal.retry_after, refusal.quota.is_some_and(|quota| is_about_one_recipient(&quota, &request)))
                }),
                // It has to wait for its quotas, which is no reason for other lanes to.
                never = async { drop(early.take()); std::future::pending().await } => never,
            },
        };
        let turn = match turn {
            Ok(turn) => turn,
            Err((wait, true)) => {
                self.defer(message.seq, wait).await;
                _ = started.send(Start::Next);
                return;
            }
            Err((wait, false)) => {
                let wait = (wait - Span::SECOND).clamp(Span::millis(100), Span::secs(30));
                _ = started.send(Start::Blocked(message.clone(), wait.into()));
                return;
            }
        };
        let departing = self.departing.acquire().await.ok();
        drop(early);
        if !started.is_closed() {
            // Boxed, so that ten thousand lanes waiting for a turn do not each carry the room for it.
            Box::pin(self.attempt(&lane, &message, &policy, &mut course, (turn, departing), started)).await;
        }
    }

    async fn attempt(
        &self,
        lane: &LaneState,
        message: &Ready,
        policy: &Arc<Policy>,
        course: &mut Course<'_>,
        (mut turn, mut departing): (Turn, Option<SemaphorePermit<'_>>),
        started: oneshot::Sender<Start>,
    ) {
        let store = &self.courier.queue().store;
        lane.depart();
        // Asked for before the lane goes on, so that its next look at the store finds this one taken.
        let mut begin = store.begin(message.seq);
        let begun = tokio::select! {
            biased;
            begun = &mut begin => begun,
            _ = async { started.send(Start::Next) } => begin.await,
        };
        let Begun { payload, send_by } = match begun {
            Ok(Some(begun)) => begun,
            not_begun => {
                drop((turn, departing));
                if not_begun.is_err() {
                    sleep(STORE_PAUSE).await;
                    lane.stir(Some(7));
                } else {
                    lane.miss();
                }
                return lane.land();
            }
        };

        let sent_at = Instant::now();
        let settlement = match self.rebuild(lane, message, payload) {
            Some(request) => {
                let credential = policy.auth.credential(policy.preflight(), request.headers()).ok().flatten().cloned();
                let mut answer = self
                    .courier
                    .send(request, || {
                        turn.depart();
                        departing = None;
                        send_by.is_none_or(|by| std::time::Instant::now() < by)
                    })
                    .await;
                if let (Ok(response), Some(credential)) = (&mut answer, credential) {
                    redact(response.body_mut(), &credential);
                }
                if let (Ok(response), Some((request, _))) = (&mut answer, course.under_policy) {
                    self.courier.enforcer().take_plan(request, &lane.names.account, response.headers_mut());
                }
                let attempt = match &answer {
                    Ok(response) => Attempt::Answered {
                        status: response.status(),
                        headers: response.headers(),
                        body: response.body(),
                    },
                    Err((Outcome::NotSent, _)) => Attempt::NotSent,
                    Err(_) => Attempt::MaybeSent,
                };
                let (step, judgement) = course.settle(&mut turn, attempt);
                self.courier.attempted(policy, course, sent_at.elapsed());
                let halts = self.take_stock(lane, &judgement, &answer, &policy.upstream, sent_at);
                self.settlement(step, &judgement, halts, answer, course, &mut turn)
            }
            None => {
                let receipt = Receipt { note: Some("its stored headers are damaged".into()), ..Receipt::default() };
                Settlement { state: State::Failed, not_before: Default::default(), receipt, throttles: Vec::new() }
            }
        };
        drop((turn, departing));
        // Until this is written the message stays `sending`, which a restart would make `unknown`: never a repeat.
        while store.settle(message.seq, settlement.clone()).await.is_err() {
            sleep(STORE_PAUSE).await;
        }
        lane.land();
    }

    async fn defer(&self, seq: Seq, wait: Span) {
        if self.courier.queue().store.defer(seq, self.courier.turns().now().wall + wait).await.is_err() {
            sleep(STORE_PAUSE).await;
        }
    }

    fn rebuild(
        &self,
        lane: &LaneState,
        Ready { seq, routing, .. }: &Ready,
        payload: Payload,
    ) -> Option<Request<Bytes>> {
        let queue = self.courier.queue();
        let (query, mut headers) = queue.unseal(&lane.names.account, &payload.sealed)?;
        headers.insert(&MESSAGE_ID, queue.secret.id(*seq).try_into().ok()?);
        let uri = query
            .map_or_else(|| routing.path.as_bytes().into(), |query| [routing.path.as_bytes(), b"?", &query].concat());
        let mut request = Request::builder().method(routing.method.as_str()).uri(uri).body(payload.body).ok()?;
        *request.headers_mut() = headers;
        Some(request)
    }

    /// Opens and closes the breakers. Returns whether the answer halts the account.
    fn take_stock(
        &self,
        lane: &LaneState,
        judgement: &Judgement,
        answer: &Answer,
        upstream: &Upstream,
        sent_at: Instant,
    ) -> bool {
        let (board, account, sender) =
            (&self.courier.queue().board, &lane.names.account, || mask_phone(&lane.names.sender));
        let is_revoked = judgement.status == Some(StatusCode::UNAUTHORIZED);
        let halts = is_revoked
            || upstream.halt_on.as_ref().zip(judgement.error.as_ref()).is_some_and(|(codes, body)| codes.matches(body));
        if is_revoked {
            // It was good when its message was accepted, perhaps by a node that must now hear of this.
            self.courier.enforcer().prove(account);
            self.courier.enforcer().revoke(account);
        }
        if halts && lane.halt.trip() {
            tracing::warn!(
                ?account,
                reason = cause(judgement, answer),
                "the account's queue is halted; its messages keep waiting"
            );
            board.set_halted(account, Some(cause(judgement, answer)));
        }

        let is_redirect = judgement.status.is_some_and(|status| status.is_redirection());
        if is_redirect
            || matches!(judgement.outcome, Outcome::Unknown | Outcome::NotSent) && judgement.throttle.is_none()
        {
            lane.strikes.update(|strikes| strikes + 1);
            if lane.strikes.get() >= STRIKES && lane.outage.trip() {
                tracing::warn!(?account, sender = ?sender(), reason = cause(judgement, answer), "a sender's drain has stopped, and will probe");
                board.set_stopped(lane.id, Some(cause(judgement, answer)));
            }
            return halts;
        }
        lane.strikes.set(0);
        lane.earn_credit();
        if lane.outage.close(sent_at) {
            tracing::info!(?account, sender = ?sender(), "a sender's drain goes on");
            board.set_stopped(lane.id, None);
        }
        if !halts && judgement.throttle.is_none() && lane.halt.close(sent_at) {
            tracing::info!(?account, "the account's queue goes on");
            board.set_halted(account, None);
            self.courier.enforcer().prove(account);
        }
        halts
    }

    fn settlement(
        &self,
        step: Step,
        judgement: &Judgement,
        halts: bool,
        answer: Answer,
        course: &Course,
        turn: &mut Turn,
    ) -> Settlement {
        let (state, wait) = match (step, judgement.outcome) {
            (Step::Retry(wait) | Step::GiveUp(wait), _) => (State::Waiting, wait),
            (_, Outcome::Succeeded) if judgement.status.is_some_and(|status| status.is_success()) => {
                (State::Sent, Span::ZERO)
            }
            // A redirect may follow a send as well as replace it.
            (_, Outcome::Unknown | Outcome::Succeeded) => (State::Unknown, Span::ZERO),
            _ if halts => (State::Waiting, Span::ZERO),
            _ => (State::Failed, Span::ZERO),
        };
        let now = self.courier.turns().now().wall;
        let may_pause = judgement.throttle.is_some() || judgement.report != Default::default();
        let pauses = course
            .claim
            .parts
            .iter()
            .zip(if may_pause { turn.pauses() } else { Vec::new() })
            .filter(|(_, pause)| *pause > Span::SECOND);
        let throttles = pauses.map(|(part, pause)| StoredThrottle {
            quota: part.allowance.id,
            key: part.key.clone(),
            until: now + pause,
        });

        let note = (state != State::Sent).then(|| cause(judgement, &answer));
        let reply = answer.ok().map(|response| (response.status().as_u16(), response.into_body()));
        let provider_id = reply.as_ref().filter(|_| state == State::Sent).and_then(|(_, body)| provider_id(body));
        Settlement {
            state,
            not_before: now + wait,
            receipt: Receipt { provider_id, note, reply },
            throttles: throttles.collect(),
        }
    }

    /// Whether the policy's harmless call, made with this message's credential, gives no reason not to send it.
    pub(super) async fn verify(&self, lane: &LaneState, message: &Ready) -> bool {
        let policy = self.courier.policy();
        let Some(request) =
            self.headers(lane, message.seq).await.and_then(|headers| policy.auth.verification(&headers))
        else {
            return true;
        };
        let status = self.courier.send(request, || true).await.map(|response| response.status());
        if status == Ok(StatusCode::UNAUTHORIZED) && policy.auth.names_accounts() {
            self.defer(message.seq, STAND_ASIDE).await;
        }
        status.is_ok_and(|status| !status.is_server_error() && status != StatusCode::UNAUTHORIZED)
    }

    async fn headers(&self, lane: &LaneState, seq: Seq) -> Option<HeaderMap> {
        let queue = self.courier.queue();
        queue.unseal(&lane.names.account, &queue.store.sealed(seq).await.ok()??).map(|(_, headers)| headers)
    }
}

/// Whether the quota has a key that the lane's messages do not all share.
fn is_about_one_recipient(allowance: &Allowance, request: &Classified) -> bool {
    let shared = request.policy.rate_quota(request.route).map_or(&[][..], |quota| &quota.per);
    let mut quotas = request.route.pace.iter().map(|&quota| &request.policy.quotas[quota]);
    let refusing = quotas.find(|quota| allowance.id == quota.base.id);
    refusing.is_some_and(|quota| quota.per.iter().any(|key| *key != ACCOUNT && !shared.contains(key)))
}

/// Some upstreams repeat a key that they refuse, and replies are stored unsealed.
fn redact(body: &mut Bytes, credential: &HeaderValue) {
    let key = credential.to_str().ok().and_then(|text| text.rsplit(' ').next()).filter(|key| key.len() >= 8);
    if let Some((key, text)) = key.zip(str::from_utf8(body).ok()).filter(|(key, text)| text.contains(key)) {
        *body = text.replace(key, "[credential]").into();
    }
}

fn cause(judgement: &Judgement, answer: &Answer) -> String {
    match answer {
        Ok(response) => judgement.code().map_or_else(|| format!("HTTP {}", response.status().as_u16()), Into::into),
        Err((_, cause)) => cause.clone(),
    }
}

/// `id`, or the first of Meta's `messages`.
fn provider_id(body: &[u8]) -> Option<String> {
    let fields = crate::ycloud::Fields::of(body)?;
    fields
        .text("id")
        .or_else(|| Some(serde_json::from_slice::<Value>(body).ok()?.pointer("/messages/0/id")?.as_str()?.into()))
}
