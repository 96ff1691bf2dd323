//! This module scopes an `Idempotency-Key` to its caller, and finds out whether the key has been used before.
//!
//! A key is stored under a digest of the key and of everything that identifies the caller, so one caller's key never
//! matches another's. A second digest, the request's fingerprint, tells a repeat from a different request.

use bytes::Bytes;
use compact_str::CompactString;
use http::header::COOKIE;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode};
use paceline_core::answer::AnswerHead;
use paceline_core::classify::Account;
use paceline_core::problem::{Problem, ProblemKind};
use paceline_queue::message::{Idempotency, digest};
use paceline_queue::store::{IdempotencyState, StoreError};

use super::Exchange;
use super::replay::is_final_refusal;

pub(super) static KEY_HEADER: HeaderName = HeaderName::from_static("idempotency-key");
/// The most bytes in a key.
const MAX_KEY: usize = 255;

/// A request's `Idempotency-Key`, in the forms that the store uses.
pub(super) struct RequestKey {
    /// The record under which the key is stored now.
    pub current: Idempotency,
    /// The other digests under which the key's first use may have been stored.
    earlier: Vec<EarlierDigest>,
}

/// A key's digest under a former name of the caller's account, or in the unscoped form of formats before version 3.
pub(super) struct EarlierDigest {
    account: CompactString,
    pub key: [u8; 32],
}

/// Returns the request's key, without the quotes that the IETF draft puts around a key.
pub(super) fn parse_key(headers: &HeaderMap) -> Result<Option<&[u8]>, Problem<'static>> {
    let mut values = headers.get_all(&KEY_HEADER).iter().map(HeaderValue::as_bytes);
    let Some(value) = values.next() else { return Ok(None) };
    let key = value.strip_prefix(b"\"").and_then(|inner| inner.strip_suffix(b"\"")).unwrap_or(value);
    if values.next().is_some() || !(1..=MAX_KEY).contains(&key.len()) {
        return Err(Problem::new(
            ProblemKind::KeyInvalid,
            format!("A request has one Idempotency-Key, of 1 to {MAX_KEY} bytes."),
        ));
    }
    Ok(Some(key))
}

pub(super) fn key_reused() -> Problem<'static> {
    Problem::new(ProblemKind::Unprocessable, "This Idempotency-Key was used for another request.")
}

