//! `Idempotency-Key` on a live request: it is recorded before it is sent, and a repeat gets the first answer.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use paceline::engine::MAX_ERROR_BODY;
use paceline_core::classify::Account;
use paceline_core::judge::Outcome;
use paceline_core::problem::{Kind, Problem};
use paceline_core::time::Span;
use paceline_queue::message::{Idempotency, digest};
use paceline_queue::store::Recalled;

use super::queueing::unavailable;
use super::{Exchange, leftover, with_outcome};
use crate::upstream::Body;

pub(super) static KEY: HeaderName = HeaderName::from_static("idempotency-key");
const MAX_KEY: usize = 255;

/// The key, without the quotes that the IETF draft puts around it.
pub(super) fn key(headers: &HeaderMap) -> Result<Option<&[u8]>, Problem<'static>> {
    let mut values = headers.get_all(&KEY).iter().map(HeaderValue::as_bytes);
    let Some(value) = values.next() else { return Ok(None) };
    let key = value.strip_prefix(b"\"").and_then(|inner| inner.strip_suffix(b"\"")).unwrap_or(value);
    if values.next().is_some() || !(1..=MAX_KEY).contains(&key.len()) {
        return Err(Problem::new(
            Kind::KeyInvalid,
            format!("A request has one Idempotency-Key, of 1 to {MAX_KEY} bytes."),
        ));
    }
    Ok(Some(key))
}

pub(super) fn key_digest(account: &Account, key: &[u8]) -> [u8; 32] {
    digest(&[account.name.as_bytes(), key])
}

pub(super) fn reused() -> Problem<'static> {
    Problem::new(Kind::Unprocessable, "This Idempotency-Key was used for another request.")
}

impl Exchange<'_> {
    /// `body` is `None` if it is too large to be held, and so to be compared.
    pub(super) fn idempotency(
        &self,
        account: &Account,
        body: Option<&Bytes>,
    ) -> Result<Option<Idempotency>, Problem<'static>> {
        let Some(key) = key(&self.head.headers)? else { return Ok(None) };
        let too_large =
            || Problem::new(Kind::TooLarge, "A request with an Idempotency-Key must fit [server] max_body.");
        let (uri, queue) = (self.head.uri.path_and_query().map_or("", |uri| uri.as_str()), &self.policy.queue);
        Ok(Some(Idempotency {
            key: key_digest(account, key),
            request: digest(&[self.head.method.as_str().as_bytes(), uri.as_bytes(), body.ok_or_else(too_large)?]),
            expires: self.link.worker.node.turns.now().wall + queue.ttl + queue.retention,
        }))
    }

    /// The answer for a key that came before. Otherwise, with `record`, the key is now in progress.
    pub(super) async fn recall(
        &self,
        account: &Account,
        idempotency: Idempotency,
        record: bool,
    ) -> Option<Response<Body>> {
        let queue = &self.link.worker.node.queue;
        let sealed = match queue.store.recall(idempotency, record).await {
            Ok(None) => return None,
            Err(error) => return Some(with_outcome(self.refuse(&unavailable(error)), Outcome::NotSent)),
            Ok(Some(Recalled::KeyReused)) => return Some(with_outcome(self.refuse(&reused()), Outcome::NotSent)),
            Ok(Some(Recalled::InProgress)) => {
                let problem =
                    Problem::new(Kind::Conflict, "The first request with this Idempotency-Key is still on its way.");
                return Some(with_outcome(self.refuse(&problem.retry_after(Span::SECOND)), Outcome::Unknown));
            }
            Ok(Some(Recalled::Unknown)) => Vec::new(),
            Ok(Some(Recalled::Answered(sealed))) => sealed,
        };
        let first = queue.unseal(&account.name, &sealed).and_then(|(bytes, headers)| {
            let (status, body) = bytes.as_ref()?.split_first_chunk()?;
            let mut response = Response::new(Body::from(Bytes::copy_from_slice(body)));
            (*response.status_mut(), *response.headers_mut()) =
                (StatusCode::from_u16(u16::from_be_bytes(*status)).ok()?, headers);
            Some(response)
        });
        let mut response = first.unwrap_or_else(|| {
            let message = "paceline stopped while the first request with this Idempotency-Key was on its way.";
            with_outcome(self.refuse(&Problem::new(Kind::BadGateway, message)), Outcome::Unknown)
        });
        response.headers_mut().insert("paceline-replayed", HeaderValue::from_static("true"));
        Some(response)
    }

    /// Gives a key in progress its answer, or with `None` frees it.
    pub(super) async fn conclude(
        &self,
        account: &Account,
        idempotency: Idempotency,
        response: Option<&mut Response<Body>>,
    ) {
        let (queue, mut sealed) = (&self.link.worker.node.queue, None);
        if let Some(response) = response {
            let limit = self.policy.server.max_body.max(MAX_ERROR_BODY);
            leftover::within(self.policy.upstream.timeout, response.body_mut().peek(limit)).await;
            let mut headers = response.headers().clone();
            // Of an answer too large to keep, or cut short, a repeat gets the status and the other headers.
            let body = response.body().whole().cloned().unwrap_or_else(|| {
                [http::header::CONTENT_LENGTH, http::header::CONTENT_ENCODING]
                    .iter()
                    .for_each(|name| _ = headers.remove(name));
                Bytes::new()
            });
            let bytes = [&response.status().as_u16().to_be_bytes()[..], &body].concat();
            sealed = Some(queue.seal(&account.name, Some(&bytes), &headers));
        }
        if queue.store.conclude(idempotency.key, sealed.clone()).await.is_err() {
            // The caller need not wait for the disk. Until this is written, repeats are told that it is in progress.
            let node = self.link.worker.node.clone();
            tokio::task::spawn_local(async move {
                while node.queue.store.conclude(idempotency.key, sealed.clone()).await.is_err() {
                    tokio::time::sleep(Span::SECOND.into()).await;
                }
            });
        }
    }
}
