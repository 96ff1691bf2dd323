//! `Idempotency-Key`: whose key it is, and whether it has come before.
//!
//! A key is stored under a digest of itself and of all that says who is calling, so one caller's key is never another's.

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
const MAX_KEY: usize = 255;

/// A request's key, as the store knows it.
pub(super) struct RequestKey {
    pub current: Idempotency,
    /// Where else its first use may have been stored.
    earlier: Vec<EarlierDigest>,
}

/// A key's digest under an account that this one has replaced, or from before format version 3.
pub(super) struct EarlierDigest {
    account: CompactString,
    pub key: [u8; 32],
}

/// The key, without the quotes that the IETF draft puts around it.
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
    /// The names and values of the headers that identify the caller further than its account does.
    fn scope(&self, account: &Account) -> Vec<&[u8]> {
        let headers = &self.head.headers;
        // Any key of an account stands for that account.
        let credential = self.policy.auth.header_in(headers).filter(|_| !account.is_anonymous());
        let others = self.policy.identifying_headers(headers).into_iter().filter(|(name, _)| Some(*name) != credential);
        others.flat_map(|(name, value)| [name.as_str().as_bytes(), value.as_bytes()]).collect()
    }

    /// The accounts whose messages and keys the caller has inherited.
    pub(super) fn former_names(&self, account: &Account) -> Vec<CompactString> {
        let node = &self.connection_state.worker.node;
        let mut names = node.queue.lane_status.settings.read().predecessors(&account.name, node.engine.now().wall);
        // The policy may have given the account its name since they were stored.
        let auth = &self.policy.auth;
        let header = auth.header.as_ref().filter(|_| auth.names_accounts() && !account.is_anonymous());
        names.extend(header.and_then(|name| self.head.headers.get(name)).map(|key| auth.default_name(key)));
        names
    }

    /// The digest under which `key` is stored for this caller, and those under which it may have been stored before.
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

    /// `body` is `None` if it is too large to be held, and so to be compared.
    pub(super) fn request_key(
        &self,
        account: &Account,
        body: Option<&Bytes>,
    ) -> Result<Option<RequestKey>, Problem<'static>> {
        let Some(key) = parse_key(&self.head.headers)? else { return Ok(None) };
        let too_large =
            || Problem::new(ProblemKind::TooLarge, "A request with an Idempotency-Key must fit [server] max_body.");
        let uri = self.head.uri.path_and_query().map_or("", |uri| uri.as_str());
        let mut request = vec![self.head.method.as_str().as_bytes(), uri.as_bytes(), body.ok_or_else(too_large)?];
        // A key from before format version 3 does not say whose it was. With the scope in here, such a key matches no
        // request that has one, which then gets 422 in place of an answer that may be another caller's.
        request.extend(self.scope(account));
        // Another cookie may be another user, or the same one a moment later. That too gets 422.
        let cookies =
            self.head.headers.get_all(COOKIE).iter().flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
        let mut cookies: Vec<&[u8]> = cookies.map(<[u8]>::trim_ascii).collect();
        cookies.sort_unstable();
        request.extend(cookies);

        let (key, earlier) = self.key_digests(account, key);
        let settings = &self.policy.queue;
        let expires = self.connection_state.worker.node.engine.now().wall + settings.ttl + settings.retention;
        Ok(Some(RequestKey { current: Idempotency { key, request: digest(&request), expires }, earlier }))
    }

    /// What is known of the key under its earlier digests, and the account that any answer is sealed for.
    pub(super) async fn find_earlier_request<'k>(
        &self,
        request_key: &'k RequestKey,
    ) -> Result<Option<(IdempotencyState, &'k str)>, StoreError> {
        let queue = &self.connection_state.worker.node.queue;
        for EarlierDigest { account, key } in &request_key.earlier {
            match self.begin_idempotent(Idempotency { key: *key, ..request_key.current }).await? {
                // Earlier formats kept a refusal, which would have freed the key now.
                Some(IdempotencyState::Answered(sealed)) if is_final_refusal(&queue.secret, account, &sealed) => {}
                Some(state) => return Ok(Some((state, account))),
                None => {}
            }
        }
        Ok(None)
    }

    /// What is known of a key under one digest. A key whose queued message was refused is freed here.
    pub(super) async fn begin_idempotent(
        &self,
        idempotency: Idempotency,
    ) -> Result<Option<IdempotencyState>, StoreError> {
        let state = self.connection_state.worker.node.queue.store.begin_idempotent(idempotency, false).await?;
        let may_have_a_message = matches!(state, Some(IdempotencyState::Queued(_) | IdempotencyState::KeyReused));
        let is_freed = may_have_a_message && self.free_key_if_refused(idempotency.key).await?;
        Ok(state.filter(|_| !is_freed))
    }

    pub(super) async fn free_key_if_refused(&self, key: [u8; 32]) -> Result<bool, StoreError> {
        // Only a route that does not retry throttles lets one fail a message, and there it may have had an effect.
        let is_final = |status: StatusCode, body: &[u8]| {
            // The answer's headers are not stored, so a match that needs one is taken to have held.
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