impl Exchange<'_> {
    /// Returns the names and values of the headers that identify the caller more narrowly than its account does.
    fn scope(&self, account: &Account) -> Vec<&[u8]> {
        let headers = &self.head.headers;
        // The credential is left out, because all credentials of one account share their idempotency keys.
        let credential = self.policy.auth.header_in(headers).filter(|_| !account.is_anonymous());
        let others = self.policy.identifying_headers(headers).into_iter().filter(|(name, _)| Some(*name) != credential);
        others.flat_map(|(name, value)| [name.as_str().as_bytes(), value.as_bytes()]).collect()
    }

    /// Returns the accounts whose messages and idempotency keys the caller has inherited.
    pub(super) fn former_names(&self, account: &Account) -> Vec<CompactString> {
        let node = &self.connection_state.worker.node;
        let mut names = node.queue.lane_status.settings.read().predecessors(&account.name, node.engine.now().wall);
        // Messages may have been stored under the credential's default name, before the policy named the account.
        let auth = &self.policy.auth;
        let header = auth.header.as_ref().filter(|_| auth.has_named_accounts() && !account.is_anonymous());
        if let Some(credential) = header.and_then(|name| self.head.headers.get(name)) {
            names.push(auth.default_name(credential));
        }
        names
    }

    /// Returns the digest under which `key` is stored for this caller, and the digests that `key` may have had before.
    pub(super) fn key_digests(&self, account: &Account, key: &[u8]) -> ([u8; 32], Vec<EarlierDigest>) {
        let node = &self.connection_state.worker.node;
        let now = node.engine.now().wall;
        let scope = self.scope(account);
        let scoped = |name: &str| digest(&[&[b"scoped", name.as_bytes(), key], &scope[..]].concat());

        let predecessors = self.former_names(account);
        let mut earlier =
            Vec::from_iter(predecessors.iter().map(|name| EarlierDigest { account: name.clone(), key: scoped(name) }));
        if now < node.queue.lane_status.settings.read().unscoped_keys_until {
            let unscoped = |name: CompactString| EarlierDigest { key: digest(&[name.as_bytes(), key]), account: name };
            earlier.extend([account.name.clone()].into_iter().chain(predecessors).map(unscoped));
        }
        (scoped(&account.name), earlier)
    }

    /// Digests the request's key, if it has one, and fingerprints the request.
    ///
    /// `body` is `None` if the body is too large to buffer. Such a request cannot be fingerprinted, and is rejected.
    pub(super) fn request_key(
        &self,
        account: &Account,
        body: Option<&Bytes>,
    ) -> Result<Option<RequestKey>, Problem<'static>> {
        let Some(key) = parse_key(&self.head.headers)? else { return Ok(None) };
        let too_large =
            || Problem::new(ProblemKind::TooLarge, "A request with an Idempotency-Key must fit [server] max_body.");
        let uri = self.head.uri.path_and_query().map_or("", |uri| uri.as_str());
        let mut fingerprint = vec![self.head.method.as_str().as_bytes(), uri.as_bytes(), body.ok_or_else(too_large)?];
        // A key from before format version 3 does not record its scope. With the scope in the fingerprint, a scoped
        // request never matches such a key, and gets 422 in place of a response that may be another caller's.
        fingerprint.extend(self.scope(account));
        // Different cookies may mean another user, or the same user a moment later. Either case gets 422 as well.
        let cookies =
            self.head.headers.get_all(COOKIE).iter().flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
        let mut cookies: Vec<&[u8]> = cookies.map(<[u8]>::trim_ascii).collect();
        cookies.sort_unstable();
        fingerprint.extend(cookies);

        let (key, earlier) = self.key_digests(account, key);
        let settings = &self.policy.queue;
        let expires = self.connection_state.worker.node.engine.now().wall + settings.ttl + settings.retention;
        Ok(Some(RequestKey { current: Idempotency { key, request: digest(&fingerprint), expires }, earlier }))
    }

    /// Looks a key up under its earlier digests. Returns its state, and the account that its response is sealed for.
    pub(super) async fn find_earlier_request<'k>(
        &self,
        request_key: &'k RequestKey,
    ) -> Result<Option<(IdempotencyState, &'k str)>, StoreError> {
        let queue = &self.connection_state.worker.node.queue;
        for EarlierDigest { account, key } in &request_key.earlier {
            match self.begin_idempotent(Idempotency { key: *key, ..request_key.current }).await? {
                // Earlier formats stored a final refusal. Such a refusal now frees the key, so the record is ignored.
                Some(IdempotencyState::Answered(sealed)) if is_final_refusal(&queue.secret, account, &sealed) => {}
                Some(state) => return Ok(Some((state, account))),
                None => {}
            }
        }
        Ok(None)
    }

    /// Looks a key up under one digest, without recording the key. A key whose queued message was refused is freed.
    pub(super) async fn begin_idempotent(
        &self,
        idempotency: Idempotency,
    ) -> Result<Option<IdempotencyState>, StoreError> {
        let state = self.connection_state.worker.node.queue.store.begin_idempotent(idempotency, false).await?;
        let may_have_a_message = matches!(state, Some(IdempotencyState::Queued(_) | IdempotencyState::KeyReused));
        let is_freed = may_have_a_message && self.free_key_if_refused(idempotency.key).await?;
        Ok(state.filter(|_| !is_freed))
    }

    /// Frees a key if the upstream refused its queued message without acting on it. Returns whether the key was freed.
    pub(super) async fn free_key_if_refused(&self, key: [u8; 32]) -> Result<bool, StoreError> {
        // A throttle fails a message only on a route that does not retry throttles. On such a route a throttled request
        // may have had an effect, so its key is kept.
        let is_final = |status: StatusCode, body: &[u8]| {
            // The response's headers are not stored, so a rule that reads a header is assumed to have matched.
            let head = AnswerHead { status, headers: &HeaderMap::new() };
            let mut rules =
                self.route.pace.iter().filter_map(|&quota| self.policy.quotas[quota].base.throttled_by.as_ref());
            let was_throttled = status == StatusCode::TOO_MANY_REQUESTS
                || rules.any(|rule| rule.reads_headers() || rule.find(head, body).is_some());
            self.route.retry_throttled || !was_throttled
        };
        self.connection_state.worker.node.queue.free_key_if_refused(key, is_final).await
    }
}
